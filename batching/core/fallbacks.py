"""Telling the user how a function ran: the fallback policy, and the events of `explain`."""

import warnings
from typing import Any, NamedTuple

from batching.core.errors import FallbackError, FallbackWarning, Place, user_place
from batching.core.levels import Level, state

_shown: dict[Any, Any] = {}


class Event(NamedTuple):
    kind: str  # a step of `explain`, "operator" (looped alone) or "run"
    function: str
    cause: str
    cure: str
    place: Place | None
    examples: int


def record(
    kind: str, level: Level, cause: str = "", cure: str = "", place: Place | None = None
) -> None:
    if state.events is not None:
        state.events.append(Event(kind, level.options.name, cause, cure, place, level.size))


def fall_back(kind: str, level: Level, cause: str, cure: str, place: Place | None = None) -> None:
    """Apply the level's policy to a loop over its examples, of the function or of one operator."""
    policy = level.options.fallback
    if policy == "allow" and state.events is None:
        return
    place = place or user_place()
    if state.events is not None:
        return record(kind, level, cause, cure, place)
    looped = "the function" if kind == "loop" else "that operator"
    if policy == "error":
        raise FallbackError(
            f"{level.options.name}: {cause} at {place}, so {looped} would run one example at a "
            f'time, which fallback="error" forbids. {cure}'
        )
    if level.run.warned is not None:
        if (place, cause) in level.run.warned:
            return
        level.run.warned.add((place, cause))
    message = (
        f"{level.options.name}: {cause} at {place}, so {looped} runs one example at a time. "
        f'{cure} To accept the loop in silence, pass fallback="allow".'
    )
    warnings.warn_explicit(message, FallbackWarning, place.file, place.line, registry=_shown)
