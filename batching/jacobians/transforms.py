"""Jacobians and Hessians: a map over the vectors of a basis."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from batching.core.annotations import Args, Kwargs, TorchFunction
from batching.core.errors import describe, name_of
from batching.core.internals import messages, native
from batching.core.options import Options
from batching.core.values import trees
from batching.entry.transform import Fallback, Mapped, Randomness
from batching.jacobians import buffers, corrections, pullback, pushforward

Function = Callable[..., Any]
Argnums = int | tuple[int, ...]
ChunkSize = int | Literal["auto"] | None


def jacrev(
    func: Function,
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    chunk_size: ChunkSize = None,
    fallback: Fallback = "warn",
) -> Function:
    """The Jacobian of a function by reverse mode, which suits few outputs and many inputs.

    Args:
        func: Takes and returns tensors, or pytrees of them.
        argnums: The positions of the arguments to differentiate.
        has_aux: Whether `func` returns `(output, aux)`. The result is then `(jacobian, aux)`.
        chunk_size: How many rows to compute at once, as in `vmap`.
        fallback: As in `vmap`.

    Returns:
        A function whose result has the structure of the output. In place of each output tensor is
        the structure of the chosen arguments, with blocks of shape `[*output, *input]`.

    >>> import torch
    >>> from batching import jacrev
    >>> jacrev(torch.square)(torch.tensor([1.0, 2.0]))
    tensor([[2., 0.],
            [0., 4.]])
    """
    return _with_buffers(
        func, has_aux, lambda f, aux, _: _jacrev("jacrev", f, argnums, aux, chunk_size, fallback)
    )


def jacfwd(
    func: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    randomness: Randomness = "error",
    chunk_size: ChunkSize = None,
    fallback: Fallback = "warn",
) -> Function:
    """The Jacobian by forward mode, which suits few inputs and many outputs. See `jacrev`.

    `chunk_size` counts columns, and `randomness` says whether they share their draws.
    """

    def transform(f: Function, aux: bool, writes: bool) -> Function:
        return _jacfwd("jacfwd", f, argnums, aux, writes, randomness, chunk_size, fallback)

    return _with_buffers(func, has_aux, transform)


def hessian(
    func: Function,
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    chunk_size: ChunkSize = None,
    fallback: Fallback = "warn",
) -> Function:
    """The second derivatives of a function, by forward mode over reverse mode. See `jacrev`.

    >>> import torch
    >>> from batching import hessian
    >>> hessian(lambda x: x[0] * x[1] ** 2)(torch.tensor([1.0, 3.0]))
    tensor([[0., 6.],
            [6., 2.]])
    """

    def transform(f: Function, aux: bool, writes: bool) -> Function:
        inner = _jacrev("hessian", f, argnums, aux, None, fallback)
        return _jacfwd("hessian", inner, argnums, aux, writes, "error", chunk_size, fallback)

    return _with_buffers(func, has_aux, transform)


def _with_buffers(
    func: Function,
    has_aux: bool,
    transform: Callable[[Function, bool, bool], Function],
) -> Function:
    """The transform of a function, which may turn out to write into tensors from outside."""
    direct, writes = transform(func, has_aux, False), False
    if torch.compiler.is_compiling():
        return direct

    def jacobian(*args: object, **kwargs: object) -> Any:
        nonlocal writes
        if not writes:
            try:
                return direct(*args, **kwargs)
            except RuntimeError as error:
                if messages.identify(error) is not messages.Message.CAPTURED_WRITE:
                    raise
            writes = True
        copies = buffers.WithCopies(func, has_aux)
        result, (aux, written) = transform(_named_like(copies, func), True, True)(*args, **kwargs)
        copies.write_back(written)
        return (result, aux) if has_aux else result

    return _named_like(jacobian, func)


def _jacrev(
    owner: str,
    func: Function,
    argnums: Argnums,
    has_aux: bool,
    chunk_size: ChunkSize,
    fallback: str,
) -> Function:
    def row(index: Tensor, flat: "_Flat", shapes: str) -> Any:
        return _bare(flat.pull(_basis_vector(index, flat.outputs)))

    rows = _over_basis(owner, func, row, 0, "error", chunk_size, fallback)

    def jacobian(*args: object, **kwargs: object) -> Any:
        flat = _Flat(owner, func, argnums, has_aux, args, kwargs)
        outputs, flat.pull, aux = pullback.vjp(flat, flat.inputs)
        flat.outputs = outputs
        if len(outputs) == 1 and outputs[0].numel() == 1:  # as in most Hessians: one row, no map
            stacked = flat.pull([torch.ones_like(outputs[0])])
        else:
            stacked = rows(_indices(outputs), flat, flat.shapes(chunk_size))
        by_input = [_split(each, outputs) for each in _listed(stacked)]
        blocks = [
            [parts[n].reshape(output.shape + x.shape) for parts, x in zip(by_input, flat.inputs)]
            for n, output in enumerate(outputs)
        ]
        return flat.result(blocks, aux)

    return _named_like(jacobian, func)


def _jacfwd(
    owner: str,
    func: Function,
    argnums: Argnums,
    has_aux: bool,
    writes: bool,
    randomness: str,
    chunk_size: ChunkSize,
    fallback: str,
) -> Function:
    def column(index: Tensor, flat: "_Flat", shapes: str) -> Any:
        moved, aux = pushforward.jvp(flat, flat.inputs, _basis_vector(index, flat.inputs))
        return (_bare(moved), aux) if has_aux else _bare(moved)

    # Where columns draw apart, each has an aux of its own. The first stands for them all.
    # So it has where batch norm moves copies of its statistics.
    apart = randomness == "different" or writes
    out_dims = (0, None) if has_aux and not apart else 0
    columns = _over_basis(owner, func, column, out_dims, randomness, chunk_size, fallback)

    def jacobian(*args: object, **kwargs: object) -> Any:
        flat = _Flat(owner, func, argnums, has_aux, args, kwargs)
        found = columns(_indices(flat.inputs), flat, flat.shapes(chunk_size))
        stacked, aux = found if has_aux else (found, [])
        blocks = [
            [
                part.movedim(0, -1).reshape(each.shape[1:] + x.shape)
                for part, x in zip(_split(each, flat.inputs), flat.inputs)
            ]
            for each in _listed(stacked)
        ]
        return flat.result(blocks, [x[0] for x in aux] if apart else aux)

    return _named_like(jacobian, func)


def _over_basis(
    owner: str,
    func: Function,
    one: Function,
    out_dims: Any,
    randomness: str,
    chunk_size: ChunkSize,
    fallback: str,
) -> Mapped:
    if not callable(func):
        raise TypeError(f"{owner}: expected a function, but got {describe(func)}.")
    options = Options(_named_like(one, func), (0, None, None), out_dims, randomness, chunk_size)
    options.fallback, options.owner = fallback, owner
    options.check()
    return Mapped(options)


def _named_like(wrapper: Function, func: Function) -> Any:
    if not torch.compiler.is_compiling():
        functools.update_wrapper(wrapper, func, updated=())
        wrapper.__name__ = name_of(func)
    return wrapper


def _bare(tensors: Sequence[Tensor]) -> Tensor | Sequence[Tensor]:
    """A map is quicker with a tensor than with a list of one."""
    return tensors[0] if len(tensors) == 1 else tensors


def _listed(tensors: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _indices(tensors: list[Tensor]) -> Tensor:
    return torch.arange(sum(x.numel() for x in tensors), device=tensors[0].device)


def _basis_vector(index: Tensor, like: list[Tensor]) -> list[Tensor]:
    """Zeros with a single one. Made inside the map, so that chunks never hold the whole basis."""
    if len(like) == 1 and not torch.compiler.is_compiling() and native.depth() == 1:
        rows, dim = native.detach(index, 1)
        if dim is not None and type(rows) is Tensor:
            # The same numbers, for a third of the time that batched operators take.
            with native.without_modes(), native.without_transforms():
                x, count = like[0], rows.shape[0]
                zeros = rows.new_zeros((count, x.numel()), dtype=x.dtype)
                basis = zeros.scatter_(1, rows.unsqueeze(1), 1).view(count, *x.shape)
            return [native.attach(basis, 0, 1)]
    parts = _split(index == _indices(like), like)
    return [part.view(x.shape).to(x.device, x.dtype) for part, x in zip(parts, like)]


def _split(joined: Tensor, like: list[Tensor]) -> Sequence[Tensor]:
    return joined.split([x.numel() for x in like]) if len(like) > 1 else (joined,)


class _Flat:
    """The user's function over flat tensors, with the state of one call."""

    outputs: list[Tensor]
    pull: Function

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
        output = corrections.call(self.func, args, self.kwargs)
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
