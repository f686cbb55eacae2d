"""The runs of one chunk as a transaction on all that the function can reach.

Examples can run together only if each of them finds the state that the first one does. So a run
counts only if it leaves everything as it was, but for what stand-ins prove to be written only.
"""

import contextvars
import enum
import functools
import itertools
import threading
import types
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from batching.core import levels, objects
from batching.core.errors import Place, user_place
from batching.core.internals import modules, native, nodes, patches
from batching.core.levels import Level, Refusal, state
from batching.core.objects import ATOMS, MISSING
from batching.core.outside import hidden, records, unread
from batching.core.outside.journal import Journal
from batching.core.outside.records import Record
from batching.core.outside.snapshot import Change, Snapshot
from batching.core.outside.unread import Unread, Watched
from batching.core.values.selections import as_list, versions

T = TypeVar("T")

CURE = "Pass that state in and return it, or use batching.scan."
_DRAW_CURE = 'Draw with torch, or before the call. If one draw is for all, pass randomness="same".'
_DEFAULTS = vars(types.FunctionType)["__defaults__"]
_open: set["Transaction"] = set()


class Verdict(NamedTuple):
    """Why a run does not count."""

    cause: str
    cure: str = CURE
    # The slots and the ids of objects that may be written only. None if there is another change.
    suspects: frozenset[Hashable] | None = None
    # Whether the state may come to rest after some examples, as a cache does.
    may_settle: bool = True
    # Whether the function has read a stand-in.
    is_read: bool = False
    place: Place | None = None


class Slot:
    """One that holds a stand-in."""

    def __init__(self, part: Any, key: Any, real: Any, stand_in: Any) -> None:
        self.part, self.key, self.real, self.stand_in = part, key, real, stand_in
        # The records of the values that have overwritten it, and the steps of its count.
        self.values: list[Record] = []
        self.steps: list[float] = []


