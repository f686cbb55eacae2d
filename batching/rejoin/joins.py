"""The leaves of the interpreter's join: tensors and numbers, put together from groups' rows."""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from batching.core.internals import autograd, native
from batching.python.values import TENSORS, Number, type_of
from batching.rejoin.context import LIGHT, Context
from batching.rejoin.groups import moves
from batching.rejoin.groups.rows import Rows
from batching.rejoin.groups.union import Union
from batching.rejoin.numbers.storage import DTYPES, home_of, number_of, values_of


class Parts(NamedTuple):
    """What a joined tensor with a history stands for."""

    union: Union
    values: Sequence[Tensor]
    place: Hashable


class Joins:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.parts = WeakIdKeyDictionary()
        # The constants that stand for equal ones too, with the place.
        self.equals = WeakIdKeyDictionary()
        # By id, all the other results of a join.
        self.copies = weakref.WeakValueDictionary[int, Tensor]()
        # The places at which histories have been joined, and whether only some parts had one.
        self.places: set[Hashable] = set()
        self.has_mixed_grad = False

    def form_of(self, tensor: Tensor, place: Hashable) -> Hashable:
        """A copy could not pass for a parameter, or for a tensor with attributes."""
        hints = self.context.hints
        if type(tensor) is not Tensor or vars(tensor) or place in hints.apart:
            return id(tensor)
        if tensor.layout is not torch.strided or tensor.is_nested:
            return id(tensor)
        # Each row would get a copy of it.
        if native.level_of(tensor) == -1 and tensor.numel() > LIGHT and self._is_outside(tensor):
            return id(tensor)
        is_inference = torch.is_inference_mode_enabled()
        if is_inference != native.plain(tensor).is_inference():
            return id(tensor)
        needs_grad = (hints.minds_grad or place in hints.apart_under_grad) and native.needs_grad(
            tensor
        )
        if needs_grad and place in hints.apart_under_grad:
            return id(tensor)
        # A tangent of zero is not the same as none, once an infinite derivative meets it.
        tangents = autograd.in_forward_mode() and autograd.has_tangent(tensor)
        order = moves.order_of(tensor)
        return tensor.shape, tensor.dtype, tensor.device, needs_grad, tangents, order

    def _is_outside(self, tensor: Tensor) -> bool:
        return native.storage_id(tensor) not in self.context.level.run.made

    def leaf(self, union: Union, values: Sequence[Any], place: Hashable) -> Any:
        self.context.tally.leaves += len(values)
        if type(values[0]) not in TENSORS:
            return self._number(union, values)
        joined = union.tensor(values, place)
        self.context.note_moved(joined)
        if joined is values[0]:
            self.equals[joined] = place
        else:
            self.copies[id(joined)] = joined
        if native.depth() > 1 or native.plain(joined).requires_grad:
            flags = set(map(native.needs_grad, values))
            self.has_mixed_grad |= len(flags) > 1
            if True in flags and not any(joined is x for x in values):
                self.parts[joined] = Parts(union, values, place)
                self.places.add(place)
        return joined

    def _number(self, union: Union, values: Sequence[Any]) -> object:
        if Number not in map(type, values) and len(set(map(repr, values))) == 1:
            return values[0]
        context, rows = self.context, union.rows
        with native.without_transforms():
            # A value that was made for a common ancestor has a place for every row.
            covers = [
                type(x) is not Number or rows.is_within(home_of(context, x, part))
                for x, part in zip(values, union.parts)
            ]
            base = values[covers.index(True)] if True in covers else type_of(values[0])(0)
            if union.choice is not None and all(covers):
                mask, holds = union.choice
                first, second = (self._spread(x, rows) for x in (values if holds else values[::-1]))
                return number_of(context, torch.where(mask, first, second))
            data = self._spread(base, rows).expand(rows.size).clone()
            for n, (value, part) in enumerate(zip(values, union.parts)):
                if type(value) is Number and value is not base:
                    data.index_copy_(0, union.index(n), values_of(context, value, part))
                elif value is not base:
                    data.index_fill_(0, union.index(n), value)
        return number_of(context, data)

    def _spread(self, value: Any, rows: Rows) -> Tensor:
        if type(value) is Number:
            return values_of(self.context, value, rows)
        return torch.scalar_tensor(value, dtype=DTYPES[type(value)], device="cpu")

    # A gradient with respect to a joined tensor is, for each row, that with respect to its part.

    def originals(self, tensor: Tensor) -> list[Tensor]:
        found, pending = {}, [tensor]
        while pending:
            if id(each := pending.pop()) not in found:
                found[id(each)] = each
                if (parts := self.parts.get(each)) is not None:
                    if not all(map(native.needs_grad, parts.values)):
                        self.context.keep_apart({parts.place}, only_under_grad=True)
                    pending += parts.values
        return [x for x in found.values() if x not in self.parts]

    def gradient(self, tensor: Tensor, grads: dict[int, Tensor | None]) -> Tensor | None:
        """From those of its originals, by id. Call it without modes."""
        if id(tensor) not in grads:
            context, (union, values, _) = self.context, self.parts[tensor]
            found = [(n, self.gradient(value, grads)) for n, value in enumerate(values)]
            pieces = {n: context.cut(x, union.parts[n]) for n, x in found if x is not None}
            join = moves.Join(context.number, union.rows.size, [union.index(n) for n in pieces])
            grads[id(tensor)] = join(*pieces.values()) if pieces else None
        return grads[id(tensor)]
