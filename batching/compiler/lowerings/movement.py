"""Operators that only move elements. PyTorch itself, run on their numbers, says where each goes."""

from typing import Any

import torch
from torch import Tensor

from batching.compiler.arrays import SMALL, Array, Emitter, Index
from batching.compiler.ir.values import Value, constant
from batching.compiler.lowerings.kinds import Table

TABLE = Table()


def positions(array: Array) -> Tensor:
    """That of each element in its storage, counted from the array's offset."""
    found = torch.zeros((), dtype=torch.int64)
    for size, stride in zip(array.shape, array.strides):
        found = found.unsqueeze(-1) + torch.arange(size) * stride
    return found.flatten()


@TABLE.lowering(
    "cat stack flip roll rot90 repeat tril triu diag_embed constant_pad_nd pixel_shuffle "
    "pixel_unshuffle channel_shuffle im2col select_scatter slice_scatter diagonal_scatter "
    "reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d "
    "replication_pad3d upsample_nearest1d upsample_nearest2d upsample_nearest3d alias_copy t_copy "
    "diagonal_copy expand_copy narrow_copy permute_copy select_copy slice_copy squeeze_copy "
    "block_diag transpose_copy unfold_copy unsqueeze_copy view_copy",
    takes_op=True,
)
def _move(e: Emitter, out: Array, /, op: Any, **given: Any) -> None:
    sources: list[Array] = []

    def numbered(x: Any) -> Any:
        """From 1 on, so that 0 is padding."""
        if isinstance(x, Array):
            first = 1 + sum(source.size for source in sources)
            sources.append(x)
            return torch.arange(first, first + x.size, dtype=torch.float64).view(x.shape)
        return list(map(numbered, x)) if isinstance(x, (list, tuple)) else x

    padding = constant(given.pop("value", 0), out.type)
    numbers = op({key: numbered(x) for key, x in given.items()}).flatten().long() - 1
    targets = positions(out)
    _spread(e, out, targets[numbers < 0], targets[numbers < 0], lambda _: padding)
    for x in sources:
        own = (numbers >= 0) & (numbers < x.size)
        flat = x._replace(shape=(x.storage.size + 1,), strides=(1,))
        _spread(e, out, targets[own], positions(x)[numbers[own]], lambda n, x=flat: e.read(x, (n,)))
        numbers -= x.size


def _spread(e: Emitter, out: Array, targets: Tensor, sources: Tensor, read: Any) -> None:
    def move(target: Value | int, source: Value | int) -> None:
        e.write_at(out.storage, target, e.convert(read(source), out.dtype))

    if len(targets) <= SMALL:
        for pair in zip(targets.tolist(), sources.tolist()):
            move(*pair)
        return
    tables = e.table(targets), e.table(sources)

    def visit(index: Index) -> None:
        move(*(e.load(table, index[0]) for table in tables))

    e.each(targets.shape, visit)
