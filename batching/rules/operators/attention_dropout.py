"""Attention with dropout. It stays fused where `randomness` lets each row draw its own mask."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from batching.core import draws, levels
from batching.core.draws import Draws
from batching.core.internals import native
from batching.core.internals.dispatcher import Op
from batching.rules import arguments
from batching.rules.operators import dropout, random
from batching.rules.operators.attention import ATTENTION, attention, step_by_step, weigh, weights_of
from batching.rules.registry import decomposition, kernel


@kernel(ATTENTION)
def on_tape(op: Op, keys: torch.DispatchKeySet, *args: Any, **options: Any) -> Tensor:
    """Attention with the mask that a run without a tape draws, in a way that a tape can replay."""
    query, key, value, mask, p, causal = args
    if p <= 0 or not (taped := _taped()):
        return NotImplemented
    if _draws_as_dropout_does(query):
        return step_by_step(*args, **options)
    even = None if mask is None else _filled(mask, mask.dtype == torch.bool)
    scoreless = _filled(query, 0), _filled(key, 0)
    with _paused(taped):
        keep = _kept(lambda values: op(*scoreless, values, even, p, causal, **options), value)
    # With these certainties the draw changes nothing, but it goes on the tape.
    rewind = _rewinder(query.device)
    keep = torch.bernoulli(keep.float()).bool()
    rewind()
    weights = weights_of(query, key, value, mask, causal, **options)
    return weigh(dropout.masked(weights, keep, p), value, **options)


@decomposition(ATTENTION, when=lambda q, k, v, mask, p, *_, **__: p > 0, front=True)
def with_dropout(query: Tensor, *rest: Any, **options: Any) -> Tensor:
    numbers = native.open_vmaps()
    if not numbers or random.open_loop() is not None:
        return NotImplemented
    maps = map(levels.find, numbers)
    if any(level is None or level.options.randomness != "different" for level in maps):
        return step_by_step(query, *rest, **options)
    if native.innermost_is_vmap():
        return _in_one_call(query, *rest, **options)
    # Where no kernel fits, PyTorch draws into the weights, which fails if they are shared.
    is_shared = any(native.mapped_size(query, number) is None for number in numbers)
    if is_shared or _draws_as_dropout_does(query):
        return step_by_step(query, *rest, **options)
    return NotImplemented


def _in_one_call(*args: object, **options: object) -> Tensor:
    level = levels.current()
    random.announce(level, ATTENTION, args, {})
    output: Tensor = arguments.run_rule(attention, ATTENTION, args, options)
    random.conclude(level)
    return output


def _draws_as_dropout_does(query: Tensor) -> bool:
    """The CPU has no fused kernel with dropout, and calls the operator of that name."""
    return query.is_cpu


def _taped() -> list[Draws]:
    """The draws of the open levels that have a tape."""
    found, level = [], levels.state.top
    while level is not None:
        if level.draws is not None and random.is_taped(level) and level.number <= native.depth():
            found.append(level.draws)
        level = level.parent
    return found


@contextlib.contextmanager
def _paused(taped: list[Draws]) -> Iterator[None]:
    tapes = [each.tape for each in taped]
    try:
        for each in taped:
            each.tape = None
        yield
    finally:
        for each, tape in zip(taped, tapes):
            each.tape = tape


def _kept(attend: Callable[[Tensor], Tensor], value: Tensor) -> Tensor:
    """A fused kernel's mask. With columns of the identity for values, it returns those columns.

    The scores are all equal. Shapes and dtypes stay, and with them the choice of kernel.
    """
    length, width = value.shape[-2:]
    places = torch.arange(length, device=value.device)[:, None]
    offsets = places - torch.arange(width, device=value.device)
    rewind, columns = _rewinder(value.device), []
    for start in range(0, max(length, 1), max(width, 1)):
        rewind()
        columns.append(attend(_filled(value, 0).masked_fill(offsets == start, 1)) != 0)
    return torch.cat(columns, -1)[..., :length]


def _filled(tensor: Tensor, number: float) -> Tensor:
    """Unlike `full_like`, it requires grad if the tensor does."""
    return tensor.masked_fill(tensor.new_ones((), dtype=torch.bool), number)


def _rewinder(device: torch.device) -> Callable[[], None]:
    key, source = draws.source_of(None, device)
    return partial(draws.restore, {key: (source, draws.state_of(source))})
