"""The function that the scheduler runs once the examples have disagreed."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from batching.core import levels, objects
from batching.core.annotations import TorchFunction
from batching.core.internals import dispatcher, modes, native
from batching.core.levels import Level, Retry, Signal, state
from batching.core.needs import Need
from batching.core.outside.records import Inseparable
from batching.core.outside.unread import STAND_INS
from batching.core.values import trees
from batching.python import calls
from batching.python.stepper import TOO_DEEP
from batching.python.values import ATOMS, Number
from batching.rejoin import natives, nesting, results
from batching.rejoin.hints import Hints
from batching.rejoin.interpreter import Interpreter
from batching.rejoin.numbers import storage
from batching.rules.arguments import tensors_of
from batching.schedule import items

F = TypeVar("F", bound=Callable[..., Any])


class Interpreted:
    """Does what a function does, but lets its examples part and meet again within one run."""

    def __init__(self, func: Callable[..., Any]) -> None:
        self.func = func
        self.hints = Hints()
        self.may_flatten = True
        self.flattened: nesting.Flattened | None = None

    @staticmethod
    def new_number(kind: type) -> Number:
        """For the arguments of a run, whose machine gives it its values."""
        return Number(kind, None, None)  # type: ignore[arg-type]

    @staticmethod
    def numbers_of(value: object, size: int) -> list[Any] | None:
        """After a run, each example's value of a number. None for anything else."""
        if type(value) is not Number:
            return None
        if len(value.data.tensor) != size:
            raise Inseparable("a number from a branch")
        with native.without_transforms():
            return list(value.data.tensor.tolist())

    def _natively(self, level: Level, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _check_members(level)
        return self.func(*args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        level = state.top
        if level is None or not (level.vectorised and level.run.scheduled):
            return self.func(*args, **kwargs)
        if state.shapes_only or dispatcher.is_tracing() or not level.size:
            return self._natively(level, args, kwargs)
        if self.flattened is not None and len(nest := nesting.nest_of(level)) > 1:
            _check_members(level)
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
        if level.size == 1 and not (level.run.members and level.run.members.are_reachable):
            return self.func(*args, **kwargs)
        if self.hints.is_paused(level.size):
            try:
                return self._natively(level, args, kwargs)
            except Signal as signal:
                if signal.level is level and level.run.questions and type(signal) is not Retry:
                    signal.cause += f", and {self.hints.pause_reason}"
                raise
        machine = Interpreter(level, self.hints)
        holders = sys.getrefcount(machine.token)
        try:
            result = machine.call_under(_run, machine, self.func, args, kwargs)
        except Exception as error:
            results.hide_interpreter(error)
            raise
        finally:
            if isinstance(machine.ending, Signal) and machine.ending.level is level:
                level.run.signal = machine.ending
            level.run.work = machine.work()
            machine.release()
        holders += len(level.run.members.numbers) if level.run.members else 0
        if level.run.keeps_examples and sys.getrefcount(machine.token) > holders:
            cause = "the backward pass may need a Python number that differs between the examples"
            self.hints.start_pause(level.size, cause)
            levels.retry(cause, "Keep that value in a tensor.", None, level=level)
        self.hints.discoveries = 0
        return result


def _check_members(level: Level) -> None:
    """Before the function runs uninterpreted."""
    if (members := level.run.members) is not None and members.numbers:
        cause = "the items of each differ in a number, and the function cannot be interpreted"
        levels.retry(cause, "Pass that number as a tensor.", Need.EQUAL_NUMBERS, level=level)
    if members is not None and members.are_reachable:
        levels.refuse(*items.REACHED, level=level)


def _run(machine: Interpreter, func: TorchFunction, args: Any, kwargs: dict[str, Any]) -> Any:
    if (members := machine.level.run.members) is not None:
        machine.hints.is_thorough |= members.are_reachable
        for number, column in members.numbers:
            with native.without_modes(), native.without_transforms():
                values = torch.tensor(column, dtype=storage.DTYPES[number.kind], device="cpu")
            number.data, number.machine = storage.number_of(machine, values).data, machine
    for value in (*args, *kwargs.values()):
        _own(machine, value)
    try:
        groups = machine.outcomes(func, args, kwargs)
    except RecursionError:
        machine.ending = None
        machine.decline(*TOO_DEEP)
    if machine.ending is not None:
        raise machine.ending
    return results.collect(machine, groups)


def _own(machine: Interpreter, value: Any) -> None:
    """A container of mapped arguments was built for this run, as the loop builds one each time."""
    if (
        type(value) in (*ATOMS, *STAND_INS)
        or isinstance(value, torch.Tensor)
        or id(value) in machine.natives.known
    ):
        return
    members = machine.level.run.members
    if members is not None and id(value) in members.columns:  # its changes outlive the run
        return
    if not any(native.level_of(x) == machine.number for x in trees.tensors_in(value)):
        return
    parts = objects.parts_of(machine.heap.add(value)) if not isinstance(value, tuple) else []
    for child in [x for part in parts for x in objects.read(part).values] if parts else value:
        _own(machine, child)


def call_back(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the user's function from our own code, so that its examples can rejoin inside it."""
    machine = None if torch.compiler.is_compiling() else state.subset
    if type(machine) is not Interpreter:
        return function(*args, **kwargs)
    return machine.call_back(function, *args, **kwargs)


def call_in_function(function: Callable[..., Any], ctx: Any, /, *args: Any) -> Any:
    """`call_back` for a method of an autograd.Function, whose `ctx` has just been made."""
    machine, level = state.subset, state.top
    if type(machine) is not Interpreter or machine.level is not level:
        is_unwatched = level is not None and level.run.watch is not None and not modes.count()
        if is_unwatched and native.depth() == level.number + 1:  # type: ignore[union-attr]
            return level.run.watch(function, ctx, *args)  # type: ignore[misc, union-attr]
        return function(ctx, *args)
    machine.heap.add(ctx)
    if modes.count():
        return machine.call_back(function, ctx, *args)
    # Autograd calls a backward without the modes, and on the rows of its forward.
    sizes = {native.mapped_size(x, machine.number) for x in tensors_of((*args, ctx.saved_tensors))}
    if native.depth() != machine.number + 1 or not sizes <= {None, machine.rows.size}:
        return function(ctx, *args)
    return modes.call_under(machine, machine.call_back, function, ctx, *args)


def mapped_numbers(owner: object) -> tuple[str, ...]:
    """In interpreted code, the attributes that are numbers which differ between the examples."""
    return ()


def _mapped_numbers(machine: Any, at: Any, _: Any, owner: object) -> tuple[str, ...]:
    return tuple(name for name, value in vars(owner).items() if type(value) is Number)


def transparent(function: F) -> F:
    """Mark a function of ours to be interpreted like the user's."""
    natives.INTERPRETED.add(function.__code__)
    return function


def means(definition: Callable[..., Any]) -> Callable[[F], F]:
    """Have a machine interpret this definition in place of the function that is decorated."""

    def register(function: F) -> F:
        calls.MODELS[function] = lambda machine, at, _, /, *args, **kwargs: machine.call(
            at, definition, args, kwargs
        )
        return function

    transparent(definition)
    return register


def as_tensors(value: Any) -> Any:
    """The value, but an interpreter's Numbers in it become tensors."""
    return value


def _as_tensors(machine: Any, at: Any, _: Any, value: Any) -> Any:
    def replace(number: Number) -> Any:
        return machine.call_torch(at, torch.tensor, (number,), {})

    return storage.substitute(replace, value)


calls.MODELS[as_tensors] = _as_tensors
calls.MODELS[mapped_numbers] = _mapped_numbers
