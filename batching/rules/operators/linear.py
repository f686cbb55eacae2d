"""Linear, bilinear and PReLU layers, and each example's weight gradient."""

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.core.internals import dispatcher, native
from batching.core.values import buffers
from batching.kernels import products
from batching.rules.arguments import batch_first, is_mapped
from batching.rules.operators.annotations import Dims, Number, Result
from batching.rules.operators.folding import fold, unfold
from batching.rules.registry import Info, decomposition, rule

# In bytes. Smaller results gain nothing from huge pages.
_LARGE = 4 << 20
# In elements. On fewer, a pass over the data costs less than a rule in Python.
_MANY = 1 << 16


def _has_large_result(a: Tensor, b: Tensor) -> bool:
    number = native.depth()
    if not (native.level_of(b) == number == native.level_of(a) and type(native.plain(a)) is Tensor):
        return False
    size = native.innermost_size()
    return a.ndim == b.ndim == 2 and size * a.shape[0] * b.shape[1] * a.element_size() >= _LARGE


@rule("mm", when=_has_large_result)
def mm(info: Info, in_dims: Dims, a: Tensor, b: Tensor) -> Result:
    """Autograd gets a weight gradient from `mm`. One for each example is mostly page faults."""
    if not (buffers.is_ordinary(a) and buffers.is_ordinary(b) and a.dtype == b.dtype):
        return NotImplemented
    a, b = batch_first(a, in_dims[0], info.batch_size), batch_first(b, in_dims[1], info.batch_size)
    outer = a.shape[2] == b.shape[1] == 1 and a.is_floating_point()
    result = buffers.empty((*a.shape[:2], b.shape[2]), a)
    return (torch.mul if outer else torch.bmm)(a, b, out=result), 0


def _is_shared_layer(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    number = native.depth()
    return (
        native.is_batched(x)
        and native.level_of(weight) < native.level_of(x) == number
        and (bias is None or (native.level_of(bias) < number and bias.ndim == 1))
        and weight.ndim == 2
        and weight.layout is torch.strided
        and x.ndim > 0
        and not dispatcher.inside_kernel()
    )


@decomposition("linear.default", when=_is_shared_layer, front=True)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The very call that one would batch by hand. Its parts would each pass a gate."""
    number = native.depth()
    data, dim = native.detach(x, number)
    with native.innermost_lifted():
        result = F.linear(data.movedim(dim, 0) if dim else data, weight, bias)
    return native.attach(result, 0, number)


def _is_large_shared_layer(bias: Tensor, x: Tensor, weight: Tensor, **scales: Number) -> bool:
    if is_mapped(bias) or is_mapped(weight) or (bias.ndim, x.ndim, weight.ndim) != (1, 2, 2):
        return False
    data = native.plain(x)
    return type(data) is Tensor and data.numel() >= _MANY


@rule("addmm", when=_is_large_shared_layer)
def addmm(
    info: Info, in_dims: Dims, bias: Tensor, x: Tensor, weight: Tensor, **scales: Number
) -> Result:
    """The native kernel adds the bias in a second pass, into a second tensor."""
    size = info.batch_size
    rows = fold(x, in_dims[1], size)
    if not scales and products.suits_onednn(rows, weight.T, bias):
        return unfold(products.linear(rows, weight.T, bias), size), 0
    return unfold(info.op(bias, rows, weight, **scales), size), 0


def _has_shared_matrix(x: Tensor, weight: Tensor) -> bool:
    if native.is_wrapped(weight) or (x.ndim, weight.ndim) != (2, 2):
        return False
    data = native.plain(x)
    return type(data) is Tensor and data.numel() >= _MANY


@rule("mm", when=_has_shared_matrix)
def mm_by_onednn(info: Info, in_dims: Dims, x: Tensor, weight: Tensor) -> Result:
    if in_dims[0] != 0 or not products.suits_onednn(x, weight.T, None):
        return NotImplemented
    return products.linear(x, weight.T), 0


@decomposition("_trilinear")
def trilinear(
    a: Tensor,
    b: Tensor,
    c: Tensor,
    a_lacks: list[int],
    b_lacks: list[int],
    c_lacks: list[int],
    summed: list[int],
    unrolled: int,
) -> Tensor:
    """The product of three tensors, each unsqueezed at its own dims, summed over some dims."""
    tensors, missing = (a, b, c), (a_lacks, b_lacks, c_lacks)
    rank = tensors[0].ndim + len(missing[0])
    operands: list[Tensor | list[int]] = []
    for tensor, dims in zip(tensors, missing):
        operands += tensor, _other_dims(dims, rank)
    with dispatcher.without_autocast():
        return torch.einsum(*operands, _other_dims(summed, rank))


def _other_dims(dims: list[int], rank: int) -> list[int]:
    return sorted(set(range(rank)) - {dim % rank for dim in dims})


@decomposition("_prelu_kernel_backward")
def prelu_backward(grad: Tensor, x: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
    """The native kernel lines its three arguments up wrongly when two maps share them out."""
    return torch.where(x > 0, grad, slope * grad), torch.where(x > 0, 0, x * grad)
