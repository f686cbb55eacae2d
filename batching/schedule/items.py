"""The start and the end of a run that has items of `each`, or returns a module."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from batching.core import questions
from batching.core.internals import native
from batching.core.levels import Level, Refusal, Signal, Split, state
from batching.core.values import stacking
from batching.core.values.members import Members
from batching.core.values.outputs import Objects, Piece
from batching.core.values.selections import Items
from batching.core.values.unstacking import Inseparable, Unstacker
from batching.watch.differentiation.own_grads import own_grads_of


def stand_in(level: Level, leaves: Sequence[Any]) -> list[Any] | Signal:
    """The leaves with one value in place of each `Items`, or how they have to be split for that."""
    level.run.members = Members(level.number)
    cure = "Give more items the same form, or pass what differs as a tensor."
    try:
        return level.run.members.stand_in(leaves, None)
    except RecursionError:
        return Refusal(level, "the items of each are nested too deeply", cure)
    except stacking.Differ:
        split = Split(level, "the items of each differ in their types, shapes or settings", cure)
        labels = stacking.forms([x for x in leaves if type(x) is Items], False)
        split.labels = questions.labels_of(labels)
        return split


def separate(level: Level, piece: Piece) -> Refusal | None:
    """Give each example its own returned modules, and have the items changed once it is done."""
    run, own = level.run, own_grads_of(level)

    def is_outside(value: object) -> bool:
        if isinstance(value, Tensor):
            return native.storage_id(value) not in run.made
        held = [*value.parameters(), *value.buffers()] if isinstance(value, nn.Module) else []
        return bool(held) and all(not native.is_wrapped(x) and is_outside(x) for x in held)

    unstacker = Unstacker(level.number, level.size, is_outside, own.held_by if own else _no_grad)
    try:
        if run.members is not None:
            unstacker.met |= run.members.columns
            if not state.shapes_only:
                run.when_done += tuple(run.members.changes(unstacker, run.written))
        for n, leaf in enumerate(piece.leaves):
            if type(leaf) is Objects:
                piece.leaves[n] = Objects(unstacker.column(leaf[0]))
        unstacker.check_apart()
    except Inseparable as what:
        cause = f"an item or a returned module holds {what}, which no copy can stand for"
        return Refusal(level, cause, "Keep its state in tensors of its own.")
    return None


def _no_grad(tensor: Tensor) -> None:
    return None
