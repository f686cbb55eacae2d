"""Built-in functions and methods that branch, iterate or compare, written in Python.

This code is only ever interpreted. The models hand it only the arguments for which it is exact.
"""

import sys
from typing import Any

from batching.python import numbers
from batching.python.protocols import decline
from batching.python.syntax.program import Mark

ABSENT: Any = object()
_END = Mark.EXHAUSTED
_COMPENSATES = sys.version_info >= (3, 12)


# The machine has models of these.


def same(item: Any, wanted: Any) -> Any:
    """How a container compares its items."""
    return item is wanted or item == wanted


def fetch(source: Any, index: Any) -> Any:
    """The next item of what a loop reads, or the mark for its end."""
    raise NotImplementedError


def resume(generator: Any, sent: Any, thrown: Any) -> Any:
    """The generator's next item, or the mark for its end."""
    raise NotImplementedError


def returned(items: Any) -> tuple[Any, ...]:
    """The arguments of the StopIteration of an iterator that has just ended."""
    raise NotImplementedError


# Iterators. A `source` is what a loop reads.


def item_of_span(start: Any, stop: Any, step: int, index: Any) -> Any:
    value = start + index * step
    return value if (value < stop if step > 0 else value > stop) else _END


def item_by_index(items: Any, index: Any) -> Any:
    return items[index] if index < len(items) else _END


def row(sources: Any, index: Any) -> Any:
    found: tuple[Any, ...] = ()
    for source in sources:
        if (item := fetch(source, index)) is _END:
            return _END
        found = *found, item
    return found


def step(method: Any, iterator: Any) -> Any:
    try:
        return method(iterator)
    except StopIteration:
        return _END


def checked_iterator(method: Any, items: Any) -> Any:
    if not hasattr(type(iterator := method(items)), "__next__"):
        raise TypeError(f"{type(items).__name__}.__iter__ gives no iterator")
    return iterator


def by_index(items: Any, index: int, stride: int) -> Any:
    while index >= 0:
        try:
            item = items[index]
        except (IndexError, StopIteration):
            return
        yield item
        index += stride


def backward(items: Any) -> Any:
    return by_index(items, len(items) - 1, -1)


def iter_(source: Any) -> Any:
    for item in source:  # noqa: UP028
        yield item


def next_(items: Any, default: Any = ABSENT, /) -> Any:
    if (item := resume(items, None, None)) is not _END:
        return item
    if default is ABSENT:
        raise StopIteration(*returned(items))
    return default


def send(generator: Any, sent: Any, thrown: Any) -> Any:
    if (item := resume(generator, sent, thrown)) is _END:
        raise StopIteration(*returned(generator))
    return item


def close(generator: Any) -> Any:
    try:
        item = resume(generator, None, GeneratorExit())
    except GeneratorExit:
        return None
    if item is not _END:
        raise RuntimeError("a generator goes on after it was closed")
    return (*returned(generator), None)[0] if sys.version_info >= (3, 13) else None


def lazily(function: Any, before: Any, iterables: Any, after: Any) -> Any:
    return function(*before, *[iter(items) for items in iterables], *after)


def enumerate_(items: Any, count: Any) -> Any:
    for item in items:
        yield count, item
        count = count + 1


def zip_(is_strict: bool, *iterators: Any) -> Any:
    while iterators:
        found: tuple[Any, ...] = ()
        for items in iterators:
            if (item := resume(items, None, None)) is _END:
                rest = (resume(x, None, None) is not _END for x in iterators[1:])
                if is_strict and (found or any(rest)):
                    decline("iterables differ in length")
                return
            found = *found, item
        yield found


def map_(function: Any, is_strict: bool, *iterators: Any) -> Any:
    for found in zip_(is_strict, *iterators):
        yield function(*found)


def filter_(function: Any, items: Any) -> Any:
    for item in items:
        if item if function is None else function(item):
            yield item


def count(value: Any, stride: Any) -> Any:
    while True:
        yield value
        value = value + stride


def repeat(value: Any, times: Any) -> Any:
    while times is None or (times := times - 1) >= 0:
        yield value


def accumulate(function: Any, total: Any, items: Any) -> Any:
    if has_total := total is not None:
        yield total
    for item in items:
        total = (total + item if function is None else function(total, item)) if has_total else item
        has_total = True
        yield total


def pairwise(items: Any) -> Any:
    last = ABSENT
    for item in items:
        if last is not ABSENT:
            yield last, item
        last = item


def cycle(items: Any) -> Any:
    seen = []
    for item in items:
        seen.append(item)
        yield item
    while seen:
        for item in seen:
            yield item


def chain(iterables: Any) -> Any:
    for items in iterables:
        for item in items:  # noqa: UP028
            yield item


def islice(items: Any, wanted: int, stop: int | None, stride: int) -> Any:
    taken = 0
    while taken < wanted or stop is None or taken < stop:
        if (item := next(items, ABSENT)) is ABSENT:
            return
        taken += 1
        if taken > wanted:
            wanted = wanted + stride if stop is None else min(wanted + stride, stop)
            yield item


# Functions that use up an iterable.


def drained(function: Any, before: Any, items: Any, after: Any, kwargs: Any) -> Any:
    return function(*before, [item for item in items], *after, **kwargs)  # noqa: C416


