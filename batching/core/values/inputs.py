"""From a call's arguments to a Batch: flat leaves, the mapped dim of each, and their size."""

import inspect
import sys
from collections.abc import Callable
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor

from batching.core.errors import describe, table
from batching.core.internals import tensors
from batching.core.options import Options
from batching.core.values import trees
from batching.core.values.containers import Builtin
from batching.core.values.marks import Each, Shared
from batching.core.values.selections import Items, Selection

_SHAPE, _LAYOUT, _FIRST = attrgetter("shape"), attrgetter("layout"), itemgetter(0)


class Batch(Selection):
    """The arguments of one call, which are also the selection of all its examples.

    A shared argument is a single leaf, passed on untouched.
    """

    # With no tree, the leaves are the positional arguments and every keyword is shared.
    tree: trees.Tree | None = None
    # Whether a mapped leaf cannot take a batch dim as it is.
    irregular = False
    # Whether a mapped leaf has a class of the user's.
    has_subclasses = False
    # Where this is one rank's share, the examples that come before it.
    offset = 0
    # Where these are some examples of another batch, the number of each in that one.
    numbers: Tensor | None = None
    # Whether max_memory covers what the call returns, or only its working memory.
    limits_results = True
    # Whether each run is undone, so that no example sees what another has changed.
    is_isolated = False
    # What the function may reach in ways that no snapshot follows.
    reach: object = None
    # Whether the examples on which "auto" measures run again, so that all chunks are alike.
    repeats_measured = False

    def __init__(
        self, leaves: Any, dims: list[int | None], size: int, kwargs: dict[str, Any]
    ) -> None:
        self.leaves = leaves
        self.dims = dims
        self.size = size
        self.kwargs = kwargs

    def call(self, func: Callable[..., Any], leaves: Any) -> Any:
        """Call a function with the arguments rebuilt around other leaves."""
        if self.tree is None:
            return func(*leaves, **self.kwargs)
        args, kwargs = trees.unflatten(self.tree, leaves)
        return func(*args, **kwargs)

    def finish_run(self) -> bool:
        """Under isolation, before a run that counts is undone. True if it runs the user's code."""
        return False

    def restart(self) -> None:
        """The runs of the chunk so far do not count after all."""

    def names(self, func: Callable[..., Any]) -> list[str]:
        """What the user calls each leaf."""
        if self.tree is None:
            return _argument_names(func, len(self.leaves))
        positional, keywords = self.tree.children  # type: ignore[misc]
        assert positional is not None and keywords is not None
        subtrees = [*(positional.children or ()), *(keywords.children or ())]
        names = _argument_names(func, len(positional.children or ())) + keywords.node.keys
        return [name + path for name, tree in zip(names, subtrees) for path in trees.paths(tree)]


