"""Copies that stand in for a view: `x[i]` for a mapped `i`, or a reshape across the mapped dim.

A copy is as good as the view until one side is written and the other is read. The watcher sees each
read, so the change is passed on then, or the run ends there. A compiled graph shows only writes.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, TypeGuard

from torch import Tensor, UntypedStorage

from batching.core import levels
from batching.core.annotations import Args, Kwargs
from batching.core.internals import native, tensors
from batching.core.levels import Level, state
from batching.core.values import trees
from batching.rules.arguments import tensors_of

# A cause and its cure.
Reason = tuple[str, str]

LAYOUT = (
    "a reshaped tensor has to share a change in place, but the mapped dim makes it a copy",
    "Clone it, or use the operator that is not in place.",
)
_OVERLAP = (
    "an operator writes into memory that it may also read, by way of a mapped index",
    "Clone the right side.",
)
# These leave their value as it was, even if it is the whole of a view of their target.
_ASSIGNMENTS = {"aten::index_put_": 2, "aten::_index_put_impl_": 2, "aten::copy_": 1}
_READ_FIRST = {*_ASSIGNMENTS, "aten::fill_.Tensor"}


class Copy:
    """The record of a copy, which lasts as long as the copy's storage."""

    guard: "weakref.ref[UntypedStorage]"
    # The whole copy, and the ways to pass a change to it and from it, where those are known.
    whole: Callable[[], Tensor | None] = staticmethod(lambda: None)
    pull: Callable[[Tensor], None]
    push: Callable[[Tensor], None]
    # For `x[i]`: a tensor, and the key that takes such a view of it.
    model: tuple[Tensor, Any] | None = None

    def __init__(self, source: Tensor, reason: Reason, is_shared: bool, holds: bool) -> None:
        data = native.plain(source)
        self.source = native.storage_id(data)
        self.source_storage = weakref.ref(native.storage_of(data))
        self.held = data if holds else None
        self.reason = reason
        # No kernel of ours sees a write into a shared tensor.
        self.counted = data if is_shared and not data.is_inference() else None
        self.is_uncounted = is_shared and data.is_inference()
        self.version = self.source_version()

    def unlink(self) -> None:
        """From now on a change is not passed on, so reading the other side ends the run."""
        self.whole = Copy.whole

    def source_version(self) -> int:
        if self.counted is None:
            return 0
        with native.without_modes():
            return tensors.version(self.counted)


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
        # A reshape lets go of its source if it can, which saves memory and most doubts.
        holds = reason is not LAYOUT or parent in self.records or any(self._copies_of(parent, ()))
        record = Copy(source, reason, is_shared, holds)
        record.guard = weakref.ref(native.storage_of(copy), lambda _: self._forget(key, parent))
        self.records[key] = record
        self.in_step[parent].add(key)
        return record

    def before_write(self, name: str, slots: list[int | str], args: Args, kwargs: Kwargs) -> None:
        """From the kernel of an operator that is about to write the arguments in `slots`."""
        if not self.records:
            return
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        value = given.get(_ASSIGNMENTS.get(name))
        assigned = native.storage_id(value) if _fills_storage(value) else None
        for target in tensors_of(given.get(slot) for slot in slots):
            if name not in _READ_FIRST and self.settling is None and self.level.run.watched:
                self._check_operands(target, tensors_of(given.values()))
            self._write(native.storage_id(target), assigned)

    def _check_operands(self, target: Tensor, operands: Iterable[Tensor]) -> None:
        """As views, they may overlap. A plain call then raises, or reads what it has written."""
        for operand in operands if target.numel() > 1 else ():
            if native.storage_id(operand) != native.storage_id(target):
                (ours, our_steps), (theirs, their_steps) = map(self._as_view, (target, operand))
                if ours == theirs and (our_steps is None or our_steps != their_steps):
                    levels.refuse(*_OVERLAP, level=self.level)

    def _as_view(self, x: Tensor) -> tuple[int, object]:
        """The storage that it views in a loop, and what two whole rows of that have in common."""
        storage = native.storage_id(x)
        record = self.records.get(storage)
        with native.without_modes():
            if record is None or record.model is None:
                return storage, (tuple(x.shape), x.stride())
            view, key = record.model
            if x.numel() != getattr(record.whole(), "numel", int)() or len(key) > view.ndim:
                return record.source, None
            picked = {n for n, entry in enumerate(key) if entry == 0}
            steps = tuple(step for n, step in enumerate(view.stride()) if n not in picked)
            return record.source, (tuple(x.shape), steps)

    def note_result(self, args: Args, kwargs: Kwargs, result: object) -> None:
        """In inference mode, a write into a shared tensor shows only in what the call returns."""
        for tensor in tensors_of((*args, *kwargs.values())):
            if result is None or result is tensor or kwargs.get("out") is not None:
                storage = native.storage_id(tensor)
                if any(record.is_uncounted for _, record in self._copies_of(storage, ())):
                    self._leave_behind(storage, ())

    def after_write(self) -> None:
        """From that kernel, once it has written."""

    def before_read(self, values: Iterable[object]) -> None:
        """Bring these values up to date."""
        for tensor in tensors_of(values):
            key = native.storage_id(tensor)
            if (missed := self.missed.get(key)) and missed.source_storage() is not None:
                levels.refuse(*missed.reason, level=self.level)
            if (record := self.records.get(key)) is not None and self._lags(key):
                if (whole := record.whole()) is None:
                    levels.refuse(*record.reason, level=self.level)
                self._pass_on(key, record, record.pull, whole)

    def after_call(self) -> None:
        """Pass on to their sources what was written into copies."""
        while self.written:
            if (record := self.records.get(key := self.written.pop())) is None:
                continue
            if (whole := record.whole()) is not None:
                self._pass_on(key, record, record.push, whole)
                continue
            self.missed[record.source] = record
            self._leave_behind(record.source, (key,))
            if (parent := self.records.get(record.source)) and record.held is not None:
                parent.unlink()
                self.written.append(record.source)
        if not self.records and not self.missed:
            self.level.run.copies = None

    def settle(self, values: Iterable[object]) -> None:
        """Before these values leave the level."""
        self.after_call()
        self.before_read(values)

    def finish(self, args: object, result: object) -> None:
        """Once the function has returned. The caller can read its arguments and its result."""
        self.settle((args, trees.tensors_in(result)))

    def close(self) -> None:
        self.records, self.level.run.copies = {}, None

    def _write(self, target: int, assigned: int | None) -> None:
        if target != self.settling and target in self.records:
            self.written.append(target)
        self._leave_behind(target, (self.settling, assigned))

    def _forget(self, key: int, source: int) -> None:
        self.records.pop(key, None)
        self.in_step[source].discard(key)

    def _pass_on(
        self, key: int, record: Copy, way: Callable[[Tensor], None], whole: Tensor
    ) -> None:
        outer, self.settling = self.settling, key
        try:
            way(whole)
        finally:
            self.settling = outer
        record.version = record.source_version()
        self.in_step[record.source].add(key)

    def _copies_of(self, source: int, spared: Container[int | None]) -> Iterator[tuple[int, Copy]]:
        for key in list(self.in_step.get(source, ())):
            record = None if key in spared else self.records.get(key)
            if record is not None and record.source_storage() is not None:
                yield key, record

    def _leave_behind(self, source: int, spared: Container[int | None]) -> None:
        for key, _ in self._copies_of(source, spared):
            self.in_step[source].discard(key)
            self._leave_behind(key, spared)

    def _lags(self, key: int) -> bool:
        if (record := self.records.get(key)) is None:
            return False
        if key not in self.in_step[record.source] or record.version != record.source_version():
            return True
        return record.held is not None and self._lags(record.source)


