"""Parameters chosen by patterns on their names, such as "encoder.*"."""

import fnmatch
import functools
from collections.abc import Iterable, Sequence

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from batching.core.errors import describe

# For each parameter, all that it is called. The first is the name that results use.
Aliases = tuple[tuple[str, ...], ...]


def checked(owner: str, option: str, patterns: str | Iterable[str]) -> tuple[str, ...]:
    is_one = isinstance(patterns, (str, nn.Module)) or not isinstance(patterns, Iterable)
    found = (patterns,) if is_one else tuple(patterns)
    wrong = [describe(pattern) for pattern in found if not isinstance(pattern, str)]
    if wrong or not found:
        raise ValueError(
            f"{owner}: {option} {f'has {wrong[0]}' if wrong else 'is empty'}. Give patterns for "
            f'the names in model.named_parameters(), such as "encoder.*".'
        )
    return tuple(map(str, found))


def chosen(owner: str, patterns: tuple[str, ...], model: nn.Module) -> set[str]:
    """The names of the trainable parameters that any of the patterns matches."""
    aliases, names = _trainable(model), set[str]()
    for pattern in patterns:
        if not (found := _matches(pattern, aliases)):
            raise _unmatched(owner, "parameters", pattern, [first for first, *_ in aliases])
        names.update(found)
    return names


def groups(owner: str, patterns: Sequence[str], model: nn.Module, names: list[str]) -> list[int]:
    """For each of the names, the number of the first pattern that matches it."""
    aliases = _trainable(model)
    group_of: dict[str, int] = {}
    for number, pattern in enumerate(patterns):
        found = _matches(pattern, aliases).intersection(names)
        if not found:
            raise _unmatched(owner, "max_norm", pattern, names)
        if found <= group_of.keys():
            raise ValueError(
                f"{owner}: the pattern {pattern!r} of max_norm gets no parameter, since earlier "
                f"patterns match all of its own. Move it before them, or drop it."
            )
        group_of = dict.fromkeys(found, number) | group_of
    if left := [name for name in names if name not in group_of]:
        raise ValueError(
            f"{owner}: no pattern of max_norm matches {_some(left)}. Add one, or end with "
            f'"*" for all the rest.'
        )
    return [group_of[name] for name in names]


def _trainable(model: nn.Module) -> Aliases:
    """A tied parameter has several names, and one inside DDP also keeps the name it had before."""
    names: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter.requires_grad:
            names.setdefault(id(parameter), []).append(name)
            if isinstance(model, DistributedDataParallel):
                names[id(parameter)].append(name.removeprefix("module."))
    return tuple(map(tuple, names.values()))


@functools.lru_cache(maxsize=256)
def _matches(pattern: str, aliases: Aliases) -> frozenset[str]:
    return frozenset(
        names[0] for names in aliases if any(fnmatch.fnmatchcase(name, pattern) for name in names)
    )


def _unmatched(owner: str, option: str, pattern: str, names: list[str]) -> ValueError:
    return ValueError(
        f"{owner}: the pattern {pattern!r} of {option} matches no trainable parameter. It must "
        f"match a whole name, with * for any text. There are {_some(names) or 'none'}."
    )


def _some(names: list[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
