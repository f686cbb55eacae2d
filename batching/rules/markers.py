"""Two operators that mark a level as ours inside a traced graph, where no Python of ours runs."""

from typing import Any

import torch

from batching.core import dispatcher, native
from batching.core.levels import Level, state
from batching.core.options import Options


def adopt(options: Options) -> None:
    """Make the innermost vmap level ours. `release` undoes it."""
    state.top = Level(native.depth(), native.innermost_size(), options, state.top)


def release() -> None:
    if state.top is not None:
        state.top = state.top.parent


def _enter(name: str, fallback: str) -> None:
    # A graph that failed half way may have left its mark behind.
    while state.top is not None and not state.top.scheduled and state.top.number >= native.depth():
        release()

    def stand_in() -> None: ...

    stand_in.__name__ = name
    adopt(Options(stand_in, randomness=native.innermost_randomness(), fallback=fallback))


def define() -> None:
    library = dispatcher.library("batching")
    kernels: dict[str, tuple[str, Any]] = {
        "enter": ("(str name, str fallback) -> ()", _enter),
        "leave": ("() -> ()", release),
    }
    for name, (schema, kernel) in kernels.items():
        if not hasattr(torch.ops.batching, name):
            library.define(name + schema)
        library.impl(name, kernel, dispatcher.FRONT, allow_override=True)
        torch.fx.node.has_side_effect(getattr(torch.ops.batching, name).default)