class GraphCopies(Copies):
    """In a compiled graph, where a write that leaves a live tensor behind is an error.

    It is raised as the level closes, since a graph that stopped half way would leave it open.
    """

    def __init__(self, level: Level) -> None:
        super().__init__(level)
        self.fault: Reason | None = None
        # Copies whose change has reached their source, but not the transforms inside the level,
        # which lie above a kernel. An assignment, as at the end of `x[i] += 1`, shows it to them.
        self.unassigned: dict[int, Reason] = {}

    def add(self, source: Tensor, copy: Tensor, reason: Reason, is_shared: bool) -> Copy:
        record = super().add(source, copy, reason, is_shared)
        # In the first pass of torch.compile every value stays alive, though few are read again.
        if tensors.is_fake(native.plain(copy)):
            self.in_step[record.source].clear()
            record.counted, record.version = None, 0
            if reason is LAYOUT:
                self.records.pop(native.storage_id(copy))
        return record

    def after_write(self) -> None:
        while self.written:
            record = self.records[key := self.written.pop()]
            if (whole := record.whole()) is None:
                self.fault = self.fault or record.reason
            else:
                self._pass_on(key, record, record.push, whole)
                self.unassigned[key] = record.reason

    def close(self) -> None:
        for key, record in list(self.records.items()):
            self._forget(key, record.source)
        super().close()
        if (reason := self.fault or next(iter(self.unassigned.values()), None)) is not None:
            levels.refuse(*reason, level=self.level)

    def _write(self, target: int, assigned: int | None) -> None:
        if assigned in self.records and self.records[assigned].source == target:
            self.unassigned.pop(assigned, None)
        for _, record in self._copies_of(target, (self.settling, assigned)):
            self.fault = self.fault or record.reason
        own = None if target == self.settling else self.records.get(target)
        if own is not None and own.source_storage() is not None:
            self.written.append(target)

    def _forget(self, key: int, source: int) -> None:
        record = self.records.get(key)
        if record is not None and record.version != record.source_version():
            self.fault = self.fault or record.reason
        super()._forget(key, source)


