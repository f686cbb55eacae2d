"""What a loop reads, and generators.

A loop reads a *source* by position, so groups that part in it share no iterator. A source is a
sequence, a Span, a Listing, a Zipped, what a machine gives for a tensor, or else an iterator.
"""

import gc
import operator
import types
from collections import OrderedDict, deque
from typing import Any, NamedTuple

import torch

from batching.core import objects
from batching.core.objects import MISSING
from batching.python import classes, plain, prelude
from batching.python.classes import lookup
from batching.python.machine import Machine
from batching.python.syntax.program import ERROR, GENERATOR, GLOBALS, SENT, At, Mark, Pause
from batching.python.values import (
    INT_LIMIT,
    TENSORS,
    Frame,
    Generator,
    Number,
    Span,
    Uncovered,
    kind_of,
    throw,
)

SEQUENCES = {list, tuple, range, str, bytes, torch.Size}
_END = Mark.EXHAUSTED
_STATE = vars(Generator)["state"]
# In place of a pause: the generator runs, or it stands for a built-in iterator that has raised.
_RUNNING, _BROKEN = Pause(), Pause()


class Listing(NamedTuple):
    """A dict, a set or a deque with the keys or items that it had when the loop began."""

    owner: Any
    entries: tuple[Any, ...]
    # For a dict: "keys", "values" or "items".
    view: str
    upheavals: int


class Zipped(NamedTuple):
    sources: tuple[Any, ...]


class Inherited(NamedTuple):
    """A list of a subclass, to be read around its `__getitem__`."""

    owner: list[Any]


_SOURCES = {*SEQUENCES, Span, Listing, Zipped, Inherited, Generator}


def source_by(machine: Machine, at: At, method: Any, items: Any) -> Any:
    """The source that stands for an `__iter__` that is written in C, or None."""
    base, kind = getattr(method, "__objclass__", None), type(items)
    if base is None or not issubclass(kind, base):
        return None
    if base is list:
        return items if kind is list else Inherited(items)
    if base in SEQUENCES:
        return items if kind in SEQUENCES else tuple(method(items))
    if base in plain.VIEWS:
        owner = gc.get_referents(items)[-1]
        ordered = OrderedDict if kind.__name__.startswith("o") else dict
        return _listing(machine, owner, tuple(ordered.__iter__(owner)), plain.VIEWS[base])
    if base is types.MappingProxyType and type(owner := gc.get_referents(items)[0]) is dict:
        return _listing(machine, owner, tuple(owner), "keys")
    if base in (dict, OrderedDict, set, frozenset, deque):
        plain.check_order(machine, items)
        return _listing(
            machine, items, tuple(method(items)), "keys" if issubclass(base, dict) else ""
        )
    return None


def _listing(machine: Machine, owner: Any, entries: tuple[Any, ...], view: str) -> Listing:
    return Listing(owner, entries, view, machine.heap.upheavals.setdefault(id(owner), 0))


def iterate(machine: Machine, at: At, items: Any) -> Any:
    kind = type(items)
    if kind in _SOURCES:
        return items
    if kind in TENSORS:
        return machine.items_of(at, items)
    if (source := source_by(machine, at, lookup(kind, "__iter__"), items)) is not None:
        return source
    return machine.call(at, iter, (items,), {})


def items_now(machine: Machine, at: At, items: Any) -> Any:
    """All the items as a sequence, if reading them runs no code. Otherwise None."""
    kind = type(items)
    if kind in SEQUENCES:
        return items
    if kind in TENSORS:
        return found if type(found := machine.items_of(at, items)) is tuple else None
    if kind in _SOURCES or kind is Number:
        return None
    method = lookup(kind, "__iter__")
    return None if source_by(machine, at, method, items) is None else tuple(method(items))


