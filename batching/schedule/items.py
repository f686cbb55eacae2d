"""The start and the end of a run that has items of `each`, or returns a module."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, cast

from torch import Tensor

from batching.core import questions
from batching.core.internals import native
from batching.core.levels import Level, Refusal, Retry, Signal, Split, state
from batching.core.needs import Need
from batching.core.outside.records import Inseparable
from batching.core.outside.snapshot import Snapshot
from batching.core.outside.transaction import Transaction
from batching.core.outside.verdicts import Verdict
from batching.core.values import stacking
from batching.core.values.members import Members, share_changes
from batching.core.values.outputs import Objects, Piece
from batching.core.values.selections import Items, Selection, as_list
from batching.core.values.unstacking import Unstacker
from batching.schedule.plan import Plan
from batching.watch.differentiation.own_grads import own_grads_of

_CURE = "Give more items the same form, or pass what differs as a tensor."
REACHED = (
    "the function also gets at the items of each by another way than its argument",
    "Use only the argument.",
)


def stand_in(plan: Plan, level: Level, leaves: Sequence[Any]) -> list[Any] | Signal:
    """The leaves with one value in place of each `Items`, or what has to happen first."""
    run, interpreter = level.run, cast(Any, plan.rejoin)
    members = run.members = Members(level.number)
    maps_numbers = interpreter is not None and Need.EQUAL_NUMBERS not in run.needs
    try:
        leaves = members.stand_in(leaves, interpreter.new_number if maps_numbers else None)
    except RecursionError:
        return Refusal(level, "the items of each are nested too deeply", _CURE)
    except stacking.Differ as differ:
        if differ.kind is None:
            split = Split(
                level, "the items of each differ in their types, shapes or settings", _CURE
            )
        else:
            name = f"{differ.kind.__module__}.{differ.kind.__qualname__}"
            cure = "Convert it to a tensor or a Python number."
            split = Split(level, f"the items of each differ in a {name}", cure)
        columns = [x for x in leaves if type(x) is Items]
        split.labels = questions.labels_of(stacking.forms(columns, maps_numbers))
        return split
    if (transaction := run.transaction) is not None:
        if (reach := members.shared + members.code) and not transaction.include(reach):
            return Refusal(level, "the items of each share an iterator", "Pass a list.")
        members.are_reachable = not transaction.snapshot.found.keys().isdisjoint(
            map(id, members.originals())
        )
        snapshot = transaction.snapshot
        if members.are_reachable and (interpreter is None or _are_keys(members, snapshot)):
            return Refusal(level, *REACHED)
    if members.numbers or members.are_reachable:
        plan.start_rejoining()
    return leaves


def _are_keys(members: Members, snapshot: Snapshot) -> bool:
    """What stands for the items would not be found in that dict or set."""
    others = (state.keys for _, state in snapshot.others)
    keys = {x if type(x) is int else id(x) for x in chain(*snapshot.dicts, *others)}
    return not keys.isdisjoint(map(id, members.originals()))


def separate(plan: Plan, level: Level, piece: Piece) -> Signal | None:
    """Give each example its own returned modules, and have the items changed once it is done."""
    run, own, transaction = level.run, own_grads_of(level), level.run.transaction
    known = (transaction.snapshot if transaction else Snapshot([level.options.func])).found

    def is_outside(value: object) -> bool:
        if isinstance(value, Tensor):
            return id(value) in known or native.storage_id(value) not in run.made
        return id(value) in known

    def numbers_of(value: object) -> list[Any] | None:
        return None if plan.rejoin is None else cast(Any, plan.rejoin).numbers_of(value, level.size)

    grad_of = own.held_by if own else lambda tensor: None
    unstacker = Unstacker(level.number, level.size, is_outside, grad_of, numbers_of)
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
    outputs = [x for x in piece.leaves if isinstance(x, Tensor)]
    if unstacker.leaves and (signal := _check_graph(level, unstacker, outputs)) is not None:
        return signal
    if run.members is None or transaction is None:
        return None
    if run.members.has_joins:
        run.members.mind_unused(outputs, level.size, run.first_node)
    return _check_order(level, run.members)


def _check_graph(level: Level, unstacker: Unstacker, outputs: list[Tensor]) -> Signal | None:
    """The caller gets copies of the new parameters, which are in the history of no output."""
    cause = "the function returns new parameters, and a tensor that has a graph back to them"
    # Without a grad level, autograd records nothing for a parameter that is mapped.
    is_recorded = all(native.plain(x).requires_grad for x in unstacker.leaves)
    is_known = is_recorded or Need.GRAD_LEVEL in level.run.needs
    if not is_known and any(x.is_floating_point() or x.is_complex() for x in outputs):
        retry = Retry(level, cause, "Detach it.")
        retry.need = Need.GRAD_LEVEL
        return retry
    return Refusal(level, cause, "Detach it.") if unstacker.is_cut_off(outputs) else None


def include_looped(transaction: Transaction, chunk: Selection, rows: list[Tensor | None]) -> bool:
    """Watch the items of plain calls that come out of turn. False if those may not run."""
    columns = [x for x in chunk.leaves if type(x) is Items]
    if not columns:
        return True
    if any(members.changed for members in transaction.members):
        return False
    places = [n for x in rows for n in (range(chunk.size) if x is None else as_list(x))]
    return transaction.include([column[n] for column in columns for n in places])


def _check_order(level: Level, members: Members) -> Refusal | None:
    """The items are changed at the end, which must not show to any other example."""
    transaction = level.run.transaction
    transaction.members.append(members)
    tensors = [x for x in members.changed if isinstance(x, Tensor)]
    is_reached = members.are_reachable and bool(members.changed)
    arguments = {native.storage_id(x) for x in transaction.mapped if isinstance(x, Tensor)}
    if arguments and (
        written := arguments & {*level.run.written, *map(native.storage_id, tensors)}
    ):
        is_reached |= not written.isdisjoint(map(native.storage_id, members.tensors()))
    if is_reached or any(map(transaction.is_shared, tensors)):
        cause, cure = REACHED
    elif share_changes(transaction.members):
        cause, cure = "the function changes what several items of each share", "Copy it for each."
    else:
        return None
    transaction.verdict = Verdict(cause, cure, may_settle=False)
    return Refusal(level, cause, cure)
