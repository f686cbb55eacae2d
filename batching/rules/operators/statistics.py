"""Quantiles, reductions over segments, norms of slices, and distances."""

from typing import Any

import torch
from torch import Tensor

from batching.core.internals import operators
from batching.rules.arguments import aligned, batch_first, example_shape, is_mapped
from batching.rules.operators.annotations import Dims, Number, Result
from batching.rules.operators.checks import anywhere, checked_rule, fails, flattened, position
from batching.rules.registry import Info, decomposition, rule


@checked_rule("quantile", "nanquantile", when=lambda x, q, *rest, **options: not is_mapped(q))
def quantile(
    info: Info,
    in_dims: Dims,
    x: Tensor,
    q: Tensor | float,
    dim: int | None,
    keepdim: bool,
    method: str,
) -> Result:
    x = batch_first(x, in_dims[0], info.batch_size)
    at = 1 if dim is None else position(dim, x.ndim - 1)
    if at is None:
        return NotImplemented
    out_dim = q.ndim if isinstance(q, Tensor) else 0
    if dim is not None and x.ndim > 1:
        return info.op(x, q, at, keepdim, interpolation=method), out_dim
    result = info.op(flattened(x), q, 1, False, interpolation=method)
    return result[(..., *(None,) * ((x.ndim - 1) * keepdim))], out_dim


@decomposition("quantile.default", "nanquantile.default", when=lambda x, q, *_, **__: is_mapped(q))
def check_quantiles(x: Tensor, q: Tensor, *rest: object, **options: str) -> Tensor:
    """PyTorch leaves out its check of `q` for a mapped tensor, and may then round it into range."""
    if q.is_cpu and anywhere(outside := (q < 0) | (q > 1)) and outside.any():
        raise RuntimeError("quantile got a q outside the range 0 to 1. Divide percentages by 100.")
    return NotImplemented


def _segments(
    info: Info, dims: Dims, lengths: Tensor | None, offsets: Tensor | None, length: int
) -> dict[str, Tensor]:
    """The kernel checks no offset, and no length if it is told not to."""
    name, given, dim = (
        ("lengths", lengths, dims[0]) if offsets is None else ("offsets", offsets, dims[1])
    )
    assert given is not None
    given = batch_first(given, dim, info.batch_size).contiguous()
    ends = given.cumsum(-1) if offsets is None else given
    if fails((given < 0) | (ends > length)):
        raise RuntimeError(
            f"segment_reduce got {name} that reach outside the {length} entries of its data. "
            f"Keep them between 0 and {length}."
        )
    return {name: given}


@checked_rule("segment_reduce")
def segment_reduce(
    info: Info,
    in_dims: Dims,
    data: Tensor,
    reduce: str,
    lengths: Tensor | None,
    indices: Tensor | None,
    offsets: Tensor | None,
    axis: int,
    unsafe: bool,
    initial: Number | None,
) -> Result:
    data = batch_first(data, in_dims[0], info.batch_size)
    at = position(axis, data.ndim - 1)
    if at is None or data.ndim == 1 or indices is not None or (lengths is None and offsets is None):
        return NotImplemented
    segments = _segments(info, (in_dims[2], in_dims[4]), lengths, offsets, data.shape[at])
    return info.op(data, reduce, **segments, axis=at, unsafe=unsafe, initial=initial), 0


@checked_rule("_segment_reduce_backward")
def segment_reduce_backward(info: Info, in_dims: Dims, *args: Any) -> Result:
    grad, output, data = (
        batch_first(x, dim, info.batch_size).contiguous() for x, dim in zip(args[:3], in_dims)
    )
    reduce, lengths, offsets, axis, initial = args[3:]
    at = axis % (data.ndim - 1) + 1
    segments = _segments(info, in_dims[4:6], lengths, offsets, data.shape[at])
    return info.op(grad, output, data, reduce, **segments, axis=at, initial=initial), 0


@checked_rule("renorm")
def renorm(info: Info, in_dims: Dims, x: Tensor, p: float, dim: int, limit: float) -> Result:
    x = batch_first(x, in_dims[0], info.batch_size)
    at = position(dim, x.ndim - 1)
    if at is None or x.ndim < 3:
        return NotImplemented
    slices = x.movedim(at, 1)
    return slices.flatten(0, 1).renorm(p, 0, limit).reshape(slices.shape).movedim(1, at), 0


@checked_rule("hash_tensor")
def hash_tensor(
    info: Info, in_dims: Dims, x: Tensor, dims: list[int], keepdim: bool, mode: int
) -> Result:
    x = batch_first(x, in_dims[0], info.batch_size)
    places = [position(dim, x.ndim - 1) for dim in dims] or list(range(1, x.ndim))
    if None in places:
        return NotImplemented
    if x.ndim == 1:
        return info.op(x[:, None], [1], mode=mode), 0
    return info.op(x, places, keepdim=keepdim, mode=mode), 0


def _pairs(points: Tensor) -> Tensor:
    """The places of the pairs in a flattened square matrix, in the order of `pdist`."""
    count = points.shape[1]
    rows, columns = torch.triu_indices(count, count, 1, device=points.device).unbind()
    return rows * count + columns


@checked_rule("_pdist_forward")
def pdist(info: Info, in_dims: Dims, x: Tensor, p: float) -> Result:
    if len(example_shape(x, in_dims[0])) != 2:
        return NotImplemented
    x = batch_first(x, in_dims[0], info.batch_size)
    if x.shape[1] < 2:
        return x.sum(2)[:, :0], 0
    distances = torch.cdist(x, x, p, compute_mode="donot_use_mm_for_euclid_dist").flatten(1)
    return distances.gather(1, _pairs(x).expand(info.batch_size, -1)), 0


@checked_rule("_pdist_backward")
def pdist_backward(
    info: Info, in_dims: Dims, grad: Tensor, x: Tensor, p: float, distances: Tensor
) -> Result:
    size = info.batch_size
    x = batch_first(x, in_dims[1], size).contiguous()
    count, pairs = x.shape[1], _pairs(x).expand(size, -1)

    def symmetric(values: Tensor, dim: int | None) -> Tensor:
        values = batch_first(values, dim, size)
        upper = values.new_zeros(size, count * count).scatter(1, pairs, values)
        upper = upper.view(size, count, count)
        return (upper + upper.mT).contiguous()

    grad, distances = symmetric(grad, in_dims[0]), symmetric(distances, in_dims[3])
    return operators.cdist_backward(grad, x, x, p, distances), 0


@rule(operators.cdist_backward)
def cdist_backward(
    info: Info, in_dims: Dims, grad: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor
) -> Result:
    """The kernel broadcasts only the points, and reads the rest as if it were contiguous."""
    dims = *in_dims[:3], in_dims[4]
    tensors = aligned((grad, a, b, distances), dims, info.batch_size)
    leading = torch.broadcast_shapes(*(x.shape[:-2] for x in tensors))
    grad, a, b, distances = (x.expand(*leading, -1, -1).contiguous() for x in tensors)
    return info.op(grad, a, b, p, distances), 0


@rule("_euclidean_dist", when=lambda a, b: a.ndim != b.ndim)
def euclidean_dist(info: Info, in_dims: Dims, a: Tensor, b: Tensor) -> Result:
    """The native kernel takes the ranks to be equal, but makes them unequal for an outer map."""
    return info.op(*aligned((a, b), in_dims, info.batch_size)), 0
