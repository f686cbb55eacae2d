"""Notices draws from the global generators of Python and NumPy, which serve a whole run."""

import importlib
import random
import sys


def states() -> dict[str, object]:
    """Where those generators stand, by their names in a message."""
    found: dict[str, object] = {"Python's random": random.getstate()}
    if "numpy" in sys.modules:
        # NumPy loads this module on first use, which may be the very draw.
        state = importlib.import_module("numpy.random").get_state(legacy=False)["state"]
        found["NumPy's global generator"] = [
            part.tobytes() if hasattr(part, "tobytes") else part for part in state.values()
        ]
    return found


def moved_since(before: dict[str, object]) -> list[str]:
    after = states()
    return [source for source in before if before[source] != after[source]]


def complaint(source: str) -> str:
    return (
        f"the function draws from {source}, and examples that run together all get the same draw. "
        f"Draw with torch, or draw before the call and map over the result (for SpecAugment, as "
        f"mask_time_indices). chunk_size=1 gives each example its own draw, and "
        f'randomness="same" says that one for all is meant.'
    )
