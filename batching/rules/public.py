"""Rules and decompositions from users. `batching.extend` exports these."""

from collections.abc import Callable
from typing import Any, TypeVar, overload

from torch import Tensor

from batching.core.annotations import Args, Kwargs
from batching.core.errors import BadRule, describe
from batching.core.internals.dispatcher import Op
from batching.rules import registry
from batching.rules.dispatch import loader
from batching.rules.generic import table, twins, ways
from batching.rules.generic.table import Table
from batching.rules.registry import Handler, Info

F = TypeVar("F", bound=Callable[..., Any])

_decompositions: Table = {}


@overload
def register_rule(op: Any) -> Callable[[F], F]: ...
@overload
def register_rule(op: Any, func: F) -> F: ...
def register_rule(op: Any, func: Any = None) -> Any:
    """Say how an operator runs on all examples at once, inside `batching.vmap` only.

    The rule is called as `func(info, in_dims, *args, **kwargs)` whenever an argument is mapped, and
    returns `(outputs, out_dims)`, as with `torch.library.register_vmap`. It comes before any
    built-in rule, and replaces an earlier one from `register_rule`.

    Args:
        op: An overload, a packet, a `torch.library.custom_op`, a name like "mylib::scale", or a
            list of them.
        func: The rule. Without it, `register_rule` is a decorator.

    Example:
        >>> import torch, batching
        >>> @torch.library.custom_op("demo::centre", mutates_args=())
        ... def centre(x: torch.Tensor) -> torch.Tensor:
        ...     return x - x.mean()
        >>> @register_rule(centre)
        ... def centre_rule(info, in_dims, x):
        ...     x = x.movedim(in_dims[0], -1)
        ...     return x - x.reshape(-1, info.batch_size).mean(0), -1
        >>> batching.vmap(centre, fallback="error")(torch.tensor([[1.0, 3.0], [0.0, 8.0]])).tolist()
        [[-1.0, 1.0], [-4.0, 4.0]]
    """
    ops = _resolve("register_rule", op)

    def register(function: F) -> F:
        _check_callable("register_rule", function)
        for each in ops:
            chain = registry.handlers.get(each.name(), [])
            chain[:] = [x for x in chain if not (x.from_user and x.kind == "rule")]
        registry.add(ops, Handler("rule", _checked(function), from_user=True))
        return function

    return register if func is None else register(func)


def register_decomposition(op: Any) -> Callable[[F], F]:
    """Rewrite an operator in other operators, inside `batching.vmap` only.

    The decorated function has the operator's own signature and sees one example. It comes before
    any built-in rule, and also serves the operator's `out=` and in-place forms.

    Args:
        op: An overload, a packet, a `torch.library.custom_op`, a name like "mylib::scale", or a
            list of them. None of them may have been given a decomposition before.

    Example:
        >>> import torch, batching
        >>> @torch.library.custom_op("demo::spread", mutates_args=())
        ... def spread(x: torch.Tensor) -> torch.Tensor:
        ...     return torch.tensor(max(x.tolist()) - min(x.tolist()))
        >>> @register_decomposition(spread)
        ... def spread_in_torch(x):
        ...     return x.max() - x.min()
        >>> batching.vmap(spread, fallback="error")(torch.tensor([[1.0, 3.0], [0.0, 8.0]])).tolist()
        [2.0, 8.0]
    """
    ops = _resolve("register_decomposition", op)

    def register(function: F) -> F:
        _check_callable("register_decomposition", function)
        for each in ops:
            if each in _decompositions:
                raise RuntimeError(
                    f"register_decomposition: {each.name()} already has a decomposition, "
                    f"{_decompositions[each]!r}. An operator takes only one, so remove one of the "
                    f"two registrations."
                )
        for each in ops:
            _decompositions[each] = function
            registry.add(each, Handler("decomposition", _guarded(each, function), from_user=True))
        return function

    return register


def get_decompositions(ops: Any) -> Table:
    """A new table from overload to decomposition, for those of `ops` that have one.

    It draws on `register_decomposition` first, and then on PyTorch's own table.
    """
    known = {**table.known(), **_decompositions}
    return {op: known[op] for op in _resolve("get_decompositions", ops) if op in known}


def remove_decompositions(table: Table, ops: Any) -> None:
    """Take `ops` out of a table, in place. Those that it lacks are ignored."""
    gone = set(_resolve("remove_decompositions", ops))
    for op in list(table):
        if op in gone or (registry.has_out(op) and twins.functional(op) in gone):
            del table[op]


def default_decompositions() -> Table:
    """A new table of the decompositions in force: the built-in ones and the registered ones."""
    loader.load()
    used = {op: each for op, each in table.defaults().items() if loader.is_generic(op.name())}
    return {**used, **_decompositions}


def _resolve(caller: str, ops: Any) -> list[Op]:
    """The overloads meant, each once, with the functional one standing for that with `out=`."""
    if isinstance(ops, (list, tuple, set, frozenset, dict)):
        return list(dict.fromkeys(op for entry in ops for op in _resolve(caller, entry)))
    try:
        found = registry.overloads(ops, strict=True)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{caller}: {error}") from None
    return [(registry.has_out(op) and twins.functional(op)) or op for op in found]


def _check_callable(caller: str, function: Callable[..., Any]) -> None:
    if not callable(function):
        raise TypeError(f"{caller}: expected a function, but got {describe(function)}.")


def _guarded(op: Op, function: Callable[..., Any]) -> Callable[..., Any]:
    """A decomposition that calls its own operator gets the built-in way for that call."""

    def way(op: Op, args: Args, kwargs: Kwargs) -> Any:
        return function(*args, **kwargs)

    return lambda *args, **kwargs: ways.once(way, op, args, kwargs)


def _checked(function: Callable[..., Any]) -> Callable[..., Any]:
    def rule(info: Info, in_dims: Any, /, *args: object, **kwargs: object) -> Any:
        result = function(info, in_dims, *args, **kwargs)
        if result is NotImplemented:
            return result
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError(
                f"The rule for {info.op.name()} returned {describe(result)}. A rule returns a "
                f"pair: the outputs, and the dim of the examples in each (None if it is shared)."
            )
        outputs, dims = result
        if isinstance(outputs, Tensor) and isinstance(dims, (list, tuple)) and len(dims) == 1:
            dims = dims[0]
        _check_dims(info, outputs, dims)
        return outputs, dims

    return rule


def _check_dims(info: Info, output: Any, dim: Any) -> None:
    if isinstance(output, (list, tuple)):
        dims = dim if isinstance(dim, (list, tuple)) else [dim] * len(output)
        if len(dims) != len(output):
            raise BadRule(
                f"The rule for {info.op.name()} returned {len(output)} outputs and {len(dims)} "
                f"out_dims. Give one dim for each output."
            )
        for pair in zip(output, dims):
            _check_dims(info, *pair)
    elif isinstance(output, Tensor) and dim is not None:
        valid = isinstance(dim, int) and -output.ndim <= dim < output.ndim
        if not valid or output.shape[dim] != info.batch_size:
            raise BadRule(
                f"The rule for {info.op.name()} returned {describe(output)} with out_dim {dim!r}, "
                f"but that is no dim of size {info.batch_size}, the number of examples."
            )
