"""Random draws: refused, shared or separate by `randomness`, and taped for a later run."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from batching.core import levels, seeding
from batching.core.annotations import Args, Kwargs
from batching.core.errors import DrawRefused, user_place
from batching.core.internals import dispatcher, native
from batching.core.internals.dispatcher import Op
from batching.core.levels import Level, state
from batching.rules import arguments, registry
from batching.rules.arguments import aligned, batch_first, is_mapped
from batching.rules.generic import fallback, twins
from batching.rules.operators.annotations import Dims, Result
from batching.rules.registry import Info, decomposition, kernel

aten = torch.ops.aten

_FACTORIES = ["rand", "randn", "randint", "randperm", "normal.float_float"]
_FILLS = ["cauchy_", "exponential_", "geometric_", "log_normal_", "normal_", "random_", "uniform_"]
_FILLS += ["bernoulli_.float"]
# These take no more than a shape and a dtype from their first argument.
_SHAPED = ["rand_like", "randn_like", "randint_like", "bernoulli.p", "normal_functional"]
_SHAPED += ["cauchy", "exponential", "geometric", "log_normal", "random", "uniform"]
_PARAMETRISED = ["bernoulli.default", "binomial", "multinomial", "poisson", "_standard_gamma"]
_PARAMETRISED += ["_sample_dirichlet", "normal.Tensor_Tensor", "normal.Tensor_float"]
_PARAMETRISED += ["normal.float_Tensor"]

_factories = set(registry.overloads(_FACTORIES))
_shaped = set(registry.overloads(_SHAPED + _FILLS))


def _family(op: Op) -> str:
    """The name that a draw has both in a plain call and under a level."""
    return dispatcher.base_name(op).removesuffix("_like").removesuffix("_functional").strip("_")


def announce(
    level: Level | None, op: Op, args: Sequence[object], kwargs: Mapping[str, Any]
) -> None:
    """Call before a draw: refuses it, or notes its generator. None is a level of torch.vmap."""
    if (native.innermost_randomness() if level is None else level.options.randomness) == "error":
        name = "torch.vmap" if level is None else level.options.name
        raise DrawRefused(
            f"{name}: {op.name()} draws random numbers at {user_place()}, but randomness is "
            f'"error". Pass randomness="different" for separate draws in each example, or "same" '
            f"to share them."
        )
    _note(level, args, kwargs)


def _note(level: Level | None, args: Sequence[object], kwargs: Mapping[str, Any]) -> None:
    values = (*args, *kwargs.values())
    generator = next((x for x in values if isinstance(x, torch.Generator)), None)
    device = kwargs.get("device") or next((x.device for x in arguments.tensors_of(args)), "cpu")
    note(level, generator, torch.device(device))


def note(level: Level | None, generator: torch.Generator | None, device: torch.device) -> None:
    """`announce` for a draw that the level allows."""
    if state.before_draw is not None:
        state.before_draw(generator, device)
    if level is not None and level.draws is not None and not level.draws.note(generator, device):
        levels.refuse(seeding.CAUSE, seeding.CURE, level=level)


def settle(level: Level | None, op: Op, fresh: Tensor) -> Tensor:
    """Call after a draw: its value, which is that of an earlier run if one is being replayed."""
    if level is None or level.draws is None:
        return fresh
    value = level.draws.settle(_family(op), fresh, level.rows, level.full_size)
    return fresh.copy_(value) if dispatcher.is_mutable(op) and value is not fresh else value


def conclude(level: Level | None, has_drawn: bool = False) -> None:
    """Call in place of `settle` after a draw that stays inside a kernel."""
    if level is not None and level.draws is not None and level.draws.seed_detector is not None:
        level.draws.seed_detector.after_draw(has_drawn)


def is_taped(level: Level | None) -> bool:
    """Whether the level records its draws, or replays them."""
    return level is not None and level.draws is not None and level.draws.tape is not None


def open_loop() -> Level | None:
    """The innermost loop of plain calls that has yet to see this draw."""
    level, depth = state.top, native.depth()
    while level is not None and (level.vectorised or level.run.drawing or level.number != depth):
        level = level.parent
    return level


def concerns_us() -> bool:
    return open_loop() is not None or dispatcher.at_vmap_level()


def is_suspended(level: Level | None) -> bool:
    """Whether `per_example` has stepped out of the level, so that the draw is one example's."""
    return level is not None and level.run.suspended


