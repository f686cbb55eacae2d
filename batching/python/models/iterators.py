"""The built-in functions that make an iterator, or use one up."""

import functools
import itertools
import math
import operator
from collections import Counter
from typing import Any

from batching.python import classes, iteration, plain, prelude
from batching.python.attributes import call_special
from batching.python.machine import Machine
from batching.python.models import containers
from batching.python.syntax.program import At
from batching.python.values import ATOMS, TENSORS, Span, Uncovered, kind_of, type_of

# The class of the iterator that each of these generators stands for.
CLASSES: dict[Any, type] = {
    prelude.zip_: zip,
    prelude.map_: map,
    prelude.filter_: filter,
    prelude.enumerate_: enumerate,
    prelude.by_index: reversed,
    prelude.count: itertools.count,
    prelude.repeat: itertools.repeat,
    prelude.chain: itertools.chain,
    prelude.pairwise: itertools.pairwise,
    prelude.cycle: itertools.cycle,
    prelude.accumulate: itertools.accumulate,
    prelude.islice: itertools.islice,
}
MODELS: dict[Any, Any] = {}


def _for(*functions: Any) -> Any:
    def register(model: Any) -> Any:
        MODELS.update(dict.fromkeys(functions, model))
        return model

    return register


def _lazily(machine: Machine, at: At, function: Any, before: Any, items: Any, *after: Any) -> Any:
    return machine.call(at, prelude.lazily, (function, before, items, after), {})


def _check_call(at: At, function: Any, count: int, *args: Any, **kwargs: Any) -> None:
    """Have Python itself refuse the arguments that this version of it does not take."""
    at(function, *args, *[()] * count, **kwargs)


@_for(zip)
def _zip(machine: Machine, at: At, _: Any, /, *iterables: Any, strict: Any = False) -> Any:
    return _lazily(machine, at, prelude.zip_, (bool(plain.settled(machine, strict)),), iterables)


@_for(map)
def _map(machine: Machine, at: At, _: Any, function: Any, /, *iterables: Any, **kwargs: Any) -> Any:
    _check_call(at, map, len(iterables), None, **(kwargs := plain.settled(machine, kwargs)))
    return _lazily(machine, at, prelude.map_, (function, bool(kwargs.get("strict"))), iterables)


@_for(filter)
def _filter(machine: Machine, at: At, _: Any, function: Any, items: Any, /) -> Any:
    return _lazily(machine, at, prelude.filter_, (function,), (items,))


@_for(enumerate)
def _enumerate(machine: Machine, at: At, _: Any, /, iterable: Any, start: Any = 0) -> Any:
    if kind_of(start := plain.as_int(machine, at, start)) is not int:
        raise Uncovered
    return _lazily(machine, at, prelude.enumerate_, (), (iterable,), start)


@_for(reversed)
def _reversed(machine: Machine, at: At, _: Any, items: Any, /) -> Any:
    kind = type(items)
    if kind is Span and items.step == 1:
        start, stop = (machine.call(at, operator.sub, (x, 1), {}) for x in items[1::-1])
        return iteration.iterator_over(machine, at, type(iter(range(0))), Span(start, stop, -1))
    if kind is Span or kind is range:
        items = plain.settled(machine, items)
        return iteration.iterator_over(machine, at, type(reversed(items)), items[::-1])
    if method := classes.in_python(type_of(items), "__reversed__"):
        return call_special(machine, at, method, items)
    is_own = classes.in_python(kind, "__getitem__") and not classes.defines(kind, "__reversed__")
    if kind not in iteration.SEQUENCES and not is_own:
        raise Uncovered
    return machine.call(at, prelude.backward, (items,), {})


@_for(itertools.count)
def _count(machine: Machine, at: At, _: Any, /, start: Any = 0, step: Any = 1) -> Any:
    if not {kind_of(start), kind_of(step)} <= {int, float}:
        raise Uncovered
    return machine.call(at, prelude.count, (start, step), {})


@_for(itertools.repeat)
def _repeat(machine: Machine, at: At, _: Any, value: Any, /, *times: Any) -> Any:
    if any(kind_of(x) is not int for x in times):
        raise Uncovered
    return machine.call(at, prelude.repeat, (value, *(times or (None,))), {})


@_for(itertools.accumulate)
def _accumulate(
    machine: Machine, at: At, _: Any, /, iterable: Any, func: Any = None, *, initial: Any = None
) -> Any:
    return _lazily(machine, at, prelude.accumulate, (func, initial), (iterable,))


@_for(itertools.pairwise, itertools.cycle)
def _of_one(machine: Machine, at: At, function: Any, items: Any, /) -> Any:
    written = prelude.cycle if function is itertools.cycle else prelude.pairwise
    return _lazily(machine, at, written, (), (items,))


@_for(itertools.chain)
def _chain(machine: Machine, at: At, _: Any, /, *iterables: Any) -> Any:
    return machine.call(at, prelude.chain, (iterables,), {})


@_for(itertools.chain.from_iterable)
def _flatten(machine: Machine, at: At, _: Any, iterables: Any, /) -> Any:
    return _lazily(machine, at, prelude.chain, (), (iterables,))


@_for(itertools.islice)
def _islice(machine: Machine, at: At, function: Any, items: Any, /, *bounds: Any) -> Any:
    at(function, (), *(bounds := tuple(plain.as_index(machine, at, x) for x in bounds)))
    given = slice(*bounds)
    start, stop, step = (
        x if x is None else operator.index(x) for x in (given.start, given.stop, given.step)
    )
    return _lazily(machine, at, prelude.islice, (), (items,), start or 0, stop, step or 1)


