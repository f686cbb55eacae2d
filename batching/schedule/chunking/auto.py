"""chunk_size="auto": learns what an example needs, and picks a size for speed within memory."""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch

from batching.core import devices, draws
from batching.core.errors import add_note
from batching.core.internals.generators import as_bytes
from batching.core.levels import state
from batching.core.options import Options
from batching.core.values import buffers, trees
from batching.core.values.inputs import Batch
from batching.core.values.selections import Selection, versions
from batching.schedule.chunking import memory
from batching.schedule.chunking.meter import Cost, Meter, Usage
from batching.schedule.plan import Plan, mark, tiny_key

Work = Callable[[Selection], None]

_SHARE_OF_FREE = 0.5
# Kernels have scratch memory that no meter sees.
_HEADROOM = 0.8
_CACHE = 8 << 20
_TINY = 1 << 20
# The time of an operator's dispatch, and of a chunk's own, as bytes that could be moved instead.
_OPERATOR = 60_000
_CHUNK = 3_000_000
_WORK_PER_OVERHEAD = 20


class Estimate:
    """What calls with one set of input shapes need."""

    def __init__(self, usage: Usage, kept_each: float, device: torch.device) -> None:
        self.usage = usage
        self.kept_each = kept_each
        self.device = device
        self.fastest = _fastest(usage) if device.type == "cpu" else math.inf
        self.fixed = max(peak.fixed for peak in usage.peaks)
        self.each = max(peak.each for peak in usage.peaks) + kept_each
        # The largest size not yet known to run out of memory.
        self.most = math.inf
        # The last size chosen, which holds while a CUDA graph is captured.
        self.chosen = 0

    def size(self, options: Options, batch: Batch) -> int:
        if not self.chosen or devices.may_read_values():
            self.chosen = self._size(options, batch.size, batch.limits_results)
        return min(self.chosen, batch.size)

    def _size(self, options: Options, examples: int, limits_results: bool) -> int:
        # A collective needs the whole batch, which is worth more than staying in the cache.
        count = max(1, examples // self.fastest) if options.axis_name is None else 1
        size = min(math.ceil(examples / count), self.most)
        limit, whole = options.max_memory, self.fixed + self.each * examples
        if limit is None and whole < memory.ALWAYS_FITS:
            return max(1, int(size))
        kept = self.kept_each * examples
        if isinstance(limit, int) and not limits_results:
            memory.room_beside(options, kept, self.device, None)
            room = limit * _HEADROOM
        else:
            room = memory.room_beside(options, kept, self.device, limit, whole)
            room *= _HEADROOM if limit else _SHARE_OF_FREE
        fits = [(room - peak.fixed) / peak.each for peak in self.usage.peaks if peak.each > 0]
        return max(1, int(min(size, *fits, examples)))


def _fastest(usage: Usage) -> float:
    """As many as stay in the cache, but enough that the fixed cost of a chunk does not show."""
    in_cache = _CACHE / max(1, *(peak.each for peak in usage.peaks))
    overhead = _CHUNK + usage.operators * _OPERATOR + usage.traffic.fixed
    return max(in_cache, _WORK_PER_OVERHEAD * overhead / max(1, usage.traffic.each))


def each(plan: Plan, batch: Batch, work: Work, start_over: Callable[[], bool]) -> None:
    kind, lengths = _key(batch)
    if len(plan.estimates) > 256:
        plan.estimates.clear()
    known, done = plan.estimates.setdefault(kind, {}), 0
    estimate = known.get(lengths) or _covering(known, lengths, plan.options, batch)
    if estimate is None:
        estimate, done = _measure(plan.options, batch, work, start_over)
        if len(known) > 256:
            known.clear()
        known[lengths] = estimate
    size = estimate.size(plan.options, batch)
    if estimate.device.type == "cpu":
        buffers.expect_scratch(estimate.fixed + (estimate.each - estimate.kept_each) * size)
    if size == batch.size and not done:
        if _fits(plan.options, batch, work):
            return _note_if_tiny(plan, batch, estimate)
        size = estimate.most = batch.size // 2
    while done < batch.size:
        left = batch.size - done
        sizes = [size] * (left // size) + [left % size] * (left % size > 0)
        for chunk in batch.part(done, left).cut(sizes):
            if not _fits(plan.options, chunk, work):
                size = estimate.most = chunk.size // 2
                break
            done += chunk.size


def _note_if_tiny(plan: Plan, batch: Batch, estimate: Estimate) -> None:
    """Choosing a size would then cost more than the work, so the next such call runs whole."""
    is_bare = batch.tree is None and not batch.kwargs and None not in batch.dims
    if plan.is_plain and is_bare and estimate.fixed + estimate.each * batch.size < _TINY:
        if len(plan.tiny) > 256:
            plan.tiny.clear()
        if (key := tiny_key(batch.leaves)) and all(type(x) is torch.Tensor for x in batch.leaves):
            plan.tiny.add(key)


def _fits(options: Options, chunk: Selection, work: Work) -> bool:
    """Work on a chunk. False if memory ran out, and smaller chunks are worth a try."""
    before = versions(chunk.leaves)
    try:
        work(chunk)
    except Exception as error:
        if isinstance(error, memory.OutputTooLarge) or not memory.ran_out(error):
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


def _key(batch: Batch) -> tuple[Hashable, tuple[int, ...]]:
    """What kind of call this is, and the lengths of its examples' dims."""
    kind: list[Hashable] = [batch.size.bit_length(), torch.is_grad_enabled(), *batch.kwargs]
    lengths: list[int] = []
    for leaf, dim in zip(
        (*batch.leaves, *batch.kwargs.values()), (*batch.dims, *[None] * len(batch.kwargs))
    ):
        if dim is None:
            tensors = trees.tensors_in(leaf)
            kind += [mark(leaf), *(tensor.shape for tensor in tensors if not tensor.is_nested)]
        elif isinstance(leaf, tuple):
            sizes = (sum(x.numel() for x in _tensors_of(example)) for example in leaf)
            kind.append(max(sizes).bit_length())
        else:
            kind += (leaf.device, leaf.dtype, leaf.requires_grad, leaf.ndim, dim)
            lengths += leaf.shape[:dim] + leaf.shape[dim + 1 :]
    level = state.top
    while level is not None:
        kind.append(level.size.bit_length())
        level = level.parent
    return tuple(kind), tuple(lengths)


def _tensors_of(example: Any) -> Iterable[torch.Tensor]:
    is_module = isinstance(example, torch.nn.Module)
    return example.parameters() if is_module else trees.tensors_in(example)


def _covering(
    known: dict[tuple[int, ...], Estimate], lengths: tuple[int, ...], options: Options, batch: Batch
) -> Estimate | None:
    """The estimate for somewhat longer examples, as padded text changes its length at each call."""
    for other in sorted(known):
        if all(ours <= theirs <= 2 * ours for ours, theirs in zip(lengths, other)):
            with contextlib.suppress(memory.OutputTooLarge):
                known[other].size(options, batch)
                return known[other]
    return None


def _device(batch: Batch) -> torch.device:
    devices = [tensor.device for tensor in trees.tensors_in(list(batch.leaves))]
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def _measure(
    options: Options, batch: Batch, work: Work, start_over: Callable[[], bool]
) -> tuple[Estimate, int]:
    """Meter one example, then a few. Returns how many examples that has finished.

    Draws depend on where chunks begin. So if there were any, the examples run again where that does
    no harm, and one seed gives the first call the same draws as the later ones.
    """
    device = _device(batch)
    sources = [draws.source_of(None, each) for each in {device, torch.device("cpu")}]
    random_states = {key: (source, draws.state_of(source)) for key, source in sources}
    before = versions(batch.leaves)
    try:
        with Meter(1) as meter:
            work(batch.part(0, 1))
    except RuntimeError:
        # A collective refuses a part of the batch. Any other error will come again.
        if options.axis_name is None or versions(batch.leaves) != before or not start_over():
            raise
        return Estimate(Usage([Cost(0, 0)], Cost(0, 0), 0), 0, device), 0
    device = meter.destination or device
    kept, done, wrote_outside = meter.kept(), 1, meter.wrote_outside
    estimate = Estimate(meter.usage(), kept / batch.size, device)
    estimate.fastest = math.inf
    room = min(estimate.size(options, batch), batch.size - 1)
    if (size := next((prime for prime in (11, 5, 3, 2) if prime <= room), 0)) > 0:
        first = meter
        with Meter(size) as meter:
            fitted = _fits(options, batch.part(1, size), work)
        wrote_outside |= meter.wrote_outside
        if fitted:
            done += size
            growth = max(0, meter.kept() + first.kept() - kept)
            kept_each = kept / batch.size + growth / size
            estimate = Estimate(meter.usage(), kept_each, device)
        else:
            estimate.most = size // 2
    drew = options.randomness == "different" and any(
        as_bytes(saved) != as_bytes(draws.state_of(source))
        for source, saved in random_states.values()
    )
    if (
        (drew or batch.repeats_measured)
        and state.top is None
        and not wrote_outside
        and start_over()
    ):
        draws.restore(random_states)
        done = 0
    return estimate, done
