"""Copies that stand in for a view: `x[i]` for a mapped `i`, or a reshape across the mapped dim.

A copy is as good as the view until one side is written and the other is read. A direct run sees no
reads, so it ends before such a write. A watched run passes the change on, or ends at the read.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, TypeGuard

import torch
from torch import Tensor

from batching.core import levels
from batching.core.errors import user_place
from batching.core.internals import native
from batching.core.levels import Level, Refusal, state
from batching.core.values.selections import IN_GROUPS
from batching.rules.arguments import tensors_of

# A cause and its cure.
Reason = tuple[str, str]

LAYOUT = (
    "a reshaped tensor has to share a change in place, but the mapped dim makes it a copy",
    "Clone it, or use the operator that is not in place.",
)
# These leave their value as it was, even if it is the whole of a view of their target.
_ASSIGNMENTS = {"aten::index_put_": 2, "aten::_index_put_impl_": 2, "aten::copy_": 1}


class Copy:
    """The record of a copy, which lasts as long as the copy's storage."""

    guard: Any
    # Where in the source the copy is from, if an assignment can put it back there.
    origin: Any = None
    # In a watched run: the whole copy, and the ways to pass a change to it and from it.
    whole: Callable[[], Tensor | None] = staticmethod(lambda: None)
    pull: Callable[[Tensor], None]
    push: Callable[[Tensor], None]
    # For `x[i]` in a watched run: a tensor, and the key that takes such a view of it.
    model: tuple[Tensor, Any] | None = None

    def __init__(self, source: Tensor, reason: Reason, is_shared: bool, holds: bool) -> None:
        data = native.plain(source)
        self.source = native.storage_id(data)
        self.source_storage = weakref.ref(data.untyped_storage())
        self.held = data if holds else None
        self.reason = reason
        # No kernel of ours sees a write into a shared tensor.
        self.counted = data if is_shared and not data.is_inference() else None
        self.version = self.source_version()

    def unlink(self) -> None:
        """From now on a change is not passed on, so reading the other side ends the run."""
        self.whole = Copy.whole

    def source_version(self) -> int:
        if self.counted is None:
            return 0
        with native.without_modes():
            return self.counted._version


class _Written(Refusal):
    """Withdrawn if the copy is put back where it is from, as at the end of `x[i] += 1`."""

    copy: int


