"""A map inside the function is a loop in the kernel."""

import math
from typing import Any

import torch

from batching.compiler.ir.graph import Unsupported
from batching.compiler.staging import aliases, series
from batching.compiler.staging.series import Series
from batching.compiler.staging.state import Gone, State
from batching.core import objects
from batching.core.annotations import Args, Kwargs
from batching.core.options import Options
from batching.core.values import inputs, outputs, trees
from batching.core.values.inputs import Batch
from batching.core.values.outputs import Piece
from batching.python import plain
from batching.python.syntax.program import At
from batching.python.values import TENSORS, kind_of

# The attributes that mark a mapped function, and `vmap`.
_PLAN, MAKES_MAPS = "__batching_plan__", "__batching_makes_maps__"
_REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}


class Map:
    # What the first example has returned.
    piece: Piece | None = None

    def __init__(self, options: Options, batch: Batch, example: Any, depth: int) -> None:
        self.options, self.batch, self.depth = options, batch, depth
        # What has keyed the draws outside this map.
        self.example = example


def each_example(inner: Map, func: Any, size: int) -> Any:
    """This is interpreted. The machine has models of the three that it calls."""
    results = []
    for n in range(size):
        args, kwargs = arguments(inner, n)
        results.append(flattened(inner, func(*args, **kwargs)))
    return collected(inner, results)


def arguments(inner: Map, n: int) -> Any:
    raise NotImplementedError


def flattened(inner: Map, result: Any) -> Any:
    raise NotImplementedError


def collected(inner: Map, results: Any) -> Any:
    raise NotImplementedError


def make(machine: State, at: At, vmap: Any, /, *args: Any, **options: Any) -> Any:
    """`vmap` itself only keeps its arguments."""
    rest, options = plain.settled(machine, (args[1:], options))
    return machine.heap.adopt([at(vmap, *args[:1], *rest, **options)])


def is_map(function: object) -> bool:
    return not isinstance(function, type) and _PLAN in (objects.attributes_of(function) or ())


def _read(machine: State, owner: Any, name: str) -> Any:
    value = getattr(owner, name)
    return next((new for old, new in machine.reader.attribute(owner, name) if old is value), value)


def call(machine: Any, at: At, mapped: Any, args: Args, kwargs: Kwargs) -> Any:
    real, options = (
        _read(machine, _read(machine, mapped, _PLAN), "options"),
        object.__new__(Options),
    )
    vars(options).update({name: _read(machine, real, name) for name in (*vars(real), "is_method")})
    if options.ragged != "error" or options.progress or options.owner != "vmap":
        raise Unsupported("an inner map is ragged, or shows its progress")
    if options.kwarg_dims is not None or options.is_method:
        raise Unsupported("an inner map is a method, or maps its keywords")

    def staged(value: Any) -> Any:
        aliases.forbid_outside_objects(machine, value)
        return trees.map_tensors(lambda tensor: machine.tensor(machine.array(tensor)), value)

    dims = options.in_dims if type(options.in_dims) is tuple else [options.in_dims] * len(args)
    given = [x if dim is None else staged(x) for x, dim in zip(args, dims)]
    try:
        batch = inputs.read(options, (*given, *args[len(given) :]), kwargs)
    except (ValueError, TypeError, IndexError) as error:
        machine.leave(str(error))
    if not batch.size or batch.irregular:
        raise Unsupported("an inner map has no examples, or irregular ones")
    inner = Map(options, batch, machine.streams.example, len(machine.inner_sizes))
    if options.randomness != "different":
        machine.streams.example = None
    machine.has_control_flow |= options.compile is True
    machine.inner_sizes.append(batch.size)
    count = math.inf if options.compile is True else math.prod(machine.inner_sizes)
    machine.budget.has_examples |= count >= machine.budget.needed
    machine.budget.has_branch |= machine.has_control_flow
    return machine.call(at, each_example, (inner, options.func, batch.size), {})


