"""Records the calls that a function makes on mapped tensors, and checks each one on its own."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batching.core import questions
from batching.core.annotations import Args, Kwargs, TorchFunction
from batching.core.errors import Place, name_of, user_place
from batching.core.internals import modes, native
from batching.core.levels import state
from batching.core.values import trees
from batching.diagnostics import compare
from batching.entry.transform import vmap


class _Recorded(NamedTuple):
    data: Tensor  # with a leading dim for each of the levels
    levels: list[int]
    needs_grad: bool


class RecordedCall(NamedTuple):
    func: Any
    operands: list[_Recorded]
    # Calls `func` with other tensors in the operands' places.
    apply: Callable[..., Any]
    place: Place

    def describe(self) -> str:
        shapes = [
            f"{list(data.shape[len(levels) :])} {str(data.dtype).removeprefix('torch.')}"
            f" ({'mapped' if levels else 'shared'})"
            for data, levels, _ in self.operands
        ]
        name = str(self.func) if hasattr(self.func, "_schema") else name_of(self.func)
        return f"{name} on {', '.join(shapes)}\n  at {self.place}\n    {self.place.source()}"


class _Recorder(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[RecordedCall] = []

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name != "__get__" and "empty" not in name and func is not torch.autograd.grad:
            self.note(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))

    def note(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> None:
        tensors: list[Tensor] = []
        modes.substitute(lambda x: tensors.append(x) or x, (args, kwargs))  # type: ignore[func-returns-value]
        if state.top is None or not any(map(native.is_mapped, tensors)):
            return
        operands = []
        with native.without_modes(), native.without_transforms():
            for tensor in tensors:
                data, levels = questions.by_level(tensor)
                operands.append(_Recorded(data.detach().clone(), levels, native.needs_grad(tensor)))

        def apply(*others: Tensor) -> Any:
            remaining = iter(others)
            positional, keywords = modes.substitute(lambda _: next(remaining), (args, kwargs))
            result = func(*positional, **keywords)
            return others[0] if result is None else result

        named = args[0] if func is native.apply_function else func
        self.calls.append(RecordedCall(named, operands, apply, user_place()))


def first_difference(run: Callable[[], Any]) -> tuple[RecordedCall, str] | None:
    """The first call of a mapped run that differs from a loop over its own inputs."""
    recorder = _Recorder()
    try:
        state.observer = recorder.note
        with contextlib.suppress(Exception):  # the calls up to the error are what we want
            modes.call_under(recorder, run)
    finally:
        state.observer = None
    # Strides differ harmlessly too, so they are blamed only if nothing else is.
    for test in (_results, _inner_gradients, _strides):
        for call in recorder.calls:
            try:
                problem = test(call)
            except Exception:  # the call does not run alone, even in a loop
                continue
            if problem is not None:
                return call, problem
    return None


def _results(call: RecordedCall) -> str | None:
    return _beside_loop(call, call.apply, differentiable=True)


def _inner_gradients(call: RecordedCall) -> str | None:
    """Under torch.func.grad, backward operators are batched by rules of their own."""
    slots = tuple(n for n, operand in enumerate(call.operands) if operand.needs_grad)

    def total(*tensors: Tensor) -> Any:
        outputs = trees.tensors_in(call.apply(*(x.clone() for x in tensors)))
        floats = [x for x in outputs if x.is_floating_point()]
        return sum((x * torch.arange(x.numel()).cos().view(x.shape).to(x)).sum() for x in floats)

    problem = slots and _beside_loop(call, torch.func.grad(total, slots), differentiable=False)
    return f"in its gradient, {problem}" if problem else None


def _strides(call: RecordedCall) -> str | None:
    def order(*tensors: Tensor) -> list[Tensor]:
        outputs = trees.tensors_in(call.apply(*tensors))
        dims = [[d for d in range(x.ndim) if x.shape[d] > 1 and x.stride(d)] for x in outputs]
        return [torch.tensor(sorted(d, key=x.stride)) for x, d in zip(outputs, dims)]

    differs = _beside_loop(call, order, differentiable=False)
    return differs and "its output has its dims in another order in memory, by their strides"


def _beside_loop(
    call: RecordedCall, function: Callable[..., Any], differentiable: bool
) -> str | None:
    sources = [
        data.detach().requires_grad_(differentiable and needs_grad)
        for data, _, needs_grad in call.operands
    ]
    mapped = looped = function
    for number in sorted({n for operand in call.operands for n in operand.levels}, reverse=True):
        dims = tuple(0 if number in operand.levels else None for operand in call.operands)
        mapped = vmap(mapped, dims, randomness="different", fallback="allow")
        looped = _loop(looped, dims)
    with torch.enable_grad():
        return compare.difference(
            lambda: mapped(*(x.clone() for x in sources)),
            lambda: looped(*(x.clone() for x in sources)),
        )


def _loop(function: Callable[..., Any], dims: tuple[int | None, ...]) -> Callable[..., Any]:
    def looped(*tensors: Tensor) -> Any:
        size = next(len(x) for x, dim in zip(tensors, dims) if dim is not None)
        rows = (
            [(x if d is None else x[n]).clone() for x, d in zip(tensors, dims)] for n in range(size)
        )
        flat = [trees.flatten(function(*row)) for row in rows]
        columns = zip(*(leaves for leaves, _ in flat))
        stacked = [torch.stack([torch.as_tensor(x) for x in column]) for column in columns]
        return trees.unflatten(flat[0][1], stacked)

    return looped
