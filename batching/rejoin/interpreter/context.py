"""What one interpreted run keeps: the mode, the objects, and what it learns for the next run."""

import weakref
from collections.abc import Hashable
from types import CodeType
from typing import Any, NoReturn

import torch
from torch import Tensor

from batching.core import draws, levels
from batching.core.annotations import Args, TorchFunction
from batching.core.errors import Place, user_place
from batching.core.internals import native
from batching.core.internals.dispatcher import count_dispatch_modes
from batching.core.internals.modes import is_alone
from batching.core.internals.native import depth, saved_tensor_hooks
from batching.core.levels import Level, Signal
from batching.rejoin.groups.narrowing import Narrowing
from batching.rejoin.groups.rows import Rows
from batching.rejoin.interpreter.heap import Heap, Version
from batching.rejoin.numbers import operands
from batching.rejoin.numbers.number import Number, concrete, holds_number, substitute
from batching.rules.arguments import tensors_of
from batching.watch.watcher import Watcher

_branching: weakref.WeakSet[CodeType] = weakref.WeakSet()

# Whether each of these sets the flag, or reads it.
_ABOUT_GRAD: dict[object, bool] = {
    **{getattr(Tensor, name).__get__: False for name in ("requires_grad", "grad_fn", "is_leaf")},
    **dict.fromkeys((Tensor.requires_grad_, vars(Tensor.__base__)["requires_grad"].__set__), True),
}
_FEW, _LIGHT = 64, 1 << 14
_MOST_PLACES = 32
# What stopped the interpreter may lie in the data, so it gets another try after so many runs.
_RUNS_BEFORE_RETRY = 1024


class Lessons:
    """What the runs of one function have shown. They decide its speed, and never its result."""

    def __init__(self) -> None:
        # The functions in which examples have disagreed. Others run natively for as long as they
        # may. A checkpoint around the map needs the same runs twice, so there none is known before.
        self.branching = _branching if saved_tensor_hooks(False) is None else weakref.WeakSet()
        # The places at which different tensors or objects must not be joined.
        self.apart: set[Hashable] = set()
        # Whether the function asks which tensors require grad, so that those have to stay apart.
        self.minds_grad = False
        # Whether to interpret every function, so as to see every object being made.
        self.is_thorough = False
        # For how many more runs the function is to run natively, on up to how many examples.
        self.pause = self.pause_size = 0
        self.pause_reason = ""

    def is_paused(self, size: int) -> bool:
        """Ask once for each run."""
        if not self.pause or size > self.pause_size:
            return False
        self.pause -= 1
        return True


class World:
    """All that a group has of its own, apart from its registers."""

    __slots__ = ("draw_count", "random", "rows", "version")

    def __init__(self, rows: Rows, version: Version, like: "World | None" = None) -> None:
        self.rows = rows
        self.version = version
        # Under randomness="same", how far its examples have got in the generators that all read.
        self.random: dict[Any, Any] = like.random if like else {}
        self.draw_count: int = like.draw_count if like else 0