def _arguments(machine: State, at: At, inner: Map, n: Any) -> Any:
    batch = inner.batch
    found = [
        x if dim is None else machine.call_torch(at, torch.select, (x, dim, n), {})
        for x, dim in zip(batch.leaves, batch.dims)
    ]
    return machine.heap.adopt([batch.call(lambda *args, **kwargs: (args, kwargs), found)])


def read_result(machine: State, at: At, options: Options, result: Any) -> Piece:
    """As `outputs.read` gives it, with a staged tensor for each number."""
    aliases.forbid_outside_objects(machine, result)
    found, tree = trees.flatten(result)
    while Series in map(type, found):
        found = [series.as_list(machine, at, x) if type(x) is Series else x for x in found]
        found, tree = trees.flatten(trees.unflatten(tree, found))

    def staged(leaf: Any) -> Any:
        if type(leaf) in TENSORS:
            return machine.tensor(machine.array(leaf))
        return machine.call_torch(at, torch.tensor, (leaf,), {}) if kind_of(leaf) else leaf

    try:
        piece = outputs.read(options, trees.unflatten(tree, list(map(staged, found))))
    except (ValueError, TypeError, IndexError, OverflowError, RuntimeError) as error:
        machine.leave(str(error))
    for leaf, dim in zip(piece.leaves, piece.dims):
        if (dim is None) != (leaf is None or type(leaf) in (str, bytes)):
            raise Unsupported("out_dims is None for an output")
        if dim is not None:
            machine.array(leaf)
    return piece


def _flattened(machine: State, at: At, inner: Map, result: Any) -> tuple[Any, ...]:
    piece = read_result(machine, at, inner.options, result)
    first = inner.piece = inner.piece or piece
    if not is_alike(first, piece):
        raise Unsupported("the examples of an inner map return different structures")
    return tuple([x for x, dim in zip(piece.leaves, piece.dims) if dim is not None])


def is_alike(first: Piece, other: Piece) -> bool:
    def outline(piece: Piece) -> list[Any]:
        return [x if dim is None else dim for x, dim in zip(piece.leaves, piece.dims)]

    is_aligned = trees.align(first.tree, other.tree) == list(range(len(first.leaves)))
    return is_aligned and outline(first) == outline(other)


def _collected(machine: Any, at: At, inner: Map, results: Any) -> Any:
    piece, reduce, machine.streams.example = inner.piece, inner.options.reduce, inner.example
    assert piece is not None
    del machine.inner_sizes[inner.depth :]

    def run(function: Any, *args: Any, **kwargs: Any) -> Any:
        return machine.call_torch(at, function, args, kwargs)

    if type(results) is Series:
        count = series.length(machine, results)
        rows = [x._replace(shape=(count, *x.shape[1:])) for x in results._rows.columns]
        columns = [run(torch.clone, machine.tensor(x)) for x in rows]
    else:
        columns = [run(torch.stack, column) for column in zip(*results)]
    found = list(piece.leaves)
    for n, column in zip((n for n, dim in enumerate(piece.dims) if dim is not None), columns):
        if reduce is not None and not column.is_floating_point():
            raise Unsupported("an inner map reduces something other than floats")
        found[n] = (
            run(torch.movedim, column, 0, piece.dims[n])
            if reduce is None
            else run(_REDUCTIONS[reduce], column, 0)
        )
    return machine.heap.adopt([trees.unflatten(piece.tree, found)])


def whole_call(func: Any, args: Args, kwargs: Kwargs, options: Options) -> None:
    """This is interpreted too."""
    finish(options, func(*args, **kwargs))


def finish(options: Options, result: Any) -> None:
    raise NotImplementedError


def _finish(machine: Any, at: At, options: Options, result: Any) -> None:
    machine.ends.append((read_result(machine, at, options, result), machine.world))
    raise Gone


MODELS = {finish: _finish, arguments: _arguments, flattened: _flattened, collected: _collected}
