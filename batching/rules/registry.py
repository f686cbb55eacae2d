"""The table of rules and decompositions.

A *rule* sees one level's tensors with their batch dims, and says where the results have theirs:

    @rule("flip")
    def flip(info, in_dims, x, dims):
        x = x.movedim(in_dims[0], 0)
        return x.flip([d + 1 if d >= 0 else d for d in dims]), 0

It runs as plain PyTorch code outside that level. At least one argument is mapped. Outer maps may
still map any tensor, so it writes only into tensors that it made from all the tensors involved.

A *decomposition* sees what one example sees, and rewrites the operator in other operators:

    @decomposition("square")
    def square(x):
        return x * x

Either can return NotImplemented, to pass the call to the next handler and then the native kernel.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

import torch

from batching.core.internals import dispatcher
from batching.core.internals.dispatcher import Op, Packet
from batching.core.levels import Level
from batching.rules.operators import FAMILIES

F = TypeVar("F", bound=Callable[..., Any])
Kind = Literal["rule", "decomposition", "kernel"]


class Info(NamedTuple):
    """What a rule knows of its level. The first two are as in `torch.library.register_vmap`."""

    batch_size: int
    randomness: str
    op: Op
    # None at a level of torch.vmap inside one of ours.
    level: Level | None


class Handler(NamedTuple):
    # A "kernel" takes the operator and the dispatch keys, and is called even with nothing mapped.
    kind: Kind
    function: Callable[..., Any]
    when: Callable[..., bool] | None = None
    # Whether it deals with a shared tensor among those that the operator writes.
    shared_writes: bool = False
    # A user's function gets the arguments as the dispatcher passes them, without added defaults.
    from_user: bool = False
    # Whether it gets the call before any transform, and so before grad takes a composite apart.
    front: bool = False


handlers: dict[str, list[Handler]] = {}
# Operators whose native kernel is right, but for what autocast does to the parts it is made of.
autocast_gates: set[str] = set()
# Names that this release of PyTorch does not have.
unknown: list[str] = []
# Told of each operator that gains a handler.
listeners: list[Callable[[str], None]] = []


def overloads(ops: Any, strict: bool = False) -> list[Op]:
    """The overloads meant by an overload, a packet, a custom operator, a name or a list of them.

    A packet, or a name without an overload, stands for all its overloads but those with `out=`.
    A name without a namespace is ATen's. Unless `strict`, unknown names are skipped.
    """
    if isinstance(ops, Op):
        return [ops]
    if isinstance(ops, torch.library.CustomOpDef):
        return [dispatcher.overload_of(ops)]
    if isinstance(ops, Packet):
        found = [getattr(ops, name) for name in ops.overloads()]
        found = [op for op in found if dispatcher.is_dispatched(op)]
        return [op for op in found if not has_out(op)] or found
    if isinstance(ops, str):
        namespace, _, rest = ops.rpartition("::")
        base, _, overload = rest.partition(".")
        packet = getattr(getattr(torch.ops, namespace or "aten"), base, None)
        if isinstance(packet, Packet) and overload in ("", *packet.overloads()):
            return overloads(getattr(packet, overload) if overload else packet)
        if strict:
            raise ValueError(f"There is no operator called {ops!r}. Define it first.")
        unknown.append(ops)
        return []
    if isinstance(ops, Iterable) and not isinstance(ops, torch.Tensor):
        return [op for entry in ops for op in overloads(entry, strict)]
    raise TypeError(
        f"Expected an operator such as torch.ops.aten.sin or torch.ops.aten.sin.default, or a "
        f"list of them, but got {ops!r}. A Python function takes its rule from custom_vmap."
    )


def has_out(op: Op) -> bool:
    return any(argument.is_out for argument in dispatcher.schema(op).arguments)


def _rank(handler: Handler) -> int:
    """Users' handlers come first, then the built-in ones by their place in `FAMILIES`."""
    if handler.from_user:
        return -1
    function = handler.function.func if isinstance(handler.function, partial) else handler.function
    return FAMILIES.index(function.__module__.rpartition(".")[2])


def add(ops: Any, handler: Handler) -> None:
    for op in overloads(ops):
        chain = handlers.setdefault(op.name(), [])
        chain.insert(0 if handler.from_user else len(chain), handler)
        chain.sort(key=_rank)
        for listener in listeners:
            listener(op.name())


def rule(
    *ops: object,
    when: Callable[..., bool] | None = None,
    shared_writes: bool = False,
    front: bool = False,
) -> Callable[[F], F]:
    """Register `(info, in_dims, *args, **kwargs) -> (outputs, out_dims)`.

    All positional arguments are passed, defaults included. `when` takes the arguments as one
    example sees them: it is the cheap way to leave most calls to the native kernel. It may be
    asked more than once, and with nothing mapped.
    """
    return _registrar(ops, "rule", when, shared_writes, front)


def decomposition(
    *ops: object,
    when: Callable[..., bool] | None = None,
    shared_writes: bool = False,
    front: bool = False,
) -> Callable[[F], F]:
    """Register a function with the operator's own signature. It runs before the native kernel."""
    return _registrar(ops, "decomposition", when, shared_writes, front)


def kernel(*ops: object) -> Callable[[F], F]:
    """Register `(op, keys, *args, **kwargs)` for operators that matter with nothing mapped."""
    return _registrar(ops, "kernel", None, True, False)


def _registrar(
    ops: Any, kind: Kind, when: Callable[..., bool] | None, shared_writes: bool, front: bool
) -> Callable[[F], F]:
    def register(function: F) -> F:
        add(ops, Handler(kind, function, when, shared_writes, front=front))
        return function

    return register
