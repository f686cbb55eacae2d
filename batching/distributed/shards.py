"""`shard`: each rank runs its share of the examples, and all get the whole result."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batching.core.annotations import Args, Kwargs
from batching.core.internals import native
from batching.core.options import Options
from batching.core.values import inputs, trees
from batching.core.values.inputs import Batch
from batching.core.values.outputs import Piece
from batching.distributed import joining, seeds
from batching.distributed.exchange import Ranks
from batching.distributed.joining import Share
from batching.entry.transform import Mapped, plan_of
from batching.rules.dispatch import loader
from batching.schedule import calls


def shard(mapped_function: Callable[..., Any], group: Any = None) -> Callable[..., Any]:
    """Spread the examples of each call over the ranks of a process group.

    Every rank calls the result with the same arguments, and gets what `mapped_function` would have
    returned. An error on one rank is raised on all. The result has no gradient: `backward` through
    it raises.

    Args:
        mapped_function: A function from `vmap`, `per_sample_grad`, `per_sample_grad_norm` or
            `clipped_grad_sum`.
        group: A `torch.distributed` process group. None means all the ranks.
    """
    plan, bound = plan_of("shard", mapped_function)
    is_vmap = isinstance(getattr(mapped_function, "__func__", mapped_function), Mapped)
    if not is_vmap and not hasattr(mapped_function, "combination"):
        raise TypeError(
            f"shard: {plan.options.name} is wrapped in another function. Shard it first."
        )
    ways = None if is_vmap else mapped_function.combination()  # type: ignore[attr-defined]
    name = f"shard({plan.options.name})"

    def run(batch: Batch, start: int, size: int) -> Share:
        part = copy.copy(batch)
        part.leaves, part.size, part.offset = batch.part(start, size).leaves, size, start
        if size < batch.size:
            part.partial = "the batch is sharded over several ranks"
        if is_vmap:
            return Share(*calls.assemble(plan, part).unfinished())
        return _share_of_gradients(mapped_function, ways, part)

    def read(args: Any, kwargs: Any) -> Batch:
        if native.depth():
            raise RuntimeError(f"{name} cannot run under vmap or torch.func. Call it outside.")
        loader.load()
        if not is_vmap:
            return _read_examples(name, args, kwargs)
        batch = inputs.read(plan.options, (*bound, *args), kwargs)
        if batch.irregular:
            calls.unbind_irregular(batch)
        return batch

    @functools.wraps(mapped_function, updated=())
    def sharded(*args: object, **kwargs: object) -> Any:
        ranks = Ranks(name, group)
        batch, starts, devices, start_states = _agree(
            ranks, plan.options, lambda: read(args, kwargs)
        )
        if batch.size == 0:
            return mapped_function(*args, **kwargs)
        start, end = starts[ranks.rank : ranks.rank + 2]

        def work() -> tuple[Share, Any]:
            with _randomness(plan.options, ranks.rank, devices, start_states[0]):
                # A rank with no share runs the last example, only to learn the result's structure.
                share = run(batch, min(start, batch.size - 1), max(end - start, 1))
            same = plan.options.randomness == "same"
            return share, (joining.describe(name, share), seeds.states(devices) if same else [])

        share, notes = ranks.attempt(work)
        mine = start_states[ranks.rank]
        seeds.adopt(devices, notes[0][1] if mine == start_states[0] else mine)
        return joining.join(ranks, plan.options, share, [note for note, _ in notes], starts)

    return sharded


def _read_examples(name: str, args: Args, kwargs: Kwargs) -> Batch:
    """The arguments of a per-sample gradient function, whose tensors keep their dim 0."""
    leaves: list[Any] = []
    tree = trees.flatten_into(leaves, [], (args, kwargs), None, -1)
    dims = [0 if isinstance(leaf, Tensor) and leaf.ndim else None for leaf in leaves]
    sizes = {len(leaf) for leaf, dim in zip(leaves, dims) if dim is not None}
    if len(sizes) != 1:
        raise ValueError(
            f"{name}: the tensors have the sizes {sorted(sizes)} in dim 0. Pass tensors that all "
            f"hold the same examples there."
        )
    batch = Batch(leaves, dims, sizes.pop(), {})
    batch.tree = tree
    return batch


def _share_of_gradients(function: Callable[..., Any], ways: object, part: Batch) -> Share:
    result = part.call(function, part.leaves)
    prefix = tuple(None if way == "sum" else 0 for way in ways) if type(ways) is tuple else 0
    leaves, dims, tree = trees.flatten_with_dims(result, None if ways == "sum" else prefix, 0)
    sums = {n: leaf.dtype for n, (leaf, dim) in enumerate(zip(leaves, dims)) if dim is None}
    return Share(Piece(leaves, [0] * len(leaves), tree), sums)


def _agree(ranks: Ranks, options: Options, read: Callable[[], Batch]) -> Any:
    """Read the arguments on every rank, and divide the examples."""

    def work() -> tuple[tuple[Batch, list[torch.device]], Any]:
        batch = read()
        found = {tensor.device for tensor in trees.tensors_in(list(batch.leaves))}
        devices = sorted(found | {torch.device("cpu")}, key=str)
        return (batch, devices), (batch.size, seeds.states(devices) if same else [])

    same = options.randomness == "same"
    (batch, devices), notes = ranks.attempt(work)
    sizes = [size for size, _ in notes]
    if len(set(sizes)) > 1:
        raise ValueError(
            f"{ranks.name}: the ranks were given {sizes} examples. Pass the whole batch on every "
            f"rank: each takes its own share."
        )
    each, extra = divmod(batch.size, ranks.count)
    starts = [rank * each + min(rank, extra) for rank in range(ranks.count + 1)]
    return batch, starts, devices, [saved for _, saved in notes]


def _randomness(options: Options, rank: int, devices: list[torch.device], first: Any) -> Any:
    if options.randomness == "different":
        return seeds.apart(rank, devices)
    seeds.adopt(devices, first)
    return contextlib.nullcontext()
