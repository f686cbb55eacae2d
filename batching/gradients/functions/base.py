"""What all the gradient functions share."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from batching import rejoin
from batching.core import levels, pickles
from batching.core.errors import describe
from batching.core.internals import autograd, compiler, modules, native
from batching.core.options import Options
from batching.core.values.inputs import Batch
from batching.distributed import models
from batching.gradients import batches, lightning, mistakes, patterns
from batching.gradients.collect import clipping, collectors
from batching.gradients.models import ModelSnapshot
from batching.rules.dispatch import loader
from batching.schedule.plan import COMPILED_FROM, Plan

ChunkSize = int | Literal["auto"] | None
# It returns a scalar tensor, or with `has_aux` that and anything else.
Loss = Callable[..., Tensor | tuple[Tensor, Any]]
Patterns = str | Iterable[str] | None

_OPTIONS = "chunk_size", "randomness", "fallback", "max_memory", "progress"
_EXTRAS = "return_losses", "return_norms", "has_aux"


class _Compiling(threading.local):
    # True for `compile=True`, or what `torch.compile` has set.
    callback: object = False


_compiling = _Compiling()


class Outcome(NamedTuple):
    """What running a batch leaves. `reached` says that some example's loss has a gradient."""

    collector: collectors.Collector
    losses: Tensor
    aux: Any
    reached: bool


