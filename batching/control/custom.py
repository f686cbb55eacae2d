"""`custom_vmap`: a Python function with a batching rule of its own."""

import functools
import types
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from batching.control import subsets
from batching.core import levels, pickles
from batching.core.errors import describe, name_of
from batching.core.internals import native
from batching.core.values import trees

P = ParamSpec("P")
R = TypeVar("R")
Rule = TypeVar("Rule", bound=Callable[..., Any])


class _Info(NamedTuple):
    batch_size: int
    randomness: str


@pickles.public
class custom_vmap(Generic[P, R]):
    """Give a function its own batching rule, with `register_vmap`.

    The rule is `(info, in_dims, *args, **kwargs) -> (outputs, out_dims)`. It gets the whole batch
    as plain tensors, and `in_dims` has the structure of `args`, with None for what is shared.
    `info` has `batch_size` and `randomness`. Mapped values must arrive as positional arguments.
    The function itself runs outside a map, under `torch.func.grad` inside one, and when compiled.

    >>> import torch
    >>> from batching import custom_vmap, vmap
    >>> @custom_vmap
    ... def running_total(x):
    ...     return torch.from_numpy(x.numpy().cumsum())
    >>> @running_total.register_vmap
    ... def _(info, in_dims, xs):
    ...     return torch.from_numpy(xs.movedim(in_dims[0], 0).numpy().cumsum(1)), 0
    >>> vmap(running_total, fallback="error")(torch.tensor([[1, 2], [3, 4]]))
    tensor([[1, 3],
            [3, 7]])
    """

    def __init__(self, func: Callable[P, R]) -> None:
        if not callable(func):
            raise TypeError(f"custom_vmap: expected a function, but got {describe(func)}.")
        functools.update_wrapper(self, func, updated=())
        self._func: Callable[..., R] = func
        self._rule: Callable[..., Any] | None = None

    def register_vmap(self, rule: Rule) -> Rule:
        """Set the rule. Usable as a decorator."""
        if not callable(rule):
            raise TypeError(f"{self._name}: the rule is {describe(rule)}. Pass a function.")
        self._rule = rule
        return rule

    @property
    def _name(self) -> str:
        return f"custom_vmap({name_of(self._func)})"

    def __reduce__(self) -> Any:
        return pickles.name_taken(self) or (custom_vmap, (self._func,), {"_rule": self._rule})

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if self._rule is None or torch.compiler.is_compiling() or not native.innermost_is_vmap():
            return self._func(*args, **kwargs)
        number = native.depth()
        level = levels.find(number)
        leaves, tree = trees.flatten(args)
        leaves = [subsets.current(x) if isinstance(x, Tensor) else x for x in leaves]
        if not any(isinstance(x, Tensor) and native.is_mapped(x) for x in leaves) or (
            level is not None and level.options.owner != "vmap"
        ):
            return self._func(*args, **kwargs)
        if levels.state.observer is not None:
            levels.state.observer(self, args, kwargs)
        for key, value in kwargs.items():
            if any(map(native.is_mapped, trees.tensors_in(value))):
                raise TypeError(f"{self._name}: {key} is mapped, so pass it by position.")
        pairs = [native.detach(x, number) if isinstance(x, Tensor) else (x, None) for x in leaves]
        sizes = [x.shape[dim] for x, dim in pairs if dim is not None]
        inner = trees.unflatten(tree, [x for x, _ in pairs])
        randomness = native.innermost_randomness()
        with subsets.minding_writes(self._name, trees.tensors_in(args)), native.innermost_lifted():
            if not sizes:
                return self(*inner, **kwargs)  # type: ignore[arg-type]
            dims = trees.unflatten(tree, [dim for _, dim in pairs])
            result = self._rule(_Info(sizes[0], randomness), dims, *inner, **kwargs)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError(
                f"{self._name}: the rule returned {describe(result)}. Return a pair: the outputs, "
                f"and the dim of the examples in each (None for a shared output)."
            )
        attached: R = self._attach(*result, number, sizes[0])
        return attached

    def _attach(self, result: object, out_dims: Any, number: int, size: int) -> Any:
        try:
            leaves, dims, tree = trees.flatten_with_dims(result, out_dims, -1)
        except trees.TreeMismatch as mismatch:
            raise ValueError(
                f"{self._name}: the rule's output{''.join(mismatch.steps)} {mismatch.problem}. "
                f"{mismatch.cure}"
            ) from None
        for n, (leaf, dim) in enumerate(zip(leaves, dims)):
            if dim is None or not isinstance(leaf, Tensor):
                continue
            if not -leaf.ndim <= dim < leaf.ndim or leaf.shape[dim] != size:
                raise ValueError(
                    f"{self._name}: the rule's output{trees.paths(tree)[n]} is {describe(leaf)}, "
                    f"which does not have the {size} examples in dim {dim}. Correct its out_dims."
                )
            leaves[n] = native.attach(leaf, dim % leaf.ndim, number)
        return trees.unflatten(tree, leaves)
