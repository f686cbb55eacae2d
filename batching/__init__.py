"""A vmap for PyTorch: `vmap(f)(xs)` equals `torch.stack([f(x) for x in xs])`."""

from batching import distributed, extend
from batching.control.branches import cond, while_loop
from batching.control.collectives import all_gather, axis_index, pmax, pmean, psum
from batching.control.custom import custom_vmap
from batching.control.examples import per_example
from batching.control.scan import scan
from batching.core.errors import FallbackError, FallbackWarning
from batching.diagnostics.check import check
from batching.diagnostics.explain import explain
from batching.diagnostics.shapes import eval_shape
from batching.gradients.jacobians import hessian, jacfwd, jacrev
from batching.gradients.per_sample import clipped_grad_sum, per_sample_grad, per_sample_grad_norm
from batching.transform import vmap

__all__ = [
    "FallbackError",
    "FallbackWarning",
    "all_gather",
    "axis_index",
    "check",
    "clipped_grad_sum",
    "cond",
    "custom_vmap",
    "distributed",
    "eval_shape",
    "explain",
    "extend",
    "hessian",
    "jacfwd",
    "jacrev",
    "per_example",
    "per_sample_grad",
    "per_sample_grad_norm",
    "pmax",
    "pmean",
    "psum",
    "scan",
    "vmap",
    "while_loop",
]
