"""`check`: holds a mapped function to its contract on the user's own inputs."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batching.core.levels import state
from batching.core.values import inputs, trees
from batching.core.values.inputs import Batch
from batching.core.values.selections import Items
from batching.diagnostics import compare, operators
from batching.diagnostics.compare import Run
from batching.entry.transform import Mapped, plan_of
from batching.rules.dispatch import loader
from batching.schedule import calls, trial
from batching.schedule.plan import Plan


def check(mapped_function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Run a mapped function beside the loop, and raise an AssertionError if they differ.

    It takes what `vmap` or a gradient function returns. It compares structure, shapes, dtypes,
    values, and the gradients of all that requires grad. Values may differ by the rounding of the
    lowest precision in use, such as TF32 or autocast's. Of a function that draws random numbers it
    compares no values. On a difference it checks each PyTorch call alone, and names the first that
    differs. Tensor arguments are copied, and stay as they are.

    >>> import torch
    >>> from batching import check, vmap
    >>> check(vmap(torch.dot), torch.randn(5, 3, requires_grad=True), torch.randn(5, 3))
    """
    plan, args = plan_of("check", mapped_function, args)
    loader.load()
    is_vmap = isinstance(getattr(mapped_function, "__func__", mapped_function), Mapped)
    if is_vmap:
        mapped, plain = _runs_of_vmap(plan, args, kwargs)
    else:
        mapped, plain = _runs_of_gradients(plan, mapped_function, args, kwargs)

    def looped() -> object:
        try:
            state.only_loops = True
            return plain()
        finally:
            state.only_loops = False

    problem = compare.difference(mapped, looped, are_gradients=not is_vmap)
    if problem is None:
        return
    found = operators.first_difference(mapped)
    detail = (
        "Each PyTorch call agrees with a loop when run alone, so look at the Python around them: "
        "state kept between calls, hooks, or a test of requires_grad in a helper."
        if found is None
        else f"The first call that differs is {found[0].describe()}\nThere, {found[1]}."
    )
    raise AssertionError(f"{plan.options.name} differs from the loop: {problem}.\n{detail}")


def _runs_of_vmap(plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Run, Run]:
    batch = inputs.read(plan.options, args, kwargs)
    _require_examples(plan, batch)
    lenient, whole = trial.lenient(plan), _unchunked(plan)
    return (
        lambda: calls.assemble(lenient, _copied(batch)).result(),
        lambda: calls.assemble(whole, _copied(batch)).result(),
    )


def _runs_of_gradients(
    plan: Plan, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Run, Run]:
    """In a loop, a gradient function takes each example's gradient by ordinary autograd."""
    function = _compared(function)
    _require_examples(plan, function.read(args, kwargs))

    def run(own: Plan) -> object:
        twin = copy.copy(function)
        twin.__batching_plan__ = own
        positional, keywords = trees.map_tensors(_own, (args, kwargs))
        result = twin(*positional, **keywords)
        return tuple(map(_compared, result)) if type(result) is tuple else _compared(result)

    lenient, whole = trial.lenient(plan), _unchunked(plan)
    return lambda: run(lenient), lambda: run(whole)


def _compared(value: object) -> Any:
    """A function that adds noise, or a result that is no tensor, names what stands for it."""
    return value.__batching_compared__() if hasattr(value, "__batching_compared__") else value


def _require_examples(plan: Plan, batch: Batch) -> None:
    if batch.size == 0:
        name = plan.options.name
        raise ValueError(f"check: the batch of {name} is empty. Pass at least one example.")


def _unchunked(plan: Plan) -> Plan:
    options = copy.copy(plan.options)
    options.chunk_size, options.progress = None, False
    return Plan(options)


def _own(value: Any) -> Any:
    if type(value) is Items:
        modules = [x for x in trees.flatten(list(value))[0] if isinstance(x, torch.nn.Module)]
        kept = [p for module in modules for p in module.parameters()]
        memo = {id(x): _own(x) for x in (*kept, *trees.tensors_in(list(value)))}
        return Items(copy.deepcopy(list(value), memo))
    is_data = isinstance(value, Tensor) and not isinstance(value, torch.nn.Parameter)
    return value.clone() if is_data else value


def _copied(batch: Batch) -> Batch:
    twin = copy.copy(batch)
    twin.leaves = [_own(leaf) for leaf in batch.leaves]
    twin.kwargs = {key: _own(value) for key, value in batch.kwargs.items()}
    calls.unbind_irregular(twin)
    return twin
