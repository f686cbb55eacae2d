"""The items of `each` during one run: what stands for them, and how its changes reach them."""

from collections.abc import Callable, Sequence, Set
from functools import partial
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from batching.core.internals import lists, native
from batching.core.values import buffers
from batching.core.values.selections import Items, versions
from batching.core.values.stacking import Column, Container, Stacker
from batching.core.values.unstacking import Inseparable, Unstacker

Effect = Callable[[], None]


class _Stack(NamedTuple):
    column: Column
    data: Tensor
    storage: int
    version: list[int]


class Members:
    """The function works on copies, so a run that is given up leaves the items as they were."""

    def __init__(self, number: int) -> None:
        self.number = number
        # By the id of the plain tensor that holds a column.
        self.stacks: dict[int, _Stack] = {}
        # By the same ids, each `.grad` that the function has set or filled.
        self.grads: dict[int, Tensor | None] = {}
        self.containers: list[Container] = []
        self.columns: dict[int, tuple[Any, Column]] = {}

    def stand_in(self, leaves: Sequence[Any], number: Callable[[Column], Any] | None) -> list[Any]:
        """The leaves, with one value in place of all the `Items`, which have to be of one form."""
        stacker = Stacker(self._stack, number)
        leaves = [stacker.value(x) if type(x) is Items else x for x in leaves]
        self.containers = stacker.containers
        self.columns = {id(x): (x, column) for column, x in stacker.met.values()}
        self.columns |= {id(x.stand_in): (x.stand_in, x.column) for x in self.containers}
        return leaves

    def _stack(self, column: Column) -> Tensor:
        with torch.enable_grad():
            data = torch.stack(tuple(column))
        self.stacks[id(native.plain(data))] = _Stack(
            column, data, native.storage_id(data), versions([data])
        )
        example = native.attach(data, 0, self.number)
        example.__class__ = nn.Parameter if type(column[0]) is nn.Parameter else Tensor
        return example

    def leaves_of(self, tensor: Tensor) -> Column | None:
        """The leaves of autograd's graph for which this tensor stands, if it does for any."""
        stack = self.stacks.get(id(native.plain(tensor)))
        with native.without_modes():
            return stack.column if stack is not None and stack.column[0].is_leaf else None

    def changes(self, unstacker: Unstacker, written: Set[int]) -> list[Effect]:
        """What it takes to change the items as the run has changed their copies."""
        effects: list[Effect] = []
        targets: list[Tensor] = []
        for key, stack in self.stacks.items():
            if native.storage_id(stack.data) != stack.storage:
                effects.append(partial(_set_each, "data", stack.column, _rows(stack.data)))
            elif stack.storage in written or versions([stack.data]) != stack.version:
                if stack.data.shape[1:] != stack.column[0].shape:
                    raise Inseparable("a tensor whose shape is changed in place")
                effects.append(partial(_copy_into, stack.column, stack.data))
            elif key not in self.grads:
                continue
            targets += stack.column
            if key in self.grads:
                grad = self.grads[key]
                rows = [None] * len(stack.column) if grad is None else unstacker.rows_of(grad, True)
                effects.append(partial(_set_each, "grad", stack.column, rows))
        if targets and buffers.overlap(x for stack in self.stacks.values() for x in stack.column):
            raise Inseparable("a tensor that is changed, in items that share memory")
        for container in self.containers:
            if not _is_unchanged(container):
                if len(set(map(id, container.column))) < len(container.column):
                    raise Inseparable("an object that is changed, and is in several items")
                contents = [type(container.stand_in)() for _ in container.column]
                unstacker.fill(contents, container.stand_in)
                effects.append(partial(_refill, container.column, contents))
        return effects


def _rows(data: Tensor) -> list[Tensor]:
    return [row.clone() for row in data.detach().unbind()]


def _set_each(name: str, column: Column, values: Column) -> None:
    for tensor, value in zip(column, values):
        setattr(tensor, name, value)


def _copy_into(column: Column, data: Tensor) -> None:
    # A write with grad mode on has become a part of the tensor's history.
    is_recorded = data.requires_grad and not (column[0].is_leaf and column[0].requires_grad)
    with torch.set_grad_enabled(is_recorded):
        if is_recorded or native.is_wrapped(data):
            for tensor, row in zip(column, data.unbind()):
                tensor.copy_(row)
        else:
            lists.copy_each(column, data.unbind())


def _is_unchanged(container: Container) -> bool:
    now, before = container.stand_in, container.before
    if len(now) != len(before) or not all(map(is_, now, before)):
        return False
    return not isinstance(now, dict) or all(map(is_, now.values(), before.values()))


def _refill(column: Column, contents: Column) -> None:
    for container, content in zip(column, contents):
        container.clear()
        container.extend(content) if isinstance(container, list) else container.update(content)
