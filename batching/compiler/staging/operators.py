"""The dispatch mode that stages each operator."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batching.compiler import schemas
from batching.compiler.arrays import Array, buffer_for
from batching.compiler.ir.graph import Space, Unsupported
from batching.compiler.ir.values import DOUBLE, INT, TRUE, lift
from batching.compiler.lowerings import LOWERINGS, indexing, movement
from batching.compiler.lowerings.draws import DRAWS
from batching.compiler.lowerings.kinds import Composite, Lowering, names
from batching.compiler.staging import budget, gradients
from batching.compiler.staging.state import Staged, State, is_laid_out, learn
from batching.compiler.staging.streams import Streams
from batching.compiler.staging.trials import Trials, arrays_in, map_arrays
from batching.core.internals import dispatcher, hollow
from batching.core.internals.dispatcher import DispatchMode, Op
from batching.core.internals.modes import substitute

aten = torch.ops.aten

# The arguments of an operator by their names, with tensors or with arrays.
Given = dict[str, Any]

_PRODUCTS = names("mm bmm mv addmm addmv baddbmm")
# They read few elements of one argument, however large it is.
_PICKS = names("index index_select gather embedding take searchsorted bucketize")
_PUTS = names("index _unsafe_index index_put index_put_ _index_put_impl_")
_NO_VIEWS = names(
    "as_strided_ view_as_complex view_as_real _neg_view _conj set_ resize_ resize_as_"
)
# Their decompositions have other derivatives than they have, at some points.
_OTHER_SLOPES = names("special_entr adaptive_max_pool2d adaptive_max_pool3d native_group_norm")
_INDICES = names("index indices target offsets")
_MOST_PAIRS = 256


def _detached(array: Array) -> Array:
    return array._replace(is_detached=True)


def _is_hidden(array: Array) -> bool:
    """Whether autograd would not see a view of it."""
    return array.is_detached or not torch.is_grad_enabled()


class Operators(DispatchMode):
    def __init__(self, machine: State, streams: Streams) -> None:
        super().__init__()
        self.machine, self.streams, self.trial = machine, streams, Trials()
        # How many operators it has seen, and the work of the largest.
        self.calls = self.largest = 0
        self.decomposing: list[Op] = []

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        self.calls += 1
        self.machine.budget.spend(budget.OPERATOR)
        machine, kwargs, name = self.machine, kwargs or {}, dispatcher.base_name(op)
        if (plain := hollow.in_aten_terms(op)) is not None:
            return self.within(plain, *args, **kwargs)
        if schemas.is_composite(op):  # it comes whole from inside another operator
            return self.within(dispatcher.call_kernel, op, dispatcher.COMPOSITE, *args, **kwargs)
        if op.namespace != "aten" or name in _NO_VIEWS or op is aten.view.dtype:
            raise Unsupported(f"a kernel has no {op}")
        tensors = schemas.bind(op, args, kwargs)
        if tensors.get("device") is not None and torch.device(tensors["device"]).type != "cpu":
            raise Unsupported("a kernel runs on the CPU alone")
        given = substitute(self._array, tensors)
        first: Any = given.get("self")
        if name == "_local_scalar_dense":
            value = machine.emitter.read(first, (0,) * len(first.shape))
            return machine.settle(value.to(DOUBLE) if value.type.is_float else value)
        if name in ("lift_fresh", "detach", "alias"):
            return machine.tensor(first._replace(is_detached=name == "detach" or _is_hidden(first)))
        if name == "detach_" and not first.is_tracked:
            return args[0]
        if schemas.is_view(op) or torch.Tag.inplace_view in op.tags:
            return self._view(op, args[0], given)
        if name in _PUTS and indexing.has_masks(tensors["indices"]):
            return self.within(
                indexing.without_masks, name, tensors, functools.partial(schemas.call, op)
            )
        if name in DRAWS:
            return self._draw(op, name, tensors, given)
        if dispatcher.is_mutable(op):
            return self._change(op, name, tensors, given)
        return self._compute(op, name, tensors, given)

    def within(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return function(*args, **kwargs)

    def _array(self, tensor: Tensor) -> Array:
        """Those from outside have been replaced by now, so a real one has just been made."""
        machine = self.machine
        return machine.array(tensor) if type(tensor) is Staged else machine.emitter.constant(tensor)

    def _view(self, op: Op, tensor: Tensor, given: Given) -> Any:
        machine, (base, *others) = self.machine, arrays_in(given)
        if others or op is aten.detach_.default:
            raise Unsupported(f"a kernel has no {op}")

        def view(like: Tensor) -> Array:
            offset = base.offset + int(like.storage_offset()) if like.numel() else 0
            return Array(base.storage, tuple(like.shape), like.stride(), offset, _is_hidden(base))

        found = self.trial(op, given)
        if schemas.is_view(op):
            return substitute(lambda like: machine.tensor(view(like)), found)
        if type(tensor) is not Staged or tensor._block is not machine.emitter.block:
            raise Unsupported("the shape of an older tensor is changed in place")
        tensor._array = view(found)._replace(is_detached=base.is_detached)
        with hollow.undispatched():
            tensor.as_strided_(found.shape, found.stride())
        return tensor

    def _compute(self, op: Op, name: str, tensors: Given, given: Given) -> Any:
        e, arrays = self.machine.emitter, arrays_in(given)
        if name.endswith("_like") or name.startswith("new_"):
            return self._constants(name, self.trial(op, given))
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise Unsupported(f"a kernel draws nothing with {name}")
        if all(e.known(x) is not None for x in arrays) and name != "_assert_async":
            return self._constants(name, schemas.call(op, map_arrays(e.known, given)))
        if name in indexing.SHAPED_BY_DATA:
            return self.within(indexing.SHAPED_BY_DATA[name], **tensors)
        own = LOWERINGS.get(f"{name} by tensors") if len(arrays) > 1 else None
        own = own or LOWERINGS.get(name) or self._by_writing(op, name)
        entry = own or self._decomposition(op, name, given)
        self._check_work(name, [] if name in _PICKS else arrays)
        likes = self.trial(op, given)
        if own is None and self.machine.budget.may_skip():
            return substitute(lambda like: self._unknown(like, arrays), likes)
        if isinstance(entry, Composite):
            return self._conformed(self.within(entry.compute, **tensors), likes, arrays)
        return self._lower(op, entry, given, likes)

    def _unknown(self, like: Tensor, operands: list[Array]) -> Tensor:
        buffer = buffer_for(Space.MAPPED, like.dtype, like.numel())
        array = self.machine.emitter.over(buffer, like.shape, like.dtype, like.stride())
        array.storage.is_tracked = array.type.is_float and any(x.is_tracked for x in operands)
        return self.machine.tensor(array)

    def _lower(self, op: Op, entry: Lowering, given: Given, likes: Any) -> Any:
        machine, are_several = self.machine, isinstance(likes, tuple)
        listed = likes if are_several else [] if likes is None else [likes]
        outs = [machine.emitter.new(x.shape, x.dtype, x.stride()) for x in listed]
        self._check_work(dispatcher.base_name(op), outs)
        is_tracked = torch.is_grad_enabled() and any(x.is_tracked for x in arrays_in(given))
        given = given if is_tracked else map_arrays(_detached, given)
        for out in outs:
            out.storage.is_tracked = is_tracked and out.type.is_float
            self._record(out, arrays_in(given))
        if entry.takes_op:
            given = {**given, "op": functools.partial(schemas.call, op)}
        if not outs or any(x.size for x in outs):
            size = machine.ledger.size
            entry.emit(machine.emitter, outs[0] if len(outs) == 1 else outs, **given)
            machine.budget.spend(budget.OPERATION * (machine.ledger.size - size))
        found = tuple(map(machine.tensor, outs))
        return found if are_several else found[0] if found else None

    def _record(self, out: Array, operands: list[Array]) -> None:
        for storage in (x.storage for x in operands if x.is_tracked and out.type.is_float):
            out.storage.parents.add(storage)
            if storage.is_watched:
                self.machine.emitter.note_use(storage)

    def _check_work(self, name: str, arrays: list[Array]) -> None:
        limits, work = self.machine.limits, max((x.size for x in arrays), default=0)
        most = limits.in_loop if any(x.is_repeated for x in self.machine.loops) else limits.work
        if name in _PRODUCTS and len(arrays) > 1:
            left, right = arrays[-2:]
            work = left.size * (right.shape[-1] if right.shape[1:] else 1)
            # The gradients of a product pass through the tape an element at a time.
            most = limits.in_loop if left.is_tracked or right.is_tracked else limits.product
        self.largest = max(self.largest, work)
        if work > most:
            raise Unsupported(f"{name} is given tensors for which PyTorch's own kernel is better")

    def _constants(self, name: str, result: Any) -> Any:
        def constant(tensor: Tensor) -> Tensor:
            if tensor.layout != torch.strided:
                raise Unsupported("a tensor is not a dense one")
            data = torch.zeros_like(tensor) if "empty" in name else tensor
            return self.machine.tensor(self.machine.emitter.constant(data))

        return substitute(constant, result)

    def _by_writing(self, op: Op, name: str) -> Composite | None:
        """The operator as its form that writes in place, on a copy."""
        packet = getattr(aten, f"{name}_") if f"{name}_" in LOWERINGS else None
        forms = [getattr(packet, x) for x in packet.overloads()] if packet else []
        if (change := next((x for x in forms if schemas.functional(x) is op), None)) is None:
            return None
        return Composite(lambda self, **rest: schemas.call(change, {"self": self.clone(), **rest}))

    def _decomposition(self, op: Op, name: str, given: Given) -> Composite:
        known = dispatcher.decompositions().get(op)
        if known is None or torch.Tag.dynamic_output_shape in op.tags or op in self.decomposing:
            raise Unsupported(f"a kernel has no {name}")

        # A decomposition neither checks indices nor treats odd ones as the operator does.
        # Nor does it round an image of ints in the same way.
        keys = ["self"] if "upsample" in name else _INDICES
        if any(x.type is INT for key in keys for x in arrays_in(given.get(key))):
            raise Unsupported(f"a kernel has no {name}")
        is_tracked = torch.is_grad_enabled() and any(x.is_tracked for x in arrays_in(given))
        if is_tracked and name in _OTHER_SLOPES:
            raise Unsupported(f"a kernel has no derivative of {name}")

        def compute(**given: Any) -> Any:
            self.decomposing.append(op)
            try:
                if (result := schemas.call(op, given, known)) is NotImplemented:
                    raise Unsupported(f"a kernel has no {name}")
                if name.endswith("native_batch_norm"):  # its statistics have no gradient
                    return result[0], *(x.detach() for x in result[1:])
                return result
            finally:
                self.decomposing.pop()

        return Composite(compute)

    def _conformed(self, result: Any, like: Any, arrays: list[Array]) -> Any:
        """With the shape, the dtype and the strides of the operator's own, and in new memory."""
        if isinstance(like, (tuple, list)):
            pairs = zip(result, like, strict=True)
            return type(like)([self._conformed(x, y, arrays) for x, y in pairs])
        if not isinstance(like, Tensor):
            return result
        if result is None:
            return self._constants("empty", like)
        machine, array = self.machine, self._array(result)
        is_same = array.shape == like.shape and array.dtype == like.dtype and not array.is_detached
        is_own = array.size == array.storage.size and all(
            array.storage is not x.storage for x in arrays
        )
        if is_same and is_own and is_laid_out(like.shape, array.strides, like.stride()):
            return result
        array = self._array(self.within(result.reshape, like.shape))
        out = machine.emitter.new(like.shape, like.dtype, like.stride())
        out.storage.is_tracked = array.is_tracked and out.type.is_float
        machine.emitter.copy(out, array)
        return machine.tensor(out)

    def _change(self, op: Op, name: str, tensors: Given, given: Given) -> Any:
        if (written := schemas.written(op)) not in (["self"], ["out"]):
            raise Unsupported(f"a kernel has no {op}")
        target, array = tensors[written[0]], given[written[0]]
        if type(array) is not Array or self.trial(op, given).shape != array.shape:
            raise Unsupported(f"a kernel has no {op} that changes a shape or several tensors")
        entry = LOWERINGS.get(name) if written == ["self"] else None
        others = arrays_in([x for key, x in given.items() if key != written[0]])
        for other in others:
            self._check_overlap(array, other, may_coincide=entry is None or name == "copy_")
        if isinstance(entry, Composite):
            self.within(entry.compute, **tensors)
        elif entry is not None:
            self._check_work(name, [array] if name == "copy_" else others)
            self._write(array, entry, given, others)
        elif (plain := schemas.functional(op)) is not None:
            tensors.pop("out", None)
            self.within(target.copy_, self.within(schemas.call, plain, tensors))
        else:
            raise Unsupported(f"a kernel has no {op}")
        return target

    def _write(self, target: Array, entry: Lowering, given: Given, others: list[Array]) -> None:
        machine, storage = self.machine, target.storage
        if storage.data is not None:
            learn(machine.lessons.written, (storage.size, storage.dtype))
        if storage.is_outside and storage.input is not None:
            learn(machine.lessons.written, storage.input)
        if storage.is_outside:
            raise Unsupported("the function writes into a tensor from outside")
        storage.written_at = next(machine.ledger.clock)
        is_seen = torch.is_grad_enabled() and target.type.is_float
        self._record(target, others if is_seen else [])
        with gradients.writing(machine, target, is_seen and any(x.is_tracked for x in others)):
            if target.size:
                entry.emit(
                    machine.emitter, target, **given if is_seen else map_arrays(_detached, given)
                )

    def _check_overlap(self, target: Array, other: Array, may_coincide: bool) -> None:
        """Where an operand overlaps what is written, PyTorch raises or depends on its own order."""
        if other.storage is not target.storage or not target.size or not other.size:
            return
        ours, theirs = movement.positions(target), movement.positions(other)
        distance = lift(other.offset, INT) - target.offset
        coincides = may_coincide and target.size == other.size and torch.equal(ours, theirs)
        is_apart = (distance > int(ours.max())) | (distance < -int(theirs.max()))
        if len(ours) * len(theirs) <= _MOST_PAIRS:
            clashes = (ours[:, None] - theirs).unique().tolist()
            is_apart = functools.reduce(lambda holds, n: holds & distance.ne(n), clashes, TRUE)
        elif distance.is_constant:
            is_apart = lift(not torch.isin(theirs + distance.detail, ours).any(), TRUE.type)
        self.machine.emitter.guard(is_apart | (distance.eq(0) & coincides))

    def _draw(self, op: Op, name: str, tensors: Given, given: Given) -> Any:
        machine, source = self.machine, self.streams.source(tensors.get("generator"))
        if "out" in given:
            raise Unsupported(f"a kernel has no {op}")
        like = self.trial(op, given)
        self._check_work(name, [machine.emitter.new(like.shape, like.dtype)])
        detached = map_arrays(lambda x: machine.tensor(_detached(x)), given)
        drawn = self.within(schemas.draw, name, source, like, detached)
        if dispatcher.is_mutable(op):
            return self.within(tensors["self"].copy_, drawn)
        out = self._array(result := self._conformed(drawn, like, []))
        if name in ("normal", "bernoulli") and torch.is_grad_enabled():  # with a gradient of zero
            self._record(out, arrays_in(given))
            out.storage.is_tracked = any(x.is_tracked for x in arrays_in(given))
        return result
