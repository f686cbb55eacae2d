"""The methods of lists, tuples, deques, dicts and sets, also where a subclass inherits them."""

import gc
import operator
import types
from collections import OrderedDict, defaultdict, deque
from typing import Any

from batching.core import objects
from batching.core.objects import MISSING
from batching.python import classes, iteration, plain, prelude
from batching.python.attributes import call_special
from batching.python.classes import lookup
from batching.python.machine import Machine
from batching.python.syntax.program import At
from batching.python.values import ATOMS, TENSORS, Generator, Number, Span, Uncovered, type_of

MODELS: dict[Any, Any] = {}
_DICTS = dict, OrderedDict, defaultdict


def _for(kinds: Any, names: str) -> Any:
    """The model is asked only about an owner of the right class."""

    def register(model: Any) -> Any:
        def checked(
            machine: Machine, at: At, method: Any, owner: Any, /, *args: Any, **kw: Any
        ) -> Any:
            if type(owner) is Span or not issubclass(type(owner), method.__objclass__):
                raise Uncovered
            return model(machine, at, method, owner, *args, **kw)

        methods = (lookup(kind, name) for kind in kinds for name in names.split())
        MODELS.update(
            {x: checked for x in methods if getattr(x, "__objclass__", object) is not object}
        )
        return model

    return register


@_for((list, tuple, deque, *_DICTS, set, frozenset, *plain.VIEWS), "__len__")
@_for((list, tuple), "__add__ copy __getnewargs__")
@_for(_DICTS, "keys values items")
def _reads(machine: Machine, at: At, method: Any, owner: Any, /, *args: Any) -> Any:
    """It looks at no item."""
    if any(type(x) in (Number, Span, Generator) for x in args):
        raise Uncovered
    return machine.heap.adopt([at(method, owner, *args)])


@_for((deque, *_DICTS), "copy __copy__ __or__")
def _copies(machine: Machine, at: At, method: Any, owner: Any, /, *args: Any) -> Any:
    if not {deque, *_DICTS}.issuperset(map(type, (owner, *args))):
        raise Uncovered
    _check_keys(machine, *(key for other in args for key in other))
    return _reads(machine, at, method, owner, *args)


def _check_keys(machine: Machine, *keys: Any) -> None:
    if not objects.are_identical([plain.as_key(machine, key) for key in keys], keys):
        raise Uncovered


# Sequences.


@_for((list, tuple, deque), "__getitem__")
def _item(machine: Machine, at: At, method: Any, owner: Any, key: Any, /) -> Any:
    if type(owner) in (list, tuple) and (type(key) is Number or type(key) in TENSORS):
        return machine.item_at(at, owner, plain.as_int(machine, at, key))
    return _counted(machine, at, method, owner, key)


@_for((list, tuple), "__mul__ __rmul__")
def _counted(machine: Machine, at: At, method: Any, owner: Any, count: Any, /) -> Any:
    count = plain.as_index(machine, at, count)
    if type(count) is int and method.__name__ == "__getitem__":
        return at(method, owner, count)
    return machine.heap.adopt([at(method, owner, count)])


@_for((list,), "append")
def _append(machine: Machine, at: At, method: Any, owner: Any, item: Any, /) -> None:
    machine.store(owner, list.__len__(owner), item)


@_for((list, deque), "__setitem__")
def _set_item(machine: Machine, at: At, method: Any, owner: Any, key: Any, value: Any, /) -> Any:
    key, size = plain.as_index(machine, at, key), method.__objclass__.__len__(owner)
    if type(key) is int and isinstance(owner, list) and -size <= key < size:
        return machine.store(owner, key % size, value)
    if type(key) is slice:
        if (items := iteration.items_now(machine, at, value)) is None:
            return machine.call(at, prelude.drained, (method, (owner, key), value, (), {}), {})
        value = items
    return _changes(machine, at, method, owner, key, value)


@_for((list, deque), "pop insert __delitem__ __imul__ rotate")
def _at_index(machine: Machine, at: At, method: Any, owner: Any, /, *args: Any) -> Any:
    if method is list.pop and not args and (size := list.__len__(owner)):
        item = list.__getitem__(owner, -1)
        machine.store(owner, size - 1, MISSING)
        return item
    index = [plain.as_index(machine, at, x) for x in args[:1]]
    return _changes(machine, at, method, owner, *index, *args[1:])