class Transaction:
    """`arguments` are those of the function, and `dims` has None for the shared ones."""

    # The level that runs, and its examples among those of the chunk unless they are all.
    level: Level | None = None
    rows: Tensor | None = None
    verdict: Verdict | None = None
    context: contextvars.Context | None = None
    shared: set[int] | None = None
    has_drawn_apart = False
    # Whether no example may see or leave what depends on another's data, so that such changes are
    # undone. Hiding the suspects that were `tried` has not helped.
    is_isolated = False
    tried: frozenset[Hashable] = frozenset()

    def __init__(
        self, roots: list[Any], arguments: Any, dims: Any, suspects: frozenset[Hashable]
    ) -> None:
        self.mapped = [x for x, dim in zip(arguments, dims) if dim is not None]
        self.snapshot = Snapshot([*roots, *(x for x, dim in zip(arguments, dims) if dim is None)])
        self.generators = hidden.global_generators()
        self.starts = [*self.generators, *self.snapshot.hidden]
        self.versions = self._versions()
        self.journal = Journal()
        self.slots: dict[tuple[int, Any], Slot] = {}
        self.watched: list[Watched] = []
        self.kept: list[int] = []
        self.thread = threading.get_ident()
        # Those of other threads that have been open at the same time.
        self.rivals: list[Snapshot] = []
        for other in _open.copy():
            if other.thread != self.thread:
                self.rivals.append(other.snapshot)
                other.rivals.append(self.snapshot)
        _open.add(self)
        if self.snapshot.streams or suspects:
            self._install(suspects, arguments)

    def _versions(self) -> list[int]:
        with native.without_modes():
            return versions(self.snapshot.tensors)

    def _install(self, suspects: frozenset[Hashable], arguments: Any) -> None:
        snapshot = self.snapshot
        wanted = [*map(id, snapshot.streams), *(x for x in suspects if type(x) is int)]
        everything = {**snapshot.found, **dict(zip(map(id, snapshot.empty), snapshot.empty))}
        stand_ins = {key: self._stand_in(everything[key]) for key in wanted if key in everything}
        by_name = {x for x in suspects if type(x) is tuple}

        def replacement(value: Any) -> Any:
            if type(value) is types.BuiltinFunctionType and value.__name__ == "append":
                found = stand_ins.get(id(value.__self__))
                return value if found is None else types.MethodType(Unread.append, found)
            return stand_ins.get(id(value), value)

        places = (
            list(snapshot.slots_holding(lambda x: replacement(x) is not x)) if stand_ins else []
        )
        if type(arguments) is list:
            places += [(arguments, n, x) for n, x in enumerate(arguments) if id(x) in stand_ins]
        for part, key, value in places:
            self._replace(part, key, value, replacement(value))
        for function in snapshot.functions if stand_ins else ():
            if any(id(x) in stand_ins for x in function.__defaults__ or ()):
                defaults: Any = function.__defaults__
                self._replace(function, _DEFAULTS, defaults, tuple(map(replacement, defaults)))
        parts = {**everything, **{id(part): part for part, _ in snapshot.named}} if by_name else {}
        for place, key in by_name:
            if place in parts and _has_slot(parts[place], key):
                if _can_hide(value := objects.get(parts[place], key)):
                    self._replace(parts[place], key, value, self._stand_in(value))
        self.keep()

    def _stand_in(self, real: object) -> Unread:
        self.watched.append(Watched(real, self.record, self._on_read))
        return Unread(self.watched[-1])

    def _replace(self, part: Any, key: Any, real: Any, stand_in: Any) -> None:
        if (id(part), key) not in self.slots:
            self.slots[id(part), key] = Slot(part, key, real, stand_in)
            self.snapshot.accept(part, key, stand_in)
            objects.put(part, key, stand_in)

    # During a run.

    def begin(self, level: Level, rows: Tensor | None) -> None:
        self.level, self.rows, self.verdict = level, rows, None
        level.run.transaction, self.size = self, level.size
        level.run.first_node = nodes.next_number()

    def begin_plain_calls(self) -> None:
        self.level, self.rows, self.verdict, self.versions = None, None, None, []

    def call(self, function: Callable[..., T], *args: object) -> T:
        """Nothing can unset a context variable, so each run has a copy of them all."""
        if not self.snapshot.has_variables:
            return function(*args)
        self.context = contextvars.copy_context()
        return self.context.run(function, *args)

    def record(self, value: Any) -> Record:
        """A value that the examples which run now leave behind."""
        if self.level is None:
            return Record((), value)
        with native.without_modes(), native.without_transforms():
            rows, inner = self.rows, self.level.rows
            if self.level.run.suspended:
                return Record((), value)
            rows = inner if rows is None else rows if inner is None else rows[inner]
            return Record(range(self.size) if rows is None else as_list(rows), value)

    def _on_read(self, watched: Watched) -> None:
        if any(watched.real is x for x in self.snapshot.streams):
            cause = f"the function uses a {type(watched.real).__name__} from outside it"
            self.end_run(Verdict(cause, may_settle=False))
        self.end_run(Verdict("the function reads state that it also changes", is_read=True))

    def end_run(self, verdict: Verdict) -> None:
        self.verdict = self.verdict or verdict._replace(place=user_place())
        if self.level is not None and levels.find(self.level.number) is self.level:
            levels.send(Refusal(self.level, verdict.cause, verdict.cure))

    def is_shared(self, tensor: Tensor) -> bool:
        """Whether the function can reach its memory without an example. Call it without modes."""
        if self.shared is None:
            self.shared = set(map(native.storage_id, self.snapshot.tensors))
        return native.storage_id(tensor) in self.shared

    def absorb(self, part: object, key: object, value: object) -> bool:
        """Whether this write is a step of a count, which has been noted in its place."""
        if type(value) is not Unread or (slot := self.slots.get((id(part), key))) is None:
            return False
        is_own = type(slot.stand_in) is Unread and objects.get(part, key) is slot.stand_in
        if is_own := is_own and unread.watched_by(value) is unread.watched_by(slot.stand_in):
            slot.steps.append(unread.step_of(value))
        return is_own

    def collect(self, export: Callable[[Any], Any] = lambda value: value) -> None:
        """Take what the examples that run now have put in the place of stand-ins."""
        for slot in self.slots.values():
            if (value := objects.get(slot.part, slot.key)) is slot.stand_in:
                continue
            objects.put(slot.part, slot.key, slot.stand_in)
            if not self.absorb(slot.part, slot.key, value):
                if not _can_hide(value) or type(value) is Unread:
                    self.verdict = self.verdict or Verdict(_changes(slot.key), is_read=True)
                else:
                    slot.values.append(self.record(export(value)))

    def excusing_draws(self, function: Callable[[], T]) -> T:
        """Make a call in which each example draws for itself."""
        clean = not self._moved_generators()
        try:
            return function()
        finally:
            if clean and self._moved_generators():
                self.has_drawn_apart, self.generators = True, hidden.global_generators()
                self.snapshot.hidden = [
                    x._replace(before=x.mark()) if x.is_generator else x
                    for x in self.snapshot.hidden
                ]

    def _moved_generators(self) -> list[hidden.Hidden]:
        return [
            x
            for x in (*self.generators, *self.snapshot.hidden)
            if x.is_generator and x.mark() != x.before
        ]

    def judge_early(self) -> None:
        """End the run now if the objects have changed."""
        if (verdict := self._judge_changes()) is not None and self.minds(verdict):
            self.end_run(verdict)

    def minds(self, verdict: Verdict) -> bool:
        """Under isolation a change is undone, unless a stand-in might yet show it to be harmless."""
        if not self.is_isolated or verdict.is_read or not verdict.may_settle:
            return True
        return verdict.suspects is not None and verdict.suspects.isdisjoint(self.tried)

    # After a run.

    def judge(self, shares_draws: bool) -> Verdict | None:
        """None if the run counts."""
        if self.slots:
            self.collect()
        if self.verdict is not None:
            return self.verdict
        if not shares_draws:
            if self.level is not None and self.level.run.has_entropy:
                return Verdict(
                    "the function seeds a generator from the system", _DRAW_CURE, None, False
                )
            for each in self._moved_generators():
                return Verdict(f"the function draws from {each.name}", _DRAW_CURE, None, False)
        return self._judge_changes() or (None if self.is_isolated else self._check_versions())

    def _judge_changes(self) -> Verdict | None:
        with native.without_modes():
            tensors = self.journal.changed() if self.journal.entries else []
        suspects: list[Any] = [id(x) if self._is_alone(x) else None for x in tensors]
        names: list[object] = ["a tensor"] * len(tensors)
        for change in itertools.filterfalse(self._is_contested, self.snapshot.changes()):
            for name, suspect in self._suspects(change):
                names.append(name)
                suspects.append(suspect)
        is_moved = any(not x.is_generator for x in self.snapshot.moved())
        if is_moved or (self.context is not None and not _is_current(self.context)):
            return Verdict(_changes("an array" if is_moved else "a context variable"))
        if not suspects:
            return None
        return Verdict(_changes(names[0]), CURE, None if None in suspects else frozenset(suspects))

    def _is_contested(self, change: Change) -> bool:
        """Whether it may be the step of a count or a log that another thread has made."""
        if not any(rival.covers(change.part) for rival in self.rivals):
            return False
        return all(suspect is not None for _, suspect in self._suspects(change))

    def _is_alone(self, tensor: Tensor) -> bool:
        storage = native.storage_id(tensor)
        with native.without_modes():
            same = [x for x in self.snapshot.tensors if native.storage_id(x) == storage]
            return len(same) == 1 and same[0] is tensor and tensor.numel() == 1

    def _suspects(self, change: Change) -> Iterable[tuple[object, Hashable]]:
        """For each difference, a name for it, and what to hide to prove it harmless."""
        part, before, after = change
        count = len(before.values)
        if type(part) in (list, deque) and len(after.values) > count:
            is_log = objects.are_identical(before.values, after.values[:count])
            yield "a list", id(part) if is_log else None
        elif count != len(after.values) or not objects.are_identical(before.keys, after.keys):
            new = {*after.keys} - {*before.keys}
            yield next(iter(new)) if new else f"a {type(part).__name__}", None
        else:
            for n, (old, new) in enumerate(zip(before.values, after.values)):
                key = before.keys[n] if before.keys else n
                if old is new or _are_equal(old, new) or _is_foreign(old) or _is_foreign(new):
                    continue
                if key in modules.CACHES:
                    objects.put(part, key, old)
                    continue
                can_hide = _can_hide(old) and _can_hide(new) and type(part) is not deque
                if self.is_isolated:  # a count, but no example's own value
                    can_hide = can_hide and type(old) is int and type(new) is int
                yield key, (id(part), key) if can_hide else None

    def _check_versions(self) -> None:
        """Compiled code writes without passing the watcher."""
        if not self.versions or (now := self._versions()) == self.versions:
            return
        with native.without_modes():
            known = {native.storage_id(x.tensor) for x in self.journal.entries.values()}
            for tensor, old, new in zip(self.snapshot.tensors, self.versions, now):
                is_seen = native.storage_id(tensor) in known or native.is_wrapped(tensor)
                if old != new and not (is_seen or self.rivals):
                    assert self.level is not None
                    raise RuntimeError(
                        f"{self.level.options.name}: compiled code in the function changes in "
                        f"place a tensor of shape {list(tensor.shape)} that all examples share. "
                        f"That has happened once, where a loop does it for each example. Make "
                        f"that tensor inside the function, or pass one for each example."
                    )

    def _logs(self) -> list[Any]:
        tables = [(slot.values, slot.steps) for slot in self.slots.values()]
        return [*(x.box[0] for x in self.watched), *(x for pair in tables for x in pair)]

    def keep(self) -> None:
        """The run counts."""
        self.level, self.kept = None, list(map(len, self._logs()))

    def isolate(self, level: Level, is_whole: bool) -> None:
        """The run counts, but of its changes only those stay that no example has had a say in."""
        self.keep()
        if not is_whole or level.run.questions:
            return self.undo(draws=False)

        def is_shared(change: Change) -> bool:
            old = set(map(id, change.before.values))
            return not records.is_mapped(
                [x for x in change.after.values if id(x) not in old], level.number
            )

        self.snapshot.restore_objects(is_shared)

    def abort(self) -> None:
        """The call fails. Its counts and logs are kept, as far as no example is in them."""
        level, self.level = self.level, None
        logs = [(x.real, list(x.box[0])) for x in self.watched if type(x.real) in (list, deque)]
        counts = [(x, x.real + sum(x.steps)) for x in self.slots.values() if x.steps]
        self.undo(draws=False)
        self.close()
        for real, added in logs if level is not None else ():
            real.extend(x.value for x in added if not records.is_mapped(x.value, level.number))
        for slot, count in counts:
            objects.put(slot.part, slot.key, count)

    @property
    def is_open(self) -> bool:
        return self in _open

    def undo(self, draws: bool = True) -> None:
        """The run has not happened. Without `draws`, generators stay where they are."""
        self.level = self.context = None
        with native.without_modes():
            self.journal.undo()
        for slot in self.slots.values():
            objects.put(slot.part, slot.key, slot.stand_in)
        self.snapshot.restore_objects(self._is_contested)
        for log, count in zip(self._logs(), self.kept):
            del log[count:]
        for each in self.starts:
            if (draws or not each.is_generator) and each.mark() != each.before:
                each.put_back()
        if self.has_drawn_apart:
            self.generators = hidden.global_generators()
            self.snapshot.hidden = self.starts[len(self.generators) :]

    def close(self, number: int | None = None) -> None:
        """Take the stand-ins away. Given the level's number, carry out what the runs have written.

        That may raise Inseparable, and has then changed nothing.
        """
        writes: list[Callable[[], object]] = []
        if number is not None and self.slots:
            writes = self._writes(number)
        self.level = None
        _open.discard(self)
        for watched in self.watched:
            watched.thread, watched.note, watched.on_read = None, _over, _over
        for slot in self.slots.values():
            if type(objects.get(slot.part, slot.key)) in (Unread, type(slot.stand_in)):
                objects.put(slot.part, slot.key, slot.real)
        self.slots, self.watched = {}, []
        for write in writes:
            write()

    def _writes(self, number: int) -> list[Callable[[], object]]:
        writes: list[Callable[[], object]] = []
        for watched in self.watched:
            if (added := watched.box[0]) and isinstance(unread.real_of(watched.real), Tensor):
                writes.append(functools.partial(watched.real.add_, sum(added)))
            elif added:
                writes.append(
                    functools.partial(watched.real.extend, records.in_order(added, number))
                )
        for slot in self.slots.values():
            if slot.values or any(slot.steps):
                value = (
                    records.last(slot.values, number)
                    if slot.values
                    else slot.real + sum(slot.steps)
                )
                writes.append(functools.partial(objects.put, slot.part, slot.key, value))
        return writes


