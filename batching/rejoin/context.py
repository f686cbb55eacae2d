"""The state of one interpreted run: its groups of rows, its cost, and the ways in which it ends."""

import traceback
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn

from torch import Tensor, is_inference_mode_enabled

from batching.core import draws, fallbacks, levels, questions, settings
from batching.core.annotations import Args
from batching.core.errors import Place, user_place
from batching.core.internals import callers, messages, native
from batching.core.internals.dispatcher import count_dispatch_modes
from batching.core.internals.modes import is_alone
from batching.core.internals.native import depth, saved_tensor_hooks
from batching.core.levels import Level, Refusal, Signal, Split, state
from batching.core.objects import State
from batching.python import machine
from batching.python.heap import Version
from batching.python.machine import Group
from batching.python.stepper import Stepper
from batching.python.syntax.program import Program
from batching.rejoin.groups.narrowing import Narrowing
from batching.rejoin.groups.rows import Rows
from batching.rejoin.hints import Hints
from batching.rejoin.nesting import CannotFlatten
from batching.rules.arguments import tensors_of
from batching.schedule import cost
from batching.watch.watcher import Watcher

_SCATTERED = "the examples keep values that differ in type, shape or identity in too many ways"
ALIKE = "Give each variable one type and shape on all paths."
_MOST_PLACES = 32
# A shared tensor with more elements is worth reading once for all the examples.
LIGHT = 1 << 12
_STEPS_BETWEEN_CHECKS = 200


class World(machine.World):
    __slots__ = ("draw_count", "is_compact", "random", "rows")

    def __init__(self, rows: Rows, version: Version, like: "World | None" = None) -> None:
        super().__init__(version, like)
        self.rows = rows
        # Under randomness="same", how far its examples have got in the generators that all read.
        self.random: dict[Any, Any] = like.random if like else {}
        self.draw_count: int = like.draw_count if like else 0
        # Whether it has been offered to the groups that wait beside it.
        self.is_compact = False


