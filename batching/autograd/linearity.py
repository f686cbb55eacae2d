"""Proves that a backward pass is linear in the gradients that it is given.

One pass for the sum of the examples' gradients then equals the sum of their passes. A backward that
clips or normalises is not linear, and has to see each example's gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from batching.core.annotations import Args, Kwargs, TorchFunction
from batching.core.internals import dispatcher, modes, native
from batching.rules.arguments import tensors_of

# Linear in any one operand, while the others are constant.
_PRODUCTS = {"mul", "mm", "bmm", "mv", "dot"}
# Linear in the first operand.
_MAPS = {"clone", "_to_copy", "_unsafe_view", "neg", "div", "sum", "mean", "cumsum", "flip", "roll"}
_MAPS |= {"index", "index_select", "gather", "repeat", "tril", "triu", "trace", "diag_embed"}
_MAPS |= {"cholesky_solve", "triangular_solve", "threshold_backward", "tanh_backward"}
# Linear in the operands at these positions together, so each has to be a gradient or zero.
_SUMS = {"add": (0, 1), "sub": (0, 1), "cat": (0,), "stack": (0,), "where": (1, 2), "copy": (0, 1)}
_SUMS |= {"masked_fill": (0, 2), "index_put": (0, 2), "index_add": (0, 3), "scatter_add": (0, 3)}
_ZEROS = {"zeros", "zeros_like", "new_zeros"}
# These read values without an operator.
_READERS = {Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.data_ptr, Tensor.__dlpack__}


class _Unproven(BaseException):
    pass


def holds(
    backward: Callable[[list[Tensor]], Sequence[Tensor | None]], outputs: Sequence[Tensor]
) -> bool:
    """Try the pass on zeros. It is stopped before it draws, or writes a tensor from before."""
    seeds = [torch.zeros_like(output) for output in outputs]
    trace = _Trace(seeds)
    try:
        with torch.no_grad(), trace:
            found = modes.call_under(_NoReading(), backward, seeds)
    except (_Unproven, Exception):  # its own errors belong to the real pass
        return False
    return all(grad is None or trace.is_gradient(grad) for grad in found)


class _NoReading(modes.Mode):
    def handle(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
        if func in _READERS:
            raise _Unproven
        return func(*args, **kwargs)


class _Trace(dispatcher.DispatchMode):
    def __init__(self, seeds: list[Tensor]) -> None:
        super().__init__()
        # By storage, the tensors that are linear in the seeds, and the constants made meanwhile.
        self.gradients = {native.storage_id(seed): seed for seed in seeds}
        self.constants: dict[int, Tensor] = {}

    def is_gradient(self, value: object) -> bool:
        return isinstance(value, Tensor) and native.storage_id(value) in self.gradients

    def __torch_dispatch__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.namespace != "aten" or torch.Tag.nondeterministic_seeded in func.tags:
            raise _Unproven
        name, given = dispatcher.base_name(func), list(tensors_of((*args, *kwargs.values())))
        count = sum(map(self.is_gradient, given))
        if dispatcher.is_mutable(func):
            own = self.gradients if count else self.constants
            if not name.endswith("_") or native.storage_id(args[0]) not in own:
                raise _Unproven
            name = name[:-1]
        if count and name not in _ZEROS and not self._is_linear(func, name, args, kwargs, count):
            raise _Unproven
        result = func(*args, **kwargs)
        old = set(map(native.storage_id, given))
        for tensor in tensors_of([result]):
            if count and name not in _ZEROS and not _keeps_digits(tensor, given):
                raise _Unproven
            if (storage := native.storage_id(tensor)) not in old:
                (self.gradients if count or name in _ZEROS else self.constants)[storage] = tensor
        return result

    def _is_linear(self, func: Any, name: str, args: Args, kwargs: Kwargs, count: int) -> bool:
        if name in _SUMS:
            terms = [args[n] if isinstance(args[n], list) else [args[n]] for n in _SUMS[name]]
            flat = [term for each in terms for term in each]
            return sum(map(self.is_gradient, flat)) == count and all(
                self.is_gradient(term) or _is_zero(term) for term in flat
            )
        if count != 1 or kwargs.get("rounding_mode") is not None:
            return False
        return name in _PRODUCTS or ((name in _MAPS or func.is_view) and self.is_gradient(args[0]))


def _is_zero(term: object) -> bool:
    if isinstance(term, Tensor):
        return term.ndim == 0 and term.is_cpu and term.item() == 0
    return term == 0


def _keeps_digits(result: Tensor, given: list[Tensor]) -> bool:
    """Rounding to integers or to narrow floats is how a backward pass quantises."""
    is_wide = result.is_floating_point() and result.element_size() >= 4
    return is_wide or all(x.dtype == result.dtype for x in given if x.is_floating_point())
