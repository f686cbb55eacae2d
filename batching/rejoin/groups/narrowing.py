"""Running code on some of a level's examples, without running the function again.

The mapped tensors that such code makes are simply shorter. A mode cuts down the longer ones as they
reach an operator, by whatever road, and passes a write into one of them on to its rows.
"""

from collections.abc import Callable, Hashable
from typing import Any, NoReturn, Protocol, TypeVar

import torch
from torch import Tensor

from batching.core import levels
from batching.core.annotations import Args, TorchFunction
from batching.core.errors import FallbackError
from batching.core.internals import dispatcher, modes, native
from batching.core.levels import Level, Split, state
from batching.rejoin.groups import effects, moves
from batching.rejoin.groups.aliases import Aliases
from batching.rejoin.groups.effects import Effect
from batching.rejoin.groups.poles import Poles
from batching.rejoin.groups.rows import Rows
from batching.rules import counters
from batching.rules.arguments import tensors_of
from batching.schedule.chunking import memory

T = TypeVar("T")

# Under this name a mapped tensor keeps its latest cut, so that the two die together.
_CUT = "_batching_cut"


class Subset(Protocol):
    """A mode that runs code on part of a level."""

    outer: "Subset | None"

    def cut(self, tensor: Tensor) -> Tensor:
        """Unless it is a Narrowing, this includes the cuts of the modes below."""


