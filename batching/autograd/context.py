"""The `ctx` that an autograd.Function gets inside a map, in place of a node of the graph."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.function import FunctionCtx

from batching.core import levels
from batching.core.internals import autograd, modes, native
from batching.rules.arguments import tensors_of


class FunctionContext(FunctionCtx):
    """The methods of its base class leave what they are given in these attributes."""

    to_save: tuple[Any, ...] = ()
    saved_for_forward: tuple[Any, ...] = ()
    dirty_tensors: tuple[Tensor, ...] = ()
    non_differentiable: tuple[Tensor, ...] = ()
    materialize_grads = True
    needs_input_grad: tuple[bool, ...] = ()
    saved_tensors: tuple[Any, ...] = ()
    # The attributes that were Python numbers with a value for each example, and are now tensors.
    batching_numbers: tuple[str, ...] = ()

    def maybe_clear_saved_tensors(self) -> None:
        """The real node holds them, and clears them itself."""

    def __getattr__(self, name: str) -> Any:
        if autograd.is_node_attribute(name) and not name.startswith("__"):
            cause = f"an autograd.Function uses ctx.{name}, which belongs to one example's graph"
            levels.refuse(cause, "Move that Function into batching.per_example.")
        raise AttributeError(f"The ctx of this autograd.Function has no attribute {name!r}.")


class _Place(NamedTuple):
    """Where a tensor stood in a context: its index among those that are kept."""

    number: int


class Stored:
    """A context without its tensors, which the node keeps for it."""

    def __init__(self, ctx: FunctionContext, keep: Callable[[Tensor, bool], int]) -> None:
        """`keep` takes a tensor and whether autograd checks its version, and numbers it."""

        def saved(tensor: object) -> object:
            return _Place(keep(tensor, True)) if isinstance(tensor, Tensor) else tensor

        def attribute(tensor: Tensor) -> Tensor | _Place:
            is_constant = not (native.is_wrapped(tensor) or tensor.requires_grad)
            return tensor if is_constant else _Place(keep(tensor, False))

        self.for_backward = [saved(x) for x in ctx.to_save]
        self.for_forward = [saved(x) for x in ctx.saved_for_forward if autograd.in_forward_mode()]
        attributes = {name: x for name, x in vars(ctx).items() if name not in _TENSOR_LISTS}
        self.with_tensors = {
            name: modes.substitute(attribute, value)
            for name, value in attributes.items()
            if next(tensors_of([_values(value)]), None) is not None
        }
        self.others = {name: x for name, x in attributes.items() if name not in self.with_tensors}
        self.materialises = ctx.materialize_grads

    def restored(self, kept: Sequence[Tensor], *, forward_mode: bool = False) -> FunctionContext:
        ctx = FunctionContext()
        vars(ctx).update(self.others, **_filled(self.with_tensors, kept))
        ctx.saved_tensors = tuple(
            _filled(self.for_forward if forward_mode else self.for_backward, kept)
        )
        return ctx


_TENSOR_LISTS = {"to_save", "saved_for_forward", "dirty_tensors", "non_differentiable"}


def _values(value: object) -> object:
    if type(value) is dict:
        return [_values(inner) for inner in value.values()]
    return [_values(inner) for inner in value] if isinstance(value, (list, tuple)) else value


def _filled(value: Any, kept: Sequence[Tensor]) -> Any:
    kind = type(value)
    if kind is _Place:
        return kept[value.number]
    if kind is dict:
        return {key: _filled(inner, kept) for key, inner in value.items()}
    if kind is list or kind is tuple:
        return kind(_filled(inner, kept) for inner in value)
    if isinstance(value, tuple) and any(type(inner) is _Place for inner in value):
        items = [_filled(inner, kept) for inner in value]
        return kind._make(items) if hasattr(kind, "_make") else kind(items)
    return value
