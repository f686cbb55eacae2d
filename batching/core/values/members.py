"""The items of `each` during one run: what stands for them, and how its changes reach them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from functools import partial
from itertools import chain
from operator import is_
from types import CellType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from batching.core import objects
from batching.core.internals import lists, native
from batching.core.outside.records import Inseparable
from batching.core.values import buffers, reach
from batching.core.values.selections import Items, versions
from batching.core.values.stacking import DICTS, Column, Container, Stacker, dense_strides
from batching.core.values.unstacking import Unstacker

Effect = Callable[[], None]
_HOLDERS = {*DICTS, list, set}


class _Stack(NamedTuple):
    column: Column
    data: Tensor
    storage: int
    version: list[int]
    # Autograd's nodes for `torch.stack` and for the data, as the run began.
    nodes: tuple[Any, Any]
    has_gaps: bool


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
        self.shared: list[Any] = []
        self.code: list[Any] = []
        # Whether groups have joined tensors that have a history.
        self.has_joins = False
        # The interpreter's numbers that stand for columns, which it has yet to fill.
        self.numbers: list[tuple[Any, Column]] = []
        # Whether the function can also get at items without its arguments.
        self.are_reachable = False
        # The tensors and containers of the items that the run has changed.
        self.changed: list[Any] = []

    def stand_in(
        self, leaves: Sequence[Any], new_number: Callable[[type], Any] | None
    ) -> list[Any]:
        """The leaves, with one value in place of all the `Items`, which have to be of one form."""

        def number(column: Column) -> Any:
            assert new_number is not None
            self.numbers.append((new_number(type(column[0])), column))
            return self.numbers[-1][0]

        stacker = Stacker(self._stack, number if new_number else None)
        leaves = [stacker.value(x) if type(x) is Items else x for x in leaves]
        self.containers, self.shared = stacker.containers, stacker.shared
        self.code = list(stacker.code.values())
        self.columns = {id(x): (x, column) for column, x in stacker.met.values()}
        self.columns |= {id(x.stand_in): (x.stand_in, x.column) for x in self.containers}
        return leaves

    def _stack(self, column: Column) -> Tensor:
        strides = dense_strides(column[0])
        with torch.enable_grad():
            data = stacked = torch.stack(tuple(column))
            if strides is not None:
                data = data.new_empty_strided(data.shape, (column[0].numel(), *strides)).copy_(data)
        has_gaps = strides is not None and any(x.stride() != strides for x in column)
        nodes = None if native.is_wrapped(data) else _node_of(stacked), _node_of(data)
        self.stacks[id(native.plain(data))] = _Stack(
            column, data, native.storage_id(data), versions([data]), nodes, has_gaps
        )
        example = native.attach(data, 0, self.number)
        example.__class__ = nn.Parameter if type(column[0]) is nn.Parameter else Tensor
        return example

    def originals(self) -> Iterator[Any]:
        """The objects and tensors in the items for which something else stands."""
        for stand_in, column in self.columns.values():
            if stand_in is not column[0] and (type(stand_in) not in _HOLDERS or stand_in):
                yield from column

    def tensors(self) -> Iterator[Tensor]:
        return (tensor for stack in self.stacks.values() for tensor in stack.column)

    def stands_for(self, stand_in: object, other: object) -> bool:
        _, column = self.columns.get(id(stand_in), (None, ()))
        return stand_in is not other and any(x is other for x in column)

    def has_changed_objects(self) -> bool:
        return not all(map(_is_unchanged, self.containers))

    def leaves_of(self, tensor: Tensor) -> Column | None:
        """The leaves of autograd's graph for which this tensor stands, if it does for any."""
        stack = self.stacks.get(id(native.plain(tensor)))
        with native.without_modes():
            return stack.column if stack is not None and stack.column[0].is_leaf else None

    def changes(self, unstacker: Unstacker, written: Set[int]) -> list[Effect]:
        """What it takes to change the items as the run has changed their copies."""
        effects: list[Effect] = []
        for key, stack in self.stacks.items():
            if native.storage_id(stack.data) != stack.storage:
                effects.append(partial(_set_each, "data", stack.column, _rows(stack.data)))
            elif stack.storage in written or versions([stack.data]) != stack.version:
                if stack.data.shape[1:] != stack.column[0].shape:
                    raise Inseparable("a tensor whose shape is changed in place")
                if stack.has_gaps:  # a reshape of it may be a view here, and a copy in the loop
                    raise Inseparable("a tensor with gaps in its memory that is changed in place")
                if _is_parameter(stack.column[0]) and _node_of(stack.data) is not stack.nodes[1]:
                    raise Inseparable("a leaf that is changed in place under autograd")
                effects.append(partial(_copy_into, stack.column, stack.data))
            elif key not in self.grads:
                continue
            self.changed += stack.column
            if key in self.grads:
                grad = self.grads[key]
                rows = [None] * len(stack.column) if grad is None else unstacker.rows_of(grad, True)
                effects.append(partial(_set_each, "grad", stack.column, rows))
        for container in self.containers:
            if _is_unchanged(container):
                continue
            self.changed += container.column
            if type(container.stand_in) is CellType:
                held = unstacker.column(objects.get(container.stand_in, None))
                effects.append(partial(_set_each, "cell_contents", container.column, held))
            else:
                contents = [type(container.stand_in)() for _ in container.column]
                unstacker.fill(contents, container.stand_in)
                effects.append(partial(_refill, container.column, contents))
        return effects

    def mind_unused(self, outputs: Iterable[Tensor], size: int, first_node: int) -> None:
        """Have a backward pass skip the tensors that an item's own outputs owe nothing to."""
        with native.without_modes():
            reached = reach.examples_at(outputs, size, first_node)
        for node in (stack.nodes[0] for stack in self.stacks.values()):
            if node is not None and reached[node].bit_count() < size:
                reach.drop_unreached(node, reached[node])


