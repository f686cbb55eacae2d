"""Dropout, on its own and inside other kernels."""

from typing import Any

import torch
from torch import Tensor

from batching.core import levels
from batching.core.internals import dispatcher, native
from batching.core.internals.dispatcher import Op
from batching.core.levels import Level
from batching.rules import arguments
from batching.rules.arguments import batch_first
from batching.rules.generic import fallback
from batching.rules.operators import random
from batching.rules.operators.annotations import Dims, Results
from batching.rules.registry import Info, decomposition, kernel

NATIVE_DROPOUT = torch.ops.aten.native_dropout.default


def drops(x: Tensor, p: float, train: bool) -> bool:
    is_dense = x.layout == torch.strided and not x.is_nested
    return train and 0 < p < 1 and is_dense and x.is_floating_point() and x.numel() > 0


@decomposition("dropout", when=drops, front=True)
def dropout(x: Tensor, p: float, train: bool) -> Tensor:
    """One kernel on every device. PyTorch's definition takes three, except on a GPU."""
    output = of_mapped_input(x, p)
    return NATIVE_DROPOUT(x, p, True)[0] if output is NotImplemented else output


def of_mapped_input(x: Tensor, p: float) -> Tensor:
    """The short way for a model's usual call."""
    level = only_level()
    if level is None or not draws_freely(level):
        return NotImplemented
    data, dim = native.detach(x, level.number)
    if dim is None:
        return NotImplemented
    random.note(level, None, data.device)
    with native.innermost_lifted():
        output = torch.native_dropout(batch_first(data, dim, level.size), p, True)[0]
    random.conclude(level, has_drawn=data.is_cpu and data.numel() > 0)
    return native.attach(output, 0, level.number)


def only_level() -> Level | None:
    """Our level, if no other transform is open and none is handling an operator."""
    level = levels.state.top
    if level is None or not (level.vectorised and level.number == native.depth() == 1):
        return None
    return None if dispatcher.inside_kernel() else level


def draws_freely(level: Level) -> bool:
    """Whether one plain call on all examples makes the draws that the level asks for."""
    return level.options.randomness == "different" and not random.is_taped(level)


@kernel("dropout")
def dropout_in_loop(op: Op, keys: torch.DispatchKeySet, x: Tensor, p: float, train: bool) -> Tensor:
    """A loop can replay a vectorised run's mask only if it draws it with the same operator."""
    if random.is_taped(random.open_loop()) and drops(x, p, train):
        return NATIVE_DROPOUT(x, p, True)[0]
    return NotImplemented


@kernel(NATIVE_DROPOUT)
def native_dropout(
    op: Op, keys: torch.DispatchKeySet, x: Tensor, p: float, train: bool | None
) -> tuple[Tensor, Tensor]:
    if not random.concerns_us():
        return NotImplemented
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    if (loop := random.open_loop()) is not None:
        return _settled(loop, x, p, *random.draw_in_loop(loop, op, (x, p, True), {}))
    if random.is_suspended(level := levels.current()):
        return dispatcher.skip_mode(op, keys, x, p, train)
    random.announce(level, op, (x,), {})
    return arguments.run_rule(_for_all, op, (x, p), {})


def _for_all(info: Info, in_dims: Dims, x: Tensor, p: float) -> Results:
    if info.randomness == "different":
        x = batch_first(x, in_dims[0], info.batch_size)
        return _settled(info.level, x, p, *info.op(x, p, True)), 0
    if in_dims[0] is None:
        return info.op(x, p, True), (None, None)
    x = batch_first(x, in_dims[0], info.batch_size)
    keep = info.op(x.new_zeros(x.shape[1:]), p, True)[1]
    return (masked(x, keep, p), keep), (0, None)


def _settled(
    level: Level | None, x: Tensor, p: float, output: Tensor, fresh: Tensor
) -> tuple[Tensor, Tensor]:
    """The tape holds the mask and not the output, so that a replayed draw has a gradient."""
    keep = random.settle(level, NATIVE_DROPOUT, fresh)
    return output if keep is fresh else masked(x, keep, p), keep


def masked(x: Tensor, keep: Tensor, p: float) -> Tensor:
    return x * keep * (0.0 if p == 1 else 1 / (1 - p))


def draws_inside(op: Op, args: tuple[object, ...]) -> bool:
    """Whether this call of a fused kernel draws a mask."""
    given: dict[str, Any] = {x.name: arg for x, arg in zip(dispatcher.schema(op).arguments, args)}
    rate = given.get("dropout_p", given.get("dropout", 1))
    return rate > 0 and given.get("train", True) and given.get("num_layers") != 1


# Kernels that draw a mask without calling another operator, and cannot take all examples at once.
_FUSED = ["_fused_dropout", "_cudnn_rnn", "miopen_rnn", "_lstm_mps", "_triton_scaled_dot_attention"]
_FUSED += [f"_{name}_attention_forward" for name in ("flash", "efficient", "cudnn")]
_FUSED += ["_scaled_dot_product_fused_attention_overrideable"]
_FUSED += ["_scaled_dot_product_flash_attention.quantized"]


@kernel(_FUSED)
def fused(op: Op, keys: torch.DispatchKeySet, *args: object, **kwargs: object) -> object:
    """Each example makes its own call, under its level's `randomness`."""
    draws = draws_inside(op, args)
    if draws and (loop := random.open_loop()) is not None:
        return random.draw_in_loop(loop, op, args, kwargs)
    if not dispatcher.at_vmap_level() or random.is_suspended(levels.current()):
        return NotImplemented
    if draws:
        return fallback.run(op, args, kwargs, f"{op.name()} draws its own dropout mask")
    if any(map(arguments.is_mapped, arguments.tensors_of((*args, *kwargs.values())))):
        return fallback.run(op, args, kwargs)
    return NotImplemented
