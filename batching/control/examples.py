"""`per_example`: one call that is looped, inside a function that stays vectorised."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec

import torch
from torch import Tensor

from batching import rejoin
from batching.control import subsets
from batching.core import levels, loops
from batching.core.annotations import Args, Kwargs
from batching.core.errors import add_note, describe, name_of
from batching.core.internals import dispatcher, modes, native, nodes
from batching.core.levels import Level, state
from batching.core.outside.snapshot import Snapshot
from batching.core.values import trees
from batching.rejoin.groups.cuts import restricted, stand_in
from batching.rejoin.groups.history import POLE, History
from batching.rejoin.groups.moves import Join, Take
from batching.rules.arguments import tensors_of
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
    @rejoin.transparent
    def looped(*args: Any, **kwargs: Any) -> Any:
        result, kind = _call(caller, func, args, kwargs)
        return result if kind is None else kind(result.tolist())

    return looped


def _call(caller: "_Caller", func: Any, args: Args, kwargs: Kwargs) -> tuple[Any, type | None]:
    """The result. If it is to become Python's floats again, also their class or container."""
    if torch.compiler.is_compiling():
        return func(*args, **kwargs), None
    found = (levels.find(number) for number in native.open_vmaps())
    remaining = [level for level in found if level and not level.run.suspended]
    if not remaining:
        return caller.over(remaining, args, kwargs), None
    level, given = remaining[-1], trees.tensors_in((args, kwargs))
    snapshot, transaction = Snapshot([func, args, kwargs]), remaining[0].run.transaction
    with subsets.minding_writes("per_example", given):
        result = caller.over(remaining, args, kwargs)
    if transaction and not all(transaction.snapshot.covers(x.part) for x in snapshot.changes()):
        cause = "per_example changes an object that the mapped function has made"
        levels.refuse(cause, "Return the value.", level=remaining[0])
    if type(result) is not _Floats:
        return result, None
    values, kind = result
    # Beside doubles, a tensor of the default dtype would have too few digits.
    near = *given, *snapshot.tensors, *tensors_of(level.run.inputs)
    if level.run.scheduled and any(x.dtype is torch.float64 for x in near):
        return values, kind
    values = values.to(torch.get_default_dtype())
    return values if kind is float else kind(values.unbind()), None


class _Floats(NamedTuple):
    values: Tensor
    kind: type


def _are_floats(results: list[Any]) -> bool:
    """Or tuples of as many floats."""
    if {tuple}.issuperset(map(type, results)) and len(set(map(len, results))) == 1:
        results = [x for each in results for x in each]
    return set(map(type, results)) == {float}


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
        history = History(level, minds_second=False)
        for tensor in tensors_of(leaves):
            _refuse_pole(level, history, tensor)
        columns = [_examples(leaf, level) for leaf in leaves]

        def call(row: int) -> Any:
            subset = _Example(level, row, history)
            mine = [
                column[row] if column else subset.cut(x) if isinstance(x, Tensor) else x
                for x, column in zip(leaves, columns)
            ]
            try:
                return subset.call(
                    self.over, remaining[:-1], *trees.unflatten(tree, mine), done + 1
                )
            except Exception as error:
                add_note(error, f"per_example({name_of(self.func)}): raised for example {row}.")
                if level.size > 1:
                    cause = f"the function catches {describe(error)} that per_example has raised"
                    cure = "Catch it inside the function that per_example calls."
                    signal = levels.Refusal(level, cause, cure)
                    level.run.partial_errors += ((error, level.size, signal),)
                raise

        try:
            level.run.suspended = True
            results = _drawing_apart(level, lambda: loops.each_example(level, level.number, call))
        finally:
            level.run.suspended = False
        join = Join(level.number, level.size, list(range(level.size)))
        if not done and len(remaining) == 1 and _are_floats(results):
            with native.without_modes(), native.without_transforms():
                values = torch.tensor(results, dtype=torch.float64, device="cpu")
            return _Floats(native.attach(values, 0, level.number), type(results[0]))
        what = f"per_example({name_of(self.func)})"
        return subsets.join(what, level, list(map(trees.flatten, results)), lambda xs: join(*xs))

    def _call(self, args: Args, kwargs: Kwargs, count: int) -> Any:
        can_lift = count > 0 and native.only_vmaps_above(native.depth() - count)
        if not (self.needs_no_level and can_lift):
            try:
                return self.func(*args, **kwargs)
            except Exception as error:
                if not (can_lift and refusals.is_refusal(error)):
                    raise
        self.needs_no_level = True
        return loops.outside_levels(count, self.func, *args, **kwargs)


