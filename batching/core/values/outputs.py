"""From what the function returned to a Piece: flat leaves with the examples in a known dim."""

import numbers
import sys
from typing import Any

import torch
from torch import Tensor

from batching.core.errors import describe
from batching.core.internals import native
from batching.core.options import Options
from batching.core.values import trees
from batching.core.values.containers import is_tensordict


class Piece:
    """The result of one selection.

    A leaf whose dim is an int has the selection's examples in that dim. Any other leaf is one value
    for all of them: None, a string, or whatever `out_dims=None` let through.
    """

    def __init__(self, leaves: list[Any], dims: list[int | None], tree: trees.Tree | None) -> None:
        self.leaves = leaves
        self.dims = dims
        self.tree = tree

    def name(self, n: int) -> str:
        return "output" + trees.paths(self.tree)[n]


class Objects(list[Any]):
    """A leaf of a piece that is no tensor, but a module for each example."""

    shape = torch.Size()


def read(options: Options, result: object) -> Piece:
    """Flatten one run's result and give each tensor its non-negative entry of out_dims."""
    out_dims = options.out_dims
    if type(result) is Tensor and out_dims == 0:
        return Piece([result], [0], None)
    if isinstance(out_dims, tuple) and len(out_dims) == 1 and _is_one_value(result):
        out_dims = out_dims[0]
    try:
        piece = Piece(*trees.flatten_with_dims(result, out_dims, int(options.reduce is None)))
    except trees.TreeMismatch as mismatch:
        raise ValueError(
            f"{options.name}: cannot place output{''.join(mismatch.steps)} with out_dims: it "
            f"{mismatch.problem}. {mismatch.cure}"
        ) from None
    if out_dims != 0 or set(map(type, piece.leaves)) != {Tensor} or any(piece.dims):
        for n in range(len(piece.leaves)):
            _check_leaf(options, piece, n)
    return piece


def _is_one_value(result: object) -> bool:
    return isinstance(result, Tensor) or ("tensordict" in sys.modules and is_tensordict(result))


def _check_leaf(options: Options, piece: Piece, n: int) -> None:
    leaf, dim = piece.leaves[n], piece.dims[n]
    if dim is None:
        return
    if leaf is None or isinstance(leaf, (str, bytes)):
        piece.dims[n] = None
        return
    if isinstance(leaf, torch.nn.Module) and options.reduce is None and options.owner == "vmap":
        if torch.compiler.is_compiling():
            raise NotImplementedError(f"{options.name}: a graph cannot return a module.")
        piece.leaves[n], piece.dims[n] = Objects([leaf]), 0
        return
    if not isinstance(leaf, Tensor):
        if not _is_number(leaf):
            raise ValueError(
                f"{options.name}: {piece.name(n)} is {describe(leaf)}, which cannot be stacked. "
                f"Return tensors, numbers, modules, or containers of them. If it is the same for "
                f"every example, set its entry in out_dims to None."
            )
        leaf = piece.leaves[n] = torch.tensor(leaf)
    rank = leaf.ndim + 1
    if not -rank <= dim < rank:
        raise IndexError(
            f"{options.name}: out_dims puts the examples of {piece.name(n)} in dim {dim}, but each "
            f"is {describe(leaf)}. Choose a dim from {-rank} to {rank - 1}."
        )
    piece.dims[n] = dim % rank


def _is_number(value: object) -> bool:
    if isinstance(value, (numbers.Number, torch.SymInt, torch.SymFloat, torch.SymBool)):
        return isinstance(value, (int, float, complex)) or type(value).__module__ in (
            "numpy",
            "torch",
        )
    return "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].bool_)


def detach(options: Options, piece: Piece, number: int, size: int) -> None:
    """Take the leaves out of a level, and put the examples where out_dims wants them."""
    leaves, take_out = piece.leaves, native.detach
    for n, (leaf, wanted) in enumerate(zip(leaves, piece.dims)):
        if not isinstance(leaf, Tensor):
            continue
        inner, dim = take_out(leaf, number)
        if type(leaf) is not Tensor and dim is not None and trees.is_subclass(leaf):
            inner = inner.as_subclass(type(leaf))
        if dim is not None and dim == wanted and inner.shape[dim] == size:
            leaves[n] = inner
            continue
        if dim is None:
            inner, dim = _detach_slowly(options, piece, n, number)
        if dim is None:
            leaves[n] = inner if wanted is None else repeat(inner, size, wanted)
        elif wanted is None:
            raise mapped_under_none(options, piece, n)
        elif inner.size(dim) != size:
            raise leaked(options, piece.name(n))
        else:
            leaves[n] = inner if dim == wanted else inner.movedim(dim, wanted)


def _detach_slowly(options: Options, piece: Piece, n: int, number: int) -> tuple[Tensor, Any]:
    """Look under the wrappers of grad levels that have closed, and for leaks."""
    leaf = piece.leaves[n]
    while (alive := native.drop_dead_wrapper(leaf)) is not leaf:
        leaf = alive
    if native.level_of(leaf) > number:
        raise leaked(options, piece.name(n))
    return native.detach(leaf, number)


def repeat(shared: Tensor, size: int, dim: int) -> Tensor:
    """One copy for each example, so that a write into the result touches nothing else."""
    if shared.layout != torch.strided:
        return torch.stack([shared.to_sparse_coo()] * size, dim)
    shape = (*shared.shape[:dim], size, *shared.shape[dim:])
    return shared.unsqueeze(dim).expand(shape).clone(memory_format=torch.contiguous_format)


def unshare(leaves: list[Any], dims: list[int | None], inputs: list[Any]) -> None:
    """Copy each result whose memory an input, another result or its own elements share.

    `torch.stack` gives every result memory of its own, so a write into one changes nothing else.
    """
    taken = {native.storage_id(x) for x in inputs if isinstance(x, Tensor)}
    for n, (leaf, dim) in enumerate(zip(leaves, dims)):
        if dim is None or not isinstance(leaf, Tensor):
            continue
        if leaf.layout is torch.strided and not leaf.is_nested:
            if (storage := native.storage_id(leaf)) in taken or 0 in leaf.stride():
                leaves[n] = leaf.clone(memory_format=torch.contiguous_format)
            taken.add(storage)


class NotShared(ValueError):
    """An output that out_dims calls shared is mapped."""


def mapped_under_none(options: Options, piece: Piece, n: int) -> NotShared:
    return NotShared(
        f"{options.name}: out_dims is None for {piece.name(n)}, but it depends on the example. "
        f"Give it an int in out_dims, or compute it from shared values alone."
    )


def leaked(options: Options, what: str) -> ValueError:
    return ValueError(
        f"{options.name}: {what} is a mapped tensor that leaked from another map, or from "
        f"another run of this one, which has ended. Return such a tensor from its own function "
        f"instead of keeping it in a list, an attribute or a cache."
    )
