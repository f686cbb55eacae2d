"""`with` blocks. A manager may set the state of the thread, so no other group runs inside one."""

import contextlib
from typing import TYPE_CHECKING, Any

from batching.rejoin.interpreter import natives
from batching.rejoin.interpreter.context import World
from batching.rejoin.interpreter.meetings import Group
from batching.rejoin.syntax.program import ERROR, At, Instruction, Program

if TYPE_CHECKING:
    from batching.rejoin.interpreter.machine import Machine

_NO_ERROR = None, None, None


def enter(machine: "Machine", at: At, manager: Any) -> tuple[object, object]:
    kind = type(manager)
    if not (hasattr(kind, "__enter__") and hasattr(kind, "__exit__")):
        with manager:  # raises Python's own error
            pass

    def undo() -> None:
        _abandon(manager, machine.level.run.signal)

    return manager, natives.call(machine, at, kind.__enter__, (manager,), {}, undo=undo)


def _abandon(manager: Any, signal: BaseException | None) -> None:
    """The run is over, so what the manager makes of that does not matter."""
    with contextlib.suppress(Exception):
        type(manager).__exit__(manager, type(signal), signal, None)


def run(
    machine: "Machine",
    program: Program,
    group: Group,
    instruction: Instruction,
    manager: Any,
    entered: object,
) -> list[Group]:
    """Run the block to its end for all the group's examples, and leave it once for them all."""
    failed, entry = instruction.targets[0].position, machine.world
    group.registers[instruction.writes], group.registers[instruction.reads[0]] = entered, manager
    group.position, group.world = group.position + 1, entry
    try:
        machine.managers.append(manager)
        groups = machine.run(program, group, failed)
    except BaseException as signal:
        _abandon(manager, signal)
        raise
    finally:
        machine.managers.pop()
    errors = [x.registers[ERROR] if x.position == failed else None for x in groups]
    if _is_stateless(manager):
        shared = False
    else:
        shared = len(groups) > 1
        if shared and not type(manager).__module__.startswith("torch."):
            _unite(machine, instruction, manager, groups, errors, entry)
            return groups
        if shared:  # those of PyTorch restore the thread's state, whatever has happened
            type(manager).__exit__(manager, *_NO_ERROR)
            return groups
    for each, error in zip(groups, errors):
        machine.switch(each.world)
        details = _NO_ERROR if error is None else (type(error), error, error.__traceback__)
        try:
            is_over = _leave(machine, instruction, manager, details)
        except Exception as other:
            each.registers[ERROR], each.position = other, failed
        else:
            if error is not None and is_over:
                each.registers[ERROR], each.position = None, failed + 1
    return groups


def _is_stateless(manager: object) -> bool:
    return type(manager) in (contextlib.suppress, contextlib.nullcontext)


def _leave(machine: "Machine", instruction: Instruction, manager: Any, details: Any) -> object:
    return natives.call(machine, instruction.at, type(manager).__exit__, (manager, *details), {})


def _unite(
    machine: "Machine",
    instruction: Instruction,
    manager: object,
    groups: list[Group],
    errors: list[Any],
    entry: World,
) -> None:
    """Leave the block for several groups, if the manager could not tell them apart."""
    heap, worlds = machine.heap, [group.world for group in groups]
    machine.switch(worlds[0])
    differing = heap.differing([x.version for x in worlds], [x.rows for x in worlds])
    seen = {id(value) for value in heap.reachable([manager])}
    is_alike = not any(errors) and seen.isdisjoint(each.key for each in differing)
    before = dict(heap.version)
    _leave(machine, instruction, manager, _NO_ERROR)
    if not is_alike:
        cause = "the examples leave a `with` block in different states"
        instruction.at(machine.give_up, cause, "Move the branch out of the block.")
    machine.save()
    changed = {each: x for each, x in heap.version.items() if x is not before.get(each)}
    for world in worlds[1:]:
        world.version.update(changed)