class Context(Narrowing):
    def __init__(self, level: Level, lessons: Lessons) -> None:
        super().__init__(level)
        self.lessons = lessons
        self.heap = Heap(self)
        self.world = World(self.all, self.heap.version)
        self.has_numbers = self.has_mixed_grad = False
        # The signal that has to end the run, where repeating one instruction would not do.
        self.passing: Signal | None = None
        self.same = level.draws if level.options.randomness == "same" else None
        self.counted = 0
        # Whether there are few examples, and no operand so far that it pays to read once for all.
        self.is_light = level.size <= _FEW and all(x.is_cpu for x in tensors_of(level.run.inputs))
        self.direct_calls = 0
        self.arguments = set(map(native.storage_id, tensors_of(level.run.inputs)))

    @property
    def is_careful(self) -> bool:
        """Whether code that we do not see could do what the loop would not."""
        return self.rows is not self.all or self.has_numbers or self.lessons.is_thorough

    def is_unobserved(self) -> bool:
        """Whether nothing but this mode and an idle watcher would see a PyTorch call."""
        watcher = self.below
        return (
            type(watcher) is Watcher
            and watcher.grad is None
            and self.level.run.copies is None
            and is_alone(self)
            and depth() == self.number
            and not count_dispatch_modes()
            and saved_tensor_hooks(False) is None
        )

    def weigh(self, operands: Args) -> None:
        for x in operands:
            if isinstance(x, Tensor) and native.level_of(x) == -1 and x.numel() > _LIGHT:
                self.is_light = False

    def handle(self, func: TorchFunction, args: Args, kwargs: dict[str, Any]) -> Any:
        if func in _ABOUT_GRAD:
            self._mind_grad(_ABOUT_GRAD[func], args[0])
        if self.is_light:
            self.weigh(args)
        if self.has_numbers and (holds_number(args) or (kwargs and holds_number(kwargs))):
            args, kwargs = substitute(_unless_over, (tuple(args), kwargs))
            func, args, kwargs = operands.lowered(func, args, kwargs)
        return Narrowing.handle(self, func, args, kwargs)

    def _mind_grad(self, sets: bool, tensor: Tensor) -> None:
        """One flag serves all the rows of a tensor, which is wrong only once it is read."""
        if sets and self.home(tensor, self.rows) not in (None, self.rows):
            self.has_mixed_grad = True
        elif not sets and self.has_mixed_grad:
            cause = "the function asks if a tensor requires grad, and only some examples' does"
            if self.lessons.minds_grad:
                self.give_up(cause, "Ask before the branch.")
            self.lessons.minds_grad = True
            self.retry(cause)

    def as_key(self, key: object) -> Any:
        """A key of a dict or a set, or a value whose `id` is taken."""
        if isinstance(key, Tensor) and (places := self.aliases.places_of(key)):
            self.keep_apart(places)
        return concrete(key)

    def before_write(self, target: Tensor) -> None:
        if native.storage_id(target) in self.arguments and native.is_mapped_at(target, self.number):
            # The run may yet have to start again. Smaller groups get copies, which allow that.
            with native.without_modes(), native.without_transforms():
                half = self.all.part(torch.arange(self.all.size // 2, self.all.size, device="cpu"))
            self.end_in_groups([half], "an argument is changed in place", "Clone it first.")
        super().before_write(target)

    def end_in_groups(self, parts: list[Rows], cause: str, cure: str) -> NoReturn:
        """Have the scheduler run the function again for each part, and for the other rows."""
        self.passing = signal = self.split(parts, cause, cure)
        levels.send(signal)

    def save(self) -> None:
        """Bring the world that runs up to date."""
        if self.heap.fingerprints:
            self.heap.check_opaque()
        if self.heap.unsaved:
            self.heap.save()
        if self.same is not None and self.same.count != self.counted:
            self.world.draw_count += self.same.count - self.counted
            self.counted = self.same.count
            with native.without_modes():
                starts = self.same.starts.items()
                self.world.random = {key: (x, draws.state_of(x)) for key, (x, _) in starts}

    def switch(self, world: World) -> None:
        self.save()
        if self.same is not None and world.random is not self.world.random:
            with native.without_modes():
                draws.restore({**self.same.starts, **world.random})
        self.world = world
        self.enter(world.rows)
        if self.heap.entries:
            self.heap.show(world.version)
        self.heap.version = world.version

    def retry(
        self, cause: str, cure: str = "", place: Place | None = None, step: str = "rejoined"
    ) -> NoReturn:
        self.level.run.signal = signal = levels.Retry(self.level, cause, cure, place)
        signal.step = step
        raise signal

    def give_up(self, cause: str, cure: str) -> NoReturn:
        lessons, cause = self.lessons, f"the examples cannot rejoin, since {cause}"
        lessons.pause, lessons.pause_size = _RUNS_BEFORE_RETRY, self.all.size
        lessons.pause_reason = f"{cause} ({user_place()})"
        self.retry(cause, cure, step="split")

    def keep_apart(self, places: set[Hashable]) -> NoReturn:
        apart = self.lessons.apart
        if None in places or places <= apart or len(apart) > _MOST_PLACES:
            super().keep_apart(places)
        apart |= places
        self.retry("a branch gives a second name to a value that is changed later", "Clone it.")


def _unless_over(number: Number) -> object:
    return number.value() if number.narrowing.is_over else number
