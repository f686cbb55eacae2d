"""chunk_size="auto": learns what an example needs, and picks a size for speed within memory."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batching.core.errors import add_note
from batching.core.internals import native
from batching.core.levels import state
from batching.core.options import Options
from batching.core.sizes import format_bytes
from batching.core.values import buffers, trees
from batching.core.values.inputs import Batch
from batching.core.values.selections import Selection, versions
from batching.schedule.chunking import memory
from batching.schedule.chunking.meter import Meter, Usage
from batching.schedule.plan import Plan, mark

Work = Callable[[Selection], None]

_SHARE_OF_FREE = 0.5
# Kernels have scratch memory that no meter sees.
_HEADROOM = 0.8
# Below this, asking the system what is free would cost more than the call.
_ALWAYS_FITS = 16 << 20
_CACHE = 8 << 20
# The time of an operator's dispatch, and of a chunk's own, as bytes that could be moved instead.
_OPERATOR = 60_000
_CHUNK = 600_000
_WORK_PER_OVERHEAD = 20


class Estimate:
    """What calls with one set of input shapes need."""

    def __init__(self, usage: Usage, kept_each: float, device: torch.device, advice: str) -> None:
        self.usage = usage
        self.kept_each = kept_each
        self.device = device
        self.advice = advice
        self.fastest = _fastest(usage) if device.type == "cpu" else math.inf
        self.fixed = max(peak.fixed for peak in usage.peaks)
        self.each = max(peak.each for peak in usage.peaks) + kept_each
        # The largest size not yet known to run out of memory.
        self.most = math.inf
        # The chunks that were measured, where the random draws depend on where chunks begin.
        self.first_sizes: list[int] = []

    def size(self, options: Options, examples: int) -> int:
        # A collective needs the whole batch, which is worth more than staying in the cache.
        count = max(1, examples // self.fastest) if options.axis_name is None else 1
        size = min(math.ceil(examples / count), self.most)
        limit, whole = options.max_memory, self.fixed + self.each * examples
        if limit is None and whole < _ALWAYS_FITS:
            return max(1, int(size))
        kept = self.kept_each * examples
        room: float = limit if isinstance(limit, int) else memory.free_for(self.device, whole)
        if kept > room:
            source = "max_memory is" if limit else f"the free memory on {self.device} is"
            raise OutputTooLarge(
                f"{options.name}: the output for {examples:,} examples needs {format_bytes(kept)} "
                f"however it is chunked, but {source} {format_bytes(room)}. {self.advice}"
            )
        room = (room - kept) * (_HEADROOM if limit else _SHARE_OF_FREE)
        fits = [(room - peak.fixed) / peak.each for peak in self.usage.peaks if peak.each > 0]
        return max(1, int(min(size, *fits, examples)))


class OutputTooLarge(torch.OutOfMemoryError):
    """Smaller chunks would not help."""


def _fastest(usage: Usage) -> float:
    """As many as stay in the cache, but enough that the fixed cost of a chunk does not show."""
    in_cache = _CACHE / max(1, *(peak.each for peak in usage.peaks))
    overhead = _CHUNK + usage.operators * _OPERATOR + usage.traffic.fixed
    return max(in_cache, _WORK_PER_OVERHEAD * overhead / max(1, usage.traffic.each))


def each(plan: Plan, batch: Batch, work: Work, can_rehearse: bool) -> None:
    key = _key(batch)
    estimate, done = plan.estimates.get(key), 0
    if estimate is None:
        estimate = _rehearse(plan, batch) if can_rehearse else None
        if estimate is None:
            estimate, done = _measure(plan.options, batch, work)
        if len(plan.estimates) > 256:
            plan.estimates.clear()
        plan.estimates[key] = estimate
    size = estimate.size(plan.options, batch.size)
    if estimate.device.type == "cpu":
        buffers.expect_scratch(estimate.fixed + (estimate.each - estimate.kept_each) * size)
    if size == batch.size and not done and not estimate.first_sizes:
        if _fits(plan.options, batch, work):
            return
        size = estimate.most = batch.size // 2
    for first in () if done else estimate.first_sizes:
        if done + first < batch.size:
            work(batch.part(done, first))
            done += first
    while done < batch.size:
        left = batch.size - done
        sizes = [size] * (left // size) + [left % size] * (left % size > 0)
        for chunk in batch.part(done, left).cut(sizes):
            if not _fits(plan.options, chunk, work):
                size = estimate.most = chunk.size // 2
                break
            done += chunk.size


def _fits(options: Options, chunk: Selection, work: Work) -> bool:
    """Work on a chunk. False if memory ran out, and smaller chunks are worth a try."""
    before = versions(chunk.leaves)
    try:
        work(chunk)
    except Exception as error:
        if isinstance(error, OutputTooLarge) or not memory.ran_out(error):
            raise
        if chunk.size == 1:
            add_note(error, f"{options.name}: example {chunk.start} does not fit in memory alone.")
            raise
        if versions(chunk.leaves) != before:
            add_note(
                error,
                f"{options.name}: an argument was changed in place before memory ran out, so the "
                f"chunk cannot run again in halves. Clone the argument first.",
            )
            raise
        return False
    return True


def _key(batch: Batch) -> Any:
    shapes: list[Any] = [batch.size.bit_length(), torch.is_grad_enabled(), *batch.kwargs]
    for leaf, dim in zip(
        (*batch.leaves, *batch.kwargs.values()), (*batch.dims, *[None] * len(batch.kwargs))
    ):
        if dim is None:
            tensors = trees.tensors_in(leaf)
            shapes += [mark(leaf), *(tensor.shape for tensor in tensors if not tensor.is_nested)]
        elif isinstance(leaf, tuple):
            shapes.append(max(example.numel() for example in leaf).bit_length())
        else:
            shape = list(leaf.shape)
            shape[dim] = -1
            shapes += (leaf.device, leaf.dtype, leaf.requires_grad, *shape)
    level = state.top
    while level is not None:
        shapes.append(level.size.bit_length())
        level = level.parent
    return tuple(shapes)


def _device(batch: Batch) -> torch.device:
    devices = [tensor.device for tensor in trees.tensors_in(list(batch.leaves))]
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


_REDUCE = 'Fold the examples with reduce="sum", "mean", "max" or "min", or pass fewer at a time.'
_NO_GRAD = " Its autograd graph counts too: torch.no_grad() would drop that."


def _rehearse(plan: Plan, batch: Batch) -> Estimate | None:
    from batching.schedule.rehearsal import rehearse

    found = rehearse(plan, batch)
    if found is None:
        return None
    output = found.output if plan.options.reduce is None else 0
    advice = _REDUCE + _NO_GRAD * (found.graph > 0)
    return Estimate(found.usage, output + found.graph, _device(batch), advice)


def _measure(options: Options, batch: Batch, work: Work) -> tuple[Estimate, int]:
    """Meter one example, then a few. Both chunks count towards the result."""
    device, sizes = _device(batch), [1]
    advice = _REDUCE if options.owner == "vmap" else "Pass fewer examples, or reduce them to norms."
    random_state = _random_state(device)
    with Meter(1) as meter:
        work(batch.part(0, 1))
    kept = meter.kept()
    estimate = Estimate(meter.usage(without_kept=True), kept / batch.size, device, advice)
    estimate.fastest = math.inf
    room = min(estimate.size(options, batch.size), batch.size - 1)
    if (size := next((prime for prime in (11, 5, 3, 2) if prime <= room), 0)) > 0:
        with Meter(size) as meter:
            fitted = _fits(options, batch.part(1, size), work)
        if fitted:
            sizes.append(size)
            kept_each = kept / batch.size + meter.kept() / size
            estimate = Estimate(meter.usage(without_kept=True), kept_each, device, advice)
        else:
            estimate.most = size // 2
    if options.randomness == "different" and not torch.equal(random_state, _random_state(device)):
        estimate.first_sizes = sizes
    return estimate, sum(sizes)


def _random_state(device: torch.device) -> Tensor:
    with native.without_transforms():
        if device.type == "cpu":
            return torch.get_rng_state()
        found: Tensor = torch.get_device_module(device).get_rng_state(device)
        return found