class GradientFunction:
    """A function of a batch. `arguments` are those of `maker`, its public function, by name."""

    joined_by: int | str = 0
    recorder: Any = None
    callback: object = None

    def __init__(self, maker: Callable[..., object], arguments: Mapping[str, Any]) -> None:
        self.maker, self.arguments = maker, dict(arguments)
        self.model: nn.Module = arguments["model"]
        given = {name: arguments[name] for name in _OPTIONS}
        self.options = options = Options(arguments["loss"], owner=maker.__name__, **given)
        if not callable(options.func) or not isinstance(self.model, nn.Module):
            raise TypeError(
                f"{options.owner}: expected a loss function and then the torch.nn.Module that it "
                f"calls, but got {describe(options.func)} and {describe(self.model)}."
            )
        self.check_arguments()
        self.__batching_plan__ = Plan(options, rejoin.interpreted)
        self.log = lightning.Log()
        self.warner = mistakes.Warner(options.name)

    def check_arguments(self) -> None:
        """Raise for a bad one, and put each in its plainest form."""
        self.options.check()
        if not isinstance(wanted := self.arguments.get("compile", False), bool):
            raise ValueError(f"{self.options.name}: compile is {wanted!r}. Give True or False.")
        if (given := self.arguments["parameters"]) is not None:
            self.arguments["parameters"] = patterns.checked(self.options.name, "parameters", given)

    def collector(self, snapshot: ModelSnapshot, size: int) -> collectors.Collector:
        raise NotImplementedError

    @native.skipped_by_compiler
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.entered(compiler.callback(), self.call, args, kwargs)

    @native.never_compiled
    def entered(self, callback: object, call: Callable[..., Any], *args: Any) -> Any:
        """Make a call. `callback` is that of the `torch.compile` around it, if there is one."""
        before = _compiling.callback
        try:
            wanted = self.arguments.get("compile")
            _compiling.callback = wanted is not None and (callback or wanted)
            return call(*args)
        finally:
            _compiling.callback = before

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.prepared():
            snapshot, batch = self.snapshot(), self.read(args, kwargs)
            outcome = self.run(batch, self.collector(snapshot, batch.size))
            self.check_reached(snapshot, batch.size, outcome.reached)
            modules.advance_power_iterations(snapshot.modules)
            return self.result(outcome)

    @contextlib.contextmanager
    def prepared(self) -> Iterator[dict[str, Tensor]]:
        """Around a call. Gives the parameters as `fully_shard` holds them, if it does."""
        loader.load()
        if native.depth():
            self._refuse_transforms()
        with contextlib.ExitStack() as stack:
            if torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(False))
            stack.enter_context(autograd.grad_mode(True))
            yield models.unwrap(stack, self.options.name, self.model)

    def snapshot(self) -> ModelSnapshot:
        name, given = self.options.name, self.arguments["parameters"]
        chosen = given and patterns.chosen(name, given, self.model)
        snapshot = ModelSnapshot(self.model, name, chosen)
        if "batch norm" not in self.warner.given and snapshot.normalises_over_batch():
            self.warner.warn("batch norm", mistakes.BATCH_NORM)
        return snapshot

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        batch = batches.read(self.options, args, kwargs)
        for n, complaint in batches.unmapped_lists(self.options, batch):
            self.warner.warn(f"list {n}", complaint)
        return batch

    def run(self, batch: Batch, collector: collectors.Collector) -> Outcome:
        # It imports rules, which importing the package must not, and which load in one order.
        from batching.gradients import engine

        has_aux, owner = self.arguments["has_aux"], getattr(self.options.func, "__self__", None)
        make = self._recorded_call() if _compiling.callback else engine.GradientCall
        model = collector.model
        with model.uncompiled(), self.log.deferred([*model.modules[:2], owner]):
            plan = self.__batching_plan__
            call: Any = None
            if batch.size >= COMPILED_FROM["auto"] and not has_aux:
                from batching.gradients import compiled  # most programs never need the compiler

                call = compiled.call_for(plan, batch, collector)
            call = call or make(plan, batch, collector, has_aux)
            call.on_start_over = self.log.forget
            losses = call.run()
        return Outcome(collector, losses, call.aux(), call.reached)

    def _recorded_call(self) -> Callable[..., Any]:
        if self.callback is not _compiling.callback:
            # These import the compiler, which takes seconds.
            from batching.core.internals import recording
            from batching.gradients.recorded.recorder import Recorder

            backend = recording.backend_of(_compiling.callback)
            if self.recorder is None or self.recorder.backend != backend:
                wants_norms = bool(self.arguments.get("return_norms"))
                self.recorder = Recorder(backend, self.warner, wants_norms)
            self.callback = _compiling.callback
        make: Callable[..., Any] = self.recorder.call
        return make

    def check_reached(self, snapshot: ModelSnapshot, size: int, reached: bool) -> None:
        if size and not reached:
            cause = mistakes.NOT_REACHED if snapshot.parameters else mistakes.ALL_FROZEN
            self.warner.warn("not reached", cause)

    def result(self, outcome: Outcome) -> Any:
        results = outcome.collector.result(), *self.wanted(outcome)
        return results if len(results) > 1 else results[0]

    def wanted(self, outcome: Outcome) -> list[Any]:
        """The extras that were asked for, in the order in which they are returned."""
        found: list[Any] = [outcome.losses] if self.arguments["return_losses"] else []
        if isinstance(outcome.collector, clipping.ClippedSum) and self.arguments["return_norms"]:
            found.append(outcome.collector.reported_norms())
        return [*found, outcome.aux] if self.arguments["has_aux"] else found

    def combination(self) -> int | str | tuple[int | str, ...]:
        """How results for parts of a batch join: 0 where they concatenate, "sum" where they add."""
        count = sum(bool(self.arguments.get(name)) for name in _EXTRAS)
        return (self.joined_by, *[0] * count) if count else self.joined_by

    def _refuse_transforms(self) -> None:
        name = self.options.name
        cure = "Call it outside, or use vmap of torch.func.grad."
        level = levels.current()
        if level is not None:
            levels.refuse(f"{name} is called inside the map", cure, level=level)
        raise RuntimeError(f"{name} runs autograd itself, and so not under a transform. {cure}")

    def __reduce__(self) -> tuple[Any, ...]:
        return pickles.made_by(self.maker, self.arguments)

    def __repr__(self) -> str:
        return f"<{self.options.name}>"
