"""Stages a whole call, starting over until nothing more is learned."""

import contextlib
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batching.compiler.arrays import Again, Array, Emitter, Storage, buffer_for, dense_strides
from batching.compiler.ir import passes, simplify
from batching.compiler.ir.activity import Dependence
from batching.compiler.ir.graph import Buffer, Exit, Graph, Space, Unsupported
from batching.compiler.ir.values import INT, Value, constant
from batching.compiler.reads import Reads, itself
from batching.compiler.staging import aliases, nested, series
from batching.compiler.staging.budget import Budget, Spent
from batching.compiler.staging.machine import Staging
from batching.compiler.staging.state import NO_NEED, Declined, Gone, Lessons
from batching.core import settings
from batching.core.options import Options
from batching.core.values.outputs import Piece

_MOST_STARTS = 40
_MOST_ENDINGS = 48


class Given(NamedTuple):
    """A tensor from outside: its number among the values that are read, and how it has to lie."""

    number: int
    buffer: Buffer
    strides: tuple[int, ...]
    is_tracked: bool


class Output(NamedTuple):
    buffer: Buffer
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_tracked: bool
    # The places of the inputs from which autograd would have a way to it.
    origins: frozenset[int] = frozenset()


class Ending(NamedTuple):
    """One form of result. Its outputs are the piece's tensors, and then the written inputs."""

    piece: Piece
    outputs: list[Output]


class Function(NamedTuple):
    graph: Graph
    inputs: list[Given]
    # The places among the inputs of those that the function writes into.
    written: list[int]
    # Ending n has the number n + 1 in the graph.
    endings: list[Ending]
    constants: dict[Buffer, Tensor]
    floats: Buffer
    ints: Buffer
    seeds: Buffer
    # For each seed, the number of its generator among the values that are read, or None.
    generators: list[int | None]
    # Whether it has branches or long loops, and the size of its largest operator.
    has_branch: bool
    has_loop: bool
    largest: int
    # The places of the inputs that need a gradient, but that an example may not come to use. If
    # there are any, each ending's last output says which it has used.
    optional: list[int]


class Attempt(NamedTuple):
    reads: Reads
    # For each value that is read, a name that another attempt gives to the same one.
    paths: list[Hashable]
    outcome: Function | Declined


def stage(
    options: Options,
    call: Any,
    mapped: dict[int, tuple[int, Tensor]],
    budget: Budget,
    example: Value | None,
    moving: set[Hashable],
) -> Attempt:
    lessons, before = Lessons(moving), settings.current()
    outcome: Function | Declined = Declined("the function is too intricate")
    for _ in range(_MOST_STARTS):
        machine = Staging(call, mapped, lessons, budget, example)
        try:
            with torch.inference_mode(False), torch.set_grad_enabled(before[0]):
                outcome = _stage_once(machine, options, call)
            break
        except Again:
            continue
        except Spent:
            cause = "staging it would take too long"
            outcome = Declined(cause, "", None) if budget.is_promising else NO_NEED
            break
        except Declined as declined:
            outcome = declined
        except (Unsupported, RecursionError) as error:
            outcome = Declined(str(error), "", machine.place)
        outcome.__traceback__ = outcome.__context__ = None
        if not _learn_from_failure(machine, lessons):
            break
    return Attempt(machine.reader.reads, machine.reader.paths, outcome)


def _learn_from_failure(machine: Staging, lessons: Lessons) -> bool:
    """The cause may lie on a path that a float from outside rules out, or in a Series."""
    if not lessons.pinned >= machine.deciding:
        lessons.pinned |= machine.deciding
        return True
    if machine.rows and not lessons.has_unrolled_lists:
        lessons.lists.update({rows.site: series.UNROLLED for rows in machine.rows})
        lessons.has_unrolled_lists = True
        return True
    return False


