"""An autograd.Function inside a map or a Jacobian, with or without `setup_context`.

Its `forward` runs in place, as ordinary mapped code without gradients. A node for its `backward`
is then put on the results.
"""

import inspect
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import Function

from batching import rejoin
from batching.autograd import nodes
from batching.autograd.context import FunctionContext, Stored
from batching.autograd.derivatives import FunctionDerivatives, Side, outline
from batching.autograd.operands import any_needs_grad, as_seen
from batching.core import levels
from batching.core.annotations import Args, Kwargs, TorchFunction
from batching.core.internals import autograd, dispatcher, modes, native, patches
from batching.core.internals import nodes as graph_nodes
from batching.core.levels import Level
from batching.rules.arguments import tensors_of

_CURE = "Pass it every tensor that needs a gradient, and save only values in ctx."


class _JacobianState(threading.local):
    in_jacobian = False
    # How many Jacobians are now recording with plain autograd, outside any transform.
    plain_orders = 0


state = _JacobianState()


def _is_inside() -> bool:
    if levels.state.top is None and not state.in_jacobian:
        return False
    if not autograd.transforms_are_active() or dispatcher.inside_kernel():
        return False
    level = _innermost_level()
    return state.in_jacobian if level is None else level.run.scheduled and not level.run.suspended


def _innermost_level() -> Level | None:
    return next(filter(None, map(levels.find, reversed(native.open_vmaps()))), None)


