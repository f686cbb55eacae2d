"""The mode under which a Jacobian calls its function. It replaces PyTorch's wrong derivatives."""

import operator
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from batching.autograd.functions import state
from batching.core.annotations import Args, Kwargs, TorchFunction
from batching.core.errors import name_of
from batching.core.internals import autograd, compiler, dispatcher, modes, native, patches
from batching.jacobians import formulas, matrix_formulas
from batching.rejoin import call_back
from batching.rules.arguments import tensors_of
from batching.rules.operators.control_flow import IN_PYTHON
from batching.watch import data_attribute

Formula = Callable[..., Any]

# PyTorch's other names for the arguments of a formula.
_KEYWORDS = {"self": "input", "A": "input", "x": "input", "B": "other", "axis": "dim"}
_KEYWORDS |= {"keepdims": "keepdim"}


class Correction(NamedTuple):
    """The formula for each use of an operator. None where PyTorch is right."""

    nested: Formula
    forward: Formula | None = None
    reverse: Formula | None = None
    in_place: bool = False
    # Tells from the arguments whether a call is one that needs the formula.
    applies: Callable[[Args, Kwargs], bool] = lambda args, kwargs: True


def _has_two_tensors(args: Args, kwargs: Kwargs) -> bool:
    return len(list(tensors_of((*args, *kwargs.values())))) > 1


def _draws_nothing(args: Args, kwargs: Kwargs) -> bool:
    """With dropout, PyTorch takes the unfused way itself. A second call would draw anew."""
    return not (args[4] if len(args) > 4 else kwargs.get("dropout_p"))


def _always(formula: Formula) -> Correction:
    return Correction(formula, formula, formula)


def _forward(formula: Formula) -> Correction:
    return Correction(formula, formula)


_BY_NAMES = {
    "cholesky_inverse": _always(matrix_formulas.cholesky_inverse),
    "cholesky_solve": _always(matrix_formulas.cholesky_solve),
    "det": _always(matrix_formulas.det),
    "householder_product": _always(matrix_formulas.householder_product),
    "orgqr": _always(matrix_formulas.orgqr),
    "ormqr": _always(matrix_formulas.ormqr),
    "scatter_reduce": _always(formulas.scatter_reduce),
    "index_reduce": _always(formulas.index_reduce),
    "cholesky cholesky_ex": _forward(matrix_formulas.cholesky),
    "logcumsumexp": _forward(formulas.logcumsumexp),
    "_weight_norm": _forward(formulas.weight_norm),
    "eigh": Correction(matrix_formulas.nested_eigh, matrix_formulas.eigh),
    "eigvalsh": Correction(matrix_formulas.nested_eigvalsh, matrix_formulas.eigvalsh),
    "batch_norm native_batch_norm": Correction(formulas.batch_norm),
    "cumprod": Correction(formulas.cumprod),
    "eig": Correction(matrix_formulas.nested_eig),
    "group_norm": Correction(formulas.group_norm),
    "instance_norm": Correction(formulas.instance_norm),
    "layer_norm native_layer_norm": Correction(formulas.layer_norm),
    "logaddexp": Correction(formulas.logaddexp),
    "logaddexp2": Correction(formulas.logaddexp2),
    "logdet": Correction(matrix_formulas.logdet),
    "logit special_logit": Correction(formulas.logit),
    "mish": Correction(formulas.mish),
    "pow float_power __pow__": Correction(formulas.power, applies=_has_two_tensors),
    "__rpow__": Correction(
        lambda value, exponent, base: formulas.power(value, base, exponent),
        applies=_has_two_tensors,
    ),
    "prod": Correction(formulas.prod),
    "rms_norm": Correction(formulas.rms_norm),
    "sinc special_sinc": Correction(formulas.sinc),
    "slogdet": Correction(matrix_formulas.slogdet),
    "solve solve_ex": Correction(matrix_formulas.solve),
    "tensorsolve": Correction(matrix_formulas.tensorsolve),
}