def _over(value: object) -> None:
    raise AssertionError


def _changes(name: object) -> str:
    what = (
        name
        if type(name) is str and " " in name
        else f"`{name}`"
        if type(name) is str
        else "a variable"
    )
    return f"the function changes {what} outside it, which later examples may see"


def _has_slot(part: Any, key: Any) -> bool:
    """A suspect's id may have gone to another object since."""
    if isinstance(part, (dict, type)):
        return True
    if type(part) is list or type(part) is types.CellType:
        return type(key) is (int if type(part) is list else type(None))
    return key in objects.slots_of(type(part))


def _can_hide(value: object) -> bool:
    """`is` needs no method, so a stand-in cannot tell that a singleton or a function is read."""
    if type(value) is Unread:
        return True
    if value is None or value is MISSING or type(value) in (bool, object):
        return False
    return not (issubclass(type(value), enum.Enum) or callable(value))


def _is_foreign(value: object) -> bool:
    return type(value) is Unread and not unread.watched_by(value).is_on_duty


def _are_equal(old: Any, new: Any) -> bool:
    if type(old) is not type(new):
        return False
    if type(old) is tuple:
        return len(old) == len(new) and all(a is b or _are_equal(a, b) for a, b in zip(old, new))
    return type(old) in ATOMS and repr(old) == repr(new)


def _is_current(context: contextvars.Context) -> bool:
    now = contextvars.copy_context()
    return len(now) == len(context) and all(context.get(x, MISSING) is y for x, y in now.items())


def _note_entropy() -> None:
    level = state.top
    while level is not None and level.vectorised and not level.run.suspended:
        level.run.has_entropy, level = True, level.parent


patches.notice_entropy(_note_entropy)