def read(options: Options, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
    in_dims = _for_method(options.in_dims, args) if options.is_method else options.in_dims
    if isinstance(in_dims, tuple):
        if len(in_dims) != len(args):
            raise ValueError(
                f"{options.name}: in_dims={in_dims} has {len(in_dims)} entries, but the call has "
                f"{len(args)} positional arguments. Give one entry for each; kwarg_dims maps "
                f"those passed by keyword."
            )
        dims = list(in_dims)
    else:
        dims = [in_dims] * len(args)
    if options.kwarg_dims is None and Each not in map(type, (*args, *kwargs.values())):
        # Bare dense tensors that agree need no tree. Anything else takes the checked way.
        size = options.batch_size
        for arg, dim in zip(args, dims):
            if dim is None:
                continue
            if type(arg) is not Tensor or type(dim) is not int or dim < 0:
                break
            if arg.layout is not torch.strided or arg.is_nested:
                break
            shape = arg.shape
            if dim >= len(shape) or (size is not None and size != shape[dim]):
                break
            size = shape[dim]
        else:
            if size is not None:
                return Batch(args, dims, size, kwargs)
    return _read_trees(options, args, dims, kwargs)


def _for_method(in_dims: Any, args: tuple[Any, ...]) -> Any:
    if isinstance(in_dims, tuple):
        return (None, *in_dims) if len(in_dims) == len(args) - 1 else in_dims
    if args and not trees.tensors_in(args[0]):
        return (None, *[in_dims] * (len(args) - 1))
    return in_dims


def _read_trees(
    options: Options, args: tuple[Any, ...], prefixes: list[Any], kwargs: dict[str, Any]
) -> Batch:
    leaves: list[Any] = []
    dims: list[int | None] = []

    def at_end(value: object, dim: int | None) -> trees.Tree | None:
        if dim is None:
            leaves.append(value)
            dims.append(0 if type(value) is Each else None)
            return None
        start = len(leaves)
        tree = trees.flatten_into(leaves, dims, value, dim, -1)
        if not isinstance(value, str) and not any(
            isinstance(x, (Tensor, Shared, Each)) for x in leaves[start:]
        ):
            _refuse_without_tensors(value, leaves[start:])
        return tree

    by_name = options.kwarg_dims
    for key in kwargs:
        prefixes.append(by_name if by_name is None or type(by_name) is int else by_name.get(key))
    subtrees = []
    for n, value in enumerate((*args, *kwargs.values())):
        try:
            subtrees.append(trees.match_prefix(prefixes[n], value, at_end, -1))
        except trees.TreeMismatch as mismatch:
            name = (_argument_names(options.func, len(args)) + list(kwargs))[n]
            option = "in_dims" if n < len(args) else "kwarg_dims"
            raise ValueError(
                f"{options.name}: cannot map the argument {name}{''.join(mismatch.steps)} with "
                f"{option}: it {mismatch.problem}. {mismatch.cure}"
            ) from None
    if by_name is not None and type(by_name) is not int:
        _check_keywords(options, len(args), kwargs)
    batch = Batch(leaves, dims, 0, {})
    positional = trees.Tree(Builtin(args, []), subtrees[: len(args)])
    keywords = trees.Tree(Builtin(kwargs, list(kwargs)), subtrees[len(args) :])
    batch.tree = trees.Tree(Builtin((), []), [positional, keywords])
    _measure(options, batch)
    return batch


def _refuse_without_tensors(value: object, leaves: list[Any]) -> None:
    if any(leaf is not None for leaf in leaves):
        how = "convert it with torch.tensor, or pass batching.each(items) for a list of items"
        if any(map(_is_array, leaves)):
            how = "convert it with torch.from_numpy"
        raise trees.TreeMismatch(
            f"is {describe(value)} and holds no tensor",
            f"To map over it, {how}. To give it to every example, set its entry to None.",
        )


def _is_array(value: object) -> bool:
    return "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].ndarray)


def _check_keywords(options: Options, positional: int, kwargs: dict[str, Any]) -> None:
    """A keyword in kwarg_dims may be left to its default, but must be one that func takes."""
    for key in options.kwarg_dims:
        if key in kwargs:
            continue
        parameters = _parameters(options.func)
        known = [p.name for p in parameters[positional:]]
        known += [p.name for p in parameters[:positional] if p.kind is p.KEYWORD_ONLY]
        if key not in known:
            raise ValueError(
                f"{options.name}: kwarg_dims names {key!r}, but the call's keyword arguments are "
                f"{list(kwargs)}. Pass {key} by keyword, or correct kwarg_dims."
            )


def _measure(options: Options, batch: Batch) -> None:
    """Make the dims non-negative, clear those of settings, and find the number of examples."""
    size, dims = options.batch_size, batch.dims
    if _are_alike(batch.leaves, dims) and size in (None, batch.leaves[0].shape[0]):
        batch.size = batch.leaves[0].shape[0]
        return
    for n, leaf in enumerate(batch.leaves):
        dim = dims[n]
        if dim is None:
            continue
        if type(leaf) is Each:
            batch.leaves[n], dims[n], batch.irregular = Items(leaf.items), 0, True
            size = len(leaf.items) if size is None else size
            if size != len(leaf.items):
                raise _size_clash(options, batch)
            continue
        if not isinstance(leaf, Tensor):
            if _is_array(leaf):
                raise ValueError(
                    f"{options.name}: {batch.names(options.func)[n]} is a NumPy array under a "
                    f"mapped dim. Convert it with torch.from_numpy, or set its entry in in_dims "
                    f"to None to give it to every example."
                )
            batch.leaves[n], dims[n] = leaf.value if isinstance(leaf, Shared) else leaf, None
            continue
        dim = dims[n] = _in_range(options, batch, n, dim)
        if is_irregular(leaf, dim):
            batch.irregular = True
        if trees.is_subclass(leaf):
            batch.has_subclasses = True
        found = leaf.size(dim)
        if size is None:
            size = found
        elif found != size:
            raise _size_clash(options, batch)
    if size is None:
        raise ValueError(
            f"{options.name}: no argument is mapped, so the number of examples is unknown. Pass a "
            f"tensor by position with an int in in_dims, map a keyword with kwarg_dims, or give "
            f"batch_size."
        )
    batch.size = size


def is_irregular(leaf: Tensor, dim: int) -> bool:
    """Whether it is sparse or nested, or its examples have a class that a batch dim would hide."""
    if leaf.is_nested or leaf.layout is not torch.strided:
        return True
    return (
        overrides_functions(leaf)
        and leaf.size(dim) > 0
        and overrides_functions(leaf.select(dim, 0))
    )


def overrides_functions(tensor: Tensor) -> bool:
    kind = type(tensor)
    if kind in trees.TENSOR_TYPES or torch.compiler.is_compiling():
        return False
    return tensors.overrides_functions(kind)


def _are_alike(leaves: list[Any], dims: list[int | None]) -> bool:
    """Whether many leaves are all dense and agree in dim 0, found without a step of Python each."""
    if len(leaves) < 8 or torch.compiler.is_compiling() or set(dims) != {0}:
        return False
    if not trees.TENSOR_TYPES.issuperset(map(type, leaves)):
        return False
    try:
        sizes = set(map(_FIRST, map(_SHAPE, leaves)))
    except (IndexError, RuntimeError):  # a scalar, or a nested tensor
        return False
    return len(sizes) == 1 and set(map(_LAYOUT, leaves)) == {torch.strided}


def _in_range(options: Options, batch: Batch, n: int, dim: int) -> int:
    leaf = batch.leaves[n]
    rank = leaf.ndim
    if leaf.is_nested and dim not in (0, -rank):
        seen, cure = "a nested tensor", "A nested tensor can only be mapped over dim 0."
    elif -rank <= dim < rank:
        return dim % rank
    else:
        seen = describe(leaf)
        cure = f"Choose a dim from {-rank} to {rank - 1}, or set" if rank else "Set"
        cure += " its entry in in_dims to None to give it to every example."
    name = batch.names(options.func)[n]
    raise ValueError(f"{options.name}: cannot map dim {dim} of {name}, which is {seen}. {cure}")


def _size_clash(options: Options, batch: Batch) -> ValueError:
    rows = [] if options.batch_size is None else [("batch_size", str(options.batch_size), "")]
    for name, leaf, dim in zip(batch.names(options.func), batch.leaves, batch.dims):
        if dim is not None and isinstance(leaf, Tensor) and -leaf.ndim <= dim < leaf.ndim:
            shape = "a nested tensor" if leaf.is_nested else f"shape {list(leaf.shape)}"
            rows.append((name, str(leaf.size(dim)), f"(dim {dim} of {shape})"))
        elif dim is not None and isinstance(leaf, (Each, Items)):
            count = len(leaf.items if isinstance(leaf, Each) else leaf)
            rows.append((name, str(count), "(the items of each)"))
    if len(rows) > 12:
        rows = list({row[1]: row for row in reversed(rows)}.values())
    return ValueError(
        f"{options.name}: the mapped arguments disagree on the number of examples.\n{table(rows)}\n"
        f"To give every example the same value, set its entry in in_dims to None. To give each one "
        f"item of a list, pass batching.each(items)."
    )


def _parameters(func: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        target = func.forward if isinstance(func, torch.nn.Module) else func
        return list(inspect.signature(target).parameters.values())
    except (TypeError, ValueError):
        return []


def _argument_names(func: Callable[..., Any], count: int) -> list[str]:
    names: list[str] = []
    rest = None
    for parameter in _parameters(func):
        if parameter.kind is parameter.VAR_POSITIONAL:
            rest = parameter.name
        elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            names.append(parameter.name)
    first = len(names) if rest else 0
    return (names + [f"{rest or 'args'}[{n - first}]" for n in range(len(names), count)])[:count]
