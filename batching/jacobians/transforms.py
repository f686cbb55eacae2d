"""Jacobians and Hessians: a map over the vectors of a basis."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from batching.core.errors import describe, name_of
from batching.core.internals import compiler, native
from batching.core.options import Options
from batching.entry.transform import Fallback, Mapped, Randomness
from batching.jacobians import pullback, pushforward, ways
from batching.jacobians.flat import Argnums, ChunkSize, FlatFunction, Function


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
    return _by_reverse("jacrev", func, argnums, has_aux, chunk_size, fallback)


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

    def otherwise() -> Function:
        return _by_reverse("jacfwd", func, argnums, has_aux, chunk_size, fallback)

    return _named_like(ways.first_that_works(func, has_aux, transform, otherwise), func)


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

    def otherwise() -> Function:
        inner = _by_reverse("hessian", func, argnums, has_aux, None, fallback)
        return _by_reverse("hessian", inner, argnums, has_aux, chunk_size, fallback)

    usual = ways.first_that_works(func, has_aux, transform, otherwise)

    def second_derivatives(*args: object, **kwargs: object) -> Any:
        # Under a map, PyTorch's fake tensors fail on forward mode over reverse mode.
        is_traced_in_map = torch.compiler.is_dynamo_compiling() and compiler.is_in_transform()
        return (otherwise() if is_traced_in_map else usual)(*args, **kwargs)

    return _named_like(second_derivatives, func)


def _by_reverse(
    owner: str,
    func: Function,
    argnums: Argnums,
    has_aux: bool,
    chunk_size: ChunkSize,
    fallback: str,
) -> Function:
    def transform(f: Function, aux: bool, writes: bool) -> Function:
        return _jacrev(owner, f, argnums, aux, chunk_size, fallback)

    def otherwise() -> Function:
        return _jacrev(owner, func, argnums, has_aux, chunk_size, fallback, pullback.plain_vjp)

    jacobian = ways.first_that_works(func, has_aux, transform, otherwise, is_last=True)
    return _named_like(jacobian, func)


def _jacrev(
    owner: str,
    func: Function,
    argnums: Argnums,
    has_aux: bool,
    chunk_size: ChunkSize,
    fallback: str,
    vjp: Function = pullback.vjp,
) -> Function:
    def row(index: Tensor, flat: FlatFunction, shapes: str) -> Any:
        return _bare(flat.pull(_basis_vector(index, flat.outputs)))

    rows = _over_basis(owner, func, row, 0, "error", chunk_size, fallback)

    def jacobian(*args: object, **kwargs: object) -> Any:
        flat = FlatFunction(owner, func, argnums, has_aux, args, kwargs)
        outputs, flat.pull, aux = vjp(flat, flat.inputs)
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
    def column(index: Tensor, flat: FlatFunction, shapes: str) -> Any:
        moved, aux = pushforward.jvp(flat, flat.inputs, _basis_vector(index, flat.inputs))
        return (_bare(moved), aux) if has_aux else _bare(moved)

    # Where columns draw apart, each has an aux of its own. The first stands for them all.
    # So it has where batch norm moves copies of its statistics.
    apart = randomness == "different" or writes
    out_dims = (0, None) if has_aux and not apart else 0
    columns = _over_basis(owner, func, column, out_dims, randomness, chunk_size, fallback)

    def jacobian(*args: object, **kwargs: object) -> Any:
        flat = FlatFunction(owner, func, argnums, has_aux, args, kwargs)
        flat.minds_no_grad = owner != "hessian"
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
