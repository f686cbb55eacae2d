"""Reading and writing at integer positions along one dim, or in the flattened example.

The batch keeps a dim of its own and is never added to an index, so no index can reach a neighbour.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from batching.core import questions
from batching.core.internals import dispatcher, native
from batching.rules.arguments import batch_first, example_shape
from batching.rules.operators.annotations import Dims, Number, Result
from batching.rules.operators.checks import checked_rule, fails, flattened, is_index, position
from batching.rules.registry import Info, decomposition

aten = torch.ops.aten


def _front(info: Info, tensor: Tensor, dim: int | None) -> Tensor:
    """The examples in dim 0, with a 0-d example as a vector of one element."""
    tensor = batch_first(tensor, dim, info.batch_size)
    return tensor if tensor.ndim > 1 else tensor.unsqueeze(1)


def _finish(info: Info, x: Tensor, dim: int | None, result: Tensor) -> Result:
    """What a rule returns for a result that stands for its first argument."""
    if result is NotImplemented:
        return result
    if dispatcher.is_mutable(info.op):
        return x, dim
    return result if example_shape(x, dim) else result.squeeze(1), 0


def _method(info: Info, name: str) -> Callable[..., Tensor]:
    """The tensor method, in place if the operator is."""
    method: Callable[..., Tensor] = getattr(Tensor, name + "_" * dispatcher.is_mutable(info.op))
    return method


def _spread(index: Tensor, at: int, shape: Sequence[int]) -> Tensor:
    """An index of [example, n], expanded along the other dims of a shape."""
    view = [index.shape[0], *(index.shape[1] if n == at else 1 for n in range(1, len(shape)))]
    return index.long().view(view).expand(*shape[:at], index.shape[1], *shape[at + 1 :])


def _from_start(index: Tensor, length: int) -> Tensor:
    return torch.where(index < 0, index + length, index)


def _within(index: Tensor, length: int, function: Callable[..., Tensor], *args: object) -> Tensor:
    """Call a function that checks the index. Only if it raises, look for the examples at fault."""
    try:
        return function(*args)
    except (RuntimeError, IndexError):
        if fails((index < 0) | (index >= length)):
            return NotImplemented
        raise


@checked_rule("index_select")
def index_select(info: Info, in_dims: Dims, x: Tensor, dim: int, index: Tensor) -> Result:
    shape = example_shape(x, in_dims[0])
    at, rows = position(dim, len(shape)), _front(info, index, in_dims[2])
    if at is None or rows.ndim > 2 or not is_index(index) or not (shape or rows.shape[1] == 1):
        return NotImplemented
    if in_dims[0] is None and shape:
        picked = _within(rows, shape[at - 1], x.index_select, at - 1, rows.flatten())
        return (
            picked if picked is NotImplemented else (picked.unflatten(at - 1, rows.shape), at - 1)
        )
    front = _front(info, x, in_dims[0])
    if in_dims[2] is None and at < front.ndim - 1:
        picked = front.index_select(at, index)
    else:
        picked = _within(rows, front.shape[at], front.gather, at, _spread(rows, at, front.shape))
    return _finish(info, x, in_dims[0], picked)


@checked_rule(
    "index_add", "index_add_", "index_copy", "index_copy_", "index_reduce", "index_reduce_"
)
def index_write(
    info: Info, in_dims: Dims, x: Tensor, dim: int, index: Tensor, source: Tensor, *options: Any
) -> Result:
    name = dispatcher.base_name(info.op).rstrip("_")
    target, rows = _front(info, x, in_dims[0]), _front(info, index, in_dims[2])
    source, at = _front(info, source, in_dims[3]), position(dim, target.ndim - 1)
    if at is None or rows.ndim > 2 or source.dtype != x.dtype or not is_index(index):
        return NotImplemented
    if source.shape != (*target.shape[:at], rows.shape[1], *target.shape[at + 1 :]):
        return NotImplemented
    extra: dict[str, object] = {}
    if name == "index_add":
        scatter = _method(info, "scatter_add")
        source = (
            source if options[0] == 1 else torch.zeros_like(source).add(source, alpha=options[0])
        )
    elif name == "index_copy" and index.dtype == torch.int64:
        scatter = _method(info, "scatter")
    elif name == "index_reduce" and options[0] in ("prod", "mean", "amax", "amin"):
        scatter = _method(info, "scatter_reduce")
        extra = {"reduce": options[0], "include_self": options[1]}
    else:
        return NotImplemented
    spread = _spread(rows, at, source.shape)
    result = _within(rows, target.shape[at], lambda: scatter(target, at, spread, source, **extra))
    return _finish(info, x, in_dims[0], result)


@checked_rule("index_fill", "index_fill_")
def index_fill(
    info: Info, in_dims: Dims, x: Tensor, dim: int, index: Tensor, value: Tensor | Number
) -> Result:
    target, rows = _front(info, x, in_dims[0]), _front(info, index, in_dims[2])
    at = position(dim, target.ndim - 1)
    if at is None or rows.ndim > 2 or index.dtype != torch.int64:
        return NotImplemented
    length = target.shape[at]
    is_complex = value.is_complex() if isinstance(value, Tensor) else isinstance(value, complex)
    if is_complex and not x.is_complex():
        return NotImplemented
    if isinstance(value, Tensor) and example_shape(value, in_dims[3]):
        return NotImplemented
    rows = _from_start(rows, length)
    blank = rows.new_zeros(info.batch_size, length, dtype=torch.bool)
    mask = _within(rows, length, blank.scatter_, 1, rows, True)
    if mask is NotImplemented:
        return mask
    mask = mask.view(mask.shape[0], *(length if n == at else 1 for n in range(1, target.ndim)))
    if not isinstance(value, Tensor):
        return _finish(info, x, in_dims[0], _method(info, "masked_fill")(target, mask, value))
    value = value.to(x.device, x.dtype)[(..., *(None,) * (target.ndim - 1))]
    result = torch.where(mask, value, target)
    return _finish(
        info, x, in_dims[0], target.copy_(result) if dispatcher.is_mutable(info.op) else result
    )


@checked_rule("scatter_")
def scatter_(info: Info, in_dims: Dims, x: Tensor, dim: int, index: Tensor, *rest: Any) -> Result:
    target, rows = _front(info, x, in_dims[0]), _front(info, index, in_dims[2])
    source = _front(info, rest[0], in_dims[3]) if isinstance(rest[0], Tensor) else rest[0]
    at, reduce = position(dim, target.ndim - 1), {"reduce": rest[1]} if rest[1:] else {}
    if at is None:
        return NotImplemented
    result = _within(rows, target.shape[at], lambda: target.scatter_(at, rows, source, **reduce))
    return _finish(info, x, in_dims[0], result)


@checked_rule("take")
def take(info: Info, in_dims: Dims, x: Tensor, index: Tensor) -> Result:
    if index.dtype != torch.int64:
        return NotImplemented
    index = batch_first(index, in_dims[1], info.batch_size)
    length = example_shape(x, in_dims[0]).numel()
    rows = _from_start(flattened(index), length)
    if in_dims[0] is None:
        taken = _within(rows, length, x.take, index)
    else:
        taken = _within(
            rows, length, flattened(batch_first(x, in_dims[0], info.batch_size)).gather, 1, rows
        )
    return taken if taken is NotImplemented else (taken.reshape(index.shape), 0)


@checked_rule("put")
def put(info: Info, in_dims: Dims, x: Tensor, index: Tensor, source: Tensor, add: bool) -> Result:
    x, index, source = (
        batch_first(tensor, dim, info.batch_size)
        for tensor, dim in zip((x, index, source), in_dims)
    )
    target, rows, source = flattened(x), flattened(index), flattened(source)
    if index.dtype != torch.int64 or source.dtype != x.dtype or rows.shape != source.shape:
        return NotImplemented
    rows = _from_start(rows, target.shape[1])
    result = _within(
        rows, target.shape[1], target.scatter_add if add else target.scatter, 1, rows, source
    )
    return result if result is NotImplemented else (result.reshape(x.shape), 0)


@checked_rule("slice_scatter", "select_scatter")
def view_scatter(
    info: Info, in_dims: Dims, x: Tensor, source: Tensor, dim: int, *where: int | None
) -> Result:
    x = batch_first(x, in_dims[0], info.batch_size)
    at = position(dim, x.ndim - 1)
    if at is None or x.ndim == 1:
        return NotImplemented
    # The result keeps the strides of its first argument, so examples must not share memory.
    x = x.contiguous() if in_dims[0] is None else x
    return info.op(x, batch_first(source, in_dims[1], info.batch_size), at, *where), 0


@checked_rule("unfold_backward")
def unfold_backward(
    info: Info, in_dims: Dims, grad: Tensor, sizes: list[int], dim: int, window: int, step: int
) -> Result:
    grad, at = batch_first(grad, in_dims[0], info.batch_size), position(dim, len(sizes))
    if at is None:
        return NotImplemented
    if not sizes:
        return flattened(grad).sum(1), 0
    return aten.unfold_backward(grad, [info.batch_size, *sizes], at, window, step), 0


@decomposition("tensor_split.tensor_indices_or_sections")
def tensor_split(x: Tensor, cuts: Tensor, dim: int) -> Sequence[Tensor]:
    if cuts.ndim > 1 or cuts.dtype != torch.int64:
        return NotImplemented
    cause = "the places where tensor_split cuts depend on the example"
    agreed = questions.agree(cuts, cause, "Use a mask of the full shape.")
    with native.without_transforms():
        places = agreed.tolist()
    return x.tensor_split(places, dim)