def share_changes(runs: Sequence[Members]) -> bool:
    """Whether something has been changed that several items have, so that their order matters."""
    changed = [x for members in runs for x in members.changed]
    if not changed:
        return False
    columns = [each.column for members in runs for each in members.containers]
    counts = Counter(map(id, chain(*columns, *(members.shared for members in runs))))
    if any(counts[id(x)] > 1 for x in changed):
        return True
    storages = {native.storage_id(x) for x in changed if isinstance(x, Tensor)}
    tensors = (x for members in runs for x in members.tensors()) if storages else ()
    return buffers.overlap(x for x in tensors if native.storage_id(x) in storages)


def _node_of(tensor: Tensor) -> Any:
    with native.without_modes():
        return native.plain(tensor).grad_fn


def _is_parameter(tensor: Tensor) -> bool:
    return tensor.is_leaf and tensor.requires_grad


def _rows(data: Tensor) -> list[Tensor]:
    return [row.clone() for row in data.detach().unbind()]


def _set_each(name: str, column: Column, values: Column) -> None:
    for tensor, value in zip(column, values):
        setattr(tensor, name, value)


def _copy_into(column: Column, data: Tensor) -> None:
    # A write with grad mode on has become a part of the tensor's history.
    is_recorded = data.requires_grad and not _is_parameter(column[0])
    with torch.set_grad_enabled(is_recorded):
        if is_recorded or native.is_wrapped(data):
            for tensor, row in zip(column, data.unbind()):
                tensor.copy_(row)
        else:
            lists.copy_each(column, data.unbind())


def _is_unchanged(container: Container) -> bool:
    now, before = container.stand_in, container.before
    if type(now) is CellType:
        return objects.get(now, None) is before
    if len(now) != len(before) or not all(map(is_, now, before)):
        return False
    return not isinstance(now, dict) or all(map(is_, now.values(), before.values()))


def _refill(column: Column, contents: Column) -> None:
    for container, content in zip(column, contents):
        container.clear()
        container.extend(content) if isinstance(container, list) else container.update(content)
