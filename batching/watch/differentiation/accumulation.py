"""`.backward()` inside a map, and the `.grad` attributes that it fills.

Where the function never looks at them, only their sum over the examples matters, and one ordinary
backward pass below the map gives it. Otherwise the run needs a grad level: see own_grads.py.
"""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from batching.core import levels, questions
from batching.core.annotations import Args, Kwargs, TorchFunction
from batching.core.internals import autograd, modes, native, patches
from batching.core.levels import Level, state
from batching.core.needs import Need
from batching.rules.arguments import tensors_of
from batching.watch.differentiation.ledger import ledger_of, refuse
from batching.watch.differentiation.own_grads import leaves_of, own_grads_of

_GET_GRAD = Tensor.grad.__get__  # type: ignore[union-attr]
_SET_GRAD = Tensor.grad.__set__  # type: ignore[union-attr]
_SIGNATURE = inspect.signature(torch.autograd.backward)


def _is_watched() -> bool:
    if state.top is None or not autograd.transforms_are_active():
        return False
    return modes.count() > 0 and has_torch_function((None,))


def _to_the_modes(*args: object, **kwargs: object) -> Any:
    """`torch.autograd.backward` would refuse to run under a transform before it asks a mode."""
    options = _SIGNATURE.bind(*args, **kwargs).arguments
    return handle_torch_function(torch.autograd.backward, (), options.pop("tensors"), **options)


def _backward(level: Level, func: TorchFunction, args: Args, kwargs: Kwargs) -> None:
    outputs = list(tensors_of([args[0]]))
    given = kwargs.get("gradient", kwargs.get("grad_tensors"))
    listed = list(given) if isinstance(given, (list, tuple)) else [given] * len(outputs)
    inputs = kwargs.get("inputs")
    inputs = None if inputs is None else list(tensors_of([inputs]))
    ledger, create_graph = ledger_of(level), bool(kwargs.get("create_graph"))
    retain = kwargs.get("retain_graph")
    retain = create_graph if retain is None else retain
    # A part of the graph may be from before the call. One example may use that up, but not in a
    # run that is then given up.
    retain = retain or level.size == 1
    if level.run.reenter is not None:
        refuse(level, "the loss of a gradient function calls .backward() itself")
    if not outputs or len(listed) != len(outputs):
        refuse(level, ".backward() is given graph edges, or not one gradient for each tensor")
    if not all(map(native.needs_grad, outputs)):
        _without_graph(level)
    seeds = [_seed(output) if seed is None else seed for output, seed in zip(outputs, listed)]
    if (own := own_grads_of(level)) is not None and native.depth() == 2:
        return own.backward(outputs, seeds, inputs, retain, create_graph)
    if level.run.members and level.run.row_grads and level.run.row_grads.narrowing.has_parted:
        _need_grad_level(level)  # a sum cannot tell which items get no gradient
    stack = [levels.find(number) for number in range(1, native.depth() + 1)]
    if not all(each and each.run.scheduled and not each.run.suspended for each in stack):
        refuse(level, ".backward() is called within another transform")
    sizes = [each.size for each in stack if each is not None]
    with autograd.outside_transforms():
        ends, seeds = ([_for_all(x, sizes) for x in each] for each in (outputs, seeds))
        leaves = autograd.leaves(ends) if inputs is None else list(map(native.plain, inputs))
        if not all(leaf.is_leaf for leaf in leaves):
            refuse(level, ".backward() is asked for the gradient of a tensor that is no leaf")
        ledger.check_hooks(leaves)
        if not ledger.looked_at.isdisjoint(map(id, leaves)):
            _need_grad_level(level)
        grads = torch.autograd.grad(ends, leaves, seeds, retain, create_graph, allow_unused=True)
    ledger.add(leaves, grads)


def _without_graph(level: Level) -> NoReturn:
    # A mapped tensor that is made with `requires_grad=True` starts a graph only at a grad level.
    if own_grads_of(level) is None:
        _need_grad_level(level)
    raise RuntimeError(
        f"{level.options.name}: .backward() is called on a tensor that does not require grad. "
        f"Compute it from a tensor that does, with grad mode on."
    )


def _seed(output: Tensor) -> Tensor:
    if output.numel() != 1 or not output.is_floating_point():
        raise RuntimeError(
            f".backward() is called on a tensor of shape {list(output.shape)} and dtype "
            f"{output.dtype}, with no gradient. Reduce it to a real scalar, or pass a gradient."
        )
    return torch.ones_like(output)


def _for_all(tensor: Tensor, sizes: list[int]) -> Tensor:
    """The plain tensor with a leading dim for each level, whether that level maps it or not."""
    with torch.enable_grad():
        data, numbers = questions.by_level(tensor)
        data = data[tuple(slice(None) if n + 1 in numbers else None for n in range(len(sizes)))]
        return data.expand(*sizes, *data.shape[len(sizes) :])


def _need_grad_level(level: Level) -> NoReturn:
    cause = "the function works with each example's own .grad"
    levels.retry(cause, "Use torch.autograd.grad.", Need.GRAD_LEVEL, level=level)


def _access_grad(level: Level, func: TorchFunction, args: Args, kwargs: Kwargs) -> Tensor | None:
    if native.level_of(args[0]) > level.number + (Need.GRAD_LEVEL in level.run.needs):
        return NotImplemented
    ledger = ledger_of(level)
    if (own := own_grads_of(level)) is not None:
        if func == _GET_GRAD:
            return own.get(args[0])
        own.set(*args)
        return None
    if leaves_of(level, args[0]):
        _need_grad_level(level)
    plain = native.plain(args[0])
    # A run that is given up must not have cleared a gradient.
    if id(plain) in ledger.filled or func == _SET_GRAD or (ledger.filled and plain is not args[0]):
        _need_grad_level(level)
    grad: Tensor | None = func(*args)
    ledger.looked_at.update(id(x) for x in (plain, grad) if x is not None)
    return grad


def _zero(level: Level, func: TorchFunction, args: Args, kwargs: Kwargs) -> Tensor | None:
    if not level.run.when_done:
        return NotImplemented
    own = own_grads_of(level)
    if own is None and id(args[0]) in ledger_of(level).looked_at:
        _need_grad_level(level)
    return NotImplemented if own is None else own.zero(args[0])


SPECIAL: dict[object, Callable[[Level, TorchFunction, Args, Kwargs], object]] = {
    **dict.fromkeys((Tensor.backward, torch.autograd.backward), _backward),
    **dict.fromkeys((_GET_GRAD, _SET_GRAD), _access_grad),
    Tensor.zero_: _zero,
}

patches.divert_backward(_to_the_modes, _is_watched)
