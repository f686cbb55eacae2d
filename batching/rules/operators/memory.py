"""Operators that care how an example lies in memory: formats, strides and resizing."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from batching.core import levels
from batching.core.internals import dispatcher, native
from batching.core.internals.dispatcher import Op
from batching.core.needs import Need
from batching.rules import arguments, registry
from batching.rules.aliasing import copies
from batching.rules.arguments import batch_first
from batching.rules.generic import fallback
from batching.rules.operators.annotations import Dims, Result
from batching.rules.registry import Info, decomposition, rule

aten = torch.ops.aten

_CHANNELS_LAST = {torch.channels_last: 4, torch.channels_last_3d: 5}
_LIKE = ["clone", "_to_copy", "empty_like", "zeros_like", "ones_like", "full_like"]


def _asks_for_channels_last(
    *args: object, memory_format: torch.memory_format | None = None, **kwargs: object
) -> bool:
    return memory_format is not None and memory_format in _CHANNELS_LAST


def _check_rank(rank: int, memory_format: torch.memory_format) -> None:
    if rank != _CHANNELS_LAST[memory_format]:
        raise RuntimeError(
            f"{memory_format} is for tensors of rank {_CHANNELS_LAST[memory_format]}, but this "
            f"one has rank {rank}. Reshape it, or leave out memory_format."
        )


def _in_channels_last(
    op: Op, x: Tensor, *args: object, memory_format: torch.memory_format, **kwargs: object
) -> Tensor:
    _check_rank(x.ndim, memory_format)
    dense = op(x.movedim(1, -1), *args, memory_format=torch.contiguous_format, **kwargs)
    return dense.movedim(-1, 1)


for _op in registry.overloads(_LIKE):
    decomposition(_op, when=_asks_for_channels_last)(partial(_in_channels_last, _op))


def _dense_strides(
    shape: Sequence[int], memory_format: torch.memory_format | None = None
) -> tuple[int, ...]:
    with native.without_transforms():
        chosen = memory_format or torch.contiguous_format
        return torch.empty(shape, device="meta", memory_format=chosen).stride()


@decomposition("view_as_complex")
def view_as_complex(x: Tensor) -> Tensor:
    """The dim of the examples may lie between the two parts, or have an odd stride."""
    data, dim = native.detach(x, native.depth())
    if x.ndim == 0 or x.shape[-1] != 2:
        return NotImplemented
    strides = list(data.stride())
    last = strides.pop(-2 if dim == x.ndim else -1)
    if last == 1 and not any(stride % 2 for stride in (*strides, data.storage_offset())):
        return NotImplemented
    copy = torch.complex(x[..., 0], x[..., 1])
    copies.note(levels.current(), x, copy, copies.LAYOUT)
    return copy


def _may_stand_for_a_view(x: Tensor, *, memory_format: torch.memory_format | None = None) -> bool:
    """`reshape` and `contiguous` copy in this way. Outside a graph, the watcher sees them."""
    level = levels.current() if memory_format is torch.contiguous_format else None
    return level is not None and not level.run.watched and copies.breaks_layout(level, x)


@rule("clone", when=_may_stand_for_a_view)
def clone(
    info: Info, in_dims: Dims, x: Tensor, *, memory_format: torch.memory_format | None
) -> Result:
    copy = batch_first(x, in_dims[0], info.batch_size).clone(memory_format=memory_format)
    copies.note(info.level, x, copy, copies.LAYOUT)
    return copy, 0


def _reads_gaps_in_graph(x: Tensor, *args: object) -> bool:
    """Outside a graph, the watcher tells a user's `as_strided` from those inside operators."""
    level = levels.current()
    return level is not None and not level.run.watched and copies.breaks_layout(level, x)


@decomposition("as_strided", when=_reads_gaps_in_graph)
def refuse_gaps(x: Tensor, *args: object) -> Tensor:
    cause = "as_strided reads a tensor that has the mapped dim between its own in memory"
    levels.refuse(cause, "Call .contiguous() first.")


def _relayout(x: Tensor, change: Callable[..., Any]) -> Tensor:
    """Change in place what a mapped tensor wraps. `change(data, pad)` keeps its dim at `pad`."""
    data, dim = native.detach(x, native.depth())
    assert dim is not None
    _protect_input(x)
    dispatcher.lowered(change, data, [1] * dim)
    # Only its in-place views make a batched tensor read its shape again.
    return aten.squeeze_.dims(x.unsqueeze_(0), list(range(dim + 1)))


def _is_input(x: Tensor, *args: object) -> bool:
    level = levels.current()
    data = native.unwrapped(x)
    return level is not None and any(leaf is data for leaf in level.run.inputs)


