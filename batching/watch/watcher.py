"""The watched run: a TorchFunctionMode for what the dispatcher cannot see."""

import sys
from typing import Any

import torch
from torch import Tensor

from batching.core import levels
from batching.core.errors import FallbackError, describe
from batching.core.internals import dispatcher, modes, native
from batching.core.levels import Level, Refusal
from batching.core.values import trees
from batching.core.values.inputs import Batch
from batching.rules.aliasing import copies
from batching.rules.arguments import tensors_of
from batching.schedule.plan import Plan
from batching.watch import refusals
from batching.watch.autograd.inner_grad import GradLevel
from batching.watch.specials import SPECIAL

# These may return the memory of an object that lives outside the function.
_BORROWERS = {torch.as_tensor, torch.asarray, torch.from_numpy, torch.frombuffer}


def call(plan: Plan, batch: Batch, leaves: list[Any], level: Level) -> Any:
    """Call the function under the watcher. The level is open, and its owner closes all above it."""
    level.run.watched, level.run.sites = True, plan.sites
    grad = GradLevel(level) if plan.grad else None
    watcher = _Watcher(level, grad)
    level.run.made = watcher.made
    try:
        if grad is None:
            result = modes.call_under(watcher, batch.call, plan.func, leaves)
        else:
            result = grad.call(modes.call_under, watcher, batch.call, plan.func, leaves)
        if level.run.copies is not None:
            level.run.copies.after_call()
            level.run.copies.before_read((leaves, trees.tensors_in(result)))
    finally:
        watcher.is_over = True
    if watcher.caught is not None:
        levels.send(watcher.caught)
    return result


class _Watcher(torch.overrides.TorchFunctionMode):
    # After Ctrl-C, PyTorch may put a mode back on the stack once its run has ended.
    is_over = False

    def __init__(self, level: Level, grad: GradLevel | None) -> None:
        super().__init__()
        self.level = level
        self.grad = grad
        self.is_in_graph = dispatcher.records_graph()
        self.made: dict[int | None, Any] = {}
        # For an error from a call on mapped tensors. If the function returns, it has caught that.
        self.caught: Refusal | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.is_over or native.depth() < self.level.number or dispatcher.inside_kernel():
            return func(*args, **kwargs)
        if self.grad is not None:
            args, kwargs = self.grad.prepare(func, args, kwargs)
        if self.level.run.copies is not None:
            self.level.run.copies.before_read((*args, *kwargs.values()))
        if self.level.run.suspended:
            return func(*args, **kwargs)
        if dispatcher.records_graph() and not self.is_in_graph:
            self._refuse_graph((*args, *kwargs.values()))
        asked = self.level.run.questions
        try:
            if func in SPECIAL:
                result = SPECIAL[func](self.level, func, args, kwargs)
                if result is not NotImplemented:
                    return result
            result = func(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError) as error:
            # A rule that asks a question has split off the examples that it rejects.
            agreed = self.level.run.questions > asked
            self._note_error(error, () if agreed else (*args, *kwargs.values()))
            raise
        finally:
            if self.level.run.copies is not None and self.level.run.signal is None:
                self.level.run.copies.after_call()
        if isinstance(result, Tensor):
            return self._note(result, func, args, kwargs, 0)
        if type(result) is tuple and result and isinstance(result[0], Tensor):
            return tuple(self._note(x, func, args, kwargs, n) for n, x in enumerate(result))
        return result

    def _refuse_graph(self, values: Any) -> None:
        """The graph would hold the operators below the level, and its inputs as constants."""
        if any(native.mapped_size(x, self.level.number) for x in tensors_of(values)):
            cause = "a mapped tensor is traced into a graph, as by make_fx or torch.func.linearize"
            levels.refuse(cause, "Trace outside the map, or use torch.func.jvp.", level=self.level)

    def _note_error(self, error: Exception, values: Any) -> None:
        level = self.level
        if isinstance(error, FallbackError) or self.caught is not None:
            return
        self.caught = refusals.recognise(error, level, self.grad is not None)
        sizes = (native.mapped_size(x, level.number) or 0 for x in tensors_of(values))
        if self.caught is None and max(sizes, default=0) > 1:
            cause = f"the function catches {describe(error)} that only some examples may cause"
            self.caught = Refusal(level, cause, "Test for the cause with an `if` instead.")

    def _note(self, result: Any, func: Any, args: Any, kwargs: Any, position: int) -> Any:
        """Remember where a new shared tensor was made, or give it a batch dim if that is known."""
        level = self.level
        if not isinstance(result, Tensor) or native.mapped_size(result, level.number) is not None:
            return result
        storage = native.storage_id(result)
        given = tensors_of((*args, *kwargs.values()))
        if any(native.storage_id(tensor) == storage for tensor in given):
            return result
        if getattr(func, "__name__", "") == "__get__" or (
            func in _BORROWERS and not isinstance(args[0], (Tensor, list, tuple, int, float))
        ):
            return result
        if (found := copies.find(result)) is not None:
            # It stands in for a view, so it is its source that would need the batch dim.
            self.made[storage] = self.made.get(found[1].source)
            return result
        caller = modes.caller(sys._getframe(2))
        site = func, caller.f_code, caller.f_lasti, position
        if site not in level.run.sites or result.layout != torch.strided:
            self.made[storage] = site
            return result
        with native.without_transforms():
            seed = torch.empty(level.size, device=result.device)
        # Under nested maps, the result may be mapped at another level already.
        anchor = native.attach(seed, 0, level.number) + result.detach().new_zeros(())
        return anchor.new_empty(result.shape, dtype=result.dtype).copy_(result)
