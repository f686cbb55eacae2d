"""One result for the whole run, out of the groups that reach the function's end."""

import functools
import os
import types
from typing import Any, NoReturn

import torch
from torch import Tensor

from batching.core.internals import native
from batching.core.values import trees
from batching.rejoin.groups.narrowing import stand_in
from batching.rejoin.groups.union import Union
from batching.rejoin.interpreter.context import Context
from batching.rejoin.interpreter.meetings import Group
from batching.rejoin.numbers import operands
from batching.rejoin.numbers.number import Number, kind_of
from batching.rejoin.syntax.program import ERROR, RESULT

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def collect(context: Context, groups: list[Group]) -> Any:
    if failed := [group for group in groups if group.registers[ERROR] is not None]:
        with native.without_modes(), native.without_transforms():
            first = min(failed, key=_first_row)
        context.switch(first.world)
        error = first.registers[ERROR]
        alike = (group for group in failed if group.registers[ERROR] is error)
        context.level.run.failing = sum(group.world.rows.size for group in alike)
        raise error
    if len(groups) == 1 and not context.has_numbers:
        context.switch(groups[0].world)
        return _settled(context, groups[0].registers[RESULT])
    table: list[list[Any]] = []
    structure = None
    # The generators are left where the example that drew the most has left them.
    groups = sorted(groups, key=lambda group: group.world.draw_count)
    for group in groups:
        context.switch(group.world)
        leaves, tree = trees.flatten(_settled(context, group.registers[RESULT]))
        order = trees.align(structure := tree if not table else structure, tree)
        if order is None:
            _split(context, groups)
        table.append(
            [
                operands.natural(x) if type(x) is Number else x
                for x in map(leaves.__getitem__, order)
            ]
        )
    if len(groups) == 1:
        return trees.unflatten(structure, table[0])
    with native.without_modes():
        union = Union(context, [group.world.rows for group in groups])
        joined = [_join(union, column) for column in zip(*table)]
    if any(leaf is NotImplemented for leaf in joined):
        _split(context, groups)
    return trees.unflatten(structure, joined)


def _settled(context: Context, result: object) -> Any:
    """A copy that stands in for a view can catch up with its base only while the mode is open."""
    with native.without_modes():
        for tensor in trees.tensors_in(result) if context.level.run.copies is not None else ():
            context.prepare_move(tensor, leaves_rows=False)
    return result


def _first_row(group: Group) -> int:
    members = group.world.rows.members
    return 0 if members is None else int(members.min())


def _join(union: Union, column: tuple[Any, ...]) -> Any:
    """What stacking the examples' values would need."""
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
    return union.copy([stand_in(x).to(dtype) for x in tensors])


def _split(context: Context, groups: list[Group]) -> NoReturn:
    """Let the scheduler run each group again, since it knows what to do with ragged results."""
    cause = "the examples return values of different shapes or structures"
    context.end_in_groups([group.world.rows for group in groups], cause, "Pad them to one shape.")


def hide_interpreter(error: BaseException) -> None:
    """Leave in the traceback only the lines that a plain call would have shown."""
    kept: list[types.TracebackType] = []
    trace = error.__traceback__
    while trace is not None:
        if not trace.tb_frame.f_code.co_filename.startswith(_PACKAGE):
            kept.append(trace)
        trace = trace.tb_next
    for outer, inner in zip(kept, [*kept[1:], None]):
        outer.tb_next = inner
    error.__traceback__ = kept[0] if kept else None
