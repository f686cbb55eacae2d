"""The taps of experts, convolutions, embeddings and norms.

Each takes the run and then the function's own arguments, as one example sees them. It returns
NotImplemented for a call that it does not cover.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.core import levels
from batching.core.internals import graphs, operators
from batching.gradients.capture.forward import ForwardPass, Output, are_shared, autocast
from batching.gradients.capture.taps import Found, kind_of
from batching.gradients.factors.terms import Dense, Lookup, Outer, Patches, Routed
from batching.rules.operators.grouped import groups_of_rows

# One value for all the spatial dims of a convolution, or one for each.
Sizes = int | Sequence[int]


def grouped_mm(
    run: ForwardPass,
    input: Tensor,
    mat2: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Output:
    weight, found = run.weight(mat2)
    if found is None or offs is None or bias is not None or (input.ndim, mat2.ndim) != (2, 3):
        return NotImplemented
    slot, turned = run.upright(found)

    def explain(grad: Tensor, x: Tensor, ends: Tensor) -> Found:
        groups = groups_of_rows(ends, x.shape[1])
        x, grad = (each.masked_fill(groups[..., None] == len(weight), 0) for each in (x, grad))
        yield slot, Routed(Outer(grad, x) if turned else Outer(x, grad), groups, len(weight))

    output = operators.grouped_mm(run.mapped(input), weight, offs, None, out_dtype)
    with run.physical(output, input, offs) as (output, x, ends):
        output = run.tap(output.contiguous(), [slot], explain, x, ends)
    return run.attach(output)


def _convolution(
    rank: int,
    transposed: bool,
    run: ForwardPass,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    output_padding: Sizes = 0,
) -> Output:
    fits = weight.ndim == rank + 2 and input.ndim in (rank + 1, rank + 2) and input.numel()
    if not (fits and are_shared(weight, bias)):
        return NotImplemented
    (weight, slot), (bias, bias_slot) = run.weight(weight), run.weight(bias)
    stride, dilation, output_padding = (_each(x, rank) for x in (stride, dilation, output_padding))
    if isinstance(padding, str):
        if transposed or not (padding == "valid" or (padding == "same" and set(stride) == {1})):
            return NotImplemented
        spans = [(n - 1) * gap * (padding == "same") for n, gap in zip(weight.shape[2:], dilation)]
        padding = [span // 2 for span in spans]
        if any(span % 2 for span in spans):
            input = F.pad(run.mapped(input), [x for span in spans[::-1] for x in (0, span % 2)])
    layout = stride, _each(padding, rank), dilation, transposed, output_padding, groups

    def explain(grad: Tensor, *saved: Tensor) -> Found:
        grad = grad.reshape(size, -1, *grad.shape[-rank - 1 :])
        if slot:
            yield slot, Patches(saved[0].unflatten(0, (size, -1)), grad, weight, *layout)
        if bias_slot:
            yield bias_slot, Dense(grad.sum([1, *range(3, rank + 3)]))

    size = run.level.size
    with run.physical(input) as (x,):
        leading, x = x.shape[: -rank - 1], autocast(x).flatten(0, -rank - 2)
        # By name, since autocast on a CPU does not know torch.convolution.
        if transposed:
            convolve = getattr(F, f"conv_transpose{rank}d")
            output = convolve(x, weight, bias, stride, padding, output_padding, groups, dilation)
        else:
            output = getattr(F, f"conv{rank}d")(x, weight, bias, stride, padding, dilation, groups)
        output = output.unflatten(0, leading)
        output = run.tap(output, (slot, bias_slot), explain, *[x] * bool(slot))
    return run.attach(output)


def _transposed_convolution(
    rank: int,
    run: ForwardPass,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Output:
    layout = stride, padding, dilation, groups, output_padding
    return _convolution(rank, True, run, input, weight, bias, *layout)


def _each(value: Sizes, rank: int) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * rank if len(values) == 1 else values


def embedding(
    run: ForwardPass,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Output:
    if max_norm is not None:
        cause = "an embedding with max_norm rewrites its own weight"
        levels.refuse(cause, "Normalise the weight between steps instead.", level=run.level)
    weight, slot = run.weight(weight)
    if slot is None or not are_shared(weight) or weight.ndim != 2:
        return NotImplemented

    def explain(grad: Tensor, indices: Tensor) -> Found:
        indices = indices.reshape(len(grad), math.prod(indices.shape[1:])).long()
        grad = grad.reshape(*indices.shape, weight.shape[1])
        if scale_grad_by_freq:
            grad = grad / (indices[:, :, None] == indices[:, None]).sum(2, keepdim=True)
        if padding_idx is not None:
            grad = grad.masked_fill(indices[..., None] == padding_idx % len(weight), 0)
        yield slot, Lookup(indices, grad, len(weight))

    with run.physical(input) as (x,):
        output = run.tap(F.embedding(x, weight, padding_idx), [slot], explain, x)
    return run.attach(output)


def layer_norm(
    run: ForwardPass,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Output:
    def norm(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return torch.layer_norm(x, normalized_shape, weight, bias, eps)

    leading = input.ndim - len(normalized_shape)
    if leading < 0:
        return NotImplemented
    return _affine(run, norm, ("layer", eps), tuple(range(1, leading + 1)), input, weight, bias)


def rms_norm(
    run: ForwardPass,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Output:
    def norm(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return torch.rms_norm(x, normalized_shape, weight, eps)

    leading = input.ndim - len(normalized_shape)
    if leading < 0:
        return NotImplemented
    return _affine(run, norm, ("rms", eps), tuple(range(1, leading + 1)), input, weight, None)


def group_norm(
    run: ForwardPass,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Output:
    def norm(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return F.group_norm(x.flatten(0, 1), num_groups, weight, bias, eps).view(x.shape)

    if input.ndim < 2:
        return NotImplemented
    return _affine(
        run, norm, ("group", eps, num_groups), (1, *range(3, input.ndim + 1)), input, weight, bias
    )


def _affine(
    run: ForwardPass,
    norm: Callable[[Tensor, Tensor | None, Tensor | None], Tensor],
    settings: Hashable,
    positions: tuple[int, ...],
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
) -> Output:
    """`norm(input) * weight + bias`. Along the dims `positions`, elements share a weight."""
    if not (are_shared(weight, bias) and input.numel()):
        return NotImplemented
    (weight, slot), (bias, bias_slot) = run.weight(weight), run.weight(bias)

    def explain(grad: Tensor, x: Tensor) -> Found:
        if slot:
            scaled = norm(x if x.dtype == grad.dtype else x.to(grad.dtype), None, None).mul_(grad)
            yield slot, Dense(scaled.sum(positions) if positions else scaled)
        if bias_slot:
            yield bias_slot, Dense(grad.sum(positions) if positions else grad)

    with run.physical(input) as (x,):
        kind = kind_of(slot, bias_slot, (settings, positions))
        output = run.tap(norm(x, weight, bias), (slot, bias_slot), explain, x, kind=kind)
    return run.attach(output)


TAPPED: dict[object, Callable[..., Output]] = {
    graphs.grouped_mm_function: grouped_mm,
    F.embedding: embedding,
    F.layer_norm: layer_norm,
    F.rms_norm: rms_norm,
    F.group_norm: group_norm,
}
for _rank in (1, 2, 3):
    TAPPED[getattr(F, f"conv{_rank}d")] = functools.partial(_convolution, _rank, False)
    TAPPED[getattr(F, f"conv_transpose{_rank}d")] = functools.partial(
        _transposed_convolution, _rank
    )
