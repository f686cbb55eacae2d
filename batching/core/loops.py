"""Plain calls for each example of an open level, which draw random numbers as that level says."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

from batching.core.draws import Draws, restore
from batching.core.internals import dispatcher, native
from batching.core.levels import Level, state

T = TypeVar("T")


def each_example(level: Level, depth: int, call: Callable[[int], T]) -> list[T]:
    """`call(row)` for each row. `depth` is that of the transforms at which its draws arrive."""
    loop = Level(depth, 1, level.options, state.top)
    loop.vectorised = False
    loop.partial = "this call runs once for each example"
    loop.draws = draws = Draws()
    outer = level.draws
    tapes = None if outer is None else outer.tapes_for_each(level.size, level.rows, level.full_size)
    results = []
    try:
        state.top = loop
        with dispatcher.mode_included():
            for row in range(level.size):
                if level.options.randomness == "same":
                    restore(draws.starts)
                elif tapes is not None:
                    draws.tape, draws.position = tapes[row], 0
                results.append(call(row))
    finally:
        state.top = loop.parent
        if outer is not None and draws.count:
            outer.starts = {**draws.starts, **outer.starts}
            outer.count += draws.count // level.size or 1
    return results


def outside_levels(count: int, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """From `each_example`, make a call with the innermost `count` levels taken off the stack."""
    loops: list[tuple[Level, int]] = []
    level = state.top
    while level is not None and len(loops) < count:
        loops += [] if level.vectorised else [(level, level.number)]
        level = level.parent
    refusal = native.hooks_refusal()
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(native.innermost_lifted())
        try:
            for loop, _ in loops:
                loop.number = native.depth()
            if not native.depth():
                native.allow_hooks()
            return function(*args, **kwargs)
        finally:
            for loop, number in loops:
                loop.number = number
            if refusal is not None:
                native.refuse_hooks(refusal, False)
