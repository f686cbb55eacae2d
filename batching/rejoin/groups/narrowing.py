"""Running code on some of a level's examples, without running the function again.

The mapped tensors that such code makes are simply shorter. A mode cuts down the longer ones as they
reach an operator, by whatever road, and passes a write into one of them on to its rows.
"""

import functools
import weakref
from collections.abc import Callable, Container, Hashable, Iterable
from typing import Any, NoReturn, Protocol, TypeVar

import torch
from torch import Tensor

from batching.core import levels
from batching.core.annotations import Args, TorchFunction
from batching.core.errors import FallbackError
from batching.core.internals import autograd, dispatcher, modes, native
from batching.core.levels import Level, Split, state
from batching.rejoin.groups import moves
from batching.rejoin.groups.aliases import Aliases
from batching.rejoin.groups.grads import Grads
from batching.rejoin.groups.history import POLE, History
from batching.rejoin.groups.rows import Rows
from batching.rules import counters
from batching.rules.arguments import tensors_of
from batching.schedule.chunking import memory
from batching.watch import effects, writes
from batching.watch.effects import Effect

T = TypeVar("T")

_SHARED_WRITE = (
    "a branch changes in place a tensor that all the examples share",
    "Make that tensor inside the function.",
)
_RETAIN = "Pass retain_graph=True to the first."
_SET_GRAD = Tensor.grad.__set__  # type: ignore[union-attr]
_ABOUT_GRADS = {_SET_GRAD, Tensor.backward, torch.autograd.backward, *effects.SETS_FLAG}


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
        # The tensors that `cond` and `while_loop` could reach when they began, and all the ids.
        self.given: list[Tensor] = []
        self.reachable: Container[int] = ()
        # By the id of a tensor, its latest cut, which dies with it.
        self.cuts: dict[int, tuple[object, Tensor, object]] = {}
        self.history = History(level)
        # By storage, the places of the joined tensors that lack the gaps which their parts have.
        self.compacted: dict[int, tuple[Hashable, object]] = {}
        # Whether a branch has advanced a shared count, which only a norm layer can take back.
        self.has_step = False
        # How many PyTorch calls have written into a tensor.
        self.writes = 0
        self.is_over = False
        self.has_parted = False
        self.grads = Grads(self)

    def call_under(self, function: Callable[..., T], *args: Any) -> T:
        try:
            try:
                state.subset, self.level.run.row_grads = self, self.grads
                result = modes.call_over(self, function, *args)
                if self.grads.entries:
                    self.enter(self.all)
                    self.grads.settle(result)
                return result
            finally:
                self._close()
        except KeyboardInterrupt:  # it may have landed in `_close`
            self._close()
            raise

    def _close(self) -> None:
        state.subset, self.is_over = self.outer, True
        self.level.run.row_grads = self.grads.narrowing = self.grads.doubt = None
        self.enter(self.all)
        self.aliases.close()
        self.cuts.clear()
        self.compacted.clear()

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
            self.has_parted = True
            vars(level).pop("rows", None)
            level.find_rows = lambda: rows.members
            level.full_size, level.partial = self.all.size, "only some examples take this branch"

    def decline(self, cause: str, cure: str) -> NoReturn:
        """End the run, since the rows cannot go on together and give the loop's answer."""
        levels.refuse(cause, cure, level=self.level)

    def end_in_groups(self, parts: list[Rows], cause: str, cure: str) -> NoReturn:
        self.decline(cause, cure)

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
        self.decline(cause, "Clone it first.")

    def note_compacted(self, joined: Tensor, place: Hashable) -> None:
        """The entry dies with the storage, whose address another will get."""
        key = native.storage_id(joined)
        forget = functools.partial(self.compacted.pop, key)
        self.compacted[key] = place, weakref.ref(native.storage_of(joined), forget)

    def before_write(self, target: Tensor) -> None:
        if self.aliases.families and (places := self.aliases.places_of(target)):
            self.keep_apart(places)
        if self.compacted and (found := self.compacted.get(native.storage_id(target))):
            self.keep_apart({found[0]})  # the elements of a part may have shared memory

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
                self.decline(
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
        known = self.cuts.get(key := id(tensor))
        if known is not None and known[0] == stamp:
            return known[1]
        result = self._take(tensor, home, rows)
        alive = known[2] if known else weakref.ref(tensor, functools.partial(self.cuts.pop, key))
        self.cuts[key] = stamp, result, alive
        return result

    def _take(self, tensor: Tensor, home: Rows, rows: Rows) -> Tensor:
        with native.without_modes():
            with native.without_transforms():
                index = rows.index_in(home)
            try:
                self.prepare_move(tensor)
                self.note_moved(tensor)
                return moves.in_order(
                    lambda x: moves.take(x, self.number, home.size, index), tensor
                )
            except RuntimeError as error:
                self.fail_to_move(error)

    def note_moved(self, tensor: Tensor) -> None:
        """Its rows are copied, which the loop does not do. This is called without modes."""

    def fail_to_move(self, error: RuntimeError) -> NoReturn:
        """The loop moves no rows, so this error is not the function's."""
        if memory.ran_out(error) or isinstance(error, FallbackError):
            raise error
        reason = str(error).partition(". ")[0]
        self.decline(f"PyTorch cannot pick rows out of a tensor ({reason})", "Clone it first.")

    def prepare_move(self, tensor: Tensor, leaves_rows: bool = True) -> None:
        """Call before some rows of a tensor are read around the modes."""
        level = state.top
        while level is not None:
            if level.run.copies is not None:
                level.run.copies.before_read([tensor])
            level = level.parent
        if leaves_rows and torch.is_grad_enabled() and self.history.has_pole(tensor):
            self.decline(*POLE)

    def handle(self, func: TorchFunction, args: Args, kwargs: dict[str, Any]) -> Any:
        effect = effects.effect_of(func)
        if self.has_step:
            self.check_step(effect is Effect.NORMALISES)
        if (
            self.compacted
            and func in effects.MINDS_LAYOUT
            and (storage := native.storage_id(args[0])) in self.compacted
        ):
            self.keep_apart({self.compacted[storage][0]})
        if func in _ABOUT_GRADS and native.depth() <= self.number + 1 and not self._is_bystander():
            return self._fill_grads(func, args, kwargs)
        if kwargs or (effect is not Effect.PURE and effect is not Effect.COMPUTES):
            if effect is Effect.VIEWS and args and isinstance(args[0], Tensor):
                if self.rows is self.all or len(args) + len(kwargs) == 1:
                    return self.proceed(func, args, kwargs)
                rest, kwargs = modes.substitute(self.cut, (args[1:], kwargs))
                return self.proceed(func, (args[0], *rest), kwargs)
            if targets := effects.written(func, effect, args, kwargs):
                return self._write(func, effect, targets, args, kwargs)
        if effect is Effect.DIFFERENTIATES and not self._is_bystander():
            return self.differentiate(args, kwargs)
        if self.rows is self.all:
            return self.proceed(func, args, kwargs)
        if effect is Effect.PURE and not kwargs and not self._is_bystander():
            return self.proceed(func, modes.substitute(self.cut, args), kwargs)
        if effect is Effect.SUBSCRIPTS and (view := self._view(*args)) is not None:
            return view
        return self._compute(func, args, kwargs)

    def differentiate(self, args: Args, kwargs: dict[str, Any]) -> Any:
        """The gradients have the rows of the inputs, which are therefore left as they are."""
        self.check_history(tensors_of(args[:1]))
        outputs, rest, kwargs = modes.substitute(self.cut, (args[0], args[2:], kwargs))
        kwargs = self._retaining(outputs, kwargs)
        return self.proceed(torch.autograd.grad, (outputs, args[1], *rest), kwargs)

    def _fill_grads(self, func: TorchFunction, args: Args, kwargs: dict[str, Any]) -> Any:
        if func in effects.SETS_FLAG and self.rows is not self.all:
            wanted = args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
            with native.without_modes():
                self.grads.note_flag(stand_in(args[0]), bool(wanted))
        if func == _SET_GRAD or func in effects.SETS_FLAG:
            return self.proceed(func, args, kwargs)
        self.check_history(tensors_of(args[:1]))
        inputs = kwargs.get("inputs")
        args, kwargs = modes.substitute(self.cut, (args, {**kwargs, "inputs": None}))
        spent = self.history.spent.copy()
        try:
            return self.proceed(func, args, {**self._retaining(args[0], kwargs), "inputs": inputs})
        except Split:  # the groups come here again
            self.history.spent = spent
            raise

    def _retaining(self, outputs: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Other rows may yet need the graph, and so may a later pass, where it only moves rows."""
        if not self.has_parted:
            return kwargs
        retain = kwargs.get("retain_graph")
        is_last = not (kwargs.get("create_graph") if retain is None else retain)
        with native.without_modes():
            is_spent = self.history.spend(tensors_of([outputs]), self.rows, is_last)
        if is_spent:
            self.decline("a backward pass may go through a graph that another has freed", _RETAIN)
        return {**kwargs, "retain_graph": True}

    def check_history(self, outputs: Iterable[Tensor]) -> None:
        """Call before a backward pass from these tensors can begin."""
        if self.history.has_partial_writes:
            with native.without_modes():
                is_spoilt = self.history.is_spoilt(outputs)
            if is_spoilt:
                cause = "a branch changes in place a tensor that a gradient of other examples needs"
                self.decline(cause, "Clone it first.")

    def check_step(self, is_taken_back: bool = False) -> None:
        had_step, self.has_step = self.has_step, False
        if had_step and not is_taken_back:
            self.decline(*_SHARED_WRITE)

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
                    self.cuts.pop(id(tensor), None)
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
            self.note_moved(tensor)
            return moves.put(self.from_outside(tensor), self.number, home.size, [index], [short])

    def _overwrite(self, target: Tensor, home: Rows, short: Tensor) -> bool:
        """The short way, for a write of which the watcher need not hear."""
        run = self.level.run
        with native.without_modes():
            if run.copies is not None or self.outer or writes.is_argument(self.level, target):
                return False
            with native.without_transforms():
                index = self.rows.index_in(home)
            run.note_written([target])
            return moves.overwrite(stand_in(target), self.number, index, short)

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
                self.has_step = True
                return self.proceed(func, args, kwargs)
            if "max_norm" in kwargs:  # a second time, it changes nothing
                return self._compute(func, args, kwargs)
            self.decline(*_SHARED_WRITE)
        if func is Tensor.__setitem__ and effects.picks_of(args[1]) == []:
            view = self._view(*args[:2])
            assert view is not None
            targets, args = [view], (view, ..., args[2])
        homes = [(target, self.home(target, self.rows)) for target in targets]
        wide = {id(x): (x, home) for x, home in homes if home and home is not self.rows}
        if wide and effect is Effect.ALTERS:
            cause = "a branch changes the shape or the hooks of a tensor from before it"
            self.decline(cause, "Use the call that is not in place, or move it out of the branch.")
        if len(wide) > 1 and _overlap([x for x, _ in wide.values()]):
            self.decline("a branch writes into two views of one tensor at once", "Clone one.")
        copies = {key: self._take(x, home, self.rows) for key, (x, home) in wide.items()}
        args, kwargs = modes.substitute(
            lambda x: copies[id(x)] if id(x) in copies else self.cut(x), (args, kwargs)
        )
        result = self.proceed(func, args, kwargs)
        for key, (target, home) in wide.items():
            self.history.note_write(target, copies[key])
            if autograd.in_forward_mode():
                with native.without_modes():
                    is_new = autograd.has_tangent(copies[key]) and not autograd.has_tangent(target)
                if is_new:
                    self.decline("a branch gives a tangent to a constant", "Write `a = a + b`.")
            if not self._overwrite(target, home, copies[key]):
                self.proceed(Tensor.copy_, (target, self._put(target, home, copies[key])), {})
        originals = {id(copies[key]): target for key, (target, _) in wide.items()}
        return modes.substitute(lambda x: originals.get(id(x), x), result)


def _overlap(tensors: list[Tensor]) -> bool:
    with native.without_modes():
        return len(set(map(native.storage_id, tensors))) < len(tensors)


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
