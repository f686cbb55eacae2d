"""`check`: holds a mapped function to its contract on the user's own inputs."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batching.core.levels import state
from batching.core.values import inputs
from batching.core.values.inputs import Batch
from batching.diagnostics import compare, operators
from batching.entry.transform import Mapped, plan_of
from batching.rules.dispatch import loader
from batching.schedule import calls, trial
from batching.schedule.plan import Plan


def check(mapped_function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Run a function made by `vmap` beside the loop, and raise an AssertionError if they differ.

    It compares structure, shapes, dtypes, values, and the gradients of all that requires grad. Of a
    function that draws random numbers it compares no values. On a difference it checks each PyTorch
    call alone, and names the first that differs. Tensor arguments are copied, and stay as they are.

    >>> import torch
    >>> from batching import check, vmap
    >>> check(vmap(torch.dot), torch.randn(5, 3, requires_grad=True), torch.randn(5, 3))
    """
    plan, args = plan_of("check", mapped_function, args)
    options = plan.options
    if not isinstance(getattr(mapped_function, "__func__", mapped_function), Mapped):
        raise TypeError(f"check: {options.name} was not made by vmap. Check vmap(loss) instead.")
    loader.load()
    batch = inputs.read(options, args, kwargs)
    if batch.size == 0:
        raise ValueError(f"check: the batch of {options.name} is empty. Pass at least one example.")
    plan = trial.lenient(plan)
    whole = copy.copy(options)
    whole.chunk_size = None

    def mapped() -> Any:
        return calls.assemble(plan, _copied(batch)).result()

    def looped() -> Any:
        try:
            state.only_loops = True
            return calls.assemble(Plan(whole), _copied(batch)).result()
        finally:
            state.only_loops = False

    problem = compare.difference(mapped, looped)
    if problem is None:
        return
    found = operators.first_difference(mapped)
    detail = (
        "Each PyTorch call agrees with a loop when run alone, so look at the Python around them: "
        "state kept between calls, hooks, or a test of requires_grad in a helper."
        if found is None
        else f"The first call that differs is {found[0].describe()}\nThere, {found[1]}."
    )
    raise AssertionError(f"{options.name} differs from the loop: {problem}.\n{detail}")


def _copied(batch: Batch) -> Batch:
    def own(value: Any) -> Any:
        is_data = isinstance(value, Tensor) and not isinstance(value, torch.nn.Parameter)
        return value.clone() if is_data else value

    twin = copy.copy(batch)
    twin.leaves = [own(leaf) for leaf in batch.leaves]
    twin.kwargs = {key: own(value) for key, value in batch.kwargs.items()}
    calls.unbind_irregular(twin)
    return twin
