"""Plain calls, one for each example, which draw random numbers as their map says."""

import contextlib
from collections.abc import Callable, Iterable
from typing import TypeVar

from batching.core import levels
from batching.core.draws import Draw, Draws
from batching.core.internals import dispatcher, native
from batching.core.levels import Level, state
from batching.core.options import Options

R = TypeVar("R")
T = TypeVar("T")


def run(
    options: Options,
    depth: int,
    rows: Iterable[R],
    call: Callable[[R], object],
    draws: Draws | None,
    tape_of: Callable[[R], list[Draw] | None] | None = None,
) -> None:
    """The one loop over examples. `depth` is that of the transforms at which its draws arrive."""
    level = Level(depth, 1, options, state.top)
    level.vectorised, level.draws = False, draws
    level.partial = "this code runs in a loop, once for each example"
    rewinds = draws is not None and options.randomness == "same"

    def each() -> None:
        with dispatcher.mode_included():
            for row in rows:
                if draws is not None and rewinds:
                    draws.rewind()
                elif draws is not None and tape_of is not None:
                    draws.tape, draws.position = tape_of(row), 0
                call(row)

    levels.within(level, each)


def each_example(
    level: Level, depth: int, call: Callable[[int], T], size: int | None = None
) -> list[T]:
    """`call(row)` for each row of an open level, whose tape and generators follow the draws."""
    size = level.size if size is None else size
    outer, draws = level.draws, Draws()
    tapes = None if outer is None else outer.tapes_for_each(size, level.rows, level.full_size)
    results: list[T] = []
    try:
        tape_of = None if tapes is None else tapes.__getitem__
        run(
            level.options, depth, range(size), lambda row: results.append(call(row)), draws, tape_of
        )
    finally:
        if outer is not None and draws.starts:
            outer.starts = {**draws.starts, **outer.starts}
            outer.count += max(
                1, draws.count // (1 if level.options.randomness == "same" else size)
            )
    return results


def outside_levels(count: int, function: Callable[..., T], *args: object, **kwargs: object) -> T:
    """From `each_example`, make a call with the innermost `count` levels taken off the stack."""
    loops: list[tuple[Level, int]] = []
    level = state.top
    while level is not None and len(loops) < count:
        loops += [] if level.vectorised else [(level, level.number)]
        level = level.parent
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(native.innermost_lifted())
        try:
            for loop, _ in loops:
                loop.number = native.depth()
            return function(*args, **kwargs)
        finally:
            for loop, number in loops:
                loop.number = number