def draw_in_loop(loop: Level, op: Op, args: Sequence[object], kwargs: Mapping[str, Any]) -> Any:
    """The operator's results, as the plain call gives them."""
    announce(loop, op, args, kwargs)
    try:
        loop.run.drawing = True
        return op(*args, **kwargs)
    finally:
        loop.run.drawing = False


@kernel(_FACTORIES, _FILLS, _SHAPED, _PARAMETRISED)
def draw(op: Op, keys: torch.DispatchKeySet, *args: Any, **kwargs: object) -> Tensor:
    if (loop := open_loop()) is not None:
        return settle(loop, op, draw_in_loop(loop, op, args, kwargs))
    if not dispatcher.at_vmap_level():
        return NotImplemented
    info = arguments.info_for(op, args, native.depth())
    if is_suspended(info.level):
        return dispatcher.skip_mode(op, keys, *args, **kwargs)
    announce(info.level, op, args, kwargs)
    if info.randomness == "different":
        if dispatcher.is_mutable(op) and not is_mapped(args[0]):
            levels.refuse_write(args[0])
        return arguments.run_rule(_different, op, args, kwargs)
    mapped = [is_mapped(arg) for arg in args]
    if any(mapped[op in _shaped :]):
        return _same_for_parameters(op, args, kwargs)
    return arguments.run_rule(_same, op, args, kwargs)


def _different(info: Info, in_dims: Dims, *args: Any, **kwargs: Any) -> Result:
    op, size = info.op, info.batch_size
    values = list(args)
    if dispatcher.base_name(op) == "randperm" and size == 1:
        fresh = op(*args, **kwargs)[None]
    elif dispatcher.base_name(op) == "randperm":
        device, generator = kwargs.get("device"), kwargs.get("generator")
        keys = _wide_integers((size, args[0]), device, generator)
        fresh = keys.argsort(-1).to(kwargs.get("dtype") or torch.int64)
    elif op in _factories:
        slot = [argument.name for argument in dispatcher.schema(op).arguments].index("size")
        values[slot] = [size, *args[slot]]
        fresh = op(*values, **kwargs)
    elif dispatcher.base_name(op) == "multinomial" and args[0].ndim - (in_dims[0] is not None) in (
        1,
        2,
    ):
        weights = batch_first(args[0], in_dims[0], size)
        fresh = op(weights.flatten(0, -2), *args[1:], **kwargs).unflatten(0, weights.shape[:-1])
    else:
        slots = [n for n, arg in enumerate(args) if isinstance(arg, Tensor)]
        if op in _shaped and len(slots) > 1:
            return _below_bound(info, in_dims, *args, **kwargs)
        fronts = aligned([args[n] for n in slots], [in_dims[n] for n in slots], size)
        for n, front in zip(slots, fronts):
            values[n] = front
        fresh = op(*values, **kwargs)
    value = settle(info.level, op, fresh)
    return (args[0], in_dims[0]) if dispatcher.is_mutable(op) else (value, 0)


def _below_bound(info: Info, in_dims: Dims, like: Tensor, high: Tensor, **kwargs: Any) -> Result:
    like, high = aligned([like, high], in_dims, info.batch_size)
    generator = kwargs.get("generator")
    fresh = _wide_integers(like.shape, like.device, generator) % high.long()
    fresh = fresh.to(kwargs.get("dtype") or like.dtype)
    return settle(info.level, info.op, fresh), 0


def _wide_integers(shape: Any, device: Any, generator: torch.Generator | None) -> Tensor:
    """62 random bits each, with no float64 and no wide draw, which some devices lack."""
    high, low = torch.randint(2**31, (2, *shape), device=device, generator=generator)
    return high * 2**31 + low


