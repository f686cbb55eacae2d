"""The mode under which a function runs. It meets each PyTorch call, whatever the code calls it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from batching.core import levels
from batching.core.annotations import Args, Kwargs, TorchFunction
from batching.core.internals import dispatcher, modes, native, patches
from batching.core.internals.dispatcher import count_dispatch_modes
from batching.core.internals.modes import call_under
from batching.core.internals.native import level_of, saved_tensor_hooks
from batching.core.levels import Level, Signal
from batching.core.needs import Need
from batching.rules.arguments import tensors_of
from batching.rules.operators import scalars
from batching.watch import writes
from batching.watch.differentiation import flags_and_hooks
from batching.watch.differentiation.grad_level import GradLevel, outside_inference
from batching.watch.effects import READERS
from batching.watch.failures import Failures
from batching.watch.sites import Sites
from batching.watch.specials import SPECIAL

# Most calls of a model are these, which read no data and make no tensor.
PASSIVE = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point}
PASSIVE |= {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_nested")
}


_NO_KEYWORDS: dict[str, Any] = {}


def _uncompiled(function: Callable[..., Any], *args: object) -> Any:
    with patches.uncompiled:
        return function(*args)


class Watcher(modes.Mode):
    # After Ctrl-C, PyTorch may put a mode back on the stack once its run has ended.
    is_over = False
    hooks = None
    grad: GradLevel | None = None
    sites: Sites | None = None
    failures: Failures | None = None
    # Whether the whole call is traced, by make_fx.
    is_in_graph = False

    def __init__(self, level: Level) -> None:
        self.level = level
        self.hooks = saved_tensor_hooks(False)
        level.run.watched = True
        if count_dispatch_modes():
            self.is_in_graph = dispatcher.records_graph()

    def call(self, function: Callable[..., Any], args: Any) -> Any:
        """Make the call that is the run. The level is open, and its owner closes all above it."""
        run = self.level.run
        if run.needs and Need.UNCOMPILED in run.needs:
            function = partial(_uncompiled, function)
        try:
            if run.needs and Need.GRAD_LEVEL in run.needs:
                self.grad, run.watch = GradLevel(self.level), partial(call_under, self)
                result = self.grad.call(call_under, self, function, *args)
            else:
                result = call_under(self, function, *args)
            if run.copies is not None:
                run.copies.finish(args, result)
            return result
        finally:
            self.is_over, run.watch = True, None

    def outcome(self, error: Exception | None) -> Signal | None:
        """What has to follow the run, which has returned or raised this error."""
        run = self.level.run
        if run.signal is not None or (error is None and not (self.failures or run.partial_errors)):
            return run.signal
        return self._failures().outcome(error)

    def handle(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
        return self.__torch_function__(func, None, args, kwargs)

    @native.never_compiled
    def __torch_function__(
        self, func: TorchFunction, types: object, args: Args = (), kwargs: Any = _NO_KEYWORDS
    ) -> Any:
        # Without `types`, the call comes from a mode above, which has asked the compiler already.
        if (types is not None and is_dynamo_compiling()) or func in PASSIVE:
            return func(*args, **kwargs)
        if types:
            args, kwargs = modes.with_real_operands(types, args, kwargs)
        level = self.level
        run = level.run
        run.calls += 1
        if (func not in READERS or (kwargs and not writes.KEYWORDS.isdisjoint(kwargs))) and not (
            self.is_over or native.depth() < level.number or dispatcher.inside_kernel()
        ):
            writes.before_call(level, func, args, kwargs)
        try:
            if (
                run.copies is not None
                or self.grad is not None
                or run.reads is not None
                or saved_tensor_hooks(False) != self.hooks
                or count_dispatch_modes()
            ):
                result = self._inspect(func, args, kwargs)
            elif (
                func not in SPECIAL
                or self._is_bystander()
                or (result := SPECIAL[func](level, func, args, kwargs)) is NotImplemented
            ):
                result = func(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError, KeyError) as error:
            if (result := scalars.retry_on_device(func, args, kwargs)) is not NotImplemented:
                return result
            if run.scheduled and run.signal is None and not self._is_bystander():
                self._failures().note(error, func, args, kwargs)
            raise
        if isinstance(result, Tensor):
            if level_of(result) == level.number:
                return result
            return self._note(result, func, args, kwargs)
        if type(result) is tuple and result and isinstance(result[0], Tensor):
            for x in result:
                if type(x) is not Tensor or level_of(x) != level.number:
                    return tuple([self._note(x, func, args, kwargs) for x in result])
        return result

    def _is_bystander(self) -> bool:
        """Whether the call is not the function's own, on the level's examples."""
        return (
            self.is_over
            or self.level.run.suspended
            or native.depth() < self.level.number
            or dispatcher.inside_kernel()
        )

    def _inspect(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
        level, run = self.level, self.level.run
        if self.is_over or native.depth() < level.number or dispatcher.inside_kernel():
            return func(*args, **kwargs)
        if self.grad is not None:
            if torch.is_inference_mode_enabled():
                return outside_inference(self._inspect, func, args, kwargs)
            args, kwargs = self.grad.prepare(func, args, kwargs)
        if run.reads is not None:
            writes.note_reads(run.reads, func, args, kwargs)
        if run.copies is not None:
            run.copies.before_read((*args, *kwargs.values()))
        if run.suspended:
            return func(*args, **kwargs)
        if saved_tensor_hooks(False) != self.hooks:
            flags_and_hooks.hooks_changed(level)
        if count_dispatch_modes() and not self.is_in_graph and dispatcher.records_graph():
            self._refuse_graph((*args, *kwargs.values()))
        try:
            special = SPECIAL.get(func)
            result = NotImplemented if special is None else special(level, func, args, kwargs)
            result = func(*args, **kwargs) if result is NotImplemented else result
            if run.copies is not None and torch.is_inference_mode_enabled():
                run.copies.note_result(args, kwargs, result)
            return result
        finally:
            if run.copies is not None and run.signal is None:
                run.copies.after_call()

    def _refuse_graph(self, values: Any) -> None:
        """The graph would hold the operators below the level, and its inputs as constants."""
        if any(native.is_mapped_at(x, self.level.number) for x in tensors_of(values)):
            cause = "a mapped tensor is traced into a graph, as by make_fx or torch.func.linearize"
            levels.refuse(cause, "Trace outside the map, or use torch.func.jvp.", level=self.level)

    def _failures(self) -> Failures:
        self.failures = self.failures or Failures(self.level, self.grad is not None)
        return self.failures

    def _note(self, result: object, func: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
        if (
            not isinstance(result, Tensor)
            or native.is_mapped_at(result, self.level.number)
            or self._is_bystander()
        ):
            return result
        self.sites = self.sites or Sites(self.level)
        return self.sites.note(result, func, args, kwargs)
