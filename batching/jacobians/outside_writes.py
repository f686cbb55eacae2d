"""A function under a Jacobian that writes into a tensor from outside, such as a work buffer.

PyTorch refuses that before it has written anything. The function is then called again on copies,
which can take derivatives and are fresh for each chunk, and the caller's tensors are written once.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.core.annotations import Args, Kwargs, TorchFunction
from batching.core.errors import describe, name_of
from batching.core.internals import autograd, dispatcher, modes, native
from batching.core.values import buffers, trees
from batching.core.values.selections import versions
from batching.rules.arguments import tensors_of
from batching.watch.differentiation.grad_level import ABOUT_THE_ORIGINAL

# These move their statistics without counting it as a change.
_NORMS = {F.batch_norm, F.instance_norm, torch.batch_norm, torch.instance_norm}


class WithCopies:
    """Returns `(output, (aux, the values of the tensors that the function has written))`."""

    def __init__(self, func: Callable[..., Any], has_aux: bool) -> None:
        self.func = func
        self.__name__ = name_of(func)
        self.has_aux = has_aux
        self.targets: list[Tensor] = []

    def __call__(self, *args: object, **kwargs: object) -> Any:
        mode = _Copying()
        result = modes.call_under(mode, partial(self.func, **kwargs), *args)
        if self.has_aux and not (isinstance(result, tuple) and len(result) == 2):
            return result  # for the Jacobian to complain about
        result = trees.map_tensors(mode.copy_of, result)
        written = [each for each in mode.copies.values() if mode.is_written(each)]
        self.targets = [each.original for each in written]
        self._check_apart([each.original for each in mode.copies.values()], args)
        output, aux = result if self.has_aux else (result, None)
        return output, (aux, [each.copy for each in written])

    def _check_apart(self, originals: list[Tensor], args: Sequence[Any]) -> None:
        inputs = [x for x in trees.tensors_in(args) if native.level_of(x) == native.depth()]
        for target in self.targets:
            if any(x is not target and buffers.overlap([target, x]) for x in originals + inputs):
                raise RuntimeError(
                    f"Under a Jacobian, {name_of(self.func)} writes into {describe(target)} that "
                    f"shares its memory with another tensor that it uses. Pass a clone of it."
                )

    def write_back(self, values: Sequence[Tensor]) -> None:
        for target, value in zip(self.targets, values):
            # Outside a transform, the buffer would keep this call's graph alive.
            with torch.set_grad_enabled(torch.is_grad_enabled() and native.depth() > 0):
                target.copy_(value)


class _Copy(NamedTuple):
    original: Tensor
    copy: Tensor
    version: list[int]


class _Copying(modes.Mode):
    def __init__(self) -> None:
        self.number = native.depth()
        self.copies: dict[int, _Copy] = {}
        self.statistics: set[int] = set()

    def handle(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
        if func in ABOUT_THE_ORIGINAL or native.depth() < self.number or dispatcher.inside_kernel():
            return func(*args, **kwargs)
        given = list(tensors_of((*args, *kwargs.values())))
        if func in _NORMS:
            self.statistics |= {id(x) for x in given[1:] if not x.requires_grad}
        result = func(
            *modes.substitute(self.copy_of, args), **modes.substitute(self.copy_of, kwargs)
        )
        # After `self.buffer += 1`, the attribute must still be the caller's tensor.
        copies = (self.copies[id(x)] for x in given if id(x) in self.copies)
        return next((each.original for each in copies if each.copy is result), result)

    def is_written(self, each: _Copy) -> bool:
        return id(each.original) in self.statistics or versions([each.copy]) != each.version

    def copy_of(self, tensor: Tensor) -> Tensor:
        number = native.level_of(tensor)
        if number == self.number or autograd.has_ended(tensor):
            return tensor
        if number > self.number:
            return self._under_wrapper(tensor)
        if id(tensor) not in self.copies:
            copy = self._made_at_the_level(tensor)
            self.copies[id(tensor)] = _Copy(tensor, copy, versions([copy]))
        return self.copies[id(tensor)].copy

    def _made_at_the_level(self, tensor: Tensor) -> Tensor:
        if native.depth() > self.number:
            with native.innermost_lifted():
                return self._made_at_the_level(tensor)
        with torch.enable_grad():
            return tensor.clone()

    def _under_wrapper(self, tensor: Tensor) -> Tensor:
        """An inner transform takes its arguments without any operator."""
        inner = native.unwrapped(tensor)
        if (copy := self.copy_of(inner)) is inner:
            return tensor
        if native.is_batched(tensor):
            return native.attach(copy, native.batch_dim_of(tensor), native.level_of(tensor))
        if self.is_written(self.copies[id(inner)]) if id(inner) in self.copies else True:
            raise RuntimeError(
                "Under a Jacobian, a tensor from outside is written and then handed to another "
                "transform that differentiates. Hand it a clone."
            )
        return tensor
