"""Running part of a function on some of a level's examples, without running the function again.

The mapped tensors of that part are simply shorter. A TorchFunctionMode shortens those that it
reaches through a closure, and knows them by their length.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from batching.control.moves import Join, Take
from batching.core import levels
from batching.core.errors import describe
from batching.core.internals import dispatcher, modes, native
from batching.core.levels import Level, state
from batching.core.values import trees
from batching.rules.arguments import tensors_of

_WRITING_OPERATORS = {
    f"__i{name}__"
    for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "matmul")
} | {"__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__", "__setitem__"}


class Subset(torch.overrides.TorchFunctionMode):
    """Some rows of a level, out of those that run now. One row, as an int, is no longer mapped."""

    def __init__(self, level: Level, rows: Tensor | int) -> None:
        super().__init__()
        self.level = level
        self.number = level.number
        self.take = Take(level.number, level.size, rows)
        self.size = 0 if isinstance(rows, int) else len(rows)
        self.outer: Subset | None = state.subset
        self.depth = native.depth()
        self.tracks_grad = not native.only_vmaps_above(level.number)
        self.first_node = torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]
        self.seen: dict[tuple[int, bool], tuple[Tensor, Tensor]] = {}
        self.copies: set[int] = set()
        self.made: set[int] = set()

    def restrict(self, tensor: Tensor) -> Tensor:
        """The tensor as these rows see it."""
        key = id(tensor), torch.is_grad_enabled()
        if key in self.seen:
            return self.seen[key][1]
        original = _stand_in(tensor)
        result = original if self.outer is None else self.outer.restrict(original)
        if self._is_wider(original):
            result = self.take(result)
            self.copies.add(native.storage_id(result))
        if result is not tensor:
            self.seen[key] = tensor, result
        return result

    def _is_wider(self, tensor: Tensor) -> bool:
        size = native.mapped_size(tensor, self.number)
        if size is not None or not self.tracks_grad:
            return size is not None and size > self.size
        # At a grad level each example has its own gradient, even for a shared tensor.
        with native.without_modes():
            return any(
                self.number < native.level_of(layer) <= self.depth
                and layer.requires_grad
                and (layer.grad_fn is None or layer.grad_fn._sequence_nr() < self.first_node)
                for layer in native.layers(tensor)
            )

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function on these rows, and return its result for these rows."""
        level, rows = self.level, self.take.rows
        before = level.size, level.rows, level.full_size, level.partial, state.subset
        try:
            if not isinstance(rows, int):
                if level.rows is None:
                    level.full_size, level.rows = level.size, rows
                else:
                    with native.without_transforms():
                        level.rows = level.rows[rows]
                level.size = self.size
                level.partial = "only some examples take this branch of cond or while_loop"
            state.subset = self
            result = modes.call_under(self, function, *args)
        except BaseException:
            state.subset = before[-1]  # in Python 3.10, Ctrl-C can land as the `finally` begins
            raise
        finally:
            level.size, level.rows, level.full_size, level.partial, state.subset = before
        return trees.map_tensors(self.restrict, result)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if dispatcher.inside_kernel() or (native.depth() < self.number and self.size):
            return func(*args, **kwargs)
        if state.subset is self:
            args, kwargs = modes.substitute(self.restrict, (args, kwargs))
        if not self.size:
            return func(*args, **kwargs)
        self._check_writes(getattr(func, "__name__", ""), args, kwargs)
        result = func(*args, **kwargs)
        for tensor in tensors_of([result]):
            if native.mapped_size(tensor, self.number) is None:
                given = {native.storage_id(arg) for arg in tensors_of(args)}
                self.made |= {native.storage_id(tensor)} - given
        return result

    def _check_writes(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        """A write would reach a copy, or a shared tensor that the other rows see too."""
        in_place = name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        targets = args[:1] if in_place or kwargs.get("inplace") else [kwargs.get("out")]
        for target in tensors_of(targets) if name != "requires_grad_" else ():
            storage = native.storage_id(target)
            if native.mapped_size(target, self.number) is None:
                outside = storage not in self.made
            else:
                outside = storage in self.copies
            if outside:
                levels.refuse(
                    "a branch of cond or while_loop changes in place a tensor from outside it",
                    "Return the new value from the branch instead.",
                    level=self.level,
                )


def current(tensor: Tensor) -> Tensor:
    """The tensor as the open modes would pass it to an operator, for code that goes around them."""
    return _stand_in(tensor) if state.subset is None else state.subset.restrict(tensor)


def _stand_in(tensor: Tensor, level: Level | None = None) -> Tensor:
    level = level or state.top
    if level is None:
        return tensor
    if level.parent is not None:
        tensor = _stand_in(tensor, level.parent)
    return tensor if level.run.stand_in is None else level.run.stand_in(tensor)


def join(what: str, level: Level, parts: list[tuple[Any, Any]]) -> Any:
    """One result for the level, out of a result for each set of rows."""
    columns, tree = trees.flatten(parts[0][1])
    table = [columns]
    for _, result in parts[1:]:
        leaves, other = trees.flatten(result)
        order = trees.align(tree, other)
        if order is None:
            _refuse_to_join(what, level, "their result", trees.paths(tree), trees.paths(other))
        table.append([leaves[n] for n in order])
    move = Join(level.number, level.size, [rows for rows, _ in parts])
    joined = []
    for n, column in enumerate(zip(*table)):
        first = column[0]
        if not any(isinstance(x, Tensor) for x in column) and all(x == first for x in column):
            joined.append(first)
            continue
        device = next((x.device for x in column if isinstance(x, Tensor)), None)
        tensors = [torch.tensor(x, device=device) if _is_number(x) else x for x in column]
        for x in tensors:
            if not isinstance(x, Tensor) or x.shape != getattr(tensors[0], "shape", None):
                odd = next((y for y in tensors if y is not x), x) if x is tensors[0] else x
                name = "result" + trees.paths(tree)[n]
                _refuse_to_join(what, level, name, describe(tensors[0]), describe(odd))
        joined.append(move(*map(_stand_in, tensors)))
    return trees.unflatten(tree, joined)


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float, complex)) or (
        getattr(value, "shape", None) == () and (type(value).__module__ == "numpy")
    )


def _refuse_to_join(what: str, level: Level, name: str, one: Any, other: Any) -> NoReturn:
    raise ValueError(
        f"{level.options.name}: in {what}, {name} is {one} for some examples and {other} for "
        f"others. Return tensors of the same shapes, in the same containers, for every example."
    )
