"""Notices draws from the global generators of Python and NumPy, which serve a whole run."""

import ctypes
import importlib
import random
import sys
from typing import Any

# 624 words, and the position among them.
_TWISTER_BYTES = 625 * 4


def states() -> dict[str, object]:
    """Where those generators stand, by their names in a message."""
    found: dict[str, object] = {"Python's random": random.getstate()}
    if "numpy" in sys.modules:
        found["NumPy's global generator"] = _numpy_state()
    return found


def _numpy_state() -> object:
    # NumPy loads this module on first use, which may be the very draw.
    module = importlib.import_module("numpy.random")
    bits: Any = module.get_bit_generator() if hasattr(module, "get_bit_generator") else None
    if type(bits) is module.MT19937:
        # `get_state` copies the words one by one, which takes as long as a small layer.
        return ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES)
    state = module.get_state(legacy=False)["state"]
    return [part.tobytes() if hasattr(part, "tobytes") else part for part in state.values()]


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
