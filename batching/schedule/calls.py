"""One call of a mapped function: from its arguments, through chunks, to its result."""

from typing import Any

from batching.core.draws import Draws
from batching.core.options import Options
from batching.core.values import inputs
from batching.core.values.inputs import Batch
from batching.core.values.selections import Selection, unbind
from batching.schedule import empty, steps
from batching.schedule.assembly.assembler import Assembler
from batching.schedule.chunking import chunks
from batching.schedule.plan import Plan


def call(plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The rules must have been loaded."""
    batch = inputs.read(plan.options, args, kwargs)
    if plan.in_one_piece and batch.size and not batch.irregular:
        return result_of(plan, batch, steps.run(plan, batch, batch, None))
    return assemble(plan, batch).result()


def result_of(plan: Plan, batch: Batch, results: list[steps.Result]) -> Any:
    assembler = Assembler(plan.options, batch.size)
    assembler.add_all(results)
    return assembler.result()


def assemble(plan: Plan, batch: Batch) -> Assembler:
    """Run every example of a batch into an assembler."""
    options = plan.options
    assembler = Assembler(options, batch.size)
    if batch.irregular:
        unbind_irregular(batch)
    if batch.size == 0:
        assembler.add(empty.run(plan, batch), 0)
        return assembler
    same = Draws() if options.randomness == "same" else None
    bar = _progress_bar(options, batch.size) if options.progress else None

    def work(chunk: Selection) -> None:
        assembler.add_all(steps.run(plan, batch, chunk, same))
        if bar is not None:
            bar.update(chunk.size)

    try:
        chunks.each(plan, batch, work, can_rehearse=True)
    finally:
        if bar is not None:
            bar.close()
    if same is not None:
        same.fast_forward()
    return assembler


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
