"""What the changes of a run come to."""

from collections import deque
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from batching.core import objects
from batching.core.errors import Place
from batching.core.internals import modules
from batching.core.objects import ATOMS
from batching.core.outside import unread
from batching.core.outside.hiding import can_hide
from batching.core.outside.snapshot import Change
from batching.core.outside.unread import Unread

CURE = "Pass that state in and return it, or use batching.scan."
_DRAW_CURE = 'Draw with torch, or before the call. If one draw is for all, pass randomness="same".'


class Verdict(NamedTuple):
    """Why a run does not count."""

    cause: str
    cure: str = CURE
    # What to hide, to prove that it is written only. None if there is another change.
    suspects: frozenset[Hashable] | None = None
    # Whether the state may come to rest after some examples, as a cache does.
    may_settle: bool = True
    # Whether the function has read a stand-in.
    is_read: bool = False
    place: Place | None = None


def for_draw(source: str) -> Verdict:
    return Verdict(f"the function draws from {source}", _DRAW_CURE, may_settle=False)


# A module that the run has imported may have done that, and will not do it again.
SEEDED = for_draw("a generator that the system has seeded")


def for_change(name: object, **details: Any) -> Verdict:
    """`name` is the key of a slot, or a few words."""
    what = "a variable" if type(name) is not str else name if " " in name else f"`{name}`"
    cause = f"the function changes {what} outside it, which later examples may see"
    return Verdict(cause, **details)


def differences(change: Change, only_counts: bool) -> Iterator[tuple[object, Hashable]]:
    """For each, its name and its suspect. With `only_counts`, no overwritten slot is a suspect."""
    part, before, after = change
    count = len(before.values)
    if type(part) in (list, deque) and len(after.values) > count:
        is_log = objects.are_identical(before.values, after.values[:count])
        yield "a list", id(part) if is_log else None
    elif count != len(after.values) or not objects.are_identical(before.keys, after.keys):
        known = set(map(id, before.keys))
        yield next((x for x in after.keys if id(x) not in known), f"a {type(part).__name__}"), None
    else:
        for n, (old, new) in enumerate(zip(before.values, after.values)):
            key = before.keys[n] if before.keys else n
            if old is new or are_equal(old, new) or _is_foreign(old) or _is_foreign(new):
                continue
            if key in modules.CACHES:
                objects.put(part, key, old)
            elif only_counts and not {type(old), type(new)} <= {int, Unread}:
                yield key, None
            else:
                is_suspect = can_hide(old) and can_hide(new) and type(part) is not deque
                yield key, (id(part), key) if is_suspect else None


def _is_foreign(value: object) -> bool:
    """Whether it is a stand-in of another thread's."""
    return type(value) in unread.STAND_INS and not unread.watched_by(value).is_on_duty


def are_equal(old: Any, new: Any) -> bool:
    if type(old) is not type(new):
        return False
    if type(old) is tuple:
        return len(old) == len(new) and all(a is b or are_equal(a, b) for a, b in zip(old, new))
    return type(old) in ATOMS and old == new and (type(old) is not float or repr(old) == repr(new))