@_for((list, deque, *_DICTS, set), "clear reverse")
@_for((deque,), "append appendleft popleft")
def _changes(machine: Machine, at: At, method: Any, owner: Any, /, *args: Any) -> Any:
    machine.heap.change(owner)
    return at(method, owner, *args)


@_for((list, deque), "extend __iadd__ extendleft")
def _extend(machine: Machine, at: At, method: Any, owner: Any, items: Any, /) -> Any:
    result = owner if method.__name__ == "__iadd__" else None
    if (found := iteration.items_now(machine, at, items)) is None:
        add = lookup(method.__objclass__, "appendleft" if method is deque.extendleft else "append")
        return machine.call(at, prelude.extend, (add, owner, items, result), {})
    if isinstance(owner, deque):
        return _changes(machine, at, method, owner, tuple(found))
    for item in tuple(found):
        machine.store(owner, list.__len__(owner), item)
    return result


_SEARCHES = {"__contains__": prelude.contains, "index": prelude.index, "count": prelude.occurrences}


@_for((list, tuple, deque), "__contains__ index count remove")
def _search(machine: Machine, at: At, method: Any, owner: Any, item: Any, /, *rest: Any) -> Any:
    name, items = method.__name__, tuple(method.__objclass__.__iter__(owner))
    is_plain = ATOMS.issuperset(map(type, (item, *items, *rest)))
    if name == "remove":
        if is_plain:
            return _changes(machine, at, method, owner, item, *rest)
        if type(owner) is not method.__objclass__:
            raise Uncovered
        return machine.call(at, prelude.remove, (owner, item, *rest), {})
    if is_plain or rest or (type_of(item) is int and ATOMS.issuperset(map(type, items))):
        return plain.pure(machine, at, method, owner, item, *rest)
    return machine.call(
        at, _SEARCHES[name], (owner if type(owner) in (list, deque) else items, item), {}
    )


@_for((list, tuple), "__eq__ __ne__ __lt__ __le__ __gt__ __ge__")
def _compare(machine: Machine, at: At, method: Any, left: Any, right: Any, /) -> Any:
    base, name = method.__objclass__, method.__name__
    if not issubclass(type_of(right), base):
        return NotImplemented
    left, right = (x if type(x) is base else tuple(base.__iter__(x)) for x in (left, right))
    is_equality = name in ("__eq__", "__ne__")
    if is_equality and base is list and len(left) != len(right):
        return name == "__ne__"
    return machine.call(
        at, prelude.compare, (getattr(operator, name), is_equality, left, right), {}
    )


@_for((list,), "sort")
def _sort(machine: Machine, at: At, method: Any, owner: Any, /, **options: Any) -> Any:
    return machine.call(at, prelude.sort, (owner,), options)


@_for((list, deque), "__init__")
def _fill(
    machine: Machine, at: At, method: Any, owner: Any, items: Any = (), /, *rest: Any, **kw: Any
) -> Any:
    rest, kw = plain.settled(machine, (rest, kw))
    if (found := iteration.items_now(machine, at, items)) is None:
        return machine.call(at, prelude.drained, (method, (owner,), items, rest, kw), {})
    if isinstance(owner, deque) and not machine.heap.is_private(owner):
        raise Uncovered
    machine.heap.change(owner)
    return at(method, owner, found, *rest, **kw)


# Dicts.


@_for(_DICTS, "__getitem__")
def _look_up(machine: Machine, at: At, method: Any, owner: Any, key: Any, /) -> Any:
    key = plain.as_key(machine, key)
    missing = MISSING if type(owner) is dict else lookup(type(owner), "__missing__")
    if missing is MISSING or at(dict.__contains__, owner, key):
        return at(method, owner, key)
    return call_special(machine, at, missing, owner, key)


@_for((defaultdict,), "__missing__")
def _fill_default(machine: Machine, at: At, method: Any, owner: Any, key: Any, /) -> Any:
    return machine.call(at, prelude.fill_default, (owner, key), {})


@_for((*_DICTS, set, frozenset, type({}.keys())), "get __contains__")
def _by_key(machine: Machine, at: At, method: Any, owner: Any, key: Any, /, *rest: Any) -> Any:
    return at(method, owner, plain.as_key(machine, key), *rest)


@_for((types.MappingProxyType,), "__getitem__ get __contains__ __len__ keys values items")
def _through_proxy(machine: Machine, at: At, method: Any, proxy: Any, /, *args: Any) -> Any:
    if type(owner := gc.get_referents(proxy)[0]) is not dict:
        raise Uncovered
    return machine.call(at, getattr(dict, method.__name__), (owner, *args), {})


