"""One vectorised run of the loss: which tensors stand for parameters, and what a layer needs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from batching.core.internals import native
from batching.core.levels import Level
from batching.gradients.capture.taps import Slot, Taps
from batching.gradients.factors.sums import Region
from batching.gradients.factors.terms import Dense
from batching.rules.arguments import batch_first

_PLAIN = (Tensor, torch.nn.Parameter)


class ForwardPass:
    def __init__(self, level: Level, parameters: Sequence[Tensor]) -> None:
        self.level = level
        self.size = level.size
        self.parameters = parameters
        with outside():
            self.taps = Taps(parameters)
        # By the id of a parameter, or of a view of one that `views` keeps alive.
        self.slots = {id(parameter): Slot(n) for n, parameter in enumerate(parameters)}
        self.views: list[Tensor] = []
        self.copies: dict[int, Tensor] = {}

    def note_view(self, view: Any, source: Tensor) -> bool:
        """Let a view stand for part of its parameter. False if it is no such view."""
        number = self.slots[id(source)].number
        parameter = self.parameters[number]
        if id(view) in self.slots:
            return True
        if type(view) is not Tensor or view._base is not parameter or not view.numel():
            return False
        if not (parameter.is_contiguous() and view.requires_grad):
            return False
        offset = int(view.storage_offset() - parameter.storage_offset())
        self.slots[id(view)] = self._slot(number, Region(tuple(view.shape), view.stride(), offset))
        self.views.append(view)
        return True

    def upright(self, slot: Slot) -> tuple[Slot, bool]:
        """The slot of a matrix or of its transpose, whichever has contiguous rows, and which."""
        number, region = slot
        if region is None or region.strides[-2] >= region.strides[-1]:
            return slot, False
        shape, strides = ((*x[:-2], x[-1], x[-2]) for x in (region.shape, region.strides))
        return self._slot(number, Region(shape, strides, region.offset)), True

    def _slot(self, number: int, region: Region) -> Slot:
        parameter = self.parameters[number]
        return Slot(number, None if region == (parameter.shape, parameter.stride(), 0) else region)

    def mapped(self, tensor: Tensor) -> Tensor:
        """For a parameter, an expanded and mapped copy that gets each example's gradient."""
        slot = self.slots.get(id(tensor))
        if slot is None or type(tensor) not in _PLAIN or tensor.layout != torch.strided:
            return tensor
        if id(tensor) not in self.copies:
            with outside(), torch.enable_grad(), native.without_modes():
                copy = tensor.detach().expand(self.size, *tensor.shape)
                copy = self.taps.place(copy, [slot], lambda grad: [(slot, Dense(grad))])
            self.copies[id(tensor)] = self.attach(copy)
        return self.copies[id(tensor)]

    def are_shared(self, *tensors: Any) -> bool:
        """Whether these can be a layer's weights: real, dense and the same for every example."""
        return all(
            x is None
            or (
                type(x) in _PLAIN
                and x.is_floating_point()
                and x.layout == torch.strided
                and not native.is_wrapped(x)
            )
            for x in tensors
        )

    def weight(self, tensor: Any) -> tuple[Any, Slot | None]:
        """What a tapped layer computes with, and where its gradient belongs."""
        slot = self.slots.get(id(tensor))
        return tensor if slot is None else tensor.detach(), slot

    @contextmanager
    def physical(self, *tensors: Tensor) -> Iterator[list[Tensor]]:
        """Step out of the level, with a layer's inputs as plain tensors of all the examples."""
        parts = [native.detach(self.mapped(tensor), self.level.number) for tensor in tensors]
        with native.innermost_lifted():
            yield [batch_first(tensor, dim, self.size) for tensor, dim in parts]

    def attach(self, tensor: Tensor) -> Tensor:
        return native.attach(tensor, 0, self.level.number)


def outside() -> ExitStack:
    """A context in which no transform is open."""
    stack = ExitStack()
    while native.depth():
        stack.enter_context(native.innermost_lifted())
    return stack