def for_loop(machine: Machine, at: At, function: Any, *args: Any) -> Any:
    """A call whose result only a loop reads, so that `zip` and `enumerate` need no iterator."""
    sources = args if function is zip else args[:1]
    if (function is zip or (function is enumerate and len(args) <= 2)) and all(
        type(x) in SEQUENCES or type(x) in TENSORS or type(x) is Span for x in sources
    ):
        start = args[1] if len(args) > len(sources) else 0
        if type(start) is int and kind_of(start):
            counts = () if function is zip else (range(start, start + INT_LIMIT // 2),)
            return Zipped((*counts, *[iterate(machine, at, x) for x in sources]))
    return machine.call(at, function, args, {})


def fetch(machine: Machine, at: At, source: Any, index: Any) -> Any:
    kind = type(source)
    if kind in SEQUENCES and type(index) is int:
        return source[index] if index < len(source) else _END
    if kind is Span or kind is range:
        bounds = source.start, source.stop, source.step
        return machine.call(at, prelude.item_of_span, (*bounds, index), {})
    if kind in SEQUENCES or kind in TENSORS:
        return machine.call(at, prelude.item_by_index, (source, index), {})
    if kind is Zipped:
        if type(index) is not int or not SEQUENCES.issuperset(map(type, source.sources)):
            return machine.call(at, prelude.row, (source.sources, index), {})
        is_over = index >= min(map(len, source.sources))
        return _END if is_over else tuple([each[index] for each in source.sources])
    if kind is Listing:
        return _listed(machine, source, plain.settled(machine, index))
    if kind is Inherited:
        item = objects.get(source.owner, plain.settled(machine, index))
        return _END if item is MISSING else item
    return resume(machine, at, source, None, None)


def _listed(machine: Machine, source: Listing, index: int) -> Any:
    owner, entries, view, upheavals = source
    base: Any = frozenset if isinstance(owner, frozenset) else objects.base_of(type(owner))
    is_same = base.__len__(owner) == len(entries)
    is_same = is_same and machine.heap.upheavals.get(id(owner), upheavals) == upheavals
    if is_same and index < len(entries):  # native code may have changed it
        entry = entries[index]
        is_same = (
            base.__getitem__(owner, index) is entry
            if base is deque
            else base.__contains__(owner, entry)
        )
    if not is_same:
        machine.decline("a container changes while a loop reads it")
    if index >= len(entries):
        return _END
    if view in ("", "keys"):
        return entries[index]
    value = dict.__getitem__(owner, entries[index])
    return value if view == "values" else (entries[index], value)


def resume(machine: Machine, at: At, items: Any, sent: Any, thrown: Any) -> Any:
    if type(items) is not Generator:
        method = lookup(type(items), "__next__")
        if sent is not None or thrown is not None or method is MISSING:
            machine.decline("a value is sent into something that is no interpreted generator")
        if type(method) in classes.NATIVE:
            why = f"it reads a {type(items).__name__} that code has made which is not interpreted"
            return machine.call_unknown(at, next, (items, _END), {}, why)
        return machine.call(at, prelude.step, (method, items), {})
    pause, values = items.state
    program = items.program
    if pause is None:
        if values is not None:
            machine.store(items, _STATE, (None, None))
        return _END if thrown is None else at(throw, thrown)
    is_plain = sent is None and thrown is None
    if pause is _RUNNING or pause is _BROKEN or items.machine is not machine:
        machine.decline("an iterator is used from within itself, or after an error")
    if not is_plain and (pause.delegates or (pause is program.start and thrown is None)):
        machine.decline("a value is sent into a generator that has not begun, or that delegates")
    registers = program.registers.copy()
    for n, value in zip(program.live(pause.position), values):
        registers[n] = value
    registers[GLOBALS], registers[GENERATOR] = items.namespace, items
    registers[SENT], registers[ERROR] = sent, thrown
    machine.store(items, _STATE, (_RUNNING, None))
    if pause.is_guarded:
        waiting = machine.unfinished.cell_contents
        machine.store(machine.unfinished, None, tuple(x for x in waiting if x is not items))
    return Frame(program, registers, (pause if thrown is None else pause.handler).position)


def suspend(machine: Machine, at: At, generator: Generator, item: Any, pause: Pause) -> Any:
    registers = machine.stack[-1].group.registers
    values = tuple([registers[n] for n in generator.program.live(pause.position)])
    machine.store(generator, _STATE, (pause, values))
    if pause.is_guarded:
        machine.store(machine.unfinished, None, (*machine.unfinished.cell_contents, generator))
    return item


def finish(machine: Machine, at: At, generator: Generator, value: Any) -> Any:
    machine.store(generator, _STATE, (None, value))
    return _END


def abort(machine: Machine, at: At, generator: Generator, error: BaseException) -> BaseException:
    is_own = generator.kind is types.GeneratorType
    if isinstance(error, StopIteration):
        machine.decline("a StopIteration is raised inside an iterator")
    machine.store(generator, _STATE, (None if is_own else _BROKEN, None))
    return error


def returned(machine: Machine, at: At, source: Any) -> Any:
    """What an iterator has returned that has just ended."""
    if type(source) is Generator:
        return source.state[1]
    if (
        type(source) not in _SOURCES
        and type(source) not in TENSORS
        and (type(source) is types.GeneratorType or classes.in_python(type(source), "__next__"))
    ):
        machine.decline("the value with which an iterator ends is not known")
    return None


def _arguments_of_end(machine: Machine, at: At, _: Any, items: Any) -> tuple[Any, ...]:
    return () if (value := returned(machine, at, items)) is None else (value,)


def iterator_over(machine: Machine, at: At, kind: type, source: Any) -> Generator:
    iterator: Generator = machine.call(at, prelude.iter_, (source,), {})
    iterator.kind = kind
    return iterator


def _native_iter(machine: Machine, at: At, method: Any, items: Any, /) -> Any:
    if type(items) is Generator:
        return items
    if (source := source_by(machine, at, method, items)) is None:
        raise Uncovered
    return iterator_over(machine, at, type(method(items)), source)


def _iter(machine: Machine, at: At, _: Any, items: Any, /, *sentinel: Any) -> Any:
    kind = type(items)
    if sentinel or kind is Number:
        raise Uncovered
    if kind is Generator:
        return items
    if kind is Span or kind in TENSORS:
        like = type(iter(range(0) if kind is Span else ()))
        return iterator_over(machine, at, like, iterate(machine, at, items))
    if (method := lookup(kind, "__iter__")) is MISSING:
        if classes.in_python(kind, "__getitem__") is None:
            return at(iter, items) if classes.native_base(kind) is object else _uncovered()
        return machine.call(at, prelude.by_index, (items, 0, 1), {})
    if type(method) in classes.NATIVE:
        return (
            items if classes.defines(kind, "__next__") else _native_iter(machine, at, method, items)
        )
    if type(method) is not types.FunctionType:
        raise Uncovered
    return machine.call(at, prelude.checked_iterator, (method, items), {})


def _uncovered() -> Any:
    raise Uncovered


def _next(machine: Machine, at: At, _: Any, items: Any, /, *default: Any) -> Any:
    if type(items) is Generator:
        return machine.call(at, prelude.next_, (items, *default), {})
    if (method := classes.in_python(type(items), "__next__")) is None:
        raise Uncovered
    return machine.call(at, prelude.next_ if default else method, (items, *default), {})


def _of_generator(machine: Machine, at: At, method: Any, items: Any, /, *args: Any) -> Any:
    name = method.__name__
    if type(items) is not Generator or len(args) < (name != "close"):
        raise Uncovered
    if name == "close":
        return machine.call(at, prelude.close, (items, *args), {})
    if name == "send":
        return machine.call(at, prelude.send, (items, *args, None), {})
    # Before Python 3.11, `contextlib` passes the class, the instance and its traceback.
    error = args[len(args) == 3]
    is_whole = len(args) == 3 and args[0] is type(error) and args[2] is error.__traceback__
    if not (isinstance(error, BaseException) and (len(args) == 1 or is_whole)):
        raise Uncovered
    return machine.call(at, prelude.send, (items, None, error), {})


def _as_model(operation: Any) -> Any:
    return lambda machine, at, _, *args: operation(machine, at, *args)


_ITERABLES = *SEQUENCES, dict, OrderedDict, set, frozenset, deque, *plain.VIEWS
MODELS: dict[Any, Any] = {
    iter: _iter,
    next: _next,
    prelude.fetch: _as_model(fetch),
    prelude.resume: _as_model(resume),
    prelude.returned: _arguments_of_end,
    **{lookup(kind, "__iter__"): _native_iter for kind in (*_ITERABLES, types.GeneratorType)},
    lookup(types.GeneratorType, "__next__"): _next,
    **dict.fromkeys(
        operator.attrgetter("send", "throw", "close")(types.GeneratorType), _of_generator
    ),
}