@native.never_compiled
def _apply(function: type[Function], /, *args: object, **kwargs: object) -> Any:
    has_rule = function.vmap is not Function.vmap and autograd.has_setup_context(function)
    # Within two forward modes, PyTorch hides a Function's `jvp` from the outer one.
    if has_rule and (not state.in_jacobian or autograd.transforms().count("Jvp") < 2):
        return _plain_apply(function, *args, **kwargs)
    if autograd.has_setup_context(function):
        bound = inspect.signature(function.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        args, kwargs = bound.args, bound.kwargs
    return _Application(function, args, has_rule).run(kwargs)


class _Application:
    def __init__(self, function: type[Function], args: tuple[Any, ...], has_rule: bool) -> None:
        self.function = function
        self.args = args
        self.has_rule = has_rule
        self.is_old_style = not autograd.has_setup_context(function)
        self.positions = [n for n, x in enumerate(args) if isinstance(x, Tensor)]
        self.inputs = as_seen([args[n] for n in self.positions])
        self.ctx = FunctionContext()
        needs = dict(zip(self.positions, map(native.needs_grad, self.inputs)))
        self.ctx.needs_input_grad = tuple(needs.get(n, False) for n in range(len(args)))
        self.records = torch.is_grad_enabled() and any_needs_grad(self.inputs)
        self.level = _innermost_level()

    def run(self, kwargs: dict[str, Any]) -> Any:
        if kwargs and self.is_old_style:
            # Releases of PyTorch differ on what that means.
            self._give_up("has no setup_context and is given keywords", "Pass them by position.")
        if self.records and autograd.is_for_module_hooks(self.function):
            self._give_up("carries the backward hooks of a module", "Remove the hooks.")
        needs_node = self.records or autograd.in_forward_mode()
        draws = self.level and self.level.draws
        drawn = draws.count if draws else 0
        with torch.no_grad(), autograd.forward_mode_enabled(False):
            result = self._forward(kwargs)
        results = list(result) if isinstance(result, tuple) else [result]
        if self.records and draws and draws.count != drawn and _holds_random_state(self.ctx):
            self._give_up("keeps the random state, to draw the same numbers in its backward pass")
        results = self._recorded(results) if needs_node else list(map(self._unlinked, results))
        if not isinstance(result, tuple):
            return results[0]
        return result._make(results) if hasattr(result, "_make") else tuple(results)

    def _forward(self, kwargs: dict[str, Any]) -> Any:
        function, ctx, args = self.function, self.ctx, self.args
        if self.has_rule:
            constants = [x.detach() if isinstance(x, Tensor) else x for x in args]
            result = _plain_apply(function, *constants, **kwargs)
            function.setup_context(ctx, args, result)
            return result
        call = partial(rejoin.call_in_function, _forward, ctx, function, self.is_old_style)
        # Per-sample gradients never look at `.grad`.
        is_tapped = self.level is not None and self.level.run.reenter is not None
        if not (self.records and (self.is_old_style or is_tapped)):
            return call(args, kwargs, self.records)[0]
        guard = _OnlyInputs([args[n] for n in self.positions], self._give_up)
        return modes.call_over(guard, call, args, kwargs, True)[0]

    def _unlinked(self, result: object) -> object:
        """A result that has no gradient, although it may be an input or a view of one."""
        if not isinstance(result, Tensor) or _is_among(result, self.ctx.dirty_tensors):
            return result
        return result.detach() if native.needs_grad(result) else result

    def _recorded(self, results: list[Any]) -> list[Any]:
        ctx = self.ctx
        positions = [
            n
            for n, x in enumerate(results)
            if isinstance(x, Tensor)
            and (x.is_floating_point() or x.is_complex())
            and not _is_among(x, ctx.non_differentiable)
        ]
        if not positions:
            return list(map(self._unlinked, results))
        outputs = [results[n] for n in positions]
        is_dirty = [_is_among(x, ctx.dirty_tensors) for x in outputs]
        slots, stored, constants, originals = self._lay_out(outputs, is_dirty)
        derivatives = FunctionDerivatives(
            self.function,
            stored,
            Side([outline(x) for x in self.args], self.positions),
            Side([outline(x) for x in results], positions),
            originals,
        )
        with autograd.forward_mode_enabled(False):
            values = [
                x.detach().clone() if own else x.detach() for x, own in zip(outputs, is_dirty)
            ]
            values = as_seen([*values, *(x.detach() for x in constants)])
        with native.without_modes():
            attached = nodes.attach(derivatives, slots, [*self.inputs, *values])
        if any(callable(x) or hasattr(x, "__dict__") for x in stored.others.values()):
            _keep_examples()
        results = list(map(self._unlinked, results))
        for n, output, linked, own in zip(positions, outputs, attached, is_dirty):
            # Writing the same values again puts the node into the history of a changed input.
            results[n] = output.copy_(linked) if own else linked
        return results

    def _lay_out(
        self, outputs: list[Tensor], is_dirty: list[bool]
    ) -> tuple[nodes.Slots, Stored, list[Tensor], dict[int, Tensor]]:
        count = len(self.inputs)
        slots = nodes.Slots(count, len(outputs), [], [])
        position_of = {id(x): count + n for n, x in enumerate(outputs)}
        position_of |= {id(self.args[position]): n for n, position in enumerate(self.positions)}
        position_of |= {id(x): count + n for n, x in enumerate(outputs) if is_dirty[n]}
        constants: list[Tensor] = []

        def keep(tensor: Tensor, is_checked: bool) -> int:
            if id(tensor) not in position_of:
                self._check_constant(tensor)
                position_of[id(tensor)] = count + len(outputs) + len(constants)
                constants.append(tensor)
            slot = position_of[id(tensor)]
            slots.kept.append(slot)
            # As an attribute of its own node, an output would never be freed.
            slots.checked.append(is_checked or count <= slot < count + len(outputs))
            return len(slots.kept) - 1

        stored = Stored(self.ctx, keep)
        replaced = {
            n: x
            for n, x in enumerate(map(self.args.__getitem__, self.positions))
            if x is not self.inputs[n] and not native.is_wrapped(x) and x.requires_grad
        }
        for x in replaced.values():
            keep(x, False)
        originals = {n: replaced[slot] for n, slot in enumerate(slots.kept) if slot in replaced}
        return slots, stored, constants, originals

    def _check_constant(self, tensor: Tensor) -> None:
        if not self.is_old_style:
            return
        storages = {native.storage_id(self.args[n]) for n in self.positions}
        if self.records and native.needs_grad(tensor) and native.storage_id(tensor) not in storages:
            self._give_up("keeps a tensor with a graph of its own")
        is_nested = state.in_jacobian and autograd.count_derivatives() + state.plain_orders > 1
        if is_nested and (tensor.is_floating_point() or tensor.is_complex()):
            raise RuntimeError(
                f"{self.function.__name__}.forward keeps a tensor that is neither an argument nor "
                f"a result, so a second derivative would miss how that tensor changes. Save the "
                f"arguments, and compute it again in backward."
            )

    def _give_up(self, what: str, cure: str = _CURE) -> NoReturn:
        cause = f"the autograd.Function {self.function.__name__} {what}"
        if self.level is None:
            raise RuntimeError(f"Under a Jacobian, {cause}. {cure}")
        levels.refuse(cause, cure, level=self.level)


@rejoin.transparent
def _forward(
    ctx: Any, function: Any, is_old_style: bool, args: Args, kwargs: Kwargs, keeps: bool
) -> tuple[Any, object]:
    """Returning the context has the examples agree on the numbers that are deeper in it."""
    if is_old_style:
        result = function.forward(ctx, *args)
    else:
        result = function.forward(*args, **kwargs)
        function.setup_context(ctx, args, result)
    # A count of steps, say, has to outlive the interpreter's run.
    if names := rejoin.mapped_numbers(ctx):
        ctx.batching_numbers = names
        for name in names:
            dtype = torch.float64 if isinstance(value := getattr(ctx, name), float) else None
            setattr(ctx, name, torch.tensor(value, dtype=dtype))
    return result, ctx if keeps else None


class _OnlyInputs(modes.Mode):
    """A `forward` that uses a parameter from elsewhere may fill its `.grad` behind our back."""

    def __init__(self, inputs: Sequence[Tensor], give_up: Callable[[str], NoReturn]) -> None:
        self.storages = set(map(native.storage_id, inputs))
        self.give_up = give_up
        self.first_node = graph_nodes.next_number()

    def _is_own(self, tensor: Tensor) -> bool:
        """Groups that part and meet make new tensors out of sight, which keep their history."""
        if native.storage_id(tensor) in self.storages:
            return True
        with native.without_modes():
            node = next(x.grad_fn for x in native.layers(tensor) if x.requires_grad)
        return node is not None and graph_nodes.number_of(node) >= self.first_node

    def handle(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
        for x in tensors_of((*args, *kwargs.values())):
            if native.needs_grad(x) and not self._is_own(x):
                self.give_up("uses a tensor that requires grad and is none of its arguments")
        result = self.proceed(func, args, kwargs)
        self.storages.update(map(native.storage_id, tensors_of([result])))
        return result


def _is_among(tensor: Tensor, others: Sequence[Tensor]) -> bool:
    return any(tensor is other for other in others)


def _holds_random_state(ctx: FunctionContext) -> bool:
    values = list(vars(ctx).values())
    return any(isinstance(x, torch.Generator) for x in values) or any(
        x.dtype == torch.uint8 and not native.is_mapped(x) for x in tensors_of(values)
    )


def _keep_examples() -> None:
    """An object in `ctx` may hold mapped tensors, and use them in the backward pass."""
    level = levels.state.top
    while level is not None:
        level.run.keeps_examples, level = True, level.parent


_plain_apply = patches.divert_apply(_apply, _is_inside)
