"""Calls of PyTorch's functions, with models for what the dispatcher cannot see."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batching.compiler.arrays import Array, Index
from batching.compiler.ir.graph import Unsupported
from batching.compiler.ir.values import DOUBLE, FLOAT, INT
from batching.compiler.lowerings.kinds import names
from batching.compiler.staging import gradients
from batching.compiler.staging.operators import Operators
from batching.compiler.staging.state import Staged, State
from batching.core.annotations import Args, Kwargs
from batching.core.internals.modes import substitute
from batching.python.values import Number

# `model(functions, function, *args, **kwargs)` gives the result, or NotImplemented.
Models = dict[str, Callable[..., Any]]

# What they say of a tensor is the same for the one that stands in for it.
_FACTS = names(
    "shape size dim ndim ndimension numel nelement len dtype device layout element_size itemsize "
    "is_floating_point is_complex is_signed is_cuda is_cpu is_meta is_mps is_xpu is_sparse names "
    "is_nested is_quantized is_mkldnn is_conj is_neg is_same_size nbytes result_type promote_types "
    "can_cast broadcast_shapes get_device"
)
_LAYOUT_FACTS = "stride", "is_contiguous"
# They get at a tensor's memory, or at its place in autograd's graph, by other ways than operators.
_DIRECT = names(
    "numpy array dlpack data_ptr storage untyped_storage apply map map2 repr str format backward "
    "register_hook retain_grad share_memory deepcopy reduce_ex tensor_split set get delete delitem "
    "from_numpy frombuffer asarray from_dlpack as_strided as_strided_copy as_strided_scatter"
)


def has_numbers(value: Any) -> bool:
    if type(value) is slice:
        value = value.start, value.stop, value.step
    if isinstance(value, (tuple, list)):
        return any(map(has_numbers, value))
    return type(value) is Number


class Functions:
    """`models` are by the function's name, without the underscores around it."""

    def __init__(self, machine: State, mode: Operators, models: Models) -> None:
        self.machine, self.mode, self.models = machine, mode, models

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        machine = self.machine
        name = args[1] if function is getattr else str(getattr(function, "__name__", ""))
        if function is getattr and name == "__class__":
            return self.class_of(args[0])
        if function is getattr and name == "requires_grad":
            return self._requires_grad(args[0])
        if name == "requires_grad_" or (name == "__set__" and args[0].__name__ == "requires_grad"):
            given = self._settled(args[name == "__set__" :])
            return gradients.require_grad(machine, *given, **kwargs)
        if (name := name.strip("_")) in _DIRECT:
            raise Unsupported(f"a kernel has no {name}")
        # By the id of each tensor that cannot be passed as it is, itself and what is passed.
        twins: dict[int, tuple[Tensor, Tensor]] = {}

        def staged(tensor: Tensor) -> Tensor:
            if type(tensor) is Staged and id(tensor) not in machine.world.rebound:
                return tensor
            if id(tensor) not in twins:
                twins[id(tensor)] = tensor, (twin := machine.tensor(machine.array(tensor)))
                twin._block = None
            return twins[id(tensor)][1]

        needs_grad = self._settled(kwargs.pop("requires_grad", False))
        result = self._call(name, function, *substitute(staged, (args, kwargs)))
        if originals := {id(twin): tensor for tensor, twin in twins.values()}:
            result = substitute(lambda x: originals.get(id(x), x), result)
        return gradients.require_grad(machine, result) if needs_grad else result

    def _call(self, name: str, function: Any, args: Args, kwargs: Kwargs) -> Any:
        if name in self.models:
            result = self.models[name](self, function, *args, **kwargs)
            if result is not NotImplemented:
                return result
        calls, result = self.mode.calls, self.plain(function, *args, **kwargs)
        if self.mode.calls > calls or name in _FACTS:
            return result
        # It has run no operator, and may have looked at what differs from the real tensor.
        if name in _LAYOUT_FACTS:
            is_copy = self.machine.array(args[0]).storage.sources
            is_exact = not (self.machine.has_other_layout or is_copy)
        else:
            found = result if isinstance(result, (tuple, list)) else [result]
            is_exact = all(type(x) is Staged for x in found)
        if not is_exact:
            raise Unsupported(f"a kernel has no {name}")
        return result

    def plain(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """With no model, so that each Number needs its Python value."""
        args, values = self._settled((args, tuple(kwargs.values())))
        return self.mode.within(function, *args, **dict(zip(kwargs, values)))

    def _settled(self, value: Any) -> Any:
        if not has_numbers(value):
            return value
        if type(value) is Number:
            return self.machine.value_of(value)
        if type(value) is slice:
            return slice(*self._settled((value.start, value.stop, value.step)))
        return (list if isinstance(value, list) else tuple)(map(self._settled, value))

    def class_of(self, tensor: Tensor) -> type:
        is_plain = type(tensor) is Staged or id(tensor) in self.machine.mapped
        return Tensor if is_plain else type(tensor)

    def _requires_grad(self, tensor: Tensor) -> bool:
        array = self.machine.array(tensor)
        if array.is_tracked and not (array.storage.is_leaf or array.storage.is_outside):
            raise Unsupported("the function asks a computed tensor for requires_grad")
        return array.is_tracked

    def scalar(self, number: Any, dtype: torch.dtype) -> Tensor:
        """An example leaves whose number the dtype cannot hold."""
        e, value = self.machine.emitter, self.machine.lift(number)
        e.write(out := e.new((), dtype), (), held := e.convert(value, dtype))
        if held.type is INT and dtype is not torch.int64:
            e.guard(held.eq(value.to(INT)))
        if held.type is FLOAT and value.type is DOUBLE:
            e.guard(~(abs(value) > torch.finfo(dtype).max) | abs(value).eq(math.inf))
        return self.machine.tensor(out)

    def item(self, tensor: Tensor) -> Any:
        array = self.machine.array(tensor)
        return self.element(array, (0,) * len(array.shape))

    def element(self, array: Array, index: Index) -> Any:
        value = self.machine.emitter.read(array._replace(is_detached=True), index)
        return self.machine.number(value.to(DOUBLE) if value.type.is_float else value)
