"""The runs of one chunk as a transaction on all that the function can reach.

Examples can run together only if each of them finds the state that the first one does. So a run
counts only if it leaves everything as it was, but for what stand-ins prove to be written only.
"""

import contextvars
import itertools
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from torch import Tensor

from batching.core import levels
from batching.core.errors import user_place
from batching.core.internals import modules, native, nodes, patches
from batching.core.levels import Level, Refusal, state
from batching.core.needs import Need
from batching.core.objects import MISSING
from batching.core.outside import hidden, verdicts
from batching.core.outside.hiding import Hiding
from batching.core.outside.journal import Journal
from batching.core.outside.records import Record
from batching.core.outside.snapshot import Change, Snapshot
from batching.core.outside.unread import Watched
from batching.core.outside.verdicts import Verdict
from batching.core.values.selections import as_list, versions

T = TypeVar("T")

_STATISTICS = {"running_mean", "running_var", "num_batches_tracked", "buffers", "named_buffers"}
_IS_READ = "the function reads state that it also changes"
_open: set["Transaction"] = set()


class Transaction:
    """`arguments` are those of the function, and `dims` has None for the shared ones."""

    # The level that runs, and its examples among those of the chunk unless they are all.
    level: Level | None = None
    rows: Tensor | None = None
    hiding: Hiding | None = None
    # What has ended the run.
    verdict: Verdict | None = None
    context: contextvars.Context | None = None
    storages: set[int] | None = None
    has_drawn_apart = False
    # Whether the last run that was judged has changed no object.
    is_clean = False
    # Whether no example may see or leave what depends on another's data, so that such changes are
    # undone. Hiding the suspects that were `tried` has not helped.
    is_isolated = False
    # The example of the plain call that runs now, if its owner counts them.
    plain_rows: tuple[int, ...] = ()
    tried: frozenset[Hashable] = frozenset()

    def __init__(
        self,
        roots: list[Any],
        arguments: Any,
        dims: Any,
        suspects: frozenset[Hashable],
        earlier: Snapshot | None = None,
    ) -> None:
        self.mapped = [x for x, dim in zip(arguments, dims) if dim is not None]
        shared = [x for x, dim in zip(arguments, dims) if dim is None]
        roots = [*roots, *modules.GLOBAL_HOOKS, *shared]
        is_valid = earlier is not None and not suspects and earlier.serves(roots)
        self.snapshot = earlier if earlier is not None and is_valid else Snapshot(roots)
        # The hidden state at the start, and what a run has to leave it at.
        self.starts = self.hidden = [*hidden.global_generators(), *self.snapshot.hidden]
        self.versions = self._versions() if self.snapshot.tensors else []
        self.journal = Journal()
        # The storages of embeddings with `max_norm`, whose change shows only if they are read too.
        self.renormalised: set[int] = set()
        # What has stood for the items of `each`, in the runs that have returned.
        self.members: list[Any] = []
        self.thread = threading.get_ident()
        # Those of other threads that have been open at the same time.
        self.rivals: list[Snapshot] = []
        for other in _open.copy():
            if other.thread != self.thread:
                self.rivals.append(other.snapshot)
                other.rivals.append(self.snapshot)
        self.suspects, self.arguments = suspects, arguments

    def open(self) -> None:
        """Whatever happens from here on, call `close`."""
        _open.add(self)
        if self.snapshot.streams or self.suspects:
            self.hiding = Hiding(self.snapshot, self._record, self._is_late, self._on_read)
            if (stream := self.hiding.hide(self.suspects, self.arguments)) is not None:
                self.verdict = _for_stream(stream)
            if state.top is not None:
                self.hiding.for_each = self.hides_state_of(state.top)

    def hides_state_of(self, outer: Level) -> bool:
        """Whether a count or a log is one that an outer map's function has made, and may read."""
        known = outer.run.transaction and outer.run.transaction.snapshot
        slots = () if self.hiding is None else self.hiding.slots.values()
        return not all(known and known.covers(x.part) for x in slots)

    def include(self, roots: list[Any]) -> bool:
        """The function is about to get these too. False if their use cannot be undone."""
        snapshot = self.snapshot
        count, before = len(snapshot.hidden), (len(snapshot.streams), snapshot.has_variables)
        snapshot.extend(roots)
        found = snapshot.hidden[count:]
        self.starts, self.hidden = self.starts + found, self.hidden + found
        self.versions, self.storages = self._versions(), None
        return before == (len(snapshot.streams), snapshot.has_variables)

    def _versions(self) -> list[int]:
        with native.without_modes():
            return versions(self.snapshot.tensors)

    # During a run.

    def begin(self, level: Level, rows: Tensor | None) -> None:
        self.level, self.rows, self.size, self.verdict = level, rows, level.size, None
        level.run.transaction, level.run.first_node = self, nodes.next_number()
        if Need.READS in level.run.needs or self.snapshot.names_attribute(_STATISTICS):
            level.run.reads = set()

    def begin_plain_calls(self) -> None:
        self.level, self.rows, self.verdict, self.versions = None, None, None, []

    def call(self, function: Callable[..., T], *args: object) -> T:
        """Nothing can unset a context variable, so each run has a copy of them all."""
        if not self.snapshot.has_variables:
            return function(*args)
        self.context = contextvars.copy_context()
        return self.context.run(function, *args)

    def _record(self, value: Any) -> Record:
        if self.level is None or self.level.run.suspended:
            return Record(self.plain_rows, value)
        with native.without_modes(), native.without_transforms():
            rows, inner = self.rows, self.level.rows
            rows = inner if rows is None else rows if inner is None else rows[inner]
            return Record(range(self.size) if rows is None else as_list(rows), value)

    def _is_late(self) -> bool:
        """A body of `cond` or `while_loop` is known to run once for all the examples in it."""
        return self.level is not None and self.level.run.questions > self.level.run.explicit

    def _on_read(self, watched: Watched) -> None:
        if any(watched.real is x for x in self.snapshot.streams):
            self._end_run(_for_stream(watched.real))
        self._end_run(Verdict(_IS_READ, is_read=True))

    def note_error(self, error: Exception) -> None:
        """Code in C refuses a stand-in without a word to it."""
        if self.hiding is not None and (isinstance(error, TypeError) or "Unread" in str(error)):
            is_stream = not self.suspects
            self._end_run(Verdict(_IS_READ, may_settle=not is_stream, is_read=True))

    def _end_run(self, verdict: Verdict) -> None:
        self.verdict = self.verdict or verdict._replace(place=user_place())
        if self.level is not None and levels.find(self.level.number) is self.level:
            levels.send(Refusal(self.level, verdict.cause, verdict.cure))

    def is_shared(self, tensor: Tensor) -> bool:
        """Whether the function can reach its memory without an example. Call it without modes."""
        if self.storages is None:
            grads = [x.grad for x in self.snapshot.tensors if x.is_leaf and x.grad is not None]
            self.storages = set(map(native.storage_id, self.snapshot.tensors + grads))
        return native.storage_id(tensor) in self.storages

    def collect(self, export: Callable[[Any], Any] = lambda value: value) -> None:
        """Take what the examples that run now have left. `export` lets a value outlive the run."""
        for slot in () if self.hiding is None else self.hiding.collect(export):
            # The value that a plain call leaves may be one that can be hidden.
            self.verdict = self.verdict or verdicts.for_change(slot.key, is_read=self.is_isolated)

    def excusing_draws(self, function: Callable[[], T]) -> T:
        """Make a call in which each example draws for itself."""
        was_at_rest = self._moved(is_generator=True) is None
        try:
            return function()
        finally:
            if was_at_rest and self._moved(is_generator=True) is not None:
                self.has_drawn_apart = True
                self.hidden = [
                    x._replace(before=x.mark()) if x.is_generator else x for x in self.hidden
                ]

    def _moved(self, is_generator: bool) -> hidden.Hidden | None:
        for each in self.hidden:
            if each.is_generator is is_generator and each.mark() != each.before:
                return each
        return None

    def judge_early(self) -> None:
        """End the run now if the objects have changed."""
        if (verdict := self._judge_changes()) is not None and self.minds(verdict):
            self._end_run(verdict)

    # After a run.

    def judge(self, shares_draws: bool) -> Verdict | None:
        """None if the run counts."""
        self.is_clean = False
        self.collect()
        if self.verdict is not None:
            return self.verdict
        if self.level is not None and (run := self.level.run).reads and not self.is_isolated:
            with native.without_modes():
                if not run.reads.isdisjoint(native.storage_id(x.target) for x in run.updates):
                    return verdicts.for_change("the statistics that it reads", may_settle=False)
        if not shares_draws and self.level is not None and self.level.run.has_entropy:
            return verdicts.SEEDED
        if not shares_draws and (moved := self._moved(is_generator=True)) is not None:
            return verdicts.for_draw(moved.name)
        self.is_clean = (verdict := self._judge_changes()) is None
        if verdict is None and self.versions and not self.is_isolated:
            self._check_versions()
        return verdict

    def minds(self, verdict: Verdict) -> bool:
        """Under isolation a change is undone, unless a stand-in may yet show it to be harmless."""
        if not self.is_isolated or verdict.is_read or not verdict.may_settle:
            return True
        return verdict.suspects is not None and verdict.suspects.isdisjoint(self.tried)

    def _judge_changes(self) -> Verdict | None:
        if (moved := self._moved(is_generator=False)) is not None:
            return verdicts.for_change(moved.name)
        if self.context is not None and not _is_current(self.context):
            return verdicts.for_change("a context variable")
        found: list[tuple[object, Hashable]] = []
        for change in itertools.filterfalse(self._is_contested, self.snapshot.changes()):
            found += verdicts.differences(change, self.is_isolated)
        if self.journal.entries and not self.is_isolated:
            read = self.renormalised.intersection((self.level and self.level.run.reads) or ())
            with native.without_modes():
                found += [("a tensor", self._as_suspect(x)) for x in self.journal.changed(read)]
        if not found:
            return None
        suspects = frozenset(suspect for _, suspect in found)
        if self.is_isolated and len(suspects) > 1:
            suspects -= {None}  # that change is undone, and a log beside it may still stay
        return verdicts.for_change(found[0][0], suspects=None if None in suspects else suspects)

    def _is_contested(self, change: Change) -> bool:
        """Whether it may be the step of a count or a log that another thread has made."""
        if not any(rival.covers(change.part) for rival in self.rivals):
            return False
        return all(suspect is not None for _, suspect in verdicts.differences(change, False))

    def _as_suspect(self, tensor: Tensor) -> int | None:
        """A count, if no other tensor shows its memory."""
        storage = native.storage_id(tensor)
        same = [x for x in self.snapshot.tensors if native.storage_id(x) == storage]
        return id(tensor) if len(same) == 1 and same[0] is tensor and tensor.numel() == 1 else None

    def _check_versions(self) -> None:
        """Compiled code writes without passing the watcher."""
        if self.rivals or (now := self._versions()) == self.versions:
            return
        assert self.level is not None
        with native.without_modes():
            seen = self.journal.storages()
            for tensor, old, new in zip(self.snapshot.tensors, self.versions, now):
                if old != new and not (
                    native.storage_id(tensor) in seen or native.is_wrapped(tensor)
                ):
                    raise RuntimeError(
                        f"{self.level.options.name}: compiled code in the function changes in "
                        f"place a tensor of shape {list(tensor.shape)} that all examples share. "
                        f"That has happened once, where a loop does it for each example. Make "
                        f"that tensor inside the function, or pass one for each example."
                    )

    def keep(self) -> None:
        """The run counts."""
        self.level = None
        if self.hiding is not None:
            self.hiding.keep()

    def isolate(self, keeps_logs: bool = True, is_as_judged: bool = False) -> None:
        """The run counts, but of its changes only counts and logs stay, and none in a module.

        `is_as_judged` says that no code of the user's has run since `judge`.
        """
        if is_as_judged and self.is_clean and self.hiding is None and not self.journal.entries:
            return self.keep()
        if self.hiding is not None and keeps_logs:
            self.hiding.forget_in_modules()
            self.hiding.keep()
        self.undo(draws=False)

    def undo(self, draws: bool = True) -> None:
        """The run has not happened. Without `draws`, generators stay where they are."""
        self.level = self.context = None
        with native.without_modes():
            self.journal.undo()
        if self.hiding is not None:
            self.hiding.undo()
        self.snapshot.restore_objects(self._is_contested)
        for each in self.starts:
            if (draws or not each.is_generator) and each.mark() != each.before:
                each.put_back()
        self.hidden = self.starts if draws else self.hidden

    def abort(self) -> None:
        """The call fails. Its counts and logs are kept, as far as no example is in them."""
        if self in _open:
            self.level = None
            if self.is_isolated and self.hiding is not None:
                self.hiding.forget_in_modules()
            writes = [] if self.hiding is None else self.hiding.writes(native.depth() + 1, False)
            self.undo(draws=False)
            self.close()
            for write in writes:
                write()

    def commit(self) -> None:
        """Carry out what the runs have written. It may raise Inseparable, and do nothing."""
        writes = [] if self.hiding is None else self.hiding.writes(native.depth() + 1)
        self.close()
        for write in writes:
            write()

    def close(self) -> None:
        """Doing so twice is harmless."""
        self.level = None
        _open.discard(self)
        if self.hiding is not None:
            self.hiding.reveal()
            self.hiding = None


def _for_stream(stream: object) -> Verdict:
    cause = f"the function uses a {type(stream).__name__} from outside it"
    return Verdict(cause, may_settle=False)


def _is_current(context: contextvars.Context) -> bool:
    now = contextvars.copy_context()
    return len(now) == len(context) and all(context.get(x, MISSING) is y for x, y in now.items())


def _note_entropy() -> None:
    level = state.top
    while level is not None and level.vectorised and not level.run.suspended:
        level.run.has_entropy, level = True, level.parent


patches.notice_entropy(_note_entropy)
