"""A grad level inside our vmap level, for functions that call torch.autograd.grad themselves.

Autograd does not see through a mapped tensor. At a grad level it records each example's own graph,
and a tensor from outside takes part in that graph through a wrapper that stands in for it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batching.core import levels
from batching.core.annotations import Args, Kwargs, TorchFunction
from batching.core.internals import autograd, modes, native
from batching.core.levels import Level
from batching.rules.arguments import tensors_of
from batching.watch.differentiation.ledger import ledger_of
from batching.watch.differentiation.own_grads import OwnGrads

ABOUT_THE_ORIGINAL = {
    getattr(getattr(Tensor, name), access)
    for name in ("grad", "grad_fn", "is_leaf", "data")
    for access in ("__get__", "__set__")
} - {Tensor.data.__get__} | {Tensor.__hash__}  # type: ignore[attr-defined]


class GradLevel:
    def __init__(self, level: Level) -> None:
        self.level = level
        self.number = level.number + 1
        self.stand_ins: dict[int, tuple[Tensor, Tensor]] = {}
        self.originals: dict[int, Tensor] = {}
        level.run.stand_in = self._stand_in
        self.grads = OwnGrads(ledger_of(level), self._stand_in, lambda x: self.originals.get(id(x)))

    def call(self, function: Callable[..., Any], *args: object) -> Any:
        allowed = native.requires_grad_allowed()
        try:
            # Opened under no_grad, it would hide even `enable_grad` code from outer autograd.
            with torch.enable_grad():
                native.open_grad()
            result = function(*args)
            self.grads.close()
            return result
        finally:
            native.allow_requires_grad(allowed)

    def prepare(
        self, func: TorchFunction, args: Args, kwargs: Kwargs
    ) -> tuple[Any, dict[str, Any]]:
        # Anew for each call, since a backward pass clears it.
        native.allow_requires_grad(True)
        if func in ABOUT_THE_ORIGINAL or native.depth() < self.number:
            return args, kwargs
        if func is torch.autograd.grad:
            self._check_history(args[1] if len(args) > 1 else kwargs["inputs"])
        args, kwargs = modes.substitute(self._stand_in, (args, kwargs))
        if self.grads.shown:
            self.grads.note_use(func, tensors_of((*args, *kwargs.values())))
        return args, kwargs

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if native.level_of(tensor) == self.number or autograd.has_ended(tensor):
            return tensor
        if native.level_of(tensor) > self.number:
            return self._under_wrappers(tensor)
        if id(tensor) not in self.stand_ins:
            wrapper = native.attach_grad(tensor, self.number)
            if native.needs_grad(tensor):
                wrapper.requires_grad_()
            self.stand_ins[id(tensor)] = tensor, wrapper
            self.originals[id(wrapper)] = tensor
        return self.stand_ins[id(tensor)][1]

    def _under_wrappers(self, tensor: Tensor) -> Tensor:
        """An inner transform may have wrapped a tensor from outside that no operator had seen."""
        below = next(x for x in native.layers(tensor) if native.level_of(x) <= self.number)
        if native.level_of(below) == self.number or not native.needs_grad(below):
            return tensor
        if not native.is_batched(tensor):
            levels.refuse(
                "torch.autograd and torch.func both differentiate a tensor from outside",
                "Use torch.func for both.",
                level=self.level,
            )
        inner = self._stand_in(native.unwrapped(tensor))
        return native.attach(inner, native.batch_dim_of(tensor), native.level_of(tensor))

    def _check_history(self, inputs: object) -> None:
        """A stand-in has no history, so no gradient can pass through one to reach another."""
        wanted = [
            native.plain(tensor)
            for tensor in tensors_of([inputs])
            if -1 <= native.level_of(tensor) < self.number and native.plain(tensor).requires_grad
        ]
        if not wanted:
            return
        with native.without_transforms():
            targets = {torch.autograd.graph.get_gradient_edge(tensor).node for tensor in wanted}
        sources = [native.plain(original).grad_fn for original, _ in self.stand_ins.values()]
        pending = [after for node in sources if node for after, _ in node.next_functions]
        seen = set()
        while pending:
            node = pending.pop()
            if node in targets:
                levels.refuse(
                    "a gradient is taken through a tensor that was computed outside the function",
                    "Compute that tensor inside the function.",
                    level=self.level,
                )
            if node is not None and node not in seen:
                seen.add(node)
                pending += [after for after, _ in node.next_functions]


def outside_inference(call: Callable[..., Any], *args: object) -> Any:
    """A grad level fails on views in inference mode, so `no_grad` takes the place of that."""
    with torch.inference_mode(False), torch.no_grad():
        return call(*args)
