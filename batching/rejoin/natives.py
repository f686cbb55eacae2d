"""Calls of code that is not interpreted.

It may do anything only while all the examples are together, and it can reach no stand-in. Our own
functions and a few of PyTorch's may also run for one group, since a snapshot can check them.
"""

import gc
import inspect
import math
import sys
import traceback
import types
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor

from batching.core import objects
from batching.core.annotations import Args, Kwargs
from batching.core.errors import name_of
from batching.core.internals import callers, modes, native, patches
from batching.core.levels import Split
from batching.core.objects import State
from batching.core.outside import hidden, unread
from batching.core.outside.code import Origin, origin_of
from batching.core.outside.snapshot import Snapshot
from batching.core.values.selections import versions
from batching.python import plain
from batching.python.heap import reachable
from batching.python.syntax.program import At, Program, is_at
from batching.python.syntax.statements import program_of
from batching.python.values import ATOMS, TENSORS, Generator, Number, Span
from batching.rejoin import results
from batching.rejoin.context import Context

_STAND_INS = {Number, Span, Generator}
_OPERANDS = {*ATOMS, *TENSORS, Number}
# Past this many objects, interpreting a function costs less than looking through its arguments.
_MOST_OBJECTS = 48
# After so many runs that each found one more function that branches, all are interpreted.
_MOST_DISCOVERIES = 3
_CURE = "Move that call out of the branch."

# The code of those functions of ours that are interpreted like the user's.
INTERPRETED: set[object] = set()


