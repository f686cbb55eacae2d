"""`torch.autograd.forward_ad` inside a map. The tangent lives on the tensor of all examples."""

from torch import Tensor

from batching.rules.arguments import batch_first
from batching.rules.operators.annotations import Dims, Result
from batching.rules.registry import Info, rule


@rule("_make_dual")
def make_dual(info: Info, in_dims: Dims, primal: Tensor, tangent: Tensor, level: int) -> Result:
    primals = batch_first(primal, in_dims[0], info.batch_size)
    tangents = batch_first(tangent, in_dims[1], info.batch_size)
    # The tangent takes the layout of the primal, so that must not overlap itself.
    return info.op(primals.clone() if in_dims[0] is None else primals, tangents, level), 0


@rule("_unpack_dual", "_fw_primal")
def unpack_dual(
    info: Info, in_dims: Dims, dual: Tensor, level: int
) -> tuple[Tensor | tuple[Tensor, Tensor | None], int | None]:
    return info.op(dual, level), in_dims[0]