def _fills_storage(value: object) -> TypeGuard[Tensor]:
    if not isinstance(value, Tensor) or not tensors.has_storage(data := native.plain(value)):
        return False
    if type(data) is not Tensor:  # its sizes may be symbols
        return True
    return 0 not in data.stride() and data.nbytes == data.untyped_storage().nbytes()


def note(
    level: Level | None, source: Tensor, copy: Tensor, reason: Reason, is_shared: bool = False
) -> Copy | None:
    """Remember a copy that stands in for a view of the source."""
    if level is None:
        return None
    level.run.copies = level.run.copies or (Copies if level.run.watched else GraphCopies)(level)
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
    if level is None:
        return False
    if native.level_of(x) != level.number:
        x = next((y for y in native.layers(x) if native.level_of(y) == level.number), x)
    inner, dim = native.detach(x, level.number)
    if dim is None or (dim == 0 and type(inner) is Tensor and inner.is_contiguous()):
        return False
    if not tensors.has_storage(data := native.plain(inner)):
        return False
    strides: Any = inner.stride()
    shape: Any = inner.shape
    if type(data) is not Tensor:
        # Sizes that are symbols must not be compared, or the graph would hold for fewer of them.
        # The order of the strides is that of the values with which it is traced.
        strides, shape = (list(map(tensors.traced_value, x)) for x in (strides, shape))
        if None in strides or None in shape:
            return dim > 0
    if (step := strides[dim]) == max(strides) or shape[dim] < 2:
        return False
    if not any(n > 1 and 0 < step < stride for n, stride in zip(shape, strides)):
        return False
    # The examples of an argument have those gaps in a loop too.
    storage = native.storage_id(data)
    return all(native.storage_id(leaf) != storage for leaf in tensors_of(level.run.inputs))
