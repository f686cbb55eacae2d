"""`per_example`: one call that is looped, inside a function that stays vectorised."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import torch
from torch import Tensor

from batching.control import subsets
from batching.control.subsets import Subset
from batching.core import levels, loops
from batching.core.errors import add_note, name_of
from batching.core.internals import native
from batching.core.levels import Level
from batching.core.values import trees
from batching.watch import refusals

P = ParamSpec("P")


def per_example(func: Callable[P, Any]) -> Callable[P, Any]:
    """Mark a function to be called once for each example of the open maps, with plain tensors.

    The rest of the mapped function stays vectorised, and no fallback is reported. Outside a map it
    is `func` itself. Its results must have the same shapes for all examples.

    >>> import math, torch
    >>> from batching import per_example, vmap
    >>> gamma = per_example(lambda x: math.gamma(x.item()))
    >>> vmap(lambda x: 2 * gamma(x + 1), fallback="error")(torch.tensor([2.0, 3.0]))
    tensor([ 4., 12.])
    """
    if not callable(func):
        raise TypeError(f"per_example: expected a function, but got {type(func).__name__}.")
    caller = _Caller(func)

    @functools.wraps(func, updated=())
    def looped(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        found = (levels.find(number) for number in native.open_vmaps())
        return caller.over(
            [level for level in found if level and not level.run.suspended], args, kwargs
        )

    return looped


class _Caller:
    def __init__(self, func: Callable[..., Any]) -> None:
        self.func = func
        # Some code refuses to run under an open level even on plain tensors.
        self.needs_no_level = False

    def over(self, remaining: list[Level], args: Any, kwargs: Any, done: int = 0) -> Any:
        if not remaining:
            return self._call(args, kwargs, done)
        level = remaining[-1]
        if level.size == 0:
            levels.refuse("per_example has no example to call its function on", "", level=level)
        leaves, tree = trees.flatten((args, kwargs))
        columns = [_examples(leaf, level) for leaf in leaves]

        def call(row: int) -> Any:
            subset = Subset(level, row)
            mine = [
                column[row] if column else subset.restrict(x) if isinstance(x, Tensor) else x
                for x, column in zip(leaves, columns)
            ]
            try:
                return subset.call(
                    self.over, remaining[:-1], *trees.unflatten(tree, mine), done + 1
                )
            except Exception as error:
                add_note(error, f"per_example({name_of(self.func)}): raised for example {row}.")
                raise

        try:
            level.run.suspended = True
            results = loops.each_example(level, level.number, call)
        finally:
            level.run.suspended = False
        return subsets.join(f"per_example({name_of(self.func)})", level, list(enumerate(results)))

    def _call(self, args: Any, kwargs: Any, count: int) -> Any:
        can_lift = count > 0 and native.only_vmaps_above(native.depth() - count)
        if not (self.needs_no_level and can_lift):
            try:
                return self.func(*args, **kwargs)
            except Exception as error:
                if not (can_lift and refusals.is_refusal(error)):
                    raise
        self.needs_no_level = True
        return loops.outside_levels(count, self.func, *args, **kwargs)


def _examples(leaf: Any, level: Level) -> tuple[Tensor, ...] | None:
    """A leaf's examples, where one unbind gives them all."""
    if not isinstance(leaf, Tensor) or not native.only_vmaps_above(level.number):
        return None
    inner, dim = native.detach(subsets.current(leaf), level.number)
    return None if dim is None else inner.unbind(dim)
