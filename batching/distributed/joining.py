"""Joining the ranks' shares into the whole result, on every rank."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batching.core.options import Options
from batching.core.values import trees
from batching.core.values.outputs import Piece
from batching.distributed.exchange import Layout, Ranks
from batching.schedule.assembly.assembler import Assembler


class Share(NamedTuple):
    """One rank's result, with the examples in dim 0 of what is still to be joined or folded."""

    piece: Piece
    # The leaves that are added over the ranks, each with the dtype that it ends in.
    sums: dict[int, torch.dtype]


class _Leaf(NamedTuple):
    dim: int | None
    # A Layout, a list of them for a ragged output, a plain value, or `...` for any other object.
    content: Any
    requires_grad: bool


def describe(name: str, share: Share) -> dict[str, _Leaf]:
    described = {}
    for path, leaf, dim in zip(trees.paths(share.piece.tree), share.piece.leaves, share.piece.dims):
        tensors = _tensors(leaf)
        if any(tensor.layout != torch.strided for tensor in tensors):
            raise ValueError(f"{name}: output{path} is not dense. Return it with .to_dense().")
        content: Any = leaf if leaf is None or isinstance(leaf, (str, bytes, int, float)) else ...
        if tensors:
            content = Layout.of(leaf) if isinstance(leaf, Tensor) else list(map(Layout.of, leaf))
        described[path] = _Leaf(dim, content, any(tensor.requires_grad for tensor in tensors))
    return described


def _tensors(leaf: object) -> list[Tensor]:
    return [leaf] if isinstance(leaf, Tensor) else leaf if type(leaf) is list else []


def join(
    ranks: Ranks, options: Options, share: Share, notes: list[dict[str, _Leaf]], starts: list[int]
) -> Any:
    local, paths = share.piece, trees.paths(share.piece.tree)
    working = [rank for rank in range(ranks.count) if starts[rank] < starts[rank + 1]]
    _check_alike(ranks.name, notes, share, paths)
    # The same order on every rank, whichever branch built its dict.
    order = sorted(range(len(paths)), key=paths.__getitem__)
    sent = [n for n in order if n not in share.sums]
    layouts = [
        [layout for n in sent for layout in _layouts(note[paths[n]].content)] for note in notes
    ]
    received = ranks.gather([x for n in sent for x in _tensors(local.leaves[n])], layouts)
    assembler = Assembler(options, starts[-1])
    listed: dict[int, list[Tensor]] = {}
    for rank in working:
        tensors = iter(received[rank])
        piece = Piece([None] * len(paths), [None] * len(paths), local.tree)
        for n in sent:
            dim, content, _ = notes[rank][paths[n]]
            if isinstance(content, list):
                listed.setdefault(n, []).extend(next(tensors) for _ in content)
            elif isinstance(content, Layout):
                piece.leaves[n], piece.dims[n] = next(tensors), dim
            else:
                piece.leaves[n] = local.leaves[n] if content is ... else content
        assembler.add(piece, starts[rank])
    leaves = assembler.leaves()
    for n in order:
        if n in share.sums:
            leaves[n] = _added(ranks, options, share, n, [x[paths[n]] for x in notes], starts)
        leaves[n] = listed.get(n, leaves[n])
        if any(note[paths[n]].requires_grad for note in notes):
            guard = functools.partial(_guarded, ranks.name, _tensors(local.leaves[n]))
            leaves[n] = trees.map_tensors(guard, leaves[n])
    return trees.unflatten(local.tree, leaves)


def _layouts(content: object) -> list[Layout]:
    return [content] if isinstance(content, Layout) else content if type(content) is list else []


def _check_alike(name: str, notes: list[dict[str, _Leaf]], share: Share, paths: list[str]) -> None:
    for rank, note in enumerate(notes):
        same = note.keys() == notes[0].keys() and all(
            (note[path].dim is None) == (notes[0][path].dim is None) for path in note
        )
        if not same:
            raise ValueError(
                f"{name}: ranks 0 and {rank} return different structures, {list(notes[0])} and "
                f"{list(note)}. Return the same containers, with tensors in the same places."
            )
        for path in sorted(paths[n] for n in share.sums):
            shapes = [each[path].content.shape for each in (notes[0], note)]
            if shapes[0] != shapes[1]:
                raise ValueError(
                    f"{name}: output{path} has the shape {list(shapes[0])} on rank 0 and "
                    f"{list(shapes[1])} on rank {rank}. Return one shape for every example."
                )


def _added(
    ranks: Ranks, options: Options, share: Share, n: int, notes: list[_Leaf], starts: list[int]
) -> Tensor:
    dtypes = [note.content.dtype for note in notes]
    mine = share.piece.leaves[n].to(functools.reduce(torch.promote_types, dtypes))
    if mine.dtype in (torch.float16, torch.bfloat16):
        mine = mine.float()
    total = ranks.add(
        mine if starts[ranks.rank] < starts[ranks.rank + 1] else torch.zeros_like(mine)
    )
    total = total / starts[-1] if options.reduce == "mean" else total
    is_inexact = share.sums[n].is_floating_point or share.sums[n].is_complex
    return total.to(share.sums[n]) if is_inexact else total


def _guarded(name: str, sources: list[Tensor], tensor: Tensor) -> Tensor:
    """Tied to this rank's own graph, so that any backward pass that needs it meets the refusal."""
    anchor = torch.zeros((), requires_grad=True)
    guarded: Tensor = _NoGradient.apply(name, tensor, anchor, *sources)
    return guarded


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, tensor: Tensor, *sources: Tensor) -> Tensor:
        ctx.label = name
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise RuntimeError(
            f"{ctx.label}: gradients do not flow back through a sharded result, since each rank "
            f"holds the graph of its own examples only. Take them inside the map, as in "
            f'shard(vmap(torch.func.grad(f), reduce="sum")), or shard clipped_grad_sum.'
        )