class Narrowing(modes.Mode):
    """The rows of a level that run now. There is at most one for each level."""

    def __init__(self, level: Level) -> None:
        self.level = level
        self.number = level.number
        self.outer: Subset | None = state.subset
        self.all = self.rows = Rows(level.size, level.number)
        self.partial = level.partial
        self.aliases = Aliases()
        self.poles = Poles()
        # How many PyTorch calls there have been, and how many of them wrote into a tensor.
        self.calls = self.writes = 0
        self.is_over = False
        # Each Number holds it, so its count of references tells whether any is still alive.
        self.token = object()

    def call(self, function: Callable[..., T], *args: Any) -> T:
        try:
            try:
                state.subset = self
                return modes.call_over(self, function, *args)
            finally:
                self._close()
        except KeyboardInterrupt:  # it may have landed in `_close`
            self._close()
            raise

    def _close(self) -> None:
        state.subset, self.is_over = self.outer, True
        self.enter(self.all)
        self.aliases.close()

    def enter(self, rows: Rows) -> None:
        level, self.rows = self.level, rows
        level.size = rows.size
        if rows is self.all:
            level.rows, level.find_rows, level.full_size, level.partial = (
                None,
                None,
                0,
                self.partial,
            )
        else:
            vars(level).pop("rows", None)
            level.find_rows = lambda: rows.members
            level.full_size, level.partial = self.all.size, "only some examples take this branch"

    def give_up(self, cause: str, cure: str) -> NoReturn:
        """End the run, since the rows cannot go on together and give the loop's answer."""
        levels.refuse(cause, cure, level=self.level)

    def split(self, parts: list[Rows], cause: str, cure: str) -> Split:
        """The signal for a run of each of these parts, and one of the other rows."""
        signal = Split(self.level, cause, cure)
        with native.without_modes(), native.without_transforms():
            signal.labels = torch.full((self.all.size,), len(parts), device="cpu")
            for n, part in enumerate(parts):
                signal.labels[part.members] = n
        return signal

    def keep_apart(self, places: set[Hashable]) -> NoReturn:
        """End the run, since what was joined at these places should have stayed apart."""
        cause = "a tensor is changed in place while a branch gives it another name"
        self.give_up(cause, "Clone it first.")

    def before_write(self, target: Tensor) -> None:
        if self.aliases.families and (places := self.aliases.places_of(target)):
            self.keep_apart(places)

    def home(self, tensor: Tensor, rows: Rows) -> Rows | None:
        """The ancestor of these rows that the tensor has examples of. None if it is shared."""
        inner, dim = native.detach(tensor, self.number)
        if dim is None:
            size = native.mapped_size(tensor, self.number)
        else:
            with native.without_modes():
                size = inner.shape[dim]
        if size is not None:
            if (home := rows.ancestor(size)) is None and not dispatcher.inside_kernel():
                cause = "a tensor that was made in a branch gets out of it by an unknown road"
                self.give_up(
                    cause, "Keep it in a variable, or in an object that the function made."
                )
            return home
        # What `per_example` computes for one example is that example's alone.
        if rows.depth <= self.number or self.level.run.suspended:
            return None
        # At a grad level each example has its own gradient, even for a shared tensor.
        layers = (
            x for x in native.layers(tensor) if self.number < native.level_of(x) <= rows.depth
        )
        numbers = [native.level_of(x) for x in layers if x.requires_grad]
        while numbers and rows.parent is not None and rows.depth >= min(numbers):
            rows = rows.parent
        return rows if numbers else None

    def from_outside(self, tensor: Tensor) -> Tensor:
        """The tensor for the rows that run now in the other open levels."""
        is_alone = state.subset is self and self.outer is None
        return tensor if is_alone else restricted(tensor, state.subset, self)

    def cut(self, tensor: Tensor, rows: Rows | None = None) -> Tensor:
        """The tensor for these rows, by default the ones that run now."""
        rows = rows or self.rows
        if rows.depth > self.number:
            tensor = stand_in(tensor)
        elif native.level_of(tensor) == -1:
            return tensor
        if (home := self.home(tensor, rows)) is None or home is rows:
            return tensor
        stamp = rows, self.writes, torch.is_grad_enabled()
        known = vars(tensor).get(_CUT)
        if known is not None and known[0] == stamp:
            result: Tensor = known[1]
            return result
        result = self._take(tensor, home, rows)
        vars(tensor)[_CUT] = stamp, result
        return result

    def _take(self, tensor: Tensor, home: Rows, rows: Rows) -> Tensor:
        with native.without_modes():
            with native.without_transforms():
                index = rows.index_in(home)
            try:
                self.prepare_move(tensor)
                return moves.take(tensor, self.number, home.size, index)
            except RuntimeError as error:
                self.fail_to_move(error)

    def fail_to_move(self, error: RuntimeError) -> NoReturn:
        """The loop moves no rows, so this error is not the function's."""
        if memory.ran_out(error) or isinstance(error, FallbackError):
            raise error
        reason = str(error).partition(". ")[0]
        self.give_up(f"PyTorch cannot pick rows out of a tensor ({reason})", "Clone it first.")

    def prepare_move(self, tensor: Tensor, leaves_rows: bool = True) -> None:
        """Call before some rows of a tensor are read around the modes."""
        level = state.top
        while level is not None:
            if level.run.copies is not None:
                level.run.copies.before_read([tensor])
            level = level.parent
        if leaves_rows and torch.is_grad_enabled() and self.poles.precede(tensor):
            self.give_up(
                "a value has no finite derivative for some examples, which a branch may not use",
                "Compute it inside the branch that uses it.",
            )

    def handle(self, func: TorchFunction, args: Args, kwargs: dict[str, Any]) -> Any:
        self.calls += 1
        effect = effects.effect_of(func)
        if kwargs or (effect is not Effect.PURE and effect is not Effect.COMPUTES):
            if effect is Effect.VIEWS and args and isinstance(args[0], Tensor):
                if self.rows is self.all or len(args) + len(kwargs) == 1:
                    return self.proceed(func, args, kwargs)
                rest, kwargs = modes.substitute(self.cut, (args[1:], kwargs))
                return self.proceed(func, (args[0], *rest), kwargs)
            if targets := effects.written(func, effect, args, kwargs):
                return self._write(func, effect, targets, args, kwargs)
        if self.rows is self.all:
            return self.proceed(func, args, kwargs)
        if effect is Effect.PURE and not kwargs and not self._is_bystander():
            return self.proceed(func, modes.substitute(self.cut, args), kwargs)
        if effect is Effect.SUBSCRIPTS and (view := self._view(*args)) is not None:
            return view
        if effect is Effect.DIFFERENTIATES:
            # The gradients have the rows of the inputs, which are therefore left as they are.
            inputs = args[1]
            args, kwargs = modes.substitute(self.cut, (args, kwargs))
            return self.proceed(func, (args[0], inputs, *args[2:]), kwargs)
        return self._compute(func, args, kwargs)

    def _is_bystander(self) -> bool:
        return self.is_over or native.depth() < self.number or dispatcher.inside_kernel()

    def _compute(self, func: TorchFunction, args: Args, kwargs: dict[str, Any]) -> Any:
        pairs = []

        def cut(tensor: Tensor) -> Tensor:
            if (short := self.cut(tensor)) is not tensor:
                pairs.append((tensor, short))
            return short

        short_args = modes.substitute(cut, args)
        short_kwargs = kwargs and modes.substitute(cut, kwargs)
        if not pairs or self._is_bystander():
            return self.proceed(func, args, kwargs)
        result = self.proceed(func, short_args, short_kwargs)
        # A call that was not known to give a view may still have given one.
        for output in tensors_of([result]):
            storage = native.storage_id(output)
            for tensor, short in pairs:
                if result is short:
                    return tensor
                if storage == native.storage_id(short):
                    vars(tensor).pop(_CUT, None)
                    with native.without_modes():
                        self.aliases.note((tensor, short), None)
        return result

    def _view(self, tensor: Tensor, key: object) -> Tensor | None:
        """`tensor[key]` with all the rows that the tensor has, if the loop would get a view."""
        if (picks := effects.picks_of(key)) is None:
            return None
        rows, home = self.rows, self.home(tensor, self.rows) if picks else None

        def fit(entry: object) -> Any:
            entry = modes.substitute(self.cut, entry)
            if home in (None, rows) or not isinstance(entry, Tensor) or not self.home(entry, rows):
                return entry
            assert home is not None
            return self._put(None, home, entry)

        key = tuple(map(fit, key)) if isinstance(key, tuple) else fit(key)
        view: Tensor = self.proceed(Tensor.__getitem__, (tensor, key), {})
        return view

    def _put(self, tensor: Tensor | None, home: Rows, short: Tensor) -> Tensor:
        """A copy of the tensor, or zeros, with other values in the rows that run now."""
        with native.without_modes():
            with native.without_transforms():
                index = self.rows.index_in(home)
            short = self.from_outside(short)
            if tensor is None:
                return moves.Join(self.number, home.size, [index])(short)
            self.prepare_move(tensor)
            return moves.put(self.from_outside(tensor), self.number, home.size, [index], [short])

    def _write(
        self,
        func: TorchFunction,
        effect: Effect,
        targets: list[Tensor],
        args: Args,
        kwargs: dict[str, Any],
    ) -> Any:
        if self._is_bystander():
            return self.proceed(func, args, kwargs)
        if effect is Effect.NORMALISES:
            # Shared statistics are moved once all the examples have run.
            targets = [x for x in targets if native.is_mapped(x) and not native.needs_grad(x)]
        for target in targets:
            self.before_write(target)
        try:
            if self.rows is self.all or self.level.run.suspended:
                return self.proceed(func, *modes.substitute(self.cut, (args, kwargs)))
            return self._write_rows(func, effect, targets, args, kwargs)
        finally:
            self.writes += bool(targets)

    def _write_rows(
        self,
        func: TorchFunction,
        effect: Effect,
        targets: list[Tensor],
        args: Args,
        kwargs: dict[str, Any],
    ) -> Any:
        """Make the call on copies of the targets' rows, and then put those back."""
        for target in targets:
            if native.mapped_size(target, self.number) is not None:
                continue
            if native.storage_id(target) in self.level.run.made:
                levels.refuse_write(target, self.level)
            if func is Tensor.add_ and counters.is_step(args, kwargs):
                return self.proceed(func, args, kwargs)
            cause = "a branch changes in place a tensor that all the examples share"
            self.give_up(cause, "Make that tensor inside the function.")
        if func is Tensor.__setitem__ and effects.picks_of(args[1]) == []:
            view = self._view(*args[:2])
            assert view is not None
            targets, args = [view], (view, ..., args[2])
        homes = [(target, self.home(target, self.rows)) for target in targets]
        wide = {id(x): (x, home) for x, home in homes if home and home is not self.rows}
        if wide and effect is Effect.ALTERS:
            cause = "a branch changes the shape or the hooks of a tensor from before it"
            self.give_up(cause, "Use the call that is not in place, or move it out of the branch.")
        copies = {key: self._take(x, home, self.rows) for key, (x, home) in wide.items()}
        args, kwargs = modes.substitute(
            lambda x: copies[id(x)] if id(x) in copies else self.cut(x), (args, kwargs)
        )
        result = self.proceed(func, args, kwargs)
        for key, (target, home) in wide.items():
            self.proceed(Tensor.copy_, (target, self._put(target, home, copies[key])), {})
        originals = {id(copies[key]): target for key, (target, _) in wide.items()}
        return modes.substitute(lambda x: originals.get(id(x), x), result)


def has_attributes(tensor: Tensor) -> bool:
    """Whether code has stored something on the tensor, which a copy of it would lack."""
    return len(vars(tensor)) > (_CUT in vars(tensor))


def stand_in(tensor: Tensor, level: Level | None = None) -> Tensor:
    """What takes the tensor's place under the open grad levels and taps."""
    if (level := level or state.top) is None:
        return tensor
    if level.parent is not None:
        tensor = stand_in(tensor, level.parent)
    return tensor if level.run.stand_in is None else level.run.stand_in(tensor)


def restricted(tensor: Tensor, subset: Subset | None, skipped: Subset | None = None) -> Tensor:
    """The tensor as a mode and those below it would cut it, for code that goes around them."""
    if not isinstance(subset, Narrowing):
        return tensor if subset is None else subset.cut(tensor)
    tensor = restricted(tensor, subset.outer, skipped)
    with native.without_modes():
        return tensor if subset is skipped else subset.cut(tensor)


def narrowing_of(level: Level) -> Narrowing | None:
    subset = state.subset
    while subset is not None and not (isinstance(subset, Narrowing) and subset.level is level):
        subset = subset.outer
    found: Narrowing | None = subset
    return found