@_for(itertools.product, itertools.combinations, itertools.permutations)
def _combine(machine: Machine, at: At, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """They read all their items at once, and then only hold them."""
    count = len(args) if function is itertools.product else 1
    after, kwargs = plain.settled(machine, (args[count:], kwargs))
    if not {tuple}.issuperset(map(type, args[:count])):
        return machine.call(at, prelude.all_drained, (function, args[:count], after, kwargs), {})
    found = tuple(itertools.islice(at(function, *args[:count], *after, **kwargs), _MOST_ITEMS))
    if len(found) == _MOST_ITEMS:
        raise Uncovered
    return iteration.iterator_over(machine, at, function, found)


_MOST_ITEMS = 1 << 16


@_for(list, tuple)
def _collect(machine: Machine, at: At, kind: Any, items: Any = (), /) -> Any:
    if (found := iteration.items_now(machine, at, items)) is None:
        return machine.call(at, prelude.drained, (kind, (), items, (), {}), {})
    return machine.heap.add(list(found)) if kind is list else tuple(found)


@_for(set, frozenset)
def _set(machine: Machine, at: At, kind: Any, items: Any = (), /) -> Any:
    if (keys := containers.keys_of(machine, at, items)) is None:
        return machine.call(at, prelude.drained, (kind, (), items, (), {}), {})
    result = machine.heap.adopt([at(kind, keys)])
    containers.inherit_disorder(machine, result, items)
    return result


@_for(str.join, bytes.join)
def _join(machine: Machine, at: At, method: Any, glue: Any, items: Any, /) -> Any:
    if (found := iteration.items_now(machine, at, items)) is None:
        return machine.call(at, prelude.drained, (method, (glue,), items, (), {}), {})
    return plain.pure(machine, at, method, glue, found)


@_for(math.fsum)
def _fsum(machine: Machine, at: At, function: Any, items: Any, /) -> Any:
    if (found := iteration.items_now(machine, at, items)) is None:
        return machine.call(at, prelude.drained, (function, (), items, (), {}), {})
    terms = [machine.as_number(at, x, float) if type(x) in TENSORS else x for x in found]
    return plain.pure(machine, at, function, terms)


def _in_any_order(items: Any) -> Any:
    """For a function whose result does not show the order of a set, as with whole numbers."""
    is_safe = type(items) in (set, frozenset) and any(
        {x}.issuperset(map(type, items)) for x in (int, str)
    )
    return tuple(items) if is_safe else items


_WRITTEN = {any: prelude.any_, all: prelude.all_, sum: prelude.sum_, math.prod: prelude.prod}


@_for(*_WRITTEN)
def _fold(machine: Machine, at: At, function: Any, items: Any, /, *args: Any, **kwargs: Any) -> Any:
    items, starts = _in_any_order(items), (*args, *kwargs.values())
    if type(items) in iteration.SEQUENCES and ATOMS.issuperset(map(type, (*items, *starts))):
        return at(function, items, *args, **kwargs)
    if any(type(x) in (str, bytes) for x in starts):
        raise Uncovered
    return machine.call(at, _WRITTEN[function], (items, *args), kwargs)


@_for(functools.reduce)
def _reduce(machine: Machine, at: At, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs:
        at(function, None, (), **kwargs)
    return machine.call(at, prelude.reduce_, (function, *args), kwargs)


@_for(min, max)
def _extreme(machine: Machine, at: At, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not args or not kwargs.keys() <= ({"key", "default"} if len(args) == 1 else {"key"}):
        raise Uncovered
    items = args if len(args) > 1 else args[0] if "key" in kwargs else _in_any_order(args[0])
    if type(items) in iteration.SEQUENCES and items and not kwargs:
        if ATOMS.issuperset(map(type, items)):
            return at(function, items)
        if len(kinds := set(map(kind_of, items))) == 1 and None not in kinds:
            return functools.reduce(lambda *pair: plain.pure(machine, at, function, *pair), items)
    beats = operator.lt if function is min else operator.gt
    return machine.call(at, prelude.extreme, (function, beats, items), kwargs)


@_for(sorted)
def _sorted(machine: Machine, at: At, _: Any, items: Any, /, **kwargs: Any) -> Any:
    items = items if "key" in kwargs else _in_any_order(items)
    if type(items) in iteration.SEQUENCES and not kwargs and ATOMS.issuperset(map(type, items)):
        return machine.heap.add(at(sorted, items))
    return machine.call(at, prelude.sorted_, (items,), kwargs)


@_for(prelude.order)
def _order(machine: Machine, at: At, function: Any, ranks: Any, reverse: Any) -> Any:
    if (
        ranks
        and TENSORS.issuperset(map(type, ranks))
        and len({machine.call_torch(at, getattr, (x, "dtype"), {}) for x in ranks}) == 1
    ):
        ranks = [machine.as_number(at, x, None) for x in ranks]
    try:
        return plain.pure(machine, at, function, ranks, reverse)
    except Uncovered:
        why = "it sorts objects by their own comparisons"
    return machine.call_unknown(at, function, (ranks, reverse), {}, why)


@_for(Counter.update.__globals__["_count_elements"])
def _count_into(machine: Machine, at: At, _: Any, counts: Any, items: Any, /) -> Any:
    return machine.call(at, prelude.count_into, (counts, items), {})
