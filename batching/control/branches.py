"""`cond` and `while_loop`: control flow that divides the examples and joins them again."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batching import rejoin
from batching.control import subsets
from batching.core import levels, questions
from batching.core.errors import describe
from batching.core.internals import autograd, dispatcher, native
from batching.core.levels import Level, Run, Split
from batching.core.needs import Need
from batching.core.outside import hidden
from batching.core.outside.snapshot import Snapshot
from batching.core.values import trees
from batching.rejoin.groups.narrowing import Narrowing, narrowing_of
from batching.rejoin.groups.rows import Rows
from batching.rejoin.groups.union import Union
from batching.rules.arguments import tensors_of


def _plain_cond(pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    return true_fn(*operands) if pred else false_fn(*operands)


def _plain_while_loop(cond_fn: Any, body_fn: Any, carry: Any) -> Any:
    if not isinstance(carry, (tuple, list)):
        while cond_fn(carry):
            carry = body_fn(carry)
        return carry
    carry = tuple(carry)
    while cond_fn(*carry):
        carry = _step(body_fn, *carry)
    return carry


@rejoin.transparent
def _step(body_fn: Any, *values: Any) -> tuple[Any, ...]:
    result = body_fn(*values)
    result = tuple(result) if isinstance(result, (tuple, list)) else (result,)
    if len(result) != len(values):
        raise ValueError(
            f"while_loop: body_fn returned {len(result)} values for a carry of {len(values)}. "
            f"Return a tuple with the next value of each."
        )
    return result


@rejoin.means(_plain_cond)
def cond(
    pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Any = ()
) -> Any:
    """`true_fn(*operands) if pred else false_fn(*operands)`, each branch on its own examples only.

    Unlike a Python `if`, it needs no source.

    Args:
        pred: A bool, or a tensor with one element.
        true_fn: The branch for the examples where `pred` holds. It may close over mapped values.
        false_fn: The other branch. Both return the same structure and shapes.
        operands: A tuple of pytrees for the branches.

    >>> import torch
    >>> from batching import cond, vmap
    >>> vmap(lambda x: cond(x > 0, torch.sqrt, torch.neg, (x,)))(torch.tensor([4.0, -3.0]))
    tensor([2., 3.])
    """
    _check_callable("cond", true_fn=true_fn, false_fn=false_fn)
    if not isinstance(operands, (tuple, list)):
        raise TypeError(
            f"cond: operands is {describe(operands)}, but must be a tuple. For one, write (x,)."
        )
    verdict = _divide("cond: pred is", pred)
    if isinstance(verdict, bool):
        return true_fn(*operands) if verdict else false_fn(*operands)

    def take_branches(narrowing: Narrowing) -> Any:
        results, before = {}, narrowing.reachable if narrowing.level.run.scheduled else ()
        for rows in _parts(narrowing, verdict[1]):
            narrowing.enter(rows)
            result = cond(pred, true_fn, false_fn, operands)
            if type(result) in (list, dict) and id(result) in before:
                cause = "a branch of cond returns a container from before it"
                levels.send(narrowing.split([rows], cause, "Return a copy."))
            results[rows] = trees.flatten(result)
        return _join("cond", narrowing, results)

    return _narrowed(verdict[0], take_branches, true_fn, false_fn, operands)


@rejoin.means(_plain_while_loop)
def while_loop(cond_fn: Callable[..., Any], body_fn: Callable[..., Any], carry: Any) -> Any:
    """`while cond_fn(*carry): carry = body_fn(*carry)`, dropping each example once it is done.

    Unlike a Python `while`, it needs no source.

    Args:
        cond_fn: Returns a bool, or a tensor with one element. It may close over mapped values.
        body_fn: Returns the next carry. All examples must end with the same structure and shapes.
        carry: A tuple of pytrees. Any other value is passed to both functions as one argument.

    >>> import torch
    >>> from batching import vmap, while_loop
    >>> grow = lambda x: while_loop(lambda x: x < 10, lambda x: (x * 3,), (x,))[0]
    >>> vmap(grow)(torch.tensor([1, 5, 12]))
    tensor([27, 15, 12])
    """
    _check_callable("while_loop", cond_fn=cond_fn, body_fn=body_fn)
    if not isinstance(carry, (tuple, list)):
        return while_loop(cond_fn, lambda value: (body_fn(value),), (carry,))[0]
    step = functools.partial(_step, body_fn)
    values = tuple(carry)
    return _finish(cond_fn, step, cond_fn(*values), values)


_LOOP_PRED = "while_loop: cond_fn returned"


def _run(cond_fn: Any, step: Any, pred: object, carry: Any) -> tuple[Any, Any, Any]:
    """Step until the examples all stop or disagree. Returns the verdict, `pred` and the carry."""
    while (verdict := _divide(_LOOP_PRED, pred)) is True:
        carry = step(*carry)
        pred = cond_fn(*carry)
    return verdict, pred, carry


def _finish(cond_fn: Any, step: Any, pred: object, carry: Any) -> Any:
    verdict, pred, carry = _run(cond_fn, step, pred, carry)
    if verdict is False:
        return carry
    level, groups = verdict

    def finish_groups(narrowing: Narrowing) -> Any:
        # The groups wait in a list and not on the stack, however many trips there are.
        waiting: list[Any] = [(rows, pred, carry) for rows in _parts(narrowing, groups)]
        results = {}
        while waiting:
            rows, *values = waiting.pop()
            narrowing.enter(rows)
            verdict, *values = _run(cond_fn, step, *values)
            if verdict is not False and verdict[0] is level:
                waiting += [(part, *values) for part in _parts(narrowing, verdict[1])]
            else:
                last = values[1] if verdict is False else _finish(cond_fn, step, *values)
                results[rows] = trees.flatten(last)
        return _join("while_loop", narrowing, results)

    return _narrowed(level, finish_groups, cond_fn, step, carry)


def _narrowed(level: Level, function: Callable[[Narrowing], Any], *given: object) -> Any:
    """Make a call that runs parts of the level, none of which may change what the others see."""
    if (narrowing := narrowing_of(level)) is None:
        return Narrowing(level).call_under(_narrowed, level, function, *given)
    rows = narrowing.rows
    snapshot, generators = Snapshot(given), hidden.global_generators()
    try:
        if snapshot.streams:
            narrowing.decline("a branch of cond or while_loop may use an iterator", "Use a list.")
        narrowing.given = narrowing.given + snapshot.tensors
        narrowing.reachable = {*snapshot.found, *map(id, snapshot.empty)}
        result = function(narrowing)
        narrowing.check_step()
        narrowing.check_history(trees.tensors_in(result))
        if snapshot.changes() or hidden.any_moved(*generators, *snapshot.hidden):
            narrowing.decline(
                "a branch of cond or while_loop changes an object", "Return the value."
            )
        return result
    except Exception as error:
        if narrowing.rows is not rows:
            # An `except` outside would catch it for the other rows too.
            cause = f"the function catches {describe(error)} that only one branch has raised"
            signal = narrowing.split([narrowing.rows], cause, "Catch it inside the branch.")
            level.run.partial_errors += ((error, rows.size, signal),)
        raise
    finally:
        narrowing.enter(rows)


def _parts(narrowing: Narrowing, groups: list[Tensor]) -> list[Rows]:
    with native.without_modes(), native.without_transforms():
        return [narrowing.rows.part(index) for index in groups]


def _join(what: str, narrowing: Narrowing, results: dict[Rows, subsets.Flat]) -> Any:
    run = narrowing.level.run
    for column in zip(*(leaves for leaves, _ in results.values())):
        if (
            len({getattr(x, "dtype", None) or type(x) for x in column}) > 1
            and narrowing.level.run.scheduled
        ):
            narrowing.decline(
                f"the examples get results of different types from {what}", "Give them one dtype."
            )

    if run.scheduled and _needs_interpreter(run, results):
        cause = f"autograd could tell the result of {what} from what its branches return"
        levels.send(narrowing.split(list(results), cause, "Detach them."))

    def copy(parts: list[Tensor]) -> Tensor:
        joined = union.copy(parts)
        # In the loop, a write into one of these could show in the other.
        if shared := (given | twice).intersection(map(native.storage_id, parts)):
            run.copied |= {*shared, native.storage_id(joined)}
        return joined

    with native.without_modes():
        union, given = Union(narrowing, list(results)), set(map(native.storage_id, narrowing.given))
        counts = (Counter(map(native.storage_id, tensors_of(x))) for x, _ in results.values())
        twice = {key for count in counts for key in count if count[key] > 1}
        return subsets.join(what, narrowing.level, list(results.values()), copy)


def _needs_interpreter(run: Run, results: dict[Rows, subsets.Flat]) -> bool:
    """Only the interpreter's join answers for the histories of its parts."""
    with native.without_modes():
        for column in zip(*(leaves for leaves, _ in results.values())):
            parts = list(tensors_of(column))
            flags = set(map(native.needs_grad, parts))
            if len(flags) > 1 or (True in flags and Need.GRAD_LEVEL in run.needs):
                return True
            if autograd.in_forward_mode() and len(set(map(autograd.has_tangent, parts))) > 1:
                return True
    return False


