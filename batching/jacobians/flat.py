"""The function of a Jacobian, as one from flat tensors to flat tensors."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from batching.core.annotations import Args, Kwargs, TorchFunction
from batching.core.errors import describe, name_of
from batching.core.values import trees
from batching.jacobians import corrections

Function = Callable[..., Any]
Argnums = int | tuple[int, ...]
ChunkSize = int | Literal["auto"] | None


class FlatFunction:
    """The user's function over flat tensors, with the state of one call."""

    outputs: list[Tensor]
    pull: Function
    # False where `func` is itself a Jacobian, which sees to that.
    minds_no_grad = True

    def __init__(
        self,
        owner: str,
        func: TorchFunction,
        argnums: Argnums,
        has_aux: bool,
        args: Args,
        kwargs: Kwargs,
    ) -> None:
        self.name = f"{owner}({name_of(func)})"
        self.func, self.has_aux, self.args, self.kwargs = func, has_aux, args, kwargs
        self.single = not isinstance(argnums, tuple)
        self.positions = self._positions(argnums if isinstance(argnums, tuple) else (argnums,))
        chosen = tuple(args[n] for n in self.positions)
        self.inputs, self.input_tree = trees.flatten(chosen[0] if self.single else chosen)
        self._check("the input", self.inputs, self.input_tree)
        self.output_tree: trees.Tree | None = None
        self.aux_tree: trees.Tree | None = None
        self.aux: list[Any] = []

    def shapes(self, chunk_size: ChunkSize) -> str:
        """Passed to the map, so that "auto" tells problems of different sizes apart."""
        if chunk_size != "auto" or torch.compiler.is_compiling():
            return ""
        return str([x.shape for x in trees.tensors_in((self.args, self.kwargs))])

    def _positions(self, argnums: tuple[Any, ...]) -> list[int]:
        count = len(self.args)
        valid = all(type(n) is int and -count <= n < count for n in argnums)
        if not argnums or not valid or len({n % count for n in argnums}) != len(argnums):
            raise RuntimeError(
                f"{self.name}: argnums is {argnums[0] if self.single else argnums!r}, and the call "
                f"has {count} positional arguments. Give the position of one of them, or a tuple "
                f"of different positions."
            )
        return [n % count for n in argnums]

    def _check(self, what: str, leaves: list[Any], tree: trees.Tree | None) -> None:
        if not leaves:
            raise RuntimeError(f"{self.name}: {what} holds no tensor, so it has no derivative.")
        for n, leaf in enumerate(leaves):
            if not isinstance(leaf, Tensor) or not leaf.is_floating_point():
                seen = f"of dtype {leaf.dtype}" if isinstance(leaf, Tensor) else describe(leaf)
                raise RuntimeError(
                    f"{self.name}: {what}{trees.paths(tree)[n]} is {seen}, but must be a real "
                    f"floating-point tensor. Use torch.view_as_real for a complex one; leave other "
                    f"inputs out of argnums, and return other outputs through has_aux=True."
                )

    def __call__(self, *inputs: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        chosen = trees.unflatten(self.input_tree, list(inputs))
        args = list(self.args)
        for position, value in zip(self.positions, (chosen,) if self.single else chosen):
            args[position] = value
        output = corrections.call(self.func, args, self.kwargs, self.minds_no_grad)
        if self.has_aux:
            if not (isinstance(output, tuple) and len(output) == 2):
                raise RuntimeError(
                    f"{self.name}: has_aux=True, but the function returned {describe(output)}. "
                    f"Return a pair, (output, aux)."
                )
            output, aux = output
            self.aux, self.aux_tree = trees.flatten(aux)
        outputs, self.output_tree = trees.flatten(output)
        self._check("the output", outputs, self.output_tree)
        # torch.func wants at least one tensor here, and nothing but tensors.
        return outputs, [x for x in self.aux if isinstance(x, Tensor)] or outputs[:1]

    def result(self, blocks: list[list[Tensor]], aux: Sequence[Tensor] = ()) -> Any:
        rows = [trees.unflatten(self.input_tree, row) for row in blocks]
        jacobian = trees.unflatten(self.output_tree, rows)
        if not self.has_aux:
            return jacobian
        remaining = iter(aux)
        leaves = [next(remaining) if isinstance(x, Tensor) else x for x in self.aux]
        return jacobian, trees.unflatten(self.aux_tree, leaves)
