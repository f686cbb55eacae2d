"""Built-in functions that branch or iterate, in Python, so that they can be interpreted too."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from batching.core.annotations import AnyFunction

_MISSING: Any = object()
_END: Any = object()


def extreme(builtin: Any, beats: Any, items: Any, key: Any = None, default: Any = _MISSING) -> Any:
    best = best_rank = _MISSING
    for item in items:
        rank = item if key is None else key(item)
        if best is _MISSING or beats(rank, best_rank):
            best, best_rank = item, rank
    if best is not _MISSING:
        return best
    return builtin(()) if default is _MISSING else default


def any_(items: Iterable[object]) -> bool:
    for item in items:  # noqa: SIM110
        if item:
            return True
    return False


def all_(items: Iterable[object]) -> bool:
    for item in items:  # noqa: SIM110
        if not item:
            return False
    return True


def sum_(items: Iterable[Any], /, start: Any = 0) -> Any:
    for item in items:
        start = start + item
    return start


def prod(items: Iterable[Any], /, *, start: Any = 1) -> Any:
    for item in items:
        start = start * item
    return start


def reduce_(function: AnyFunction, items: Iterable[Any], total: Any = _MISSING, /) -> Any:
    for item in items:
        total = item if total is _MISSING else function(total, item)
    if total is _MISSING:
        raise TypeError("reduce() of empty iterable with no initial value")
    return total


def sorted_(items: Iterable[Any], /, *, key: Callable[[Any], Any], reverse: bool = False) -> Any:
    items = list(items)
    ranks = [key(item) for item in items]
    return [items[n] for n in sorted(range(len(items)), key=ranks.__getitem__, reverse=reverse)]


def sort(items: list[Any], /, **options: Any) -> None:
    items[:] = sorted(items, **options)


def iter_(items: Iterable[Any]) -> Iterator[Any]:
    yield from items


def next_(items: Iterator[Any], default: object = _MISSING, /) -> Any:
    for item in items:
        return item
    if default is _MISSING:
        raise StopIteration
    return default


def enumerate_(iterable: Iterable[Any], start: int = 0) -> Iterator[tuple[int, Any]]:
    for item in iterable:
        yield start, item
        start += 1


def zip_(*iterables: Iterable[Any], strict: bool = False) -> Iterator[tuple[Any, ...]]:
    iterators = tuple([iter(items) for items in iterables])
    while True:
        row: tuple[Any, ...] = ()
        for items in iterators:
            if (item := next(items, _END)) is _END:
                if strict and (row or any(next(x, _END) is not _END for x in iterators)):
                    raise ValueError("zip() got arguments of different lengths")
                return
            row += (item,)
        yield row


def map_(function: Callable[..., Any], *iterables: Iterable[Any]) -> Iterator[Any]:
    for row in zip(*iterables):
        yield function(*row)


def filter_(function: Callable[[Any], object] | None, items: Iterable[Any], /) -> Iterator[Any]:
    for item in items:
        if item if function is None else function(item):
            yield item


def reversed_(items: list[Any], /) -> Iterator[Any]:
    for n in range(len(items) - 1, -1, -1):
        if n >= len(items):
            return
        yield items[n]


def entries(mapping: Mapping[Any, Any], with_keys: bool) -> Iterator[Any]:
    for key in tuple(mapping):
        yield (key, mapping[key]) if with_keys else mapping[key]


def drained(
    function: Callable[..., Any], items: Iterable[Any], /, *args: Any, **kwargs: Any
) -> Any:
    return function([item for item in items], *args, **kwargs)  # noqa: C416


def update(function: Callable[..., Any], target: object, items: Iterable[Any]) -> Any:
    return function(target, list(items))


def store_all(target: list[Any], key: slice, items: Iterable[Any]) -> None:
    target[key] = list(items)


def contains(items: Iterable[Any], wanted: Any) -> bool:
    return any(item is wanted or item == wanted for item in items)


def step(method: Callable[[Any], Any], iterator: Any, end: Any) -> Any:
    try:
        return method(iterator)
    except StopIteration:
        return end


def unpack(arrange: Callable[..., Any], items: Iterable[Any], most: int | None, *shape: Any) -> Any:
    found = []
    for item in items:
        found.append(item)
        if len(found) == most:
            break
    return arrange(tuple(found), *shape)


def construct(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    made = object.__new__(kind)
    if (result := kind.__init__(made, *args, **kwargs)) is not None:
        raise TypeError(f"__init__() should return None, not '{type(result).__name__}'")
    return made