def _stage_once(machine: Staging, options: Options, call: Any) -> Function:
    func, args, kwargs = machine.reader.take(0, itself, None)
    with contextlib.suppress(Gone):
        machine.outcomes(nested.whole_call, (func, args, kwargs, options), {})
    machine.budget.spend(0)
    if machine.budget.has_skipped:
        raise Spent
    if not machine.ends:
        failure = machine.failure or Declined("it raises an error")
        failure.is_failure = True
        raise failure
    inputs = list(machine.inputs.values())
    written = [n for n, (_, array, _) in enumerate(inputs) if not array.storage.is_outside]
    endings: list[Ending] = []
    uses, places = machine.ledger.uses, {x[1].storage: n for n, x in enumerate(inputs)}
    is_tracked = any(
        machine.array(x, world).is_tracked
        for piece, world in machine.ends
        for x, dim in zip(piece.leaves, piece.dims)
        if dim is not None
    )
    optional = [places[x] for x in machine.ledger.optional] if is_tracked else []
    for piece, world in machine.ends:
        machine.switch(world)
        arrays = [machine.array(x) for x, dim in zip(piece.leaves, piece.dims) if dim is not None]
        arrays += [inputs[n][1] for n in written]
        if optional:
            arrays.append(world.emitter.over(uses, [uses.size], torch.bool, [1]))
        _end(world.emitter, piece, arrays, endings, places)
    _check_copies(machine)
    if machine.streams.generators:
        machine.start.store(machine.streams.count, 0, constant(0, INT))
    machine.start.clear(uses)
    machine.start.jump(machine.first)
    graph = machine.graph
    simplify.replace(graph, {rows.capacity: rows.close() for rows in machine.rows})
    has_branch = machine.has_control_flow or _parts(graph, machine.conditions)
    passes.run(graph, passes.EARLY)
    numbers, tables = machine.reader.numbers, machine.reader.tables
    given = [
        Given(numbers[id(tensor)], buffer, array.strides, tensor.requires_grad)
        for tensor, array, buffer in inputs
    ]
    if machine.ledger.has_cuts:
        _untrack(graph, [buffer for tensor, _, buffer in inputs if tensor.requires_grad], endings)
    return Function(
        graph,
        given,
        written,
        endings,
        constants=machine.ledger.constants,
        floats=tables[float],
        ints=tables[int],
        seeds=machine.streams.seeds,
        generators=list(machine.streams.generators),
        has_branch=has_branch,
        has_loop=machine.has_loop,
        largest=machine.mode.largest,
        optional=optional,
    )


def _end(
    e: Emitter, piece: Piece, arrays: list[Array], endings: list[Ending], places: dict[Storage, int]
) -> None:
    """Write the results, and finish."""
    form = [(x.shape, x.dtype) for x in arrays]
    alike = (
        x
        for x in endings
        if nested.is_alike(x.piece, piece) and [y[1:3] for y in x.outputs] == form
    )
    if (ending := next(alike, None)) is None:
        if len(endings) == _MOST_ENDINGS:
            raise Unsupported("the results have too many shapes")
        outputs = [
            Output(buffer_for(Space.RESULT, x.dtype, x.size), x.shape, x.dtype, False)
            for x in arrays
        ]
        kept = [x if dim is None else None for x, dim in zip(piece.leaves, piece.dims)]
        endings.append(ending := Ending(Piece(kept, piece.dims, piece.tree), outputs))
    for n, (array, output) in enumerate(zip(arrays, ending.outputs)):
        if array.is_tracked:
            origins = {places[x] for x in _ancestors(array.storage) if x in places}
            ending.outputs[n] = output._replace(is_tracked=True, origins=output.origins | origins)
        target = Storage(e.ledger, array.dtype, array.size)
        target.buffer = output.buffer
        e.copy(Array(target, array.shape, dense_strides(array.shape)), array)
    e.block.exit = Exit("finish", detail=1 + next(n for n, x in enumerate(endings) if x is ending))


def _ancestors(storage: Storage) -> set[Storage]:
    found, stack = set(), [storage]
    while stack:
        if (storage := stack.pop()) not in found and storage.is_tracked:
            found.add(storage)
            stack += [*storage.parents, *storage.sources]
    return found


def _check_copies(machine: Staging) -> None:
    if not (causes := aliases.conflicts(machine.ledger.storages)):
        return
    lessons, is_new = machine.lessons, False
    for kind, where in filter(None, causes):
        if kind == "list":
            lessons.lists[where], is_new = series.UNROLLED, True
        elif kind == "procedure":
            lessons.procedures[where], is_new = False, True
        elif where not in lessons.tensors_apart:
            lessons.tensors_apart.add(where)
            is_new = True
    raise (
        Again
        if is_new
        else Unsupported("a tensor is changed in place that has two names on some paths only")
    )


def _parts(graph: Graph, conditions: set[Value]) -> bool:
    """Whether examples may part, other than to leave."""
    simplify.drop_branches(graph)
    return any(x.exit.kind == "branch" and x.exit.args[0] in conditions for x in graph.blocks())


def _untrack(graph: Graph, sources: list[Buffer], endings: list[Ending]) -> None:
    """A gradient with respect to the function's own leaves is of no use to its caller."""
    reached = Dependence(graph.blocks()).downstream(sources)
    for ending in endings:
        ending.outputs[:] = [
            x._replace(is_tracked=x.is_tracked and x.buffer in reached) for x in ending.outputs
        ]
