"""Cuts a batch into chunks and has each one worked on."""

from collections.abc import Callable

from torch import Tensor

from batching.core.internals import dispatcher, tensors
from batching.core.values.inputs import Batch
from batching.core.values.selections import Selection
from batching.schedule.chunking import auto
from batching.schedule.plan import Plan


def each(
    plan: Plan, batch: Batch, work: Callable[[Selection], None], start_over: Callable[[], bool]
) -> None:
    """Call `work` on consecutive chunks. The chunk is `batch` itself if it holds every example.

    `start_over` drops the results so far, or returns False if it cannot.
    """
    size = plan.options.chunk_size
    if size is None or _must_stay_whole(plan, batch):
        return work(batch)
    if not isinstance(size, int):
        return auto.each(plan, batch, work, start_over) if batch.size > 1 else work(batch)
    if size >= batch.size:
        return work(batch)
    whole, rest = divmod(batch.size, size)
    for chunk in batch.cut([size] * whole + [rest] * (rest > 0)):
        work(chunk)


def _must_stay_whole(plan: Plan, batch: Batch) -> bool:
    """A graph holds no varying number of chunks, and no rewinding of a generator."""
    options = plan.options
    if not isinstance(batch.size, int):
        return True
    if options.chunk_size == "auto":
        return dispatcher.is_tracing() or not all(map(_has_memory, batch.leaves))
    return options.randomness == "same" and dispatcher.is_tracing()


def _has_memory(leaf: object) -> bool:
    if type(leaf) is Tensor:
        return not leaf.is_meta
    return not (isinstance(leaf, Tensor) and (leaf.is_meta or tensors.is_fake(leaf)))
