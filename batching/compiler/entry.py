"""Whether a call gets a kernel."""

from typing import Any

import torch
from torch import Tensor

from batching.compiler import cache
from batching.compiler.program import Program
from batching.compiler.runs import Run
from batching.compiler.staging.state import NO_NEED, Declined
from batching.core import fallbacks
from batching.core.errors import FallbackError, user_place
from batching.core.internals import dispatcher, modes, native, operators
from batching.core.levels import state
from batching.core.options import Options
from batching.core.values.inputs import Batch
from batching.python.values import TENSORS
from batching.rules.dispatch.loader import load
from batching.schedule import calls, runner
from batching.schedule.plan import COMPILED_FROM, Plan

_INSIDE = Declined("it runs inside another transform")


def find(options: Options, batch: Batch) -> tuple[Program | Declined, list[Any]]:
    """The kernel for a call, with the values that it reads, or why there is none."""
    if native.depth() or state.top is not None or operators.in_forward_ad():
        return _INSIDE, []
    if (obstacle := _obstacle(batch)) is not None:
        return obstacle, []
    outcome, values = cache.find(options, _with_own_leaves(batch), state.events is not None)
    if isinstance(outcome, Program) and outcome.staged.written and _overlaps(outcome, values):
        return Declined("it writes into an argument that shares memory with another tensor"), []
    return outcome, values


def call(plan: Plan, batch: Batch) -> Any:
    """The result of the call, or NotImplemented if it is to run the ordinary way."""
    options = plan.options
    if state.only_loops or state.shapes_only or not batch.size:
        return NotImplemented
    outcome, values = find(options, batch)
    if isinstance(outcome, Program):
        if state.events is not None:
            fallbacks.record("compiled", runner.new_level(plan, batch.size))
        return Run(plan, batch, outcome, values).result()
    if options.compile is not True or outcome is _INSIDE:
        return _ordinary(plan, batch, outcome)
    if outcome.is_failure:
        load()
        calls.assemble(plan, batch)  # for the function's own error
    raise FallbackError(
        f"{options.name}: compile=True, but {outcome.cause} at {outcome.place or user_place()}. "
        f'{outcome.cure} To run it another way, pass compile="auto".'.replace(".  ", ". ")
    )


def _ordinary(plan: Plan, batch: Batch, reason: Declined) -> Any:
    is_expected = plan.options.compile is True or batch.size >= COMPILED_FROM["auto"]
    if state.events is not None and is_expected and reason is not NO_NEED:
        level = runner.new_level(plan, batch.size)
        fallbacks.record(
            "uncompiled", level, reason.cause, reason.cure, reason.place or user_place()
        )
    return NotImplemented


def _obstacle(batch: Batch) -> Declined | None:
    if modes.count() or dispatcher.count_dispatch_modes() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return Declined("a mode or a tracer has to see each operator")
    if dispatcher.any_autocast() or torch.is_anomaly_enabled():
        return Declined("autocast or anomaly detection is on")
    for leaf, dim in zip(batch.leaves, batch.dims):
        if dim is not None and (
            batch.irregular or type(leaf) not in TENSORS or not leaf.is_cpu or leaf.is_neg()
        ):
            return Declined("a mapped input is not a dense tensor on the CPU")
    return None


def _with_own_leaves(batch: Batch) -> Batch:
    """Each mapped leaf as an object that nothing else holds, since staging knows it by that."""
    own = object.__new__(type(batch))
    vars(own).update(vars(batch))
    own.leaves = [x if dim is None else _alias(x) for x, dim in zip(batch.leaves, batch.dims)]
    return own


def _alias(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_() if tensor.requires_grad else tensor.detach()


def _overlaps(program: Program, values: list[Any]) -> bool:
    tensors = [values[x.number] for x in program.staged.inputs]
    storages = list(map(native.storage_id, tensors))
    return any(
        storages.count(storages[n]) > 1 or not _is_without_overlap(tensors[n])
        for n in program.staged.written
    )


def _is_without_overlap(tensor: Tensor) -> bool:
    reach = 0
    for stride, size in sorted(x for x in zip(tensor.stride(), tensor.shape) if x[1] > 1):
        if stride <= reach:
            return False
        reach += stride * (size - 1)
    return True
