"""The forward-mode derivative of a linear layer with constant weights."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from batching.core.internals import dispatcher, native
from batching.rules.registry import decomposition


def _only_input_moves(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if not native.innermost_is_jvp() or dispatcher.inside_kernel():
        return False
    number = native.depth()
    constants = (weight,) if bias is None else (weight, bias)
    return native.level_of(x) == number and all(native.level_of(c) < number for c in constants)


@decomposition("linear.default", when=_only_input_moves, front=True)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """PyTorch gives the weights a tangent of zeros, and adding that runs Python for 0.1 ms."""
    primal, tangent = forward_ad.unpack_dual(x)
    if tangent is None:
        return NotImplemented
    number = native.depth()
    primal, tangent = (native.detach_grad(each, number) for each in (primal, tangent))
    with native.innermost_lifted():
        linear = torch.nn.functional.linear
        results = linear(primal, weight, bias), linear(tangent, weight)
    return forward_ad.make_dual(*(native.attach_grad(each, number) for each in results))