class Natives:
    def __init__(self, context: Context, equals: Container[Tensor]) -> None:
        self.context, self.equals = context, equals
        transaction = context.level.run.transaction
        self.snapshot: Snapshot | None = transaction and transaction.snapshot
        self.known: Container[int] = () if self.snapshot is None else self.snapshot.found
        # What native code has put into outside objects. None while that is not known.
        self.stored: list[object] | None = []

    def outside(self) -> tuple[Container[int], list[object]]:
        if self.stored is None:
            changes = [] if self.snapshot is None else self.snapshot.changes()
            self.stored = [x for change in changes for column in change.after for x in column]
            self.context.tally.references += 0 if self.snapshot is None else self.snapshot.size
        return self.known, self.stored

    def check_store(self, part: object, value: object) -> None:
        """Nothing would put back a variable of PyTorch's or Python's own."""
        heap = self.context.heap
        if (heap.is_apart or type(value) in _STAND_INS) and id(part) not in heap.made:
            is_covered = self.snapshot is not None and self.snapshot.covers(part)
            if not (is_covered or self.context.is_unwinding):
                self.context.decline("a branch changes the state of a library", _CURE)

    def _reach(self, values: list[Any], most: float = math.inf) -> dict[int, Any]:
        heap = self.context.heap
        found = reachable(
            values + heap.left_outside(self.known) if heap.foreign else values, self.known, most
        )
        self.context.tally.references += 10 * len(found)
        return found

    def is_wanted(self, function: types.FunctionType, args: Args, kwargs: Kwargs) -> bool:
        context, code = self.context, function.__code__
        origin, hints = origin_of(code.co_filename), context.hints
        if origin is Origin.OURS or patches.is_diverted(function):
            return code not in INTERPRETED
        if context.heap.is_apart or hints.is_thorough or hints.discoveries >= _MOST_DISCOVERIES:
            return False
        # An iterator that native code has made could not be read in a branch.
        if (
            code in hints.branching
            or code.co_flags & inspect.CO_GENERATOR
            or code.co_name == "__iter__"
        ):
            return False
        if len(context.stack) == 1 and origin is Origin.USER:
            return False
        found = self._reach([function, *args, *kwargs.values()], _MOST_OBJECTS)
        if len(found) > _MOST_OBJECTS or not _STAND_INS.isdisjoint(map(type, found.values())):
            return False
        if self._shows_join([*args, *kwargs.values()], found):
            return False
        context.has_skipped = True
        return True

    def _shows_join(self, given: list[Any], found: dict[int, Any]) -> bool:
        """Whether code could tell these from the loop's, by their identity or their order."""
        context = self.context
        if not found.keys().isdisjoint(context.heap.scrambled):
            return True
        held = given + gc.get_referents(*found.values()) if context.aliases.families else ()
        return any(
            context.aliases.places_of(x) or x in self.equals for x in held if type(x) is Tensor
        )

    def unknown(self, at: At, function: Any, args: Args, kwargs: Kwargs, why: str) -> Any:
        context = self.context
        if _calls_back(function, args):
            return self._applied(at, function, args, kwargs)
        if type(function) is types.FunctionType:
            if function.__globals__ is vars(unread):
                given = [results.exported(context, x) for x in args[1:]]
                return at(function, args[0], *given, **kwargs)
            if origin_of(function.__code__.co_filename) is Origin.OURS or patches.is_diverted(
                function
            ):
                return self.checked(at, function, args, kwargs)
            if not why:
                return self._call(at, function, args, kwargs)
        if patches.is_apply(function):
            return self.checked(at, function, args, kwargs)
        if context.heap.is_apart and not context.is_unwinding:
            context.decline(why.replace("it ", "a branch ", 1), _CURE)
        return self._call(at, *self.settle((function, args, kwargs), why))

    def checked(self, at: At, function: Any, args: Args, kwargs: Kwargs) -> Any:
        context, name = self.context, name_of(function)
        function, args, kwargs = self.settle((function, args, kwargs), f"it calls {name}")
        is_apart, may_repeat = context.heap.is_apart, function in callers.SELF_CONTAINED
        if context.is_unwinding or not (is_apart or may_repeat):
            return self._minding_holders(at, function, args, kwargs)
        snapshot, generators = Snapshot([function, args, kwargs]), hidden.global_generators()
        context.tally.references += snapshot.size + 300
        if snapshot.streams and is_apart:
            context.decline(f"a branch calls {name}, which may use an iterator", _CURE)
        effects = self._effects()
        try:
            result = self._minding_holders(at, function, args, kwargs)
        except Split:
            # If it has done nothing so far, each group can make the call again.
            is_same = effects == self._effects() and not (snapshot.streams or snapshot.changes())
            if may_repeat and is_same and not hidden.any_moved(*generators, *snapshot.hidden):
                context.passing = None
            raise
        if is_apart and self._has_changed(snapshot, generators):
            context.decline(f"a branch calls {name}, which changes an object out of sight", _CURE)
        return result

    def _effects(self) -> object:
        level = self.context.level
        hiding = level.run.transaction and level.run.transaction.hiding
        notes = hiding and len(hiding.entries())
        return self.context.writes, level.draws and level.draws.count, len(level.run.updates), notes

    def _has_changed(self, snapshot: Snapshot, generators: list[hidden.Hidden]) -> bool:
        context = self.context
        changes = (x for x in snapshot.changes() if not context.heap.is_private(x.part))
        moved = [
            x
            for x in (*generators, *snapshot.hidden)
            if x.name != hidden.CACHE and x.mark() != x.before
        ]
        transaction = context.level.run.transaction
        is_excused = transaction is not None and transaction.has_drawn_apart
        return any(changes) or any(not (x.is_generator and is_excused) for x in moved)

    def _applied(self, at: At, function: Any, args: Args, kwargs: Kwargs) -> Any:
        """The user's code in an autograd.Function is interpreted, so it needs no snapshot."""
        context = self.context
        if context.has_numbers and torch.is_grad_enabled():  # its backward may need them
            args = [x if type(x) is Number else self.settle(x, "it is kept") for x in args]
        context.note_settings()
        try:
            return self._minding_holders(at, function, args, kwargs)
        finally:
            context.note_settings()

    def _minding_holders(self, at: At, function: Any, args: Args, kwargs: Kwargs) -> Any:
        given = [
            x
            for x in (*args, *kwargs.values())
            if type(x) not in _OPERANDS and id(x) not in self.known and not isinstance(x, type)
        ]
        holders = list(map(sys.getrefcount, given))
        result = (self._script if _is_script(function) else self._call)(at, function, args, kwargs)
        counts = list(map(sys.getrefcount, given))
        if kept := [x for x, old, new in zip(given, holders, counts) if new > old]:
            self.context.heap.keep(self._reach(kept).values())  # as for a backward pass
        return result

    def _script(self, at: At, function: Any, args: Args, kwargs: Kwargs) -> Any:
        """TorchScript reaches PyTorch below the modes, so it gets its rows from us."""
        context, cuts = self.context, []

        def cut(tensor: Tensor) -> Tensor:
            if (short := context.cut(tensor)) is not tensor or context.aliases.places_of(tensor):
                cuts.append(native.plain(short))
            return short

        args, kwargs = modes.substitute(cut, (args, kwargs))
        before, result = versions(cuts), self._call(at, function, args, kwargs)
        if versions(cuts) != before:
            context.decline(
                "TorchScript changes a tensor that has passed a branch", "Clone it first."
            )
        return result

    def settle(self, value: Any, why: str) -> Any:
        """Put Python's own values in place of all the Numbers that code could reach from here."""
        context = self.context
        found = list(self._reach([value]).values())
        if _STAND_INS.isdisjoint(map(type, found)):
            return value
        if context.is_unwinding:
            return value
        for each in found:
            if type(each) is Number:
                context.value_of(each)
        for part in (*found, *(x.part for x in context.heap.foreign.values())):
            if type(part) is not Generator and any(x is part for x in objects.parts_of(part)):
                keys, values = objects.read(part)
                if not objects.are_identical(new := self._settled(values), values):
                    context.heap.change(part)
                    objects.write(part, State(keys, new))
        value = self._settled(value)
        if not _STAND_INS.isdisjoint(map(type, self._reach([value]).values())):
            context.decline(
                f"{why}, and could get at an iterator or a number that is interpreted", _CURE
            )
        return value

    def _settled(self, value: Any) -> Any:
        kind = type(value)
        if kind is Number or kind is Span:
            return plain.settled(self.context, value)
        if issubclass(kind, tuple) and kind not in ATOMS and not kind.__dictoffset__:
            items = [self._settled(x) for x in tuple.__iter__(value)]
            if not objects.are_identical(items, tuple(tuple.__iter__(value))):
                return tuple.__new__(kind, items)
        return value

    def _call(self, at: At, function: Any, args: Args, kwargs: Kwargs) -> Any:
        context, run = self.context, self.context.level.run
        asked, self.stored = run.questions, None
        hiding = run.transaction and run.transaction.hiding
        logs = [(x.box[0], len(x.box[0])) for x in hiding.watched] if hiding else ()
        try:
            result = context.heap.adopt([at(function, *args, **kwargs)])
        except BaseException as error:
            if (signal := run.signal) is not None and signal is not context.passing:
                self._learn(signal, error.__traceback__ if run.questions > asked else None)
            raise
        finally:
            self.stored = None
        if entries := [record.value for log, count in logs for record in log[count:]]:
            context.heap.keep(self._reach(entries).values())
        if run.signal is not None:  # the code has swallowed it
            context.passing = run.signal
            raise run.signal
        return result

    def _learn(self, signal: Any, trace: types.TracebackType | None) -> None:
        """Note the functions that lead to a disagreement, so that the next run interprets them."""
        context, hints = self.context, self.context.hints
        frames = [frame for frame, _ in traceback.walk_tb(trace)][1:]
        known, obstacle = len(hints.branching), ""
        for frame in (x for x in frames if not is_at(x)):
            code = frame.f_code
            if origin_of(code.co_filename) is Origin.OURS or patches.is_entry(code):
                if code.co_name == "__torch_function__":
                    break
            elif callers.enters_compiler(code):
                continue
            elif isinstance(program := program_of(code, frame.f_globals), Program):
                hints.branching.add(code)
            else:
                obstacle = obstacle or f"{code.co_name} {program}"
        if len(hints.branching) > known:
            hints.discoveries += 1
            context.retry(signal.cause, place=signal.place)
        context.passing = signal
        if trace is not None:
            obstacle = obstacle or "library code that is not interpreted calls that line"
            signal.cause += f", and the examples cannot rejoin, since {obstacle}"


def _calls_back(function: Any, args: Args) -> bool:
    """Whether this is the `apply` of a Function that has no vmap rule of its own."""
    if type(function) is types.FunctionType:
        owner = args[0] if args and isinstance(args[0], type) else None
        function = types.MethodType(function, owner) if owner else None
    return patches.is_apply(function) and function.__self__.vmap is torch.autograd.Function.vmap


def _is_script(function: object) -> bool:
    return isinstance(function, (torch.ScriptFunction, torch.ScriptMethod))
