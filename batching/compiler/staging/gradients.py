"""Derivatives that the function itself takes, and writes that autograd does not see."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from batching.compiler.arrays import Array, Emitter, Index, Storage
from batching.compiler.ir.graph import Block, Buffer, Cut, Derivative, Exit, Space, Unsupported
from batching.compiler.ir.values import INT, Value, derive, lift
from batching.compiler.staging import aliases
from batching.compiler.staging.state import Staged, State
from batching.core.values import trees
from batching.python.syntax.program import At
from batching.python.values import TENSORS


def cut_of(e: Emitter, storage: Storage) -> Cut | None:
    if storage.buffer is not None or not storage.size:
        return storage.cut
    first = e.values(storage)[0]
    return first.detail if first.op == "mark" and storage.is_leaf else None


def mark_again(e: Emitter, storage: Storage, earlier: Sequence[Cut | None]) -> Cut:
    """Make what a small storage now holds the start of derivatives."""
    e.effect("open", detail=(cut := Cut([x for x in earlier if x is not None])))
    for n, value in enumerate(e.values(storage)):
        e.write_at(storage, n, e.effect("mark", lift(n, INT), value, type=value.type, detail=cut))
    return cut


def marked_copy(e: Emitter, array: Array, keeps_history: bool = True) -> Array:
    out = e.new(array.shape, array.dtype, array.strides)
    e.effect(
        "open", detail=(cut := Cut([x for x in [cut_of(e, array.storage)] if x and keeps_history]))
    )

    def element(index: Index) -> Value:
        value = e.read(array._replace(is_detached=array.is_detached or not keeps_history), index)
        return e.effect("mark", lift(out.position(index), INT), value, type=value.type, detail=cut)

    e.fill(out, element)
    out.storage.is_tracked = out.storage.is_leaf = True
    out.storage.cut, out.storage.is_open = cut, False
    e.ledger.has_cuts = True
    return out


@contextlib.contextmanager
def writing(machine: State, target: Array, brings_gradient: bool) -> Iterator[None]:
    e, storage = machine.emitter, target.storage
    is_seen = torch.is_grad_enabled() and not target.is_detached
    if (is_seen and storage.is_leaf) or (brings_gradient and not is_seen):
        raise Unsupported("a leaf or a detached tensor is changed in place while autograd records")
    if brings_gradient:
        machine.ledger.track(storage)
    if is_seen or not storage.is_tracked:
        yield
        return
    if storage.buffer is not None:
        raise Unsupported("a large tensor that requires a gradient is changed without one")
    before, cut = e.values(storage), cut_of(e, storage)
    yield
    # To autograd it is still what it was.
    pairs = zip(before, e.values(storage))
    e.contents[storage] = [old if new is old else derive(new, (old, 1.0)) for old, new in pairs]
    if storage.is_leaf:
        mark_again(e, storage, [cut])


def require_grad(machine: State, tensor: Tensor, requires_grad: bool = True) -> Tensor:
    array = machine.array(tensor)
    if not requires_grad and not array.is_tracked:
        return tensor
    if not requires_grad or not array.type.is_float:
        raise Unsupported("requires_grad is taken from a tensor, or given to one of ints")
    if array.storage.is_leaf and not array.is_detached:
        return tensor
    if type(tensor) is not Staged and id(tensor) not in machine.mapped:
        if not tensor.requires_grad:
            raise Unsupported("the function makes a tensor from outside require a gradient")
        return tensor
    new = marked_copy(machine.emitter, array, array.is_tracked)
    top = machine.stack[-1]
    live = aliases.live_tensors(
        machine, (top.group.registers[n] for n in top.program.live_after(top.group.position))
    )
    is_shared = any(x is not tensor and machine.array(x).storage is array.storage for x in live)
    aliases.stand_in(machine, new.storage, array.storage, None, is_shared)
    machine.world.rebound[id(tensor)] = tensor, new
    return tensor


def _source(machine: State, array: Array) -> Cut | Buffer:
    """What stands for a tensor in a derivative."""
    given = [buffer for _, own, buffer in machine.inputs.values() if own == array]
    if given and array.is_tracked:
        for tensor, own, _ in machine.inputs.values():
            is_computed = id(tensor) in machine.mapped or not tensor.is_leaf
            if own.is_tracked and is_computed and own != array:
                raise Unsupported("a derivative may go through what was computed before the call")
        return given[0]
    is_whole = not array.is_detached and array.size == array.storage.size
    if (cut := cut_of(machine.emitter, array.storage)) is None or not is_whole:
        raise Unsupported("a derivative is taken by a tensor that the function has computed")
    return cut


def _gradients(
    machine: State,
    seeds: Sequence[tuple[Array, Array | None]],
    sources: Sequence[Array],
    is_tracked: bool,
) -> list[Tensor]:
    e, buffers = machine.emitter, dict[Any, Buffer]()
    keys = [_source(machine, array) for array in sources]
    for key, array in zip(keys, sources):
        buffers.setdefault(key, Buffer(Space.SCRATCH, array.type, array.size))
    derivative = Derivative(buffers)
    for output, weights in seeds:

        def seed(index: Index, output: Array = output, weights: Array | None = weights) -> None:
            weight = (
                lift(1, output.type) if weights is None else e.read(weights, index).to(output.type)
            )
            e.effect("seed", e.read(output, index), weight, detail=derivative)

        e.each(output.shape, seed)
    e.ledger.has_cuts = True
    e.block.note = str(machine.place or "")
    e.block.exit = Exit("differentiate", (), (after := Block(),), derivative)
    e.block, results = after, list[Tensor]()
    for key, array in zip(keys, sources):
        found = e.over(buffers[key], array.shape, array.dtype, array.strides)
        found.storage.is_tracked = True
        out = e.new(array.shape, array.dtype, array.strides)
        e.copy(out, found._replace(is_detached=not is_tracked))
        out.storage.is_tracked = is_tracked
        results.append(machine.tensor(out))
    return results


def autograd_grad(
    machine: State,
    at: At,
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: Any = None,
    create_graph: Any = False,
    only_inputs: Any = True,
    allow_unused: Any = None,
    is_grads_batched: Any = False,
    materialize_grads: Any = False,
) -> tuple[Tensor, ...]:
    if (allow_unused and not materialize_grads) or is_grads_batched:
        raise Unsupported("autograd.grad is given allow_unused or is_grads_batched")
    outputs, inputs = ([x] if type(x) in TENSORS else x for x in (outputs, inputs))
    weights = (
        [grad_outputs] if type(grad_outputs) in TENSORS else grad_outputs or [None] * len(outputs)
    )
    if not all(type(x) in (list, tuple) for x in (outputs, inputs, weights)):
        raise Unsupported("autograd.grad is given something other than tensors")
    seeds = [
        (machine.array(x), y if y is None else machine.array(y)) for x, y in zip(outputs, weights)
    ]
    for output, weight in seeds:
        fits = output.size == 1 if weight is None else weight.shape == output.shape
        if not (fits and output.is_tracked and len(outputs) == len(weights)):
            machine.leave("autograd.grad raises an error")
    return tuple(_gradients(machine, seeds, list(map(machine.array, inputs)), bool(create_graph)))


def functional_grad(func: Any, argnums: Any, has_aux: Any, args: Any, kwargs: Any) -> Any:
    """This and the next are interpreted in place of those of `torch.func`."""
    gradients, value = functional_grad_and_value(func, argnums, has_aux, args, kwargs)
    return (gradients, value[1]) if has_aux else gradients


def functional_grad_and_value(func: Any, argnums: Any, has_aux: Any, args: Any, kwargs: Any) -> Any:
    args, sources = open_transform(argnums, args)
    with torch.enable_grad():
        result = func(*args, **kwargs)
    return close_transform(result, has_aux, sources)


def open_transform(*args: Any) -> Any:
    raise NotImplementedError


def close_transform(*args: Any) -> Any:
    raise NotImplementedError


def _map(machine: State, function: Any, value: Any) -> Any:
    found, tree = trees.flatten(value)
    return machine.heap.adopt([trees.unflatten(tree, function(found))])


def _open(machine: State, at: At, argnums: Any, args: tuple[Any, ...]) -> Any:
    def copies(found: list[Any]) -> list[Tensor]:
        if not all(type(x) in TENSORS and x.is_floating_point() for x in found):
            machine.leave("torch.func.grad is given something other than tensors of floats")
        aliases.forbid_outside_objects(machine, args)
        arrays = list(map(machine.array, found))
        marked = [marked_copy(machine.emitter, x, torch.is_grad_enabled()) for x in arrays]
        for new, old in zip(marked, arrays):
            assert new.storage.cut is not None
            new.storage.cut.earlier.clear()
            aliases.stand_in(machine, new.storage, old.storage, None, True)
        return list(map(machine.tensor, marked))

    numbers, given = (argnums,) if type(argnums) is int else argnums, list(args)
    if type(numbers) is not tuple or not all(
        type(n) is int and -len(args) <= n < len(args) for n in numbers
    ):
        machine.leave("torch.func.grad is given argnums that it does not take")
    if not 0 < len({n % len(args) for n in numbers}) == len(numbers):
        machine.leave("torch.func.grad is given argnums that it does not take")
    for n in numbers:
        given[n] = _map(machine, copies, args[n])
    sources = given[argnums] if type(argnums) is int else tuple([given[n] for n in numbers])
    return tuple(given), _map(machine, list, sources)


def _close(machine: State, at: At, result: Any, has_aux: bool, sources: Any) -> Any:
    output: Any = result
    if has_aux:
        output = result[0] if type(result) is tuple and len(result) == 2 else None
    if type(output) not in TENSORS or machine.array(output).shape or not output.is_floating_point():
        machine.leave("the function of torch.func.grad returns no scalar tensor")
    is_tracked, seeds = torch.is_grad_enabled(), [(machine.array(output), None)]

    def gradients(found: list[Tensor]) -> list[Tensor]:
        return _gradients(machine, seeds, list(map(machine.array, found)), is_tracked)

    def unwrapped(found: list[Any]) -> list[Tensor]:
        if not all(type(x) in TENSORS for x in found):
            machine.leave("the aux of torch.func.grad is not made of tensors")
        arrays = list(map(machine.array, found))
        return [
            machine.tensor(x._replace(is_detached=x.is_detached or not is_tracked)) for x in arrays
        ]

    return _map(machine, gradients, sources), _map(machine, unwrapped, result)


MODELS = {torch.autograd.grad: autograd_grad, open_transform: _open, close_transform: _close}
