"""One vectorised run of the loss: which tensors stand for parameters, and what a layer needs."""

import functools
from collections.abc import Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from types import NotImplementedType
from typing import TypeVar

import torch
from torch import Tensor

from batching.core.internals import dispatcher, graphs, native, tensors
from batching.core.levels import Level
from batching.core.needs import Need
from batching.gradients.capture import taps
from batching.gradients.capture.taps import Explain, Slot, Taps, Use
from batching.gradients.factors.sums import Region
from batching.gradients.factors.terms import Dense
from batching.rules.arguments import batch_first

Output = Tensor | NotImplementedType
Weight = TypeVar("Weight", bound=Tensor | None)

_PLAIN = (Tensor, torch.nn.Parameter)
_AS_IT_IS = nullcontext()


class ForwardPass:
    """Inside a branch, the level has only the examples that take it, and so has each tap there."""

    def __init__(
        self, level: Level, parameters: Sequence[Tensor], left_out: Sequence[Tensor]
    ) -> None:
        self.level = level
        self.parameters = parameters
        left_out = () if Need.WHOLE_GRAPH in level.run.needs else left_out
        level.run.omits_graph = bool(left_out)
        with outside(), native.without_modes():
            self.taps = Taps(parameters, level.size)
        # By the id of a parameter, or of a view of one that `views` keeps alive. A parameter that
        # is left out has no slot, and is detached so that autograd records nothing for its sake.
        self.slots: dict[int, Slot | None] = dict.fromkeys(map(id, left_out))
        self.slots.update(zip(map(id, parameters), _whole_slots(len(parameters))))
        self.views: list[Tensor] = []
        # By the ids of a parameter and of the level's rows, which the copy's tap keeps alive.
        self.copies: dict[tuple[int, int], Tensor] = {}
        self.casts: dict[tuple[int, torch.dtype], Tensor] = {}

    def note_view(self, view: object, source: Slot) -> bool:
        """Let a view stand for part of its parameter. False if it is no such view."""
        parameter = self.parameters[source.number]
        if id(view) in self.slots:
            return True
        if not (isinstance(view, Tensor) and _is_plain(view) and view.numel()):
            return False
        if graphs.base_of(view) is not parameter or torch.SymInt in map(type, view.shape):
            return False
        if not (parameter.is_contiguous() and view.requires_grad):
            return False
        offset = int(view.storage_offset() - parameter.storage_offset())
        region = Region(tuple(view.shape), view.stride(), offset)
        self.slots[id(view)] = self.slot_of(source.number, region)
        self.views.append(view)
        return True

    def upright(self, slot: Slot) -> tuple[Slot, bool]:
        """The slot of a matrix or of its transpose, whichever has contiguous rows, and which."""
        number, region = slot
        if region is None or region.strides[-2] >= region.strides[-1]:
            return slot, False
        shape, strides = ((*x[:-2], x[-1], x[-2]) for x in (region.shape, region.strides))
        return self.slot_of(number, Region(shape, strides, region.offset)), True

    def slot_of(self, number: int, region: Region) -> Slot:
        parameter = self.parameters[number]
        return Slot(number, None if region == (parameter.shape, parameter.stride(), 0) else region)

    def mapped(self, tensor: Tensor) -> Tensor:
        """For a parameter, an expanded and mapped copy that gets each example's gradient."""
        if id(tensor) not in self.slots:
            return tensor
        slot, key = self.slots[id(tensor)], (id(tensor), id(self.level.rows))
        if not _is_plain(tensor) or tensor.layout != torch.strided:
            return tensor
        if key not in self.copies:
            with outside(), native.without_modes():
                if slot is None:
                    return tensor.detach()
                copy = tensor.detach().expand(self.level.size, *tensor.shape)
                with _AS_IT_IS if torch.is_grad_enabled() else torch.enable_grad():
                    copy = self.tap(copy, [slot], lambda grad: [(slot, Dense(grad))])
            self.copies[key] = self.attach(copy)
        return self.copies[key]

    def cast(self, weight: Weight) -> Weight:
        """A weight as autocast would cast it, which it too does once for a parameter."""
        if weight is None or (dtype := _autocast_dtype(weight)) is None:
            return weight
        if id(weight) not in self.slots or native.saved_tensor_hooks(False):
            return weight.detach().to(dtype)  # type: ignore[return-value]
        if (key := (id(weight), dtype)) not in self.casts:
            self.casts[key] = weight.detach().to(dtype)
        return self.casts[key]  # type: ignore[return-value]

    def weight(self, tensor: Weight) -> tuple[Weight, Slot | None]:
        """What a tapped layer computes with, and where its gradient belongs."""
        if tensor is None or id(tensor) not in self.slots:
            return tensor, None
        return tensor.detach(), self.slots[id(tensor)]  # type: ignore[return-value]

    def physical(self, *tensors: Tensor) -> "_Physical":
        """Step out of the level, with a layer's inputs as plain tensors of all its examples."""
        number, size = self.level.number, self.level.size
        return _Physical([native.detach(self.mapped(x), number) for x in tensors], size)

    def tap(
        self,
        output: Tensor,
        slots: Iterable[Slot | None],
        explain: Explain,
        *saved: Tensor,
        kind: Hashable = None,
    ) -> Tensor:
        """Outside the level, put a tap on a layer's output. `explain` gets `saved` back."""
        use = self.use(*slots, kind=kind)
        return taps.place(output, self.taps.anchor, use, explain, saved) if use.numbers else output

    def use(self, *slots: Slot | None, kind: Hashable = None) -> Use:
        if native.saved_tensor_hooks(False):
            self.taps.spares_memory = True
        return Use(self.taps, [slot.number for slot in slots if slot], self.level.rows, kind)

    def attach(self, tensor: Tensor) -> Tensor:
        return native.attach(tensor, 0, self.level.number)


class _Physical(native.innermost_lifted):
    def __init__(self, parts: list[tuple[Tensor, int | None]], size: int) -> None:
        self.parts = parts
        self.size = size

    def __enter__(self) -> list[Tensor]:  # type: ignore[override]
        super().__enter__()
        try:
            return [batch_first(tensor, dim, self.size) for tensor, dim in self.parts]
        except BaseException:
            self.__exit__()
            raise


@functools.lru_cache(maxsize=8)
def _whole_slots(count: int) -> list[Slot]:
    return [Slot(number) for number in range(count)]


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN or tensors.is_fake(tensor)


def are_shared(*weights: Tensor | None) -> bool:
    """Whether these can be a layer's weights: real, dense and the same for every example."""
    for x in weights:
        if x is not None and not (
            (type(x) in _PLAIN or tensors.is_fake(x))
            and x.is_floating_point()
            and x.layout is torch.strided
            and not native.is_wrapped(x)
        ):
            return False
    return True


def autocast(x: Tensor) -> Tensor:
    """The input of a product as autocast would cast it, so that its tap holds no wider copy."""
    dtype = _autocast_dtype(x) if dispatcher.any_autocast() else None
    return x if dtype is None else x.to(dtype)


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    device = x.device.type
    if not (x.is_floating_point() and torch.amp.is_autocast_available(device)):
        return None
    is_cast = x.dtype != torch.float64 and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_cast else None


def outside() -> AbstractContextManager[object]:
    """A context in which no transform is open."""
    if native.depth() == 1:
        return native.innermost_lifted()
    stack = ExitStack()
    while native.depth():
        stack.enter_context(native.innermost_lifted())
    return stack
