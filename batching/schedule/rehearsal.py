"""Runs a function on fake examples, to learn what it needs with no work and no side effect."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from batching.core.errors import quiet_fakes
from batching.core.internals import native
from batching.core.values.inputs import Batch
from batching.core.values.selections import Selection
from batching.rules.arguments import tensors_of
from batching.schedule import trial
from batching.schedule.chunking.meter import Meter, Usage
from batching.schedule.plan import Plan

_SIZE = 251  # a prime that divides the length of few shared tensors


class Rehearsed(NamedTuple):
    usage: Usage
    # For each example: the bytes of its outputs, and of their autograd graph.
    output: float
    graph: float


class _WritesOutside(Exception):
    pass


class _Stage(Meter):
    """What depends on no example is computed for real, since the function may cache it."""

    def __init__(self, fakes: FakeTensorMode) -> None:
        super().__init__(_SIZE)
        self.fakes = fakes
        self.spoiled = False

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        for n, argument in enumerate(func._schema.arguments):
            written = argument.alias_info is not None and argument.alias_info.is_write
            if written or argument.name == "running_mean":
                value = args[n] if n < len(args) else kwargs.get(argument.name)
                if not all(map(self._is_ours, tensors_of([value]))) and (
                    written or True in [arg for arg in args if isinstance(arg, bool)]
                ):
                    self.spoiled = True
                    raise _WritesOutside
        if any(isinstance(arg, list) and _grows(arg) for arg in args):
            with self.fakes:
                return func(*args, **kwargs)
        return func(*args, **kwargs)

    def _is_ours(self, tensor: Tensor) -> bool:
        return isinstance(tensor, FakeTensor) or native.storage_id(tensor) in self.alive


def _grows(sizes: list[Any]) -> bool:
    return any(type(size) is int and size > 0 and size % _SIZE == 0 for size in sizes)


def rehearse(plan: Plan, batch: Batch) -> Rehearsed | None:
    """None where the function needs real data, or writes to a tensor outside it."""
    if native.depth() or batch.irregular:
        return None
    fakes = FakeTensorMode(allow_non_fake_inputs=True)
    with fakes:
        leaves = [x if dim is None else _fake(x, dim) for x, dim in zip(batch.leaves, batch.dims)]
    stage = _Stage(fakes)
    try:
        with quiet_fakes(), warnings.catch_warnings(record=True), stage:
            piece, _ = trial.run(trial.lenient(plan), batch, Selection(leaves, batch.dims, _SIZE))
    except Exception:  # a real error comes again in the real run
        return None
    if piece is None or stage.spoiled:
        return None
    mapped = [leaf for leaf, dim in zip(piece.leaves, piece.dims) if dim is not None]
    output = sum(leaf.numel() * leaf.element_size() for leaf in mapped) / _SIZE
    has_graph = any(leaf.requires_grad for leaf in mapped)
    graph = sum(stage.costs[index].each for index, _ in stage.alive.values()) if has_graph else 0
    return Rehearsed(stage.usage(without_kept=False), output, graph)


def _fake(leaf: Tensor, dim: int) -> Tensor:
    shape = (*leaf.shape[:dim], _SIZE, *leaf.shape[dim + 1 :])
    fake = torch.empty(shape, dtype=leaf.dtype, device=leaf.device)
    return fake.requires_grad_().clone() if leaf.requires_grad else fake
