"""One result for the whole run, out of the groups that reach the function's end."""

import functools
import os
import types
from collections.abc import Callable, Sequence, Set
from typing import Any, NoReturn

import torch
from torch import Tensor

from batching.core import objects
from batching.core.internals import native
from batching.core.outside.records import PerExample
from batching.core.values import trees
from batching.python.heap import reachable
from batching.python.machine import Group
from batching.python.syntax.program import ERROR, RESULT
from batching.python.values import ATOMS, TENSORS, Generator, Number, Span, kind_of
from batching.rejoin.context import Context
from batching.rejoin.groups.cuts import stand_in
from batching.rejoin.groups.union import Union
from batching.rejoin.numbers import operands, storage

_FOLDERS = tuple(
    os.path.join(os.path.dirname(os.path.dirname(__file__)), name, "")
    for name in ("rejoin", "python")
)
_CHANGED_ENTRY = "an entry of an outside list is changed after it was added", "Add it last."
_STAND_INS = {Number, Span, Generator}


def collect(context: Context, groups: list[Group]) -> Any:
    # The generators are left where the example that drew the most has left them.
    groups = sorted(groups, key=lambda group: group.world.draw_count)
    failed = [group for group in groups if group.registers[ERROR] is not None]
    table: list[list[Any]] = []
    structure = None
    for group in groups:
        context.switch(group.world)
        if context.unfinished.cell_contents:
            context.decline("a generator is left inside a `try` or a `with`", "Close it.")
        _leave_state(context, len(groups) > 1)
        members = context.level.run.members
        if len(groups) > 1 and not failed and members and members.has_changed_objects():
            rows = [group.world.rows for group in groups]
            context.end_in_groups(
                rows, "a branch changes an item of each", "Change it on all paths."
            )
        if not failed and (len(groups) > 1 or context.has_numbers):
            leaves, tree = trees.flatten(_settled(context, group.registers[RESULT]))
            if (order := trees.align(structure := structure if table else tree, tree)) is None:
                _split(context, groups)
            row = map(leaves.__getitem__, order)
            table.append([operands.natural(context, x) if type(x) is Number else x for x in row])
    if failed:
        _raise_first(context, failed)
    if len(table) == 1 and context.level.options.out_dims == 0:
        # Each example gets a copy of a module, with its own value of every number.
        modules = [x for x in table[0] if isinstance(x, torch.nn.Module)]
        _refuse_stand_ins(context, modules, _STAND_INS - {Number})
        _refuse_stand_ins(context, [x for x in table[0] if not isinstance(x, torch.nn.Module)])
    else:
        _refuse_stand_ins(context, table or [groups[0].registers[RESULT]])
    if not table:
        return _settled(context, groups[0].registers[RESULT])
    if len(groups) == 1:
        return trees.unflatten(structure, table[0])
    with native.without_modes():
        union = Union(context, [group.world.rows for group in groups])
        joined = [stacked(column, union.copy) for column in zip(*table)]
    if any(leaf is NotImplemented for leaf in joined):
        _split(context, groups)
    return trees.unflatten(structure, joined)


def _leave_state(context: Context, has_others: bool) -> None:
    """Hand over what the group has left outside. Only the last one's would show after the run."""
    if (transaction := context.level.run.transaction) is not None:
        if transaction.hiding is not None:
            _check_logs(context, transaction.hiding.entries() if has_others else [])
        transaction.collect(functools.partial(exported, context))
        if has_others and context.heap.foreign:
            context.tally.references += transaction.snapshot.size
            transaction.judge_early()


def _check_logs(context: Context, entries: list[Any]) -> None:
    """An entry has to be what its examples leave in the end, and native code has logged no copy."""
    if not all(_holds(*pair) for pair in context.logged.values()):
        context.decline(*_CHANGED_ENTRY)
    heap, found = context.heap, reachable(entries, ()).keys() - context.logged.keys()
    if not (found.isdisjoint(heap.made) and found.isdisjoint(heap.foreign)):
        context.decline(*_CHANGED_ENTRY)