class Copies:
    """Those of one run, by storage."""

    def __init__(self, level: Level) -> None:
        self.level = level
        self.records: dict[int, Copy] = {}
        # By source, the copies that it has not left behind with a write that a kernel saw.
        self.in_step: defaultdict[int, set[int]] = defaultdict(set)
        # The copies that the current call has written.
        self.written: list[int] = []
        # Sources that have missed a write into their copy.
        self.missed: dict[int, Copy] = {}
        # The copy that is being brought in line with its source, or the other way round.
        self.settling: int | None = None

    def add(self, source: Tensor, copy: Tensor, reason: Reason, is_shared: bool) -> Copy:
        key, parent = native.storage_id(copy), native.storage_id(source)
        # A reshape lets go of its source if it can, which saves memory and most second runs.
        holds = reason is not LAYOUT or parent in self.records or any(self._copies_of(parent, ()))
        record = Copy(source, reason, is_shared, holds)

        def forget(_: Any) -> None:
            gone = self.records.pop(key, None)
            self.in_step[parent].discard(key)
            if gone is not None and not self.level.run.watched:
                self._watch_if_behind(gone)

        record.guard = weakref.ref(native.plain(copy).untyped_storage(), forget)
        self.records[key] = record
        # In the first pass of torch.compile every value stays alive, though few are read again.
        if self.level.run.scheduled or not hasattr(native.plain(copy), "fake_mode"):
            self.in_step[parent].add(key)
        else:
            record.counted, record.version = None, 0
        return record

    def before_write(self, name: str, slots: list[int | str], args: Any, kwargs: Any) -> None:
        """From a kernel. It ends a direct run at once, as a changed argument rules out another."""
        level = self.level
        if not self.records:
            return
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        value = given.get(_ASSIGNMENTS.get(name))
        spared = self.settling, native.storage_id(value) if _fills_storage(value) else None
        for target in tensors_of(given.get(slot) for slot in slots):
            key = native.storage_id(target)
            record = None if key == self.settling else self.records.get(key)
            if level.run.watched:
                self.written += [key] * (record is not None)
                self._leave_behind(key, spared)
            elif (other := next(self._copies_of(key, spared), None)) is not None:
                self._stop(other[1])
            elif record is not None and record.source_storage() is not None:
                if record.origin is None:
                    self._stop(record)
                if level.run.signal is None:
                    level.run.signal = signal = _Written(level, *record.reason)
                    signal.copy, signal.remedy = key, "watch"
                elif getattr(level.run.signal, "copy", key) != key:
                    self._stop(record)

    def put_back(self, copy: Tensor, origin: Any) -> None:
        """On another line, the source may have been read since the write."""
        signal, key = self.level.run.signal, native.storage_id(copy)
        if not (isinstance(signal, _Written) and signal.copy == key and key in self.records):
            return
        # A graph has a line for each call.
        is_at_once = signal.place == user_place() or not self.level.run.scheduled
        if is_at_once and self.records[key].origin == origin:
            self.level.run.signal = None

    def before_read(self, values: Any) -> None:
        """In a watched run, bring these values up to date."""
        for tensor in tensors_of(values):
            key = native.storage_id(tensor)
            if (missed := self.missed.get(key)) and missed.source_storage() is not None:
                levels.refuse(*missed.reason, level=self.level)
            if (record := self.records.get(key)) is not None and self._lags(key):
                if (whole := record.whole()) is None:
                    levels.refuse(*record.reason, level=self.level)
                self._settle(key, record, record.pull, whole)

    def after_call(self) -> None:
        """In a watched run, pass on to their sources what was written into copies."""
        while self.written:
            if (record := self.records.get(key := self.written.pop())) is None:
                continue
            if (whole := record.whole()) is not None:
                self._settle(key, record, record.push, whole)
                continue
            self.missed[record.source] = record
            self._leave_behind(record.source, (key,))
            if (parent := self.records.get(record.source)) and record.held is not None:
                parent.unlink()
                self.written.append(record.source)

    def close(self) -> None:
        records, self.records, self.level.run.copies = list(self.records.values()), {}, None
        for record in () if self.level.run.watched else records:
            self._watch_if_behind(record)
        if not self.level.run.scheduled and self.level.run.signal is not None:
            levels.send(self.level.run.signal)

    def _settle(self, key: int, record: Copy, way: Callable[[Tensor], None], whole: Tensor) -> None:
        outer, self.settling = self.settling, key
        try:
            way(whole)
        finally:
            self.settling = outer
        record.version = record.source_version()
        self.in_step[record.source].add(key)

    def _copies_of(self, source: int, spared: Any) -> Iterator[tuple[int, Copy]]:
        for key in list(self.in_step.get(source, ())):
            record = None if key in spared else self.records.get(key)
            if record is not None and record.source_storage() is not None:
                yield key, record

    def _leave_behind(self, source: int, spared: Any) -> None:
        for key, _ in self._copies_of(source, spared):
            self.in_step[source].discard(key)
            self._leave_behind(key, spared)

    def _lags(self, key: int) -> bool:
        if (record := self.records.get(key)) is None:
            return False
        if key not in self.in_step[record.source] or record.version != record.source_version():
            return True
        return record.held is not None and self._lags(record.source)

    def _watch_if_behind(self, record: Copy) -> None:
        if record.version != record.source_version():
            self._watch(record)

    def _stop(self, record: Copy) -> None:
        """A graph that stopped half way would leave its level open, so there `close` raises."""
        refusal = self._watch(record)
        if self.level.run.scheduled:
            raise refusal

    def _watch(self, record: Copy) -> Refusal:
        refusal = Refusal(self.level, *record.reason)
        refusal.remedy = "watch"
        if self.level.run.signal is None or isinstance(self.level.run.signal, _Written):
            self.level.run.signal = refusal
        return refusal


def _fills_storage(value: Any) -> TypeGuard[Tensor]:
    if not isinstance(value, Tensor) or not torch._C._has_storage(data := native.plain(value)):
        return False
    if type(data) is not Tensor:  # its sizes may be symbols
        return True
    return 0 not in data.stride() and data.nbytes == data.untyped_storage().nbytes()


def note(
    level: Level | None, source: Tensor, copy: Tensor, reason: Reason, is_shared: bool = False
) -> Copy | None:
    """Remember a copy that stands in for a view of the source."""
    # With no second run, a doubt is an error, and a reshape would raise too many.
    if level is None or (reason is LAYOUT and not level.run.scheduled):
        return None
    level.run.copies = level.run.copies or Copies(level)
    record: Copy = level.run.copies.add(source, copy, reason, is_shared)
    return record


def find(tensor: Tensor) -> tuple[Level, Copy] | None:
    """The open level that has a record of this tensor's storage, and the record."""
    level = state.top
    while level is not None:
        if level.run.copies and (record := level.run.copies.records.get(native.storage_id(tensor))):
            return level, record
        level = level.parent
    return None


def breaks_layout(level: Level | None, x: Tensor) -> bool:
    """Whether the level's dim lies between the dims of `x` in memory, and would not in a loop."""
    if level is None or not level.run.scheduled or type(data := native.plain(x)) is not Tensor:
        return False
    layer = next((y for y in native.layers(x) if native.level_of(y) == level.number), None)
    if layer is None or not native.is_batched(layer) or not torch._C._has_storage(data):
        return False
    inner, dim = native.unwrapped(layer), native.batch_dim_of(layer)
    step, sizes = inner.stride(dim), inner.shape
    if sizes[dim] < 2 or not any(n > 1 and 0 < step < s for n, s in zip(sizes, inner.stride())):
        return False
    # The examples of an argument have those gaps in a loop too, but a group holds a copy of it.
    storage = native.storage_id(data)
    given = () if level.partial == IN_GROUPS else tensors_of(level.run.inputs)
    return all(native.storage_id(leaf) != storage for leaf in given)