def _divide(what: str, pred: object) -> bool | tuple[Level, list[Tensor]]:
    """The answer of all examples, or the outermost level that disagrees and its groups of rows."""
    if not isinstance(pred, Tensor):
        if not isinstance(pred, (bool, int, float)) and not hasattr(pred, "dtype"):
            raise TypeError(f"{what} {describe(pred)}. Give a bool, or a tensor of one element.")
        return bool(pred)
    if pred.numel() != 1:
        raise ValueError(
            f"{what} {describe(pred)}. Reduce it to one element with .any() or .all()."
        )
    if torch.compiler.is_compiling() or not native.is_mapped(pred) or dispatcher.is_tracing():
        return bool(pred)
    data, numbers = questions.by_level(pred.reshape(()) != 0)
    owners = [levels.find(number) for number in numbers]
    if data.numel() <= 1 or type(data) is not Tensor or None in owners:
        return bool(pred)
    with native.without_modes(), native.without_transforms():
        for dim, level in enumerate(owners):
            assert level is not None
            level.run.questions += 1
            level.run.explicit += 1
            if (labels := questions.labels_along(data, dim)) is not None:
                if level.run.may_rejoin:  # the interpreter's join knows more than ours
                    signal = Split(level, f"{what} not the same for all examples", "")
                    signal.labels = labels
                    levels.send(signal)
                return level, questions.groups(labels)
        return bool(data.reshape(-1)[0])


def _check_callable(name: str, **functions: Any) -> None:
    for argument, function in functions.items():
        if not callable(function):
            raise TypeError(
                f"{name}: {argument} is {describe(function)}. Pass a function, not its result."
            )
