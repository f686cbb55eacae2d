"""What a pickle holds of ours: public names, so that the modules behind them are free to move."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")


def public(definition: T) -> T:
    """Have pickles look for a function or a class in `batching` itself."""
    definition.__module__ = "batching"
    return definition


def made_by(maker: Callable[..., object], arguments: Mapping[str, object]) -> tuple[Any, ...]:
    """For `__reduce__`. The call is an argument itself, or `deepcopy` would not copy its own."""
    return functools.partial.__call__, (functools.partial(maker, **arguments),)


def name_taken(wrapper: Any) -> str | None:
    """As a decorator, a wrapper holds the name under which pickle would look for its function."""
    found: Any = sys.modules.get(wrapper.__module__)
    name: str = getattr(wrapper, "__qualname__", "")
    for part in name.split("."):
        found = getattr(found, part, None)
    return name if found is wrapper else None
