"""The function that the scheduler runs once the examples have disagreed."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from batching.core import levels
from batching.core.annotations import TorchFunction
from batching.core.internals import dispatcher, native
from batching.core.levels import Level, Retry, Signal, state
from batching.core.values import trees
from batching.rejoin import nesting
from batching.rejoin.interpreter import calls, objects, results
from batching.rejoin.interpreter.context import Lessons
from batching.rejoin.interpreter.iteration import Frame
from batching.rejoin.interpreter.machine import Machine
from batching.rejoin.interpreter.meetings import Group
from batching.rejoin.syntax.program import ERROR, RESULT


class Interpreted:
    """Does what a function does, but lets its examples part and meet again within one run."""

    def __init__(self, func: Callable[..., Any]) -> None:
        self.func = func
        self.lessons = Lessons()
        self.may_flatten = True
        self.flattened: nesting.Flattened | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        level = state.top
        if level is None or not (level.vectorised and level.run.scheduled):
            return self.func(*args, **kwargs)
        if state.shapes_only or dispatcher.is_tracing() or not level.size:
            return self.func(*args, **kwargs)
        if self.flattened is not None and len(nest := nesting.nest_of(level)) > 1:
            try:
                return self.flattened.call(nest, args, kwargs)
            except nesting.CannotFlatten:
                self.flattened = None
            levels.retry("nested maps cannot run as one", "", None, level=level)
        try:
            return self._interpret(level, args, kwargs)
        except Signal as signal:
            if not (self.may_flatten and signal.level.run.questions):
                raise
            if signal.level not in nesting.nest_of(level)[:-1]:
                raise
            signal.level.run.signal, self.may_flatten = None, False
        self.flattened = nesting.Flattened(self.func, level.options.randomness, Interpreted)
        levels.retry("the examples of nested maps disagree", "", None, level=level)

    def _interpret(self, level: Level, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if level.size == 1:
            return self.func(*args, **kwargs)
        if self.lessons.is_paused(level.size):
            try:
                return self.func(*args, **kwargs)
            except Signal as signal:
                if signal.level is level and level.run.questions and type(signal) is not Retry:
                    signal.cause += f", and {self.lessons.pause_reason}"
                raise
        machine = Machine(level, self.lessons)
        holders = sys.getrefcount(machine.token)
        try:
            result = machine.call(_run, machine, self.func, args, kwargs)
        except RecursionError:
            machine.give_up("the calls nest too deeply", "Use a loop in place of the recursion.")
        except Exception as error:
            results.hide_interpreter(error)
            raise
        finally:
            machine.release()
        if level.run.keeps_examples and sys.getrefcount(machine.token) > holders:
            cause = "the backward pass may need a Python number that differs between them"
            machine.give_up(cause, "Keep that value in a tensor.")
        level.run.suits_plain_calls = machine.suits_plain_calls()
        return result


def call_back(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the user's function from our own code, so that its examples can rejoin inside it."""
    machine = None if torch.compiler.is_compiling() else state.subset
    # Inside `cond`, the rows that run are not a group of the machine's.
    if type(machine) is not Machine or machine.rows is not machine.world.rows:
        return function(*args, **kwargs)
    frame = calls.call(machine, _call, function, args, kwargs)
    return machine.call_for_native(frame) if type(frame) is Frame else frame


def _run(
    machine: Machine, func: TorchFunction, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    _own(machine, (args, kwargs))
    result = calls.call(machine, _call, func, args, kwargs)
    if type(result) is Frame:
        groups = machine.invoke(result)
    else:
        groups = [Group(machine.world, [None] * (ERROR + 1), 0)]
        groups[0].registers[RESULT] = result
    return results.collect(machine, groups)


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _own(machine: Machine, value: Any) -> None:
    """A container of mapped arguments was built for this run, as the loop builds one each time."""
    if type(value) in objects.ATOMS:
        return
    if not any(native.level_of(x) == machine.number for x in trees.tensors_in(value)):
        return
    parts = objects.parts_of(machine.heap.add(value)) if not isinstance(value, tuple) else []
    for child in [x for part in parts for x in objects.read(part).values] if parts else value:
        _own(machine, child)