@decomposition("squeeze_", "unsqueeze_", "transpose_", "t_", when=_is_input)
def _protect_input(x: Tensor, *args: object) -> Tensor:
    """The loop reshapes its own view of an argument, so the next run gets such a view too."""
    if _is_input(x):
        cause = "the shape of an argument is changed in place"
        levels.retry(cause, "Use the operator that is not in place.", Need.OWN_VIEWS)
    return NotImplemented


@decomposition("squeeze_.default")
def squeeze_(x: Tensor) -> Tensor:
    """The native kernel squeezes out a batch of one example."""
    return aten.squeeze_.dims(x, list(range(x.ndim)))


@decomposition(
    "squeeze_.dim", "squeeze_.dims", when=lambda x, dims: not x.ndim and dims in (-1, [-1])
)
def squeeze_last_of_none(x: Tensor, dims: int | list[int]) -> Tensor:
    return x


@decomposition("detach_")
def detach_(x: Tensor) -> Tensor:
    _protect_input(x)
    dispatcher.lowered(Tensor.detach_, native.unwrapped(x))
    return x


@decomposition("as_strided_")
def as_strided_(x: Tensor, size: list[int], stride: list[int], offset: int | None) -> Tensor:
    view, dim = native.detach(x.as_strided(size, stride, offset), native.depth())
    assert dim is not None
    count, step, start = view.shape[dim], view.stride(dim), view.storage_offset()

    def change(data: Tensor, pad: list[int]) -> None:
        data.as_strided_([*pad, count, *size], [*pad, step, *stride], start)

    return _relayout(x, change)


def _lies_in_order(x: Tensor) -> bool:
    """Whether the example is contiguous but for the dims of maps."""
    if x.is_contiguous():
        return True
    strides = [stride for size, stride in zip(x.shape, x.stride()) if size > 1]
    data = native.plain(x)
    extent = 1 + sum((size - 1) * stride for size, stride in zip(data.shape, data.stride()))
    return strides == sorted(strides, reverse=True) and extent == data.numel()


@decomposition("resize_")
def resize_(
    x: Tensor, size: list[int], *, memory_format: torch.memory_format | None = None
) -> Tensor:
    """Each example keeps its first elements. The native kernel would move them between examples."""
    if list(x.shape) == size and memory_format is None:
        return x
    if not _lies_in_order(x):
        levels.refuse("a tensor that is not contiguous is resized", "Use reshape.")
    count, strides = math.prod(size), _dense_strides(size, memory_format)
    examples = arguments.info_for(aten.resize_.default, [x], native.depth()).batch_size
    kept = x.flatten()[:count]
    if count <= x.numel() and x.is_contiguous() and native.batch_dim_of(x) == 0:
        return x.as_strided_(size, strides)
    kept = kept.clone()

    def change(data: Tensor, pad: list[int]) -> None:
        if not native.is_wrapped(data) and data.untyped_storage().nbytes():
            aten.set_.default(data)  # other views of the storage keep their values
        data.resize_([*pad, examples, count])

    _relayout(x, change)[: kept.numel()] = kept
    return x.as_strided_(size, strides)


@decomposition("resize_as_", shared_writes=True)
def resize_as_(
    x: Tensor, other: Tensor, *, memory_format: torch.memory_format | None = None
) -> Tensor:
    if memory_format == torch.preserve_format:
        formats = [each for each, rank in _CHANNELS_LAST.items() if rank == other.ndim]
        last = formats and not other.is_contiguous() and other.movedim(1, -1).is_contiguous()
        memory_format = formats[0] if last else None
    return x.resize_(other.shape, memory_format=memory_format)


@decomposition("as_strided_scatter")
def as_strided_scatter(
    x: Tensor, source: Tensor, size: list[int], stride: list[int], offset: int | None
) -> Tensor:
    op, args = aten.as_strided_scatter.default, (x, source, size, stride, offset)
    start = 0 if offset is None else offset - x.storage_offset()
    end = start + sum((length - 1) * step for length, step in zip(size, stride))
    if not x.is_contiguous() or start < 0 or end >= x.numel() or list(source.shape) != size:
        return fallback.run(op, args, {}, f"{op.name()} reaches beyond a contiguous example")
    return arguments.run_rule(_scatter_into_rows, op, (x, source, size, stride, start), {})


def _scatter_into_rows(
    info: Info, in_dims: Dims, x: Tensor, source: Tensor, *layout: Any
) -> Result:
    (size, stride, start), count = layout, info.batch_size
    rows = batch_first(x, in_dims[0], count).clone(memory_format=torch.contiguous_format)
    sources = batch_first(source, in_dims[1], count)
    return info.op(rows, sources, [count, *size], [math.prod(rows.shape[1:]), *stride], start), 0
