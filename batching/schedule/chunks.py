"""Cuts a batch into chunks and has each one worked on."""

from collections.abc import Callable

from batching.core.inputs import Batch
from batching.core.selections import Selection
from batching.schedule.plan import Plan


def each(plan: Plan, batch: Batch, work: Callable[[Selection], None]) -> None:
    """Call `work` on consecutive chunks. The chunk is `batch` itself if it holds every example.

    Under chunk_size="auto", `work` is called again on smaller chunks after running out of memory,
    so it should keep its results only as its last step.
    """
    size = plan.options.chunk_size
    if not isinstance(size, int) or size >= batch.size:
        return work(batch)
    whole, rest = divmod(batch.size, size)
    for chunk in batch.cut([size] * whole + [rest] * (rest > 0)):
        work(chunk)
