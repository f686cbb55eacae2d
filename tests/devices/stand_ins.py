"""CPU kernels for operators that only CUDA has, with the habits of the real ones.

They ignore the strides of saved results, have limits, and draw dropout masks by seed and row
without calling an operator that a map could see.
"""

import contextlib
import math

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


def as_if_contiguous(tensor):
    """What a kernel reads that ignores strides. Raises where it would leave the storage."""
    return tensor.as_strided(tensor.shape, torch.empty(tensor.shape, device="meta").stride())


def _next_seed():
    """Advance the default generator, and no operator shows it."""
    with torch._C._ExcludeDispatchKeyGuard(
        torch.DispatchKeySet(torch.DispatchKey.FuncTorchVmapMode)
    ):
        return torch.randint(2**31, ())


def _keep(seed, shape, p):
    return torch.from_numpy(np.random.default_rng(int(seed)).random(shape) >= p) / (1 - p)


def _scores(query, key, bias):
    assert len(query) <= 65_535, "invalid configuration argument"
    scores = query @ key.mT / math.sqrt(query.shape[-1])
    if bias is None:
        return scores
    assert bias.shape == scores.shape and not any(step % 8 for step in bias.stride()[:-1])
    return scores + bias


def _attention(query, key, value, bias, with_statistics, p=0.0):
    scores, seed = _scores(query, key, bias), _next_seed() if p else torch.tensor(0)
    output = (scores.softmax(-1) * _keep(seed, scores.shape, p)) @ value
    statistics = scores.logsumexp(-1)[..., : None if with_statistics else 0].contiguous()
    return output.transpose(1, 2).contiguous().transpose(1, 2), statistics, seed, seed * 0


def _attention_backward(grad, query, key, value, bias, out, statistics, seed, _, p, wanted):
    out = as_if_contiguous(out.transpose(1, 2)).transpose(1, 2)
    weights = (_scores(query, key, bias) - as_if_contiguous(statistics)[..., None]).exp()
    keep = _keep(seed, weights.shape, p)
    of_scores = weights * (grad @ value.mT * keep - (grad * out).sum(-1, keepdim=True))
    scaled = of_scores / math.sqrt(query.shape[-1])
    grads = scaled @ key, scaled.mT @ query, (weights * keep).mT @ grad
    return *grads, of_scores if wanted[3] else None


def _fused_dropout(x, keep):
    mask = _keep(_next_seed(), x.shape, 1 - keep)
    return x * mask, (mask > 0).to(torch.uint8)


def _lstm_step(gates, memory):
    admit, keep, new, show = gates.chunk(4, 1)
    memory = keep.sigmoid() * memory + admit.sigmoid() * new.tanh()
    return show.sigmoid() * memory.tanh(), memory


def _lstm_cell(from_input, from_hidden, memory, input_bias=None, hidden_bias=None):
    assert from_input.ndim == 2 and from_input.shape == from_hidden.shape
    gates = from_input + from_hidden + (0 if input_bias is None else input_bias + hidden_bias)
    return *_lstm_step(gates, memory), gates


def _lstm_cell_backward(of_hidden, of_memory, before, after, workspace, has_bias):
    admit, keep, new, show = as_if_contiguous(workspace).chunk(4, 1)
    admit, keep, new, show = admit.sigmoid(), keep.sigmoid(), new.tanh(), show.sigmoid()
    of_hidden, of_memory = (0 if x is None else x for x in (of_hidden, of_memory))
    total = of_memory + of_hidden * show * (1 - after.tanh() ** 2)
    slopes = new * admit * (1 - admit), before * keep * (1 - keep), admit * (1 - new**2)
    of_show = of_hidden * after.tanh() * show * (1 - show)
    gates = torch.cat([*(total * slope for slope in slopes), of_show], 1)
    return gates, total * keep, gates.sum(0) if has_bias else None


@contextlib.contextmanager
def cuda_kernels():
    with torch.library._scoped_library("aten", "IMPL") as library:
        name = "_scaled_dot_product_efficient_attention"
        library.impl(name, _attention, "CPU")
        library.impl(f"{name}_backward", _attention_backward, "CPU")
        library.impl("_fused_dropout", _fused_dropout, "CPU")
        library.impl("_thnn_fused_lstm_cell", _lstm_cell, "CPU")
        library.impl("_thnn_fused_lstm_cell_backward_impl", _lstm_cell_backward, "CPU")
        yield


def efficient_attention(query, key, value, mask=None, p=0.0):
    """The call that `scaled_dot_product_attention` makes on a GPU."""
    if mask is not None:
        mask = mask.expand(*query.shape[:-1], key.shape[-2])
    needs_grad = query.requires_grad or key.requires_grad or value.requires_grad
    return aten._scaled_dot_product_efficient_attention(query, key, value, mask, needs_grad, p)[0]


class Launches(TorchDispatchMode):
    """Records the operators that compute, and the size of the largest tensor that one makes."""

    def __init__(self):
        super().__init__()
        self.calls, self.largest = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not (func.is_view or func is aten._unsafe_view.default):
            self.calls.append((func.overloadpacket.__name__, args))
            for tensor in result if isinstance(result, (tuple, list)) else [result]:
                if isinstance(tensor, torch.Tensor):
                    self.largest = max(self.largest, tensor.numel())
        return result

    @property
    def names(self):
        return [name for name, _ in self.calls]