def _same(info: Info, in_dims: Dims, *args: Any, **kwargs: object) -> Result:
    """One draw for all. At most the first argument is mapped, and only its shape matters."""
    if not args or not isinstance(in_dims[0], int):
        return info.op(*args, **kwargs), None
    one = args[0].new_empty(arguments.example_shape(args[0], in_dims[0]))
    value = info.op(one, *args[1:], **kwargs)
    if not dispatcher.is_mutable(info.op):
        return value, None
    args[0].movedim(in_dims[0], 0).copy_(value)
    return args[0], in_dims[0]


def _same_for_parameters(op: Op, args: Args, kwargs: Kwargs) -> Tensor:
    """Each example puts its own parameters to the same random numbers."""
    first = next(arguments.tensors_of(args))
    options: dict[str, Any] = {"dtype": first.dtype, "device": first.device}
    options["generator"] = kwargs.get("generator")
    if dispatcher.base_name(op) == "bernoulli":
        options["dtype"] = torch.promote_types(first.dtype, torch.float32)
        return (torch.rand(first.shape, **options) < first).to(first.dtype)
    if dispatcher.base_name(op) == "normal":
        shape = torch.broadcast_shapes(*(x.shape for x in arguments.tensors_of(args)))
        return (torch.randn(shape, **options) * args[1] + args[0]).detach()
    if dispatcher.base_name(op) == "multinomial" and (args[1] == 1 or not args[2]):
        generator = options.pop("generator")
        waits = torch.empty(first.shape, **options).exponential_(generator=generator)
        return (first / waits).topk(args[1]).indices
    return fallback.run(op, args, kwargs, f'{op.name()} has mapped parameters under "same"')


@kernel("bernoulli_.Tensor", "bernoulli.Tensor")
def bernoulli_into(
    op: Op,
    keys: torch.DispatchKeySet,
    x: Tensor,
    p: Tensor,
    *,
    generator: torch.Generator | None = None,
) -> Tensor:
    if not concerns_us():
        return NotImplemented
    value = torch.bernoulli(p.to(x.device).expand(x.shape), generator=generator)
    return x.copy_(value) if dispatcher.is_mutable(op) else value.to(x.dtype)


def _with_out() -> list[Op]:
    packets = {op.overloadpacket for op in registry.overloads(_FACTORIES + _PARAMETRISED)}
    found = (getattr(packet, name) for packet in packets for name in packet.overloads())
    return [op for op in found if registry.has_out(op)]


@kernel(_with_out())
def draw_into(
    op: Op, keys: torch.DispatchKeySet, *args: object, out: Tensor, **kwargs: object
) -> Tensor:
    if not concerns_us():
        return NotImplemented
    if not any(isinstance(arg, Tensor) for arg in args):
        kwargs = {**kwargs, "dtype": out.dtype, "device": out.device}
    value = (twins.functional(op) or op.overloadpacket)(*args, **kwargs)
    return (out if out.shape == value.shape else out.resize_(value.shape)).copy_(value)


@kernel("rrelu_with_noise", "rrelu_with_noise_")
def rrelu_with_noise(
    op: Op, keys: torch.DispatchKeySet, x: Tensor, noise: Tensor, *options: Any
) -> Tensor:
    if not concerns_us():
        return NotImplemented
    value, slopes = _rrelu(x, *options)
    if slopes is not None:
        noise.copy_(slopes)
    return (
        x.copy_(value)
        if dispatcher.is_mutable(op) and dispatcher.base_name(op).endswith("_")
        else value
    )


@decomposition("rrelu")
def rrelu(x: Tensor, *options: Any) -> Tensor:
    return _rrelu(x, *options)[0]


@decomposition("rrelu_", shared_writes=True)
def rrelu_(x: Tensor, *options: Any) -> Tensor:
    return x.copy_(_rrelu(x.clone(), *options)[0])


def _rrelu(
    x: Tensor, lower: float, upper: float, training: bool, generator: torch.Generator | None
) -> tuple[Tensor, Tensor | None]:
    if not training:
        return torch.nn.functional.leaky_relu(x, (lower + upper) / 2), None
    slopes = aten.uniform.default(x.detach(), lower, upper, generator=generator)
    slopes = slopes.masked_fill(x > 0, 1)
    return x * slopes, slopes
