"""Operations across the examples of a named map."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batching.control import subsets
from batching.core.errors import describe
from batching.core.internals import compiler, native
from batching.core.levels import Level, state
from batching.core.values import trees
from batching.rejoin.groups.moves import Move


class _Sum(Move):
    maps = False

    def forward(self, *tensors: Tensor) -> Tensor:
        return tensors[0].sum(0)

    def backward(self, grad: Tensor) -> list[Tensor]:
        return [self(grad)]


class _Gather(Move):
    maps = False

    def forward(self, *tensors: Tensor) -> Tensor:
        return tensors[0].clone(memory_format=torch.contiguous_format)

    def backward(self, grad: Tensor) -> list[Tensor]:
        return [_SumAndScatter(self.number, self.sizes)(grad)]


class _SumAndScatter(Move):
    def forward(self, *tensors: Tensor) -> Tensor:
        return tensors[0].sum(0)

    def backward(self, grad: Tensor) -> list[Tensor]:
        return [_Gather(self.number, self.sizes)(grad)]


def axis_index(axis_name: str) -> Tensor:
    """The position of this example in the map called `axis_name`, as a 0-d tensor on the CPU.

    >>> from batching import axis_index, vmap
    >>> vmap(lambda: axis_index("b"), batch_size=3, axis_name="b")()
    tensor([0, 1, 2])
    """
    level = _named("axis_index", axis_name)
    with native.without_modes(), native.without_transforms():
        return native.attach(torch.arange(level.size), 0, level.number)


def psum(x: Any, axis_name: str) -> Any:
    """The sum of each tensor in `x` over the examples of the map called `axis_name`.

    >>> import torch
    >>> from batching import psum, vmap
    >>> vmap(lambda x: x / psum(x, "b"), axis_name="b")(torch.tensor([1.0, 3.0]))
    tensor([0.2500, 0.7500])
    """
    return _across("psum", x, axis_name, _sum)


def pmean(x: Any, axis_name: str) -> Any:
    """The mean of each tensor in `x` over the examples of the map called `axis_name`."""
    return _across("pmean", x, axis_name, _mean)


def pmax(x: Any, axis_name: str) -> Any:
    """The maximum of each tensor in `x` over the examples of the map called `axis_name`."""
    return _across("pmax", x, axis_name, _max)


def all_gather(x: Any, axis_name: str) -> Any:
    """Each tensor in `x` from all examples of the map called `axis_name`, stacked in dim 0."""
    return _across("all_gather", x, axis_name, _gather)


def _sum(level: Level, x: Tensor) -> Tensor:
    return _Sum(level.number, [level.size])(x)


def _mean(level: Level, x: Tensor) -> Tensor:
    if x.dtype in (torch.float16, torch.bfloat16):
        return (_sum(level, x.float()) / level.size).to(x.dtype)
    return _sum(level, x) / level.size


def _gather(level: Level, x: Tensor) -> Tensor:
    return _Gather(level.number, [level.size])(x)


def _max(level: Level, x: Tensor) -> Tensor:
    if native.only_vmaps_above(level.number) or not x.is_floating_point():
        return _gather(level, x).amax(0)
    # At a grad level, a gathered tensor would give every example a gradient for all the others.
    highest = _gather(level, x.detach()).amax(0)
    wins = x == highest
    finite = torch.where(wins & x.isfinite(), x, 0)
    return highest + _sum(level, finite - finite.detach()) / _sum(level, wins).clamp(min=1)


def _across(
    name: str, x: object, axis_name: str, combine: Callable[[Level, Tensor], Tensor]
) -> Any:
    level = _named(name, axis_name)
    leaves, tree = trees.flatten(x)
    for n, leaf in enumerate(leaves):
        if isinstance(leaf, (Tensor, int, float, complex)):
            leaves[n] = combine(level, subsets.current(torch.as_tensor(leaf)))
        elif leaf is not None:
            raise TypeError(
                f"{name}: x{trees.paths(tree)[n]} is {describe(leaf)}. Pass tensors or numbers."
            )
    return trees.unflatten(tree, leaves)


def _named(name: str, axis_name: str) -> Level:
    if torch.compiler.is_dynamo_compiling():
        compiler.leave_graph()
    if torch.compiler.is_exporting():
        raise RuntimeError(f"{name} cannot be exported. Combine the examples outside the map.")
    names = []
    level = state.top
    while level is not None and (axis_name is None or level.options.axis_name != axis_name):
        names += [] if level.options.axis_name is None else [level.options.axis_name]
        level = level.parent
    if level is None:
        known = f"the open names are {list(dict.fromkeys(names))}" if names else "none has a name"
        raise NameError(
            f"{name}: no open map is called {axis_name!r}; {known}. Pass "
            f"axis_name={axis_name!r} to the vmap that you mean."
        )
    if level.partial is not None:
        raise RuntimeError(
            f"{level.options.name}: {name} over {axis_name!r} needs all the examples at once, but "
            f"{level.partial}. Call it where they run together: without chunk_size, and with cond "
            f"or torch.where for what differs between them."
        )
    return level
