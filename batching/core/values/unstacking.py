"""From an object with mapped tensors, such as a module, to an ordinary one for each example."""

import enum
import functools
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from batching.core.errors import describe
from batching.core.internals import autograd, native, nodes
from batching.core.outside.records import Inseparable
from batching.core.values import buffers, stacking
from batching.core.values.stacking import Column

_CONSTANTS: tuple[type, ...] = (float, complex, type, enum.Enum, types.ModuleType, frozenset)
_CONSTANTS += (torch.layout, torch.memory_format, types.CodeType)
# What a built-in function may be bound to without having state.
_OWNERS = type, types.ModuleType, type(None)


class Unstacker:
    """For the values of one run, once its level has closed."""

    def __init__(
        self,
        number: int,
        size: int,
        is_outside: Callable[[object], bool],
        grad_of: Callable[[Tensor], Tensor | None],
        numbers_of: Callable[[object], Column | None],
    ) -> None:
        self.number = number
        self.size = size
        self.is_outside = is_outside
        self.grad_of = grad_of
        self.numbers_of = numbers_of
        # By its id, each object that has been met and its column.
        self.met: dict[int, tuple[Any, Column]] = {}
        self.copied: list[Tensor] = []
        # Those among them whose copies are new leaves that require grad.
        self.leaves: list[Tensor] = []

    def check_apart(self) -> None:
        if buffers.overlap(self.copied):
            raise Inseparable("two tensors that share their memory")

    def is_cut_off(self, outputs: Iterable[Tensor]) -> bool:
        """Whether a backward pass from one of these would reach a leaf, and miss its copies."""
        storages = set(map(native.storage_id, self.leaves))
        kept = (x for x in self.copied if native.storage_id(x) not in storages)
        layers = (x for output in (*outputs, *kept) for x in native.layers(output))
        return any(
            not storages.isdisjoint(map(native.storage_id, autograd.leaves([x])))
            and not _is_freed(x)
            for x in layers
        )

    def column(self, value: Any) -> Column:
        kind = type(value)
        if kind in stacking.ATOMS or issubclass(kind, _CONSTANTS):
            return [value] * self.size
        if (numbers := self.numbers_of(value)) is not None:
            return numbers
        if id(value) in self.met:
            return self.met[id(value)][1]
        if isinstance(value, Tensor):
            return self._tensor(value)
        if self.is_outside(value):
            return [value] * self.size
        if stacking.is_tuple(kind):
            return [tuple.__new__(kind, row) for row in self._rows(value)]
        if kind in (*stacking.DICTS, list, set):
            column = self._remember(value, [stacking.blank(value) for _ in range(self.size)])
            self.fill(column, value)
        elif stacking.is_made_of_attributes(kind):
            column = self._remember(value, [stacking.blank(value) for _ in range(self.size)])
            self.fill(list(map(vars, column)), vars(value))
        else:
            column = self._remember(value, self._callable(value))
        return column

    def fill(self, column: Column, container: Any) -> None:
        """Put into empty containers what this one holds for each example."""
        if not container:
            return
        if isinstance(container, dict):
            for own, *row in zip(column, self._rows(container), self._rows(container.values())):
                own.update(zip(*row))
        else:
            for own, items in zip(column, self._rows(container)):
                own.extend(items) if isinstance(own, list) else own.update(items)

    def _rows(self, values: Any) -> Column:
        return list(zip(*map(self.column, values))) if values else [()] * self.size

    def _remember(self, value: Any, column: Column) -> Column:
        self.met[id(value)] = value, column
        return column

    def _callable(self, value: Any) -> Column:
        kind = type(value)
        if kind is weakref.ref:
            return [value if x is None else weakref.ref(x) for x in self.column(value())]
        if kind is types.MethodType:
            return [kind(value.__func__, x) for x in self.column(value.__self__)]
        if kind is functools.partial:
            parts = self._rows((value.func, value.args, value.keywords))
            return [kind(func, *args, **keywords) for func, args, keywords in parts]
        if kind is types.BuiltinFunctionType and isinstance(value.__self__, _OWNERS):
            return [value] * self.size
        if kind is types.FunctionType:
            self._remember(value, [value] * self.size)
            held = [cell.cell_contents for cell in value.__closure__ or ()]
            held += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
            if all(own is x for x in held for own in self.column(x)):
                return [value] * self.size
        raise Inseparable(describe(value))

    def _tensor(self, tensor: Tensor) -> Column:
        if not native.is_wrapped(tensor) and self.is_outside(tensor):
            return [tensor] * self.size
        if tensor.layout != torch.strided or tensor.is_nested:
            raise Inseparable("a tensor that is not dense")
        self.copied.append(tensor)
        is_parameter = isinstance(tensor, nn.Parameter)
        is_leaf = is_parameter or all(x.grad_fn is None for x in native.layers(tensor))
        rows = self.rows_of(tensor, detached=is_leaf)
        if is_leaf and native.needs_grad(tensor):
            self.leaves.append(tensor)
        if is_parameter:
            rows = [nn.Parameter(row, native.needs_grad(tensor)) for row in rows]
        elif is_leaf and native.needs_grad(tensor):
            rows = [row.requires_grad_() for row in rows]
        if type(tensor) not in (Tensor, nn.Parameter):
            raise Inseparable(f"a tensor of the class {type(tensor).__name__}")
        self._remember(tensor, rows)
        self.fill(list(map(vars, rows)), vars(tensor))
        if is_leaf and (grad := self.grad_of(tensor)) is not None:
            for row, own in zip(rows, self.rows_of(grad, detached=True)):
                row.grad = own
        return rows

    def rows_of(self, tensor: Tensor, detached: bool) -> list[Tensor]:
        """Each example's value, in memory of its own, so that saving one saves no other."""
        while (alive := native.drop_dead_wrapper(tensor)) is not tensor:
            tensor = alive
        data, dim = native.detach(tensor, self.number)
        data = data.detach() if detached else data
        return [row.clone() for row in ([data] * self.size if dim is None else data.unbind(dim))]


def _is_freed(tensor: Tensor) -> bool:
    """Whether a backward pass from it would raise, as from a loss that has had one."""
    try:
        for node in autograd.nodes([tensor]):
            nodes.saved_by(node)
    except RuntimeError:
        return True
    return False