class Context(Narrowing, Stepper):
    world: World
    # The signal that has to end the run, where repeating one instruction would not do.
    passing: Signal | None = None
    # What has ended it, once only `finally` blocks are left.
    ending: BaseException | None = None
    has_numbers = False
    # Whether code has run natively that might have been interpreted.
    has_skipped = False
    # The place where examples last parted, and how often they have.
    place: Place | None = None
    partings = 0

    def __init__(self, level: Level, hints: Hints) -> None:
        Narrowing.__init__(self, level)
        Stepper.__init__(self)
        self.hints = hints
        self.world = World(self.all, self.heap.version)
        self.same = level.draws if level.options.randomness == "same" else None
        self.counted = 0
        self.tally, self.next_check = cost.Tally(), _STEPS_BETWEEN_CHECKS
        self.is_on_cpu = all(x.is_cpu for x in tensors_of(level.run.inputs))
        self.reported: set[object] = set()
        # By id, the parts of which an outside log has got a copy, and their states at that time.
        self.logged: dict[int, tuple[object, State]] = {}
        # Each Number holds it, so its count of references tells whether any is still alive.
        self.token = object()

    def release(self) -> None:
        """Drop the run's objects now, and not when the garbage collector finds our cycles."""
        kept = "level", "is_over", "token", "all", "rows", "number", "proceed", "below", "cuts"
        for name in vars(self).keys() - kept:
            delattr(self, name)

    def is_unobserved(self) -> bool:
        """Whether nothing but this mode and an idle watcher would see a PyTorch call."""
        watcher = self.below
        return (
            type(watcher) is Watcher
            and (
                watcher.grad is None
                or not (watcher.grad.grads.shown or is_inference_mode_enabled())
            )
            and self.level.run.copies is None
            and self.level.run.reads is None
            and is_alone(self)
            and depth() == self.number + (watcher.grad is not None)
            and not (count_dispatch_modes() or self.has_step)
            and saved_tensor_hooks(False) is None
        )

    # Cost.

    def count_call(self, operands: Args = ()) -> None:
        tally, size = self.tally, self.rows.size
        tally.calls += 1
        tally.calls_for_rows += size
        for x in operands:
            if isinstance(x, Tensor) and native.level_of(x) == -1:
                self.weigh(x)

    def weigh(self, shared: Tensor) -> None:
        if (count := shared.numel()) > LIGHT:
            self.tally.elements += count
            self.tally.elements_for_rows += count * self.rows.size

    def note_moved(self, tensor: Tensor) -> None:
        if self.is_on_cpu and (count := tensor.numel()) > LIGHT:
            self.tally.elements += 3 * count * self.rows.size

    def count(self, group: Group, steps: int) -> None:
        self.tally.steps += steps
        self.tally.steps_for_rows += steps * group.world.rows.size

    def repeats(self, program: Program, group: Group, steps: int) -> bool:
        self.count(group, steps)
        if self.tally.steps > self.next_check:
            self.check_cost()
        return True

    def work(self) -> cost.Work:
        tally = self.tally
        tally.references += self.compared + self.heap.copied
        self.compared = self.heap.copied = 0
        return tally.work(self.all.size, self.is_on_cpu)

    def check_cost(self) -> None:
        self.next_check = self.tally.steps + _STEPS_BETWEEN_CHECKS
        if self.level.options.axis_name is None and cost.is_hopeless(self.work(), self.level):
            self.give_way(
                _SCATTERED if self.partings else "interpreting the function is slower", ALIKE
            )

    # Worlds.

    def save(self) -> None:
        """Bring the world that runs up to date."""
        if self.has_step:
            self.check_step()
        if self.scopes and not self.is_unwinding:
            self.decline("a branch parts or ends with a context variable set, or in inference mode")
        if self.same is not None and self.same.count != self.counted:
            self.world.draw_count += self.same.count - self.counted
            self.counted = self.same.count
            with native.without_modes():
                starts = self.same.starts.items()
                self.world.random = {key: (x, draws.state_of(x)) for key, (x, _) in starts}

    def note_settings(self) -> None:
        """Call wherever native code that calls back may have switched grad mode, and before."""
        if self.settings is not None or self.heap.is_apart:
            now = settings.complete()
            self.settings = self.settings or now
            if now != (self.world.settings or self.settings):
                self.world.settings = now

    def switch(self, world: World) -> None:
        self.save()
        if self.same is not None and world.random is not self.world.random:
            with native.without_modes():
                draws.restore({**self.same.starts, **world.random})
        Stepper.switch(self, world)
        self.enter(world.rows)

    def part(self, parts: list[Rows], cause: str) -> list[World]:
        if self.ending is not None:
            raise self.ending
        self.save()
        self.level.run.questions += 1
        self.partings += 1
        self.tally.groups += len(parts)
        if (at := self.at) not in self.reported:
            self.reported.add(at)
            self.place = at(user_place)
            if self.hints.is_thorough or self.hints.discoveries:
                self.hints.branching.update(x.program.code() for x in self.stack)
            if state.events is not None:
                fallbacks.record("rejoined", self.level, cause, "", self.place)
        if self.tally.steps > self.next_check or len(parts) > 2:
            self.check_cost()
        return [World(rows, x, self.world) for rows, x in zip(parts, self.heap.fork(len(parts)))]

    def examine(self, error: BaseException) -> Sequence[World] | None:
        signal = self.level.run.signal
        if error is self.ending:
            return None
        if signal is None:
            if isinstance(
                error, (Signal, KeyboardInterrupt, callers.StopRecomputing, CannotFlatten)
            ):
                raise error
            if self.partings and messages.identify(error) is messages.Message.VIEW_STRIDES:
                self.decline(
                    "a view fails, which it might not with the loop's layout", "Use reshape."
                )
            return None
        if not isinstance(signal, Split) or signal is self.passing or self.is_unwinding:
            self.passing = signal
            raise signal
        self.level.run.signal = None
        traceback.clear_frames(signal.__traceback__)
        with native.without_modes(), native.without_transforms():
            members = self.rows.members
            indices = questions.groups(signal.labels if members is None else signal.labels[members])
        # Chunk after chunk of examples that each run alone is a loop, however small the chunks.
        is_loop = self.partial is not None and len(indices) == self.all.size > 4
        if is_loop or len(indices) > max(cost.SMALL, self.all.size / 6):
            self.give_way(f"{cost.TOO_MANY_PATHS}: {signal.cause}", signal.cure)
        with native.without_modes():
            return self.part(list(map(self.rows.part, indices)), signal.cause)

    # The ways in which a run ends.

    def may_unwind(self, signal: BaseException) -> bool:
        if self.ending is None:
            self.ending = self.level.run.signal or signal
        self.level.run.signal = None
        return True

    def _send(self, signal: Signal) -> NoReturn:
        self.level.run.signal = self.passing = signal
        raise signal

    def retry(
        self, cause: str, cure: str = "", place: Place | None = None, step: str = "rejoined"
    ) -> NoReturn:
        signal = levels.Retry(self.level, cause, cure, place or self.at(user_place))
        signal.step = step
        self._send(signal)

    def give_way(self, cause: str, cure: str) -> NoReturn:
        """To the loop, which is faster."""
        signal = Refusal(self.level, cause, cure, self.at(user_place))
        signal.is_for_speed = True
        self._send(signal)

    def decline(self, cause: str, cure: str = "") -> NoReturn:
        if self.is_over:
            raise RuntimeError(
                f"{self.level.options.name} has left a Python number or an iterator in an object "
                f"outside the function, where it differs between the examples. Return it instead."
            )
        if self.ending is not None:
            raise self.ending
        hints, place = self.hints, self.at(user_place)
        if self.has_skipped and not hints.is_thorough:
            hints.is_thorough = True
            self.retry("the function is interpreted more closely", place=place)
        cause = f"the examples cannot rejoin, since {cause}"
        hints.start_pause(self.all.size, f"{cause} ({place})")
        self.retry(cause, cure, place, "split")

    def keep_apart(self, places: set[Hashable], only_under_grad: bool = False) -> NoReturn:
        apart = self.hints.apart_under_grad if only_under_grad else self.hints.apart
        if None in places or places <= apart or len(apart) > _MOST_PLACES:
            Narrowing.keep_apart(self, places)
        apart |= places
        self.retry("a branch gives a second name to a value whose identity matters", "Clone it.")

    def end_in_groups(self, parts: list[Rows], cause: str, cure: str) -> NoReturn:
        """Have the scheduler run the function again for each part, and for the other rows."""
        self._send(self.split(parts, cause, cure))

    def end_apart(self, groups: list[Group]) -> NoReturn:
        cause = "code that is not interpreted gets values of different forms from the examples"
        self.end_in_groups([group.world.rows for group in groups], cause, ALIKE)
