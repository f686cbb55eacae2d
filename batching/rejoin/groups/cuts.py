"""Which rows of a level run now, and older tensors cut down to them."""

import functools
import weakref
from collections.abc import Callable, Container, Hashable
from typing import Any, NoReturn, Protocol, TypeVar

import torch
from torch import Tensor

from batching.core import levels
from batching.core.errors import FallbackError
from batching.core.internals import dispatcher, modes, native
from batching.core.levels import Level, Split, state
from batching.rejoin.groups import moves
from batching.rejoin.groups.aliases import Aliases
from batching.rejoin.groups.grads import Grads
from batching.rejoin.groups.history import POLE, History
from batching.rejoin.groups.rows import Rows
from batching.schedule.chunking import memory

T = TypeVar("T")


class Subset(Protocol):
    """A mode that runs code on part of a level."""

    outer: "Subset | None"

    def cut(self, tensor: Tensor) -> Tensor:
        """Unless it is a `Cuts`, this includes the cuts of the modes below."""


class Cuts(modes.Mode):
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


def stand_in(tensor: Tensor, level: Level | None = None) -> Tensor:
    """What takes the tensor's place under the open grad levels and taps."""
    if (level := level or state.top) is None:
        return tensor
    if level.parent is not None:
        tensor = stand_in(tensor, level.parent)
    return tensor if level.run.stand_in is None else level.run.stand_in(tensor)


def restricted(tensor: Tensor, subset: Subset | None, skipped: Subset | None = None) -> Tensor:
    """The tensor as a mode and those below it would cut it, for code that goes around them."""
    if not isinstance(subset, Cuts):
        return tensor if subset is None else subset.cut(tensor)
    tensor = restricted(tensor, subset.outer, skipped)
    with native.without_modes():
        return tensor if subset is skipped else subset.cut(tensor)
