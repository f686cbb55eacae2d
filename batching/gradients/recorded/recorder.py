"""Chooses the program for each chunk, and records one where none fits."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

from batching.core import devices
from batching.core.errors import FallbackError, user_place
from batching.core.internals import dispatcher, fakes, recording
from batching.core.levels import state
from batching.core.outside.snapshot import Snapshot
from batching.core.values import outputs, trees
from batching.core.values.inputs import Batch
from batching.core.values.selections import Selection
from batching.gradients.capture import masks
from batching.gradients.collect.collectors import Collector
from batching.gradients.engine import GradientCall
from batching.gradients.mistakes import Warner
from batching.gradients.recorded import guards
from batching.gradients.recorded.program import Compiled, Program, Results, Varying, rehearse
from batching.gradients.recorded.signature import Signature
from batching.schedule import steps
from batching.schedule.chunking import memory, meter
from batching.schedule.plan import Plan

# A function may be recorded so many times at once, and earns one more with so many chunks.
_RECORDINGS, _CHUNKS_FOR_ONE = 16, 100
_MOST_SITUATIONS = 8
# So many examples cost little more than one.
_FEW = 16


class _Situation:
    """The calls that differ only in their examples, and in the values of tensors."""

    # Why they run eagerly, if they do.
    obstacle: str | None = None
    guard: guards.Guard | None = None

    def __init__(self, signature: Signature) -> None:
        self.key, self.objects = signature.key, signature.objects
        self.programs: list[Program] = []

    def holds(self) -> bool:
        is_fresh = self.guard is not None and self.guard.holds(self._is_seen)
        return is_fresh and all(program.has_its_tensors() for program in self.programs)

    def _is_seen(self, tensor: Tensor) -> bool:
        return any(id(tensor) in program.seen for program in self.programs)


class Recorder:
    """The programs of one gradient function."""

    def __init__(self, backend: recording.Backend, warner: Warner, reports_norms: bool) -> None:
        self.backend, self.warner, self.reports_norms = backend, warner, reports_norms
        # The last used comes first.
        self.situations: list[_Situation] = []
        self.compiled: list[Compiled] = []
        self.allowance = float(_RECORDINGS)
        # The shapes of the last call, if one run of a graph has served it.
        self.whole: object = None
        self.suspects: guards.Suspects = frozenset()
        # What the recordings so far have shown of the batches.
        self.sizes: set[int] = set()
        # The capacities with room to spare.
        self.roomy: list[int] = []
        self.shapes: list[list[tuple[int, ...]]] = []

    def call(self, plan: Plan, batch: Batch, collector: Collector, has_aux: bool) -> GradientCall:
        return RecordedCall(self, plan, batch, collector, has_aux)

    def situation(self, signature: Signature) -> _Situation:
        self.allowance = min(_RECORDINGS, self.allowance + 1 / _CHUNKS_FOR_ONE)
        for n, found in enumerate(self.situations):
            if found.key == signature.key and found.holds():
                self.situations.insert(0, self.situations.pop(n))
                return found
        return _Situation(signature)

    def program(
        self, call: "RecordedCall", situation: _Situation, signature: Signature, size: int
    ) -> Program | None:
        """None if the chunk has to run eagerly."""
        most, fitting = call.room_for(size), []
        for program in situation.programs:
            # One that is made for just the size that it met is no match for Poisson sampling.
            passes = 2 if program.capacity in self.roomy else 1
            if size <= passes * program.capacity and program.capacity <= most:
                fitting += [program] if program.accepts(signature.shapes) else []
        if fitting:
            return min(fitting, key=lambda x: math.ceil(size / x.capacity) * (x.capacity + _FEW))
        if situation.obstacle is not None or not devices.may_read_values():
            return None
        if self.allowance < 1:
            self.warner.warn("too often", _TOO_OFTEN)
            return None
        self.allowance -= 1
        self.sizes.add(size)
        self.shapes.append(signature.shapes)
        capacity = size if len(self.sizes) == 1 else self._roomy(size, most)
        try:
            program = self._recorded(call, situation, signature, capacity)
            program.compile(self.backend, self.compiled)
        except Exception as error:
            if memory.ran_out(error):
                raise
            situation.obstacle = _obstacle(error)
            return None
        situation.programs.append(program)
        return program

    def _roomy(self, size: int, most: int) -> int:
        """With an earlier capacity, a loss that is recorded again need not be compiled again."""
        if fitting := [x for x in self.roomy if size <= 2 * x and x <= most]:
            return max(fitting)
        self.roomy.append(min(most, size + math.ceil(2 * size**0.5)))
        return self.roomy[-1]

    def _recorded(
        self, call: "RecordedCall", situation: _Situation, signature: Signature, capacity: int
    ) -> Program:
        roots = [call.plan.options.func, call.reach, signature.objects]
        if situation not in self.situations:
            if self.situations and (last := self.situations[0].guard) is not None:
                self.suspects |= last.suspects()
            self.situations[:] = [situation, *self.situations[: _MOST_SITUATIONS - 1]]
        try:
            self._rehearse(call, signature, roots)
            volatile = guards.volatile_in(Snapshot(roots))
            with guards.hidden(roots, self.suspects | volatile) as hiding:
                try:
                    program = self._traced(call, signature, capacity)
                finally:
                    situation.guard = guards.Guard(hiding)
                if hiding.were_read:
                    raise recording.Unrecordable(_READS_STATE)
            if hiding.logs_tensors:
                raise recording.Unrecordable("it keeps tensors in a list from outside it")
        finally:
            if situation.guard is None:
                with guards.hidden(roots, self.suspects) as hiding:
                    situation.guard = guards.Guard(hiding)
        return program

    def _rehearse(self, call: "RecordedCall", signature: Signature, roots: list[Any]) -> None:
        """Narrow the suspects down to those that the loss does not read."""
        before = Snapshot(roots)
        rehearse(call, signature)
        self.suspects |= guards.suspects_in(before)
        while self.suspects:
            with guards.hidden(roots, self.suspects) as hiding:
                try:
                    rehearse(call, signature)
                    unread = hiding.unread(self.suspects)
                except Exception:  # a stand-in has got in the way
                    unread = frozenset()
            if unread == self.suspects:
                return
            self.suspects = unread

    def _traced(self, call: "RecordedCall", signature: Signature, capacity: int) -> Program:
        alike = [x for x in self.shapes if list(map(len, x)) == list(map(len, signature.shapes))]
        varying: Varying = [
            [dim for dim, lengths in enumerate(zip(*shapes)) if len(set(lengths)) > 1]
            for shapes in zip(*alike)
        ]
        if any(varying):
            # Some code takes only a plain int for a length.
            with contextlib.suppress(TypeError, RuntimeError):
                return Program(call, signature, capacity, varying, self.reports_norms)
        return Program(call, signature, capacity, [[] for _ in varying], self.reports_norms)


_READS_STATE = "it reads state that it changes or that may change unseen, such as an iterator"
_TOO_OFTEN = (
    "the loss has to be recorded again and again, since something that it reads keeps changing. "
    "So most calls run eagerly. Keep a setting that changes at each step in a tensor, and change "
    "that in place. If the loss fixes the lengths of the examples, pad them to a few lengths."
)


def _obstacle(error: Exception) -> str:
    cause = str(error).strip().partition("\n")[0]
    if isinstance(error, FallbackError):
        cause = cause.partition(": ")[2].partition(", so ")[0]
        return f"the loss cannot be recorded: {cause}"
    if fakes.needs_data(error):
        cause = "Python reads the values of a tensor, or they decide a shape"
    place = user_place(error.__traceback__)
    cause = cause.removeprefix(f"At {place}, ").partition(". That cannot be traced")[0]
    return f"the loss cannot be recorded at {place}: {cause.rstrip('.')}"


class RecordedCall(GradientCall):
    """A call whose chunks run as graphs where they can."""

    repeats_measured = True
    largest = 0
    ran_whole = False

    def __init__(
        self, recorder: Recorder, plan: Plan, batch: Batch, collector: Collector, has_aux: bool
    ) -> None:
        super().__init__(plan, batch, collector, has_aux)
        self.recorder = recorder

    def room_for(self, size: int) -> int:
        """The most examples that a graph for a chunk of this size may have."""
        options, self.largest = self.plan.options, max(self.largest, size)
        if isinstance(options.chunk_size, int):
            return options.chunk_size
        if size < self.size or options.max_memory is not None:
            return self.largest + self.largest // 4
        return max(4 * size, _FEW)

    def run(self) -> Tensor:
        """After a call that one run of a graph has served, the next need not choose its chunks."""
        recorder, options = self.recorder, self.plan.options
        shapes = self.irregular or [x.shape for x in self.leaves if isinstance(x, Tensor)]
        is_plain = not (options.progress or state.only_loops or dispatcher.count_dispatch_modes())
        if is_plain and recorder.whole == shapes and self._replay_whole():
            assert self.losses is not None
            return self.losses
        losses = super().run()
        recorder.whole = shapes if self.ran_whole else None
        return losses

    def _replay_whole(self) -> bool:
        signature = Signature(self, self, self.model)
        situation = self.recorder.situation(signature)
        for program in situation.programs:
            if program.capacity == self.size and program.accepts(signature.shapes):
                try:
                    return self._replay(None, self, signature, situation, program)
                except RuntimeError as error:
                    if not (memory.ran_out(error) and self._start_over()):
                        raise
        return False

    def work(self, schedule: steps.Schedule, chunk: Selection) -> None:
        if meter.is_running() or dispatcher.is_tracing() or state.only_loops:
            return super().work(schedule, chunk)
        if self.irregular or tuple in map(type, chunk.leaves):
            super().work(schedule, chunk)
            return self._warn("only plain, dense tensors can be the examples of a graph")
        signature = Signature(self, chunk, self.model)
        situation = self.recorder.situation(signature)
        program = self.recorder.program(self, situation, signature, chunk.size)
        if program is None or not self._replay(schedule, chunk, signature, situation, program):
            super().work(schedule, chunk)
            if situation.obstacle is not None:
                self._warn(situation.obstacle)

    def _warn(self, obstacle: str) -> None:
        self.recorder.warner.warn(obstacle, f"{obstacle}. So it runs eagerly, and not compiled.")

    def _replay(
        self,
        schedule: steps.Schedule | None,
        chunk: Selection,
        signature: Signature,
        situation: _Situation,
        program: Program,
    ) -> bool:
        """False if the chunk has to run eagerly after all."""
        shares_draws = program.draws and self.plan.options.randomness == "same"
        if shares_draws and not chunk.size == self.size <= program.capacity:
            return False
        self.collector.start_chunk()
        pieces: list[steps.Result] = []
        doubted: list[int] = []
        for start in range(0, chunk.size, program.capacity):
            count = min(program.capacity, chunk.size - start)
            try:
                results = program.run(signature, start, count)
            except (RuntimeError, IndexError) as error:
                if memory.ran_out(error):
                    situation.programs.remove(program)
                    raise
                return False  # the eager call says better what is wrong with the examples
            flags = [] if results.doubts is None else results.doubts.tolist()[:count]
            if any(flags) and shares_draws:
                return False
            pieces += self._deliver(program, results, chunk.start + start, count, flags)
            doubted += [start + n for n, flag in enumerate(flags) if flag]
        self.commit(pieces)
        self.ran_whole = chunk.size == self.size == program.capacity
        if doubted:
            rows = torch.tensor(doubted, device="cpu")
            with masks.kept():
                self.work_on_some(schedule or steps.Schedule(self.plan, self), chunk, rows)
        return True

    def _deliver(
        self, program: Program, results: Results, first: int, count: int, doubts: list[bool]
    ) -> list[steps.Result]:
        if doubts and all(doubts):
            return []
        rows: Any = slice(first, first + count)
        picked: Any = slice(count)
        if any(doubts):
            picked = torch.tensor([n for n in range(count) if not doubts[n]], device="cpu")
            rows, count = picked + first, len(picked)

        def pick(tensor: Tensor) -> Tensor:
            return tensor if count == program.capacity else tensor[picked]

        self.reached = self.reached or program.reached
        if count == self.size == program.capacity:
            self.losses = results.losses
            self.collector.open(rows)
        else:
            self.open(rows, pick(results.losses))
        with dispatcher.without_autocast():
            program.deliver(self.collector, results.ending, pick)
        if self.extras is None:
            return []
        leaves = [pick(x).clone() if isinstance(x, Tensor) else x for x in results.aux]
        piece = outputs.read(self.plan.options, (None, trees.unflatten(program.aux_tree, leaves)))
        return [(piece, rows if any(doubts) else first, count)]
