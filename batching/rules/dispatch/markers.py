"""Two operators that mark a level as ours inside a traced graph, where no Python of ours runs."""

from typing import Any

import torch

from batching.core import levels
from batching.core.internals import compiler, dispatcher, native
from batching.core.levels import Level, state
from batching.core.options import Options


def adopted(options: Options) -> Level:
    """A level of ours for the innermost vmap, which PyTorch has opened."""
    return Level(native.depth(), native.innermost_size(), options, state.top)


def _drop_stale(opening: int = 0) -> None:
    """A graph or a trace that stopped half way has left its mark behind."""
    while (top := state.top) and not top.run.scheduled and top.number > native.depth() - opening:
        levels.pop(top)


def _enter(name: str, fallback: str) -> None:
    _drop_stale(opening=1)

    def stand_in() -> None: ...

    stand_in.__name__ = name
    randomness = native.innermost_randomness()
    levels.push(adopted(Options(stand_in, randomness=randomness, fallback=fallback)))


def _leave() -> None:
    if (top := state.top) is None:
        return
    levels.pop(top)
    if top.run.copies is not None:
        try:
            top.run.copies.close()
        except RuntimeError:
            # The graph ends here, before the call that closes the level.
            native.close_to(top.number - 1)
            raise


def define() -> None:
    compiler.after_tracing[:] = [_drop_stale]
    library = dispatcher.library("batching")
    kernels: dict[str, tuple[str, Any]] = {
        "enter": ("(str name, str fallback) -> ()", _enter),
        "leave": ("() -> ()", _leave),
    }
    for name, (schema, kernel) in kernels.items():
        if not hasattr(torch.ops.batching, name):
            library.define(name + schema)
        library.impl(name, kernel, dispatcher.FRONT, allow_override=True)
        torch.fx.node.has_side_effect(getattr(torch.ops.batching, name).default)