def _check_base(method: Any, owner: Any) -> None:
    """Those of `dict` miss the order of an OrderedDict, whose own methods call a subclass's."""
    if isinstance(owner, OrderedDict):
        is_overridden = any(
            classes.in_python(type(owner), f"__{x}item__") for x in ("get", "set", "del")
        )
        if method.__objclass__ is dict or (
            is_overridden and not method.__name__.endswith("item__")
        ):
            raise Uncovered


@_for(_DICTS, "__setitem__ setdefault")
def _store(
    machine: Machine, at: At, method: Any, owner: Any, key: Any, value: Any = None, /
) -> Any:
    _check_base(method, owner)
    is_there = at(dict.__contains__, owner, key := plain.as_key(machine, key))
    if method.__name__ == "__setitem__":
        return machine.store(owner, key, value)
    if not is_there:
        machine.store(owner, key, value)
    return dict.__getitem__(owner, key)


@_for(_DICTS, "__delitem__ pop popitem move_to_end")
@_for((set,), "add discard remove")
def _changes_key(
    machine: Machine, at: At, method: Any, owner: Any, /, *args: Any, **kw: Any
) -> Any:
    _check_base(method, owner)
    keys, kw = [plain.as_key(machine, key) for key in args[:1]], plain.settled(machine, kw)
    rest = args[1:] if method.__name__ == "pop" else plain.settled(machine, args[1:])
    if (
        keys
        and method.__name__ in ("add", "discard", "pop")
        and at(method.__objclass__.__contains__, owner, *keys) == (method is set.add)
    ):
        return at(method, owner, *keys, *rest, **kw)  # it changes nothing
    machine.heap.change(owner)
    return at(method, owner, *keys, *rest, **kw)


@_for(_DICTS, "update __ior__ __init__")
def _update(machine: Machine, at: At, method: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    _check_base(method, owner)
    base = method.__objclass__
    if base is defaultdict and method.__name__ == "__init__":
        if not machine.heap.is_private(owner):
            raise Uncovered
        at(method, owner, *args[:1])
        args = args[1:]
    (items,) = args or ({},)
    result = owner if method.__name__ == "__ior__" else None
    if type(items) is not dict or not ATOMS.issuperset(map(type, items)):
        return machine.call(
            at, prelude.update, (base.__setitem__, owner, items, kwargs, result), {}
        )
    for key, value in (*items.items(), *kwargs.items()):
        machine.store(owner, key, value)
    return result


# Sets. Where an item lands in one depends on the class of the argument, so that is kept.


@_for((set, frozenset), "union intersection difference symmetric_difference copy")
@_for((set, frozenset), "issubset issuperset isdisjoint __or__ __and__ __sub__ __xor__")
@_for((set, frozenset), "__eq__ __ne__ __lt__ __le__ __gt__ __ge__")
@_for((set,), "update intersection_update difference_update symmetric_difference_update")
@_for((set,), "__init__ __ior__ __iand__ __isub__ __ixor__ pop")
def _of_sets(machine: Machine, at: At, method: Any, owner: Any, /, *others: Any) -> Any:
    name, given = method.__name__, []
    for other in others:
        if (
            name.startswith("__")
            and name != "__init__"
            and not issubclass(type_of(other), (set, frozenset))
        ):
            return NotImplemented
        if (found := keys_of(machine, at, other)) is None:
            return machine.call(
                at, prelude.all_drained, (types.MethodType(method, owner), others, (), {}), {}
            )
        given.append(found)
    if name == "pop":
        plain.check_order(machine, owner)
    if is_changed := name.endswith(("update", "pop")) or name.startswith("__i"):
        machine.heap.change(owner)
    result = machine.heap.adopt([at(method, owner, *given)])
    inherit_disorder(machine, owner if is_changed else result, owner, *given)
    return result


def keys_of(machine: Machine, at: At, items: Any) -> Any:
    """What a set can natively take the keys from. None if that runs code."""
    if type(items) is dict or issubclass(type(items), (set, frozenset)):
        _check_keys(machine, *lookup(classes.native_base(type(items)), "__iter__")(items))
        return items
    if (found := iteration.items_now(machine, at, items)) is None:
        return None
    return [plain.as_key(machine, item) for item in found]


def inherit_disorder(machine: Machine, result: object, *sources: object) -> None:
    scrambled = machine.heap.scrambled
    if isinstance(result, (set, frozenset)) and any(id(x) in scrambled for x in sources):
        scrambled[id(result)] = result