def _callables(name: str) -> list[Any]:
    """An operator as a function, as a method, and in `torch.ops`."""
    found = [getattr(owner, name, None) for owner in (torch, Tensor, torch.linalg, torch.ops.aten)]
    found.append(getattr(torch.ops.aten, f"linalg_{name}", None))
    funcs = [func for func in found if func is not None]
    return funcs + [getattr(x, n) for x in funcs if hasattr(x, "overloads") for n in x.overloads()]


_CORRECTIONS: dict[Any, Correction] = {
    func: correction._replace(in_place=bool(suffix))
    for names, correction in _BY_NAMES.items()
    for name in names.split()
    for suffix in ("", "_")
    for func in _callables(name + suffix)
} | {
    F.batch_norm: Correction(formulas.statistics_first(formulas.batch_norm)),
    F.instance_norm: Correction(formulas.statistics_first(formulas.instance_norm)),
    F.group_norm: Correction(formulas.group_norm),
    F.layer_norm: Correction(formulas.layer_norm),
    F.mish: Correction(formulas.mish),
    F.rms_norm: Correction(formulas.rms_norm),
    torch.special.logit: Correction(formulas.logit),
    torch.special.sinc: Correction(formulas.sinc),
    F.scaled_dot_product_attention: Correction(formulas.attention, applies=_draws_nothing),
    torch.linalg.vander: Correction(formulas.vander),
}
_GET_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
_SCATTERS = {*_callables("scatter_reduce"), *_callables("scatter_reduce_")}
# These call a custom operator out of a mode's sight.
_WRAP_OPERATORS = {getattr(F, "linear_cross_entropy", None)}


class NeedsGradMode(BaseException):
    """The function switches grad mode, which shows only if it is on to begin with."""


def call(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], minds_no_grad: bool
) -> Any:
    """Call the function of a Jacobian, inside the transform that differentiates it.

    With `minds_no_grad`, tangents stop wherever reverse mode would record no graph.
    """
    if torch.compiler.is_dynamo_compiling():
        start = compiler.count_traced()
        result = function(*args, **kwargs)
        _refuse_wrong_graph(start, minds_no_grad)
        return result
    before = state.in_jacobian
    try:
        state.in_jacobian = True
        mode = _Corrections(minds_no_grad)
        # Compiled code would keep PyTorch's formulas, and its backward pass cannot be mapped.
        with patches.uncompiled if compiler.is_loaded() else nullcontext():
            return modes.call_over(mode, partial(call_back, function, **kwargs), *args)
    finally:
        state.in_jacobian = before


@compiler.run_while_compiling
def _refuse_wrong_graph(start: int, minds_no_grad: bool) -> None:
    """The compiler cannot trace the formulas, so a call that needs one has to run outside it."""
    for func, args, kwargs in compiler.traced_calls(start):
        if minds_no_grad and func is autograd.set_grad_mode and not args[0] and _has_jvp():
            compiler.break_graph(
                "In a graph, forward mode would differentiate through no_grad. Let the graph "
                "break there, or use detach()."
            )
        func = torch.pow if func in (operator.pow, operator.ipow) else func
        if func in _CORRECTIONS and _formula_for(func, args, kwargs) is not None:
            compiler.break_graph(
                f"This derivative of {name_of(func)} is wrong in a graph. Let the graph break "
                f"there, or take the Jacobian outside torch.compile."
            )


def _has_jvp() -> bool:
    return "Jvp" in autograd.transforms()


