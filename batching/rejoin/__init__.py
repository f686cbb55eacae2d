"""Python control flow on groups of examples, which part at a branch and meet again after it."""

from collections.abc import Callable
from typing import Any


def interpreted(func: Callable[..., Any]) -> Callable[..., Any] | None:
    """A function that does what `func` does and rejoins after branches, if there is one."""
    return None
