"""One call of a mapped function: from its arguments, through chunks, to its result."""

from collections.abc import Callable
from typing import Any

from batching.core.internals import native
from batching.core.options import Options
from batching.core.values import inputs, trees
from batching.core.values.inputs import Batch
from batching.core.values.selections import Selection, unbind
from batching.rules.dispatch.loader import load
from batching.schedule import empty, steps
from batching.schedule.assembly.assembler import Assembler
from batching.schedule.chunking import chunks
from batching.schedule.groups import Result
from batching.schedule.plan import Plan, tiny_key


def call(plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    batch = inputs.read(plan.options, args, kwargs)
    compiled = plan.compiled if batch.size >= plan.compiled_from else None
    if compiled is not None and (result := compiled(plan, batch)) is not NotImplemented:
        return result
    load()
    if native.saved_tensor_hooks(False) is not None:
        # A checkpoint makes the call again, and expects the same tensors to be saved both times.
        plan = plan.blank()
    is_tiny = plan.tiny and not (kwargs or native.depth()) and tiny_key(args) in plan.tiny
    if not ((plan.in_one_piece or is_tiny) and batch.size and not batch.irregular):
        assembler = assemble(plan, batch)
        trees.write_back(batch.tree)
        return assembler.result(batch.leaves)
    schedule = steps.Schedule(plan, batch)
    results = schedule.run(batch)
    schedule.close()
    trees.write_back(batch.tree)
    return result_of(plan, batch, results)


def result_of(plan: Plan, batch: Batch, results: list[Result]) -> Any:
    assembler = Assembler(plan.options, batch.size)
    assembler.add_all(results)
    return assembler.result(batch.leaves)


def assemble(plan: Plan, batch: Batch) -> Assembler:
    """Run every example of a batch into an assembler."""
    options = plan.options
    assembler = Assembler(options, batch.size)
    if batch.irregular:
        unbind_irregular(batch)
    if batch.size == 0:
        assembler.add(empty.run(plan, batch), 0)
        return assembler

    def work(schedule: steps.Schedule, chunk: Selection) -> None:
        assembler.add_all(schedule.run(chunk))

    def start_over() -> bool:
        nonlocal assembler
        assembler = Assembler(options, batch.size)
        return True

    each_chunk(plan, batch, work, start_over)
    return assembler


def each_chunk(
    plan: Plan,
    batch: Batch,
    work: Callable[[steps.Schedule, Selection], None],
    start_over: Callable[[], bool],
) -> None:
    """Call `work` on consecutive chunks, which it has the schedule run.

    Under chunk_size="auto", a chunk that runs out of memory comes again in halves, so `work` should
    keep its results only as its last step. `start_over` drops all that it has kept, or returns
    False if it cannot.
    """
    schedule = steps.Schedule(plan, batch)
    bar = _progress_bar(plan.options, batch.size) if plan.options.progress else None

    def counted(chunk: Selection) -> None:
        work(schedule, chunk)
        if bar is not None:
            bar.update(chunk.size)

    def try_starting_over() -> bool:
        if schedule.has_effects or not start_over():
            return False
        if bar is not None:
            bar.reset()
        return True

    try:
        chunks.each(plan, batch, counted, try_starting_over)
    finally:
        if bar is not None:
            bar.close()
    schedule.close()


def unbind_irregular(batch: Batch) -> None:
    """Inputs that take no batch dim are held as tuples of examples."""
    for n, (leaf, dim) in enumerate(zip(batch.leaves, batch.dims)):
        if dim is not None and not isinstance(leaf, tuple):
            batch.leaves[n] = tuple(unbind(leaf, dim)) if inputs.is_irregular(leaf, dim) else leaf


def _progress_bar(options: Options, size: int) -> Any:
    try:
        from tqdm.auto import tqdm
    except ImportError:
        raise ImportError(
            f"{options.name}: progress=True needs tqdm, which is not installed. Install it with "
            f"`pip install tqdm`, or with this package's `progress` extra."
        ) from None
    return tqdm(total=size, desc=options.name, unit=" examples")
