"""A vmap for PyTorch: `vmap(f)(xs)` equals `torch.stack([f(x) for x in xs])`."""

import importlib
from typing import TYPE_CHECKING, Any

import batching.autograd as _autograd  # noqa: F401 (it lets Functions and checkpoints into a map)
import batching.migration as _migration  # noqa: F401 (it lets older pickles load)
from batching.core.errors import FallbackError, FallbackWarning
from batching.core.values.marks import each, shared
from batching.entry.transform import vmap

if TYPE_CHECKING:
    from batching import distributed, extend
    from batching.control.branches import cond, while_loop
    from batching.control.collectives import all_gather, axis_index, pmax, pmean, psum
    from batching.control.custom import custom_vmap
    from batching.control.examples import per_example
    from batching.control.scan import scan
    from batching.diagnostics.check import check
    from batching.diagnostics.explain import explain
    from batching.diagnostics.shapes import eval_shape
    from batching.gradients.functions.clipped import clipped_grad_sum
    from batching.gradients.functions.factored import factored_grad
    from batching.gradients.functions.factored_value import FactoredGrad
    from batching.gradients.functions.per_sample import per_sample_grad, per_sample_grad_norm
    from batching.jacobians.transforms import hessian, jacfwd, jacrev
    from batching.privacy.step import private_backward

__all__ = [
    "FactoredGrad",
    "FallbackError",
    "FallbackWarning",
    "all_gather",
    "axis_index",
    "check",
    "clipped_grad_sum",
    "cond",
    "custom_vmap",
    "distributed",
    "each",
    "eval_shape",
    "explain",
    "extend",
    "factored_grad",
    "hessian",
    "jacfwd",
    "jacrev",
    "per_example",
    "per_sample_grad",
    "per_sample_grad_norm",
    "pmax",
    "pmean",
    "private_backward",
    "psum",
    "scan",
    "shared",
    "vmap",
    "while_loop",
]

# These load on first use, which halves the time of the import.
_HOMES = {
    "control.branches": ("cond", "while_loop"),
    "control.collectives": ("all_gather", "axis_index", "pmax", "pmean", "psum"),
    "control.custom": ("custom_vmap",),
    "control.examples": ("per_example",),
    "control.scan": ("scan",),
    "diagnostics.check": ("check",),
    "diagnostics.explain": ("explain",),
    "diagnostics.shapes": ("eval_shape",),
    "jacobians.transforms": ("hessian", "jacfwd", "jacrev"),
    "gradients.functions.clipped": ("clipped_grad_sum",),
    "gradients.functions.factored": ("factored_grad",),
    "gradients.functions.factored_value": ("FactoredGrad",),
    "gradients.functions.per_sample": ("per_sample_grad", "per_sample_grad_norm"),
    "privacy.step": ("private_backward",),
}

if not TYPE_CHECKING:  # a type checker would take it to allow any name

    def __getattr__(name: str) -> Any:
        if name in ("distributed", "extend"):
            return importlib.import_module(f"{__name__}.{name}")
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
