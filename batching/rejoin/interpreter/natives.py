"""Calls of code that is not interpreted, with guards for what it might do out of sight."""

import contextlib
import enum
import functools
import os
import sysconfig
import traceback
import types
from collections.abc import Callable, MutableSet
from typing import Any

import torch

from batching.core.annotations import AnyFunction
from batching.core.internals import callers, modes, native
from batching.core.values.selections import versions
from batching.rejoin.interpreter import objects, prelude
from batching.rejoin.interpreter.context import Context
from batching.rejoin.interpreter.objects import ATOMS
from batching.rejoin.numbers.number import concrete, holds_number
from batching.rejoin.syntax.program import At, Program
from batching.rejoin.syntax.statements import program_of
from batching.rules.arguments import tensors_of


class Origin(enum.Enum):
    PRELUDE = enum.auto()
    USER = enum.auto()
    # Library code that is interpreted where it leads to the user's.
    CALLER = enum.auto()
    # Library code that always runs natively.
    TORCH = enum.auto()
    LIBRARY = enum.auto()


_TORCH = os.path.dirname(torch.__file__)
_PACKAGES = os.path.dirname(_TORCH)
_OURS = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_STANDARD = sysconfig.get_path("stdlib")


@functools.lru_cache(1024)
def origin_of(file: str) -> Origin:
    if file == prelude.__file__:
        return Origin.PRELUDE
    if file.startswith(_TORCH + os.sep):
        return Origin.CALLER if file.startswith(callers.CALLER_FILES) else Origin.TORCH
    if file == contextlib.__file__:
        return Origin.CALLER
    folders = (_OURS, os.path.join(_PACKAGES, "numpy"), os.path.join(_PACKAGES, "scipy"))
    is_standard = file.startswith(_STANDARD + os.sep) and "-packages" not in file
    if is_standard or file.startswith(("<frozen ", *(folder + os.sep for folder in folders))):
        return Origin.LIBRARY
    return Origin.USER


def call(
    context: Context,
    at: At,
    function: AnyFunction,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    is_repeatable: bool = False,
    undo: Callable[[], object] | None = None,
) -> Any:
    """If it `is_repeatable`, the function changes nothing but tensors and its own arguments.

    `undo` is called if the function returns, but the run cannot go on with its result.
    """
    heap, run, drawn = context.heap, context.level.run, context.level.draws
    states = []
    if context.is_careful or is_repeatable:
        given = [getattr(function, "__self__", None), *args, *kwargs.values()]
        given = [x for x in given if type(x) not in ATOMS]
        states = [(x, part, objects.read(part)) for x in given for part in objects.parts_of(x)]
        if context.rows is not context.all:
            heap.expose([function, *given])
    asked, before = run.questions, (context.writes, drawn and drawn.count)
    try:
        result = heap.adopt([at(function, *args, **kwargs)])
    except BaseException as error:
        if run.signal is None:
            if isinstance(error, TypeError) and context.has_numbers:
                if is_repeatable and holds_number((args, kwargs)):
                    return call(context, at, function, concrete(args), concrete(kwargs), True)
                cause = "code that is not interpreted may have rejected a mapped number"
                at(context.give_up, cause, "Pass it a tensor.")
            raise
        trace = error.__traceback__ if run.questions > asked else None
        is_new, obstacle = _learn(context.lessons.branching, trace)
        if is_new:
            context.retry(run.signal.cause, place=run.signal.place)
        if is_repeatable and before == (context.writes, drawn and drawn.count):
            for _, part, state in states:
                if _has_changed(part, state):
                    objects.write(part, state)
        elif context.passing is not run.signal:
            context.passing = run.signal
            if obstacle:
                run.signal.cause += f", and the examples cannot rejoin, since {obstacle}"
        raise
    if run.signal is not None:  # the code has swallowed it
        context.passing = run.signal
    try:
        for owner, part, state in states:
            if id(owner) not in heap.made and _has_changed(part, state, part is not owner):
                if context.rows is not context.all:
                    heap.refuse_change()
                heap.change(owner, (args, kwargs))
    finally:
        if undo is not None and run.signal is not None:
            undo()
    return result


def call_script(
    context: Context, at: At, function: AnyFunction, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """TorchScript reaches PyTorch below the modes, so it gets its rows from us."""
    given = list(tensors_of((*args, *kwargs.values())))
    cuts = [short for x in given if (short := context.cut(x)) is not x]
    before = versions(list(map(native.plain, cuts)))
    result = call(context, at, function, *modes.substitute(context.cut, (args, kwargs)))
    if versions(list(map(native.plain, cuts))) != before:
        cause = "TorchScript in a branch changes a tensor from before it in place"
        at(context.give_up, cause, "Clone it first.")
    return result


def _has_changed(part: object, state: objects.State, may_grow: bool = False) -> bool:
    """An object that `may_grow` can gain attributes, as one does that computes them lazily."""
    count = len(state.values) if may_grow else None
    return not all(objects.are_identical(a[:count], b) for a, b in zip(objects.read(part), state))


def _learn(
    branching: MutableSet[types.CodeType], trace: types.TracebackType | None
) -> tuple[bool, str]:
    """Note the functions that lead to a disagreement, so that the next run interprets them.

    Returns whether one of them is new, and what keeps the user's code there from being interpreted.
    """
    frames = [frame for frame, _ in traceback.walk_tb(trace)][2:]  # past `call` and `at`
    origins = [origin_of(frame.f_code.co_filename) for frame in frames]
    known, obstacle = len(branching), ""
    for n, frame in enumerate(frames):
        code = frame.f_code
        if origins[n] not in (Origin.USER, Origin.CALLER):
            if Origin.USER in origins[n:]:
                obstacle = "library code that is not interpreted calls that line"
            break
        if not isinstance(program := program_of(code, frame.f_globals), Program):
            obstacle = f"{code.co_name} {program}"
            break
        branching.add(code)
    if not obstacle and frames and origins[0] is Origin.USER:
        obstacle = f"Python itself calls {frames[0].f_code.co_name}"
    return len(branching) > known, obstacle
