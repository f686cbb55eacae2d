"""An empty batch. The loop would never call the function, yet the result needs its shapes."""

from collections.abc import Callable

import torch
from torch import Tensor

from batching.core.errors import add_note
from batching.core.internals import modes, native
from batching.core.levels import OutsideWrite
from batching.core.outside.transaction import Transaction
from batching.core.values.inputs import Batch
from batching.core.values.outputs import Objects, Piece
from batching.core.values.selections import Selection
from batching.schedule import loop, trial
from batching.schedule.plan import Plan
from batching.schedule.runner import Done
from batching.watch import writes


def run(plan: Plan, batch: Batch) -> Piece:
    transaction = Transaction(
        [plan.options.func, batch.kwargs], batch.leaves, batch.dims, frozenset()
    )

    def before_write(target: Tensor | None) -> None:
        if target is not None and transaction.is_shared(target):
            transaction.journal.note(target, True)

    try:
        return modes.call_under(writes.Guard(transaction, before_write), _shapes, plan, batch)
    finally:
        transaction.undo()


def _shapes(plan: Plan, batch: Batch) -> Piece:
    """Run on no examples if that works, else on a made-up one, else on fake tensors."""
    plan = trial.lenient(plan)
    attempts: list[Callable[[], Piece | None]] = [
        lambda: None if batch.irregular else _attempt(plan, batch, batch),
        lambda: _made_up(plan, batch, torch.ones),
        lambda: _made_up(plan, batch, torch.zeros),
        lambda: _fake(plan, batch),
    ]
    errors = []
    for attempt in attempts:
        try:
            piece = attempt()
        except Exception as error:
            errors.append(error)
            continue
        if piece is not None:
            return piece
    note = (
        f"{plan.options.name}: the batch is empty, and the function ran neither on no examples nor "
        f"on a made-up one, so the shapes of its outputs are unknown. Check for an empty batch "
        f"before the call."
    )
    if not errors:
        raise ValueError(note)
    add_note(errors[0], note)
    raise errors[0]


def _attempt(plan: Plan, batch: Batch, selection: Selection) -> Piece | None:
    outcome = trial.run(plan, batch, selection)
    if isinstance(outcome, Done):
        return outcome.piece
    is_endless = outcome.level.run.questions > trial.MOST_QUESTIONS
    if selection.size == 0 or is_endless or isinstance(outcome, OutsideWrite):
        return None
    with torch.random.fork_rng(devices=[]):
        return next(loop.Loop(plan.options, batch, selection, None).run(None, {}, []))[0]


def _made_up(plan: Plan, batch: Batch, fill: Callable[..., Tensor]) -> Piece | None:
    leaves = []
    for leaf, dim in zip(batch.leaves, batch.dims):
        if isinstance(leaf, tuple) and dim is not None:
            return None
        if dim is not None:
            shape = (*leaf.shape[:dim], 1, *leaf.shape[dim + 1 :])
            leaf = torch.cat([leaf, fill(shape, dtype=leaf.dtype, device=leaf.device)], dim)
        leaves.append(leaf)
    piece = _attempt(plan, batch, Selection(leaves, batch.dims, 1))
    if piece is not None:
        for n, dim in enumerate(piece.dims):
            if type(leaf := piece.leaves[n]) is Objects:
                leaf.clear()
            elif dim is not None:
                piece.leaves[n] = (leaf.narrow_copy if leaf.is_sparse else leaf.narrow)(dim, 0, 0)
    return piece


def _fake(plan: Plan, batch: Batch) -> Piece | None:
    from batching.core.internals.fakes import Fakes, quietly

    with quietly(), Fakes(torch.device("meta"), allow_non_fake_inputs=True):
        piece = _made_up(plan, batch, torch.zeros)
    if piece is None or any(
        dim is None and isinstance(leaf, Tensor) for leaf, dim in zip(piece.leaves, piece.dims)
    ):
        return None
    mapped = [x for x, dim in zip(batch.leaves, batch.dims) if dim is not None]
    sources = [x for x in mapped if native.needs_grad(x)]
    for n, (leaf, dim) in enumerate(zip(piece.leaves, piece.dims)):
        if dim is not None:
            real = torch.empty(leaf.shape, dtype=leaf.dtype, device=leaf.device)
            for source in sources if native.needs_grad(leaf) else ():
                real = real + source.sum().real.to(real)
            piece.leaves[n] = real
    return piece
