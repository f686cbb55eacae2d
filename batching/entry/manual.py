"""Levels for authors of transforms, who open them and move values in and out themselves."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from batching.core import levels
from batching.core.internals import modes, native
from batching.core.levels import Level, state
from batching.core.options import Options
from batching.core.values import trees
from batching.entry import tracing
from batching.rules.dispatch import loader
from batching.watch.watcher import Watcher


class level:
    """A context manager that opens a level with our rules, and gives its number.

    Levels nest. Nothing runs the code inside a second time, so an `if` on which the examples
    disagree is an error here.

    >>> import torch
    >>> from batching import extend
    >>> with extend.level(3) as number:
    ...     x = extend.wrap(torch.ones(2, 3), 1, number)
    ...     result, dim = extend.unwrap(x.sum(), number)
    >>> result, dim
    (tensor([2., 2., 2.]), 0)
    """

    def __init__(
        self, batch_size: int, randomness: str = "error", *, fallback: str = "warn"
    ) -> None:
        self._options = Options(
            level, randomness=randomness, batch_size=batch_size, fallback=fallback, owner="extend"
        )
        self._options.check()
        # For each entry outside a graph: its watcher.
        self._open: list[Watcher | None] = []

    def __enter__(self) -> int:
        options = self._options
        size = options.batch_size or 0
        if is_compiling():
            number = tracing.open_level(size, options.randomness, "level", options.fallback)
            self._open.append(None)
            return number
        loader.load()
        opened = Level(native.depth() + 1, size, options, state.top)
        watcher = Watcher(opened)
        try:
            self._open.append(watcher)
            levels.push(opened)
            modes.push_mode(watcher)
            return native.open_vmap(size, options.randomness)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *error: object) -> None:
        if (watcher := self._open.pop()) is None:
            return tracing.close_level()
        watcher.is_over = True
        modes.remove(watcher)
        levels.pop(watcher.level)
        native.close_to(watcher.level.number - 1)


def wrap(value: object, in_dims: Any, level: int) -> Any:
    """The pytree with its tensors mapped at a level, over the dims in the tree prefix `in_dims`."""
    try:
        leaves, dims, tree = trees.flatten_with_dims(value, in_dims, -1)
    except trees.TreeMismatch as mismatch:
        raise ValueError(
            f"wrap: value{''.join(mismatch.steps)} {mismatch.problem}. {mismatch.cure}"
        ) from None
    attach = native.traced_attach if is_compiling() else native.attach
    for n, (leaf, dim) in enumerate(zip(leaves, dims)):
        if dim is not None and isinstance(leaf, Tensor):
            leaves[n] = attach(leaf, dim + leaf.ndim if -leaf.ndim <= dim < 0 else dim, level)
    return trees.unflatten(tree, leaves)


def unwrap(value: object, level: int) -> tuple[Any, Any]:
    """The pytree outside a level, and a like pytree of dims, with None for what is shared."""
    leaves, tree = trees.flatten(value)
    if not is_compiling() and (owner := levels.find(level)) and owner.run.copies is not None:
        owner.run.copies.settle(leaves)
    pairs = [native.detach(x, level) if isinstance(x, Tensor) else (x, None) for x in leaves]
    inner, dims = [x for x, _ in pairs], [dim for _, dim in pairs]
    return trees.unflatten(tree, inner), trees.unflatten(tree, dims)


def restore_vmap(
    func: Callable[..., Any], in_dims: Any, batch_size: int, randomness: str
) -> Callable[..., tuple[Any, Any]]:
    """A bare vmap that returns `(outputs, out_dims)`, with the examples left where they are.

    It validates nothing: no input need be mapped, and outputs may be any objects.

    >>> import torch
    >>> from batching.extend import restore_vmap
    >>> outputs, dims = restore_vmap(lambda x, y: (x + 1, y), (0, None), 2, "error")(
    ...     torch.zeros(2), torch.ones(3)
    ... )
    >>> dims
    (0, None)
    """

    def restored(*args: object, **kwargs: object) -> tuple[Any, Any]:
        if is_compiling():
            with level(batch_size, randomness) as number:
                return unwrap(func(*wrap(args, in_dims, number), **kwargs), number)
        loader.load()
        opened = Level(
            native.depth() + 1, batch_size, Options(func, randomness=randomness), state.top
        )

        def call() -> Any:
            return func(*wrap(args, in_dims, opened.number), **kwargs)

        return unwrap(levels.opened(opened, Watcher(opened).call, call, ()), opened.number)

    return restored