class _Corrections(modes.Mode):
    def __init__(self, minds_no_grad: bool) -> None:
        self.minds_no_grad = minds_no_grad and _has_jvp()
        self.began_with_grad = torch.is_grad_enabled()

    def handle(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
        if self.minds_no_grad and not dispatcher.inside_kernel():
            if func is autograd.set_grad_mode and not self.began_with_grad:
                raise NeedsGradMode
            if self.began_with_grad and not _records(func, kwargs):
                with autograd.forward_mode_enabled(False):
                    return self.proceed(func, args, kwargs)
        if func == _GET_DATA and native.is_wrapped(args[0]) and not native.is_mapped(args[0]):
            return data_attribute.data_of(args[0])
        if func in IN_PYTHON:
            return modes.call_under(self, partial(IN_PYTHON[func], *args, **kwargs))
        if func in _CORRECTIONS:
            if (formula := _formula_for(func, args, kwargs)) is not None:
                func = partial(_corrected, func, formula)
        elif (
            func in _WRAP_OPERATORS or autograd.is_library_operator(func)
        ) and autograd.in_forward_mode():
            func = partial(_keeping_tangents, func)
        return self.proceed(func, args, kwargs)


def _records(func: TorchFunction, kwargs: Kwargs) -> bool:
    if func is torch.autograd.grad:
        return bool(kwargs.get("create_graph"))
    return torch.is_grad_enabled()


def _formula_for(func: TorchFunction, args: Args, kwargs: Kwargs) -> Formula | None:
    tensors = list(tensors_of((*args, *kwargs.values())))
    if not _CORRECTIONS[func].applies(args, kwargs) or kwargs.get("out") is not None:
        return None
    if dispatcher.inside_kernel() or not any(_may_move(x) for x in tensors):
        return None
    if not all(x.numel() and x.layout == torch.strided for x in tensors):
        return None
    kinds = autograd.transforms()
    if func in _SCATTERS and "Jvp" in kinds and "prod" in (*args[4:], kwargs.get("reduce")):
        raise NotImplementedError(
            'PyTorch has no forward-mode derivative for scatter_reduce with reduce="prod", and '
            "would give zeros. Use jacrev."
        )
    order = kinds.count("Grad") + kinds.count("Jvp") + state.plain_orders
    if "Jvp" in kinds and not state.plain_orders and torch.is_grad_enabled():
        with native.without_modes():
            order += any(native.plain(x).requires_grad for x in tensors)
    correction = _CORRECTIONS[func]
    if order > 1:
        return correction.nested
    return correction.forward if "Jvp" in kinds else correction.reverse


def _may_move(x: Tensor) -> bool:
    is_tracked = native.is_wrapped(x) or (state.plain_orders > 0 and x.requires_grad)
    return is_tracked and (x.is_floating_point() or x.is_complex())


def _corrected(func: TorchFunction, formula: Formula, /, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's own value, checks and side effects, with the derivatives of the formula."""
    target = args[0] if _CORRECTIONS[func].in_place or kwargs.get("inplace") else None
    if target is not None:
        args = target.clone(), *args[1:]
    constants = modes.substitute(lambda x: x.detach() if _may_move(x) else x, args)
    if target is not None:
        constants = constants[0].clone(), *constants[1:]
    value = func(*constants, **modes.substitute(lambda x: x.detach(), kwargs))
    values = list(value) if isinstance(value, tuple) else [value]
    keywords = {_KEYWORDS.get(key, key): x for key, x in kwargs.items() if key != "out"}
    with dispatcher.without_autocast():
        found = formula(value, *modes.substitute(_widened, args), **keywords)
        for n, model in enumerate(found if isinstance(found, tuple) else (found,)):
            result = model.reshape(values[n].shape).to(values[n].dtype, copy=True)
            result.detach().copy_(values[n])
            values[n] = result
    if isinstance(value, tuple):
        return type(value)(values)
    return values[0] if target is None else target.copy_(values[0])


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def _keeping_tangents(func: TorchFunction, /, *args: object, **kwargs: object) -> Any:
    """An operator with only a reverse-mode derivative drops its tangents without a word."""
    result = func(*args, **kwargs)
    outputs = [x for x in tensors_of([result]) if _may_move(x)]
    inputs = tensors_of((*args, *kwargs.values()))
    if outputs and not any(map(_has_tangent, outputs)) and any(map(_has_tangent, inputs)):
        raise NotImplementedError(
            f"The operator {func} has no forward-mode derivative, and would give zeros. Wrap it "
            f"in an autograd.Function that has a jvp method, or detach its inputs."
        )
    return result


def _has_tangent(x: Tensor) -> bool:
    return forward_ad.unpack_dual(x).tangent is not None