def all_drained(function: Any, iterables: Any, after: Any, kwargs: Any) -> Any:
    return function(*[tuple(items) for items in iterables], *after, **kwargs)


def unpack(arrange: Any, items: Any, count: int, star: int | None) -> Any:
    found = []
    for item in items:
        found.append(item)
        if star is None and len(found) > count:
            break
    return arrange(found, count, star)


def extreme(builtin: Any, beats: Any, items: Any, key: Any = None, default: Any = ABSENT) -> Any:
    best = best_rank = ABSENT
    for item in items:
        rank = item if key is None else key(item)
        if best is ABSENT or beats(rank, best_rank):
            best, best_rank = item, rank
    if best is not ABSENT:
        return best
    return builtin(()) if default is ABSENT else default


def any_(items: Any, /) -> bool:
    for item in items:  # noqa: SIM110
        if item:
            return True
    return False


def all_(items: Any, /) -> bool:
    for item in items:  # noqa: SIM110
        if not item:
            return False
    return True


def sum_(items: Any, /, start: Any = 0) -> Any:
    # Python adds floats in a way of its own, until the first item that is no plain number.
    terms = [start] if _COMPENSATES and type(start) in (int, float) else None
    for item in items:
        if terms is not None and type(item) in (bool, int, float):
            if len(terms) == 1 and type(terms[0]) is int and type(item) is not float:
                terms[0] += item
            else:
                terms.append(item)
            continue
        if terms is not None:
            start, terms = numbers.total(*terms), None
        start = start + item
    return start if terms is None else numbers.total(*terms)


def prod(items: Any, /, *, start: Any = 1) -> Any:
    for item in items:
        start = start * item
    return start


def reduce_(builtin: Any, function: Any, items: Any, /, initial: Any = ABSENT) -> Any:
    for item in items:
        initial = item if initial is ABSENT else function(initial, item)
    return builtin(None, ()) if initial is ABSENT else initial


def sorted_(items: Any, /, *, key: Any = None, reverse: Any = False) -> Any:
    items = list(items)
    ranks = items if key is None else [key(item) for item in items]
    return [items[n] for n in order(ranks, reverse)]


def order(ranks: Any, reverse: Any) -> Any:
    """The places of the ranks in sorted order. The machine has a model of this."""
    return tuple(sorted(range(len(ranks)), key=ranks.__getitem__, reverse=reverse))


def sort(items: Any, /, **options: Any) -> None:
    found = list.copy(items)
    list.clear(items)  # as the key finds it
    try:
        found = sorted_(found, **options)
    finally:
        if list.__len__(items):
            decline("a list changes while it is sorted")
        list.extend(items, found)


# Methods of lists, tuples, deques and dicts.


def same_floats(item: Any, wanted: Any) -> Any:
    if (item != item) & (wanted != wanted):
        decline("a container looks for a NaN, which only the very same object would match")
    return item == wanted


def contains(items: Any, wanted: Any) -> bool:
    for item in items:  # noqa: SIM110
        if same(item, wanted):
            return True
    return False


def index(items: Any, wanted: Any) -> Any:
    for n, item in enumerate(items):
        if same(item, wanted):
            return n
    return type(items)().index(None)  # it raises


def occurrences(items: Any, wanted: Any) -> Any:
    found = 0
    for item in items:
        if same(item, wanted):
            found += 1
    return found


def remove(items: Any, wanted: Any) -> None:
    del items[index(items, wanted)]


def compare(function: Any, is_equality: bool, left: Any, right: Any) -> Any:
    sizes = len(left), len(right)
    for n in range(min(sizes)):
        is_same = same(left[n], right[n])
        if len(left) != sizes[0] or len(right) != sizes[1]:
            decline("a list changes while it is compared")
        if not is_same:
            return function(0, 1) if is_equality else function(left[n], right[n])
    return function(len(left), len(right))


def extend(append: Any, target: Any, items: Any, result: Any) -> Any:
    for item in items:
        append(target, item)
    return result


def update(store: Any, target: Any, items: Any, kwargs: Any, result: Any) -> Any:
    if isinstance(items, dict) and type(items).__iter__ is dict.__iter__:
        items = dict.items(items)
    elif hasattr(items, "keys"):
        items = [(key, items[key]) for key in list(items.keys())]
    for key, value in items:
        store(target, key, value)
    for key in kwargs:
        store(target, key, kwargs[key])
    return result


def merge(target: Any, mapping: Any, are_keywords: bool) -> None:
    """`**mapping` in a call or a display."""
    if not hasattr(mapping, "keys"):
        raise TypeError(f"** needs a mapping, and gets {type(mapping).__name__}")
    more = dict(mapping)
    if are_keywords and any(key in target for key in more):
        raise TypeError("a keyword is given twice")
    target.update(more)


def fill_default(items: Any, key: Any) -> Any:
    if items.default_factory is None:
        raise KeyError(key)
    items[key] = value = items.default_factory()
    return value


def count_into(counts: Any, items: Any) -> None:
    for item in items:
        counts[item] = counts.get(item, 0) + 1


def fetch_each(getter: Any, owner: Any, keys: Any) -> Any:
    """`itemgetter` and `attrgetter`."""
    found = tuple([getter(owner, key) for key in keys])
    return found[0] if len(keys) == 1 else found


def dotted(owner: Any, path: str) -> Any:
    for name in path.split("."):
        owner = getattr(owner, name)
    return owner