def _holds(part: object, state: objects.State) -> bool:
    return all(map(objects.are_identical, objects.read(part), state))


def _refuse_stand_ins(context: Context, values: list[Any], kinds: Set[type] = _STAND_INS) -> None:
    transaction = context.level.run.transaction
    found = reachable(values, () if transaction is None else transaction.snapshot.found)
    if not kinds.isdisjoint(map(type, found.values())):
        context.decline("a number or an iterator is returned inside an object", "Return a tensor.")


def _raise_first(context: Context, failed: list[Group]) -> NoReturn:
    with native.without_modes(), native.without_transforms():
        first = min(failed, key=_first_row)
    context.switch(first.world)
    error = first.registers[ERROR]
    _refuse_stand_ins(context, [error])
    alike = (group for group in failed if group.registers[ERROR] is error)
    context.level.run.failing = sum(group.world.rows.size for group in alike)
    raise error


def exported(context: Context, value: Any) -> Any:
    """A value as it can outlive the run, for the rows that run now."""
    kind = type(value)
    context.tally.references += 100 * context.rows.size  # each row gets an entry of its own
    if kind is Number:
        with native.without_modes(), native.without_transforms():
            return PerExample(storage.values_of(context, value).tolist())
    if kind in TENSORS:
        if (short := context.cut(value)) is not value:
            with native.without_modes():
                context.aliases.note((value, short), None)
        return short
    if kind in ATOMS:
        return value
    for part in objects.parts_of(value):
        _, before = context.logged.setdefault(id(part), (part, objects.read(part)))
        if not _holds(part, before):
            context.decline(*_CHANGED_ENTRY)
        context.heap.keep([part])
    if kind is tuple or kind is list:
        return kind([exported(context, x) for x in value])
    if kind is dict:
        return {key: exported(context, x) for key, x in value.items()}
    if kind in _STAND_INS or context.heap.is_apart:
        context.decline(f"a branch leaves a {kind.__name__} in an object outside the function")
    _refuse_stand_ins(context, [value])
    context.heap.keep(reachable([value], context.outside()[0]).values())
    return value


def _settled(context: Context, result: object) -> Any:
    """A copy that stands in for a view can catch up with its base only while the mode is open."""
    found = trees.tensors_in(result)
    if context.level.run.copies is not None:
        with native.without_modes():
            for tensor in found:
                context.prepare_move(tensor, leaves_rows=False)
    context.check_history(found)
    return result


def _first_row(group: Group) -> int:
    members = group.world.rows.members
    return 0 if members is None else int(members.min())


def stacked(column: Sequence[Any], join: Callable[[list[Tensor]], Tensor]) -> Any:
    """What stacking would make of a value from each group, or NotImplemented."""
    first = column[0]
    if all(x is first or (type(x) is type(first) is str and x == first) for x in column):
        return first
    if not all(isinstance(x, Tensor) or kind_of(x) for x in column):
        return NotImplemented
    if not any(isinstance(x, Tensor) for x in column) and len(set(map(repr, column))) == 1:
        return first
    tensors = [x if isinstance(x, Tensor) else torch.tensor(x) for x in column]
    if len({(x.shape, x.device, x.layout) for x in tensors}) > 1:
        return NotImplemented
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in tensors))
    return join([x if x.dtype == dtype else x.to(dtype) for x in map(stand_in, tensors)])


def _split(context: Context, groups: list[Group]) -> NoReturn:
    """Let the scheduler run each group again, since it knows what to do with ragged results."""
    cause = "the examples return values of different shapes or structures"
    context.end_in_groups([group.world.rows for group in groups], cause, "Pad them to one shape.")


def hide_interpreter(error: BaseException) -> None:
    """Leave in the traceback only the lines that a plain call would have shown."""
    kept: list[types.TracebackType] = []
    trace = error.__traceback__
    while trace is not None:
        if not trace.tb_frame.f_code.co_filename.startswith(_FOLDERS):
            kept.append(trace)
        trace = trace.tb_next
    for outer, inner in zip(kept, [*kept[1:], None]):
        outer.tb_next = inner
    error.__traceback__ = kept[0] if kept else None