def _refuse_pole(level: Level, history: History, tensor: Tensor) -> None:
    """The function may use the tensor for only some examples."""
    if level.run.scheduled and torch.is_grad_enabled():
        with native.without_modes():
            if history.has_pole(tensor):
                levels.refuse(*POLE, level=level)


def _drawing_apart(level: Level, call: Callable[[], list[Any]]) -> list[Any]:
    """Here each example draws for itself from the generators of Python and NumPy."""
    transaction = level.run.transaction
    return call() if transaction is None else transaction.excusing_draws(call)  # type: ignore[no-any-return]


class _Example(torch.overrides.TorchFunctionMode):
    """Takes one example out of each mapped tensor that reaches an operator, as by a closure."""

    def __init__(self, level: Level, row: int, history: History) -> None:
        super().__init__()
        self.level, self.history = level, history
        self.number = level.number
        self.take = Take(level.number, level.size, row)
        # A shared tensor that gets a gradient for each example was not cut down by any branch.
        if level.rows is not None:
            with native.without_modes(), native.without_transforms():
                row = int(level.rows[row])
        self.take_of_all = Take(level.number, level.full_size or level.size, row)
        self.outer = state.subset
        self.depth = native.depth()
        self.tracks_grad = not native.only_vmaps_above(level.number)
        self.first_node = nodes.next_number()
        self.seen: dict[tuple[int, bool], tuple[Tensor, Tensor]] = {}

    def cut(self, tensor: Tensor) -> Tensor:
        key = id(tensor), torch.is_grad_enabled()
        if key in self.seen:
            return self.seen[key][1]
        original = stand_in(tensor)
        result = restricted(original, self.outer)
        if self._has_examples(original):
            _refuse_pole(self.level, self.history, original)
            result = (self.take if native.is_mapped_at(result, self.number) else self.take_of_all)(
                result
            )
        if result is not tensor:
            self.seen[key] = tensor, result
        return result

    def _has_examples(self, tensor: Tensor) -> bool:
        if native.is_mapped_at(tensor, self.number):
            return True
        # At a grad level each example has its own gradient, even for a shared tensor.
        with native.without_modes():
            return self.tracks_grad and any(
                self.number < native.level_of(layer) <= self.depth
                and layer.requires_grad
                and (layer.grad_fn is None or nodes.number_of(layer.grad_fn) < self.first_node)
                for layer in native.layers(tensor)
            )

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            state.subset = self
            result = modes.call_under(self, function, *args)
        except BaseException:
            state.subset = self.outer  # in Python 3.10, Ctrl-C can land as the `finally` begins
            raise
        finally:
            state.subset = self.outer
        return trees.map_tensors(self.cut, result)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if state.subset is self and not dispatcher.inside_kernel():
            args, kwargs = modes.substitute(self.cut, (args, kwargs))
        return func(*args, **(kwargs or {}))


def _examples(leaf: object, level: Level) -> tuple[Tensor, ...] | None:
    """A leaf's examples, where one unbind gives them all."""
    if not isinstance(leaf, Tensor) or not native.only_vmaps_above(level.number):
        return None
    inner, dim = native.detach(subsets.current(leaf), level.number)
    return None if dim is None else inner.unbind(dim)
