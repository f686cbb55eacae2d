"""The two kinds of entries in the table."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from batching.core.internals import operators

F = TypeVar("F", bound=Callable[..., Any])


class Lowering(NamedTuple):
    """`emit(emitter, out, **arguments)` fills `out`, which has PyTorch's own shape and dtype.

    Each tensor comes as an Array. With several results `out` is a list, and for an operator that
    writes in place it is that operator's first argument.
    """

    emit: Callable[..., None]
    # Whether it gets the operator, as `op`.
    takes_op: bool = False


class Composite(NamedTuple):
    """`compute(**arguments)` calls other operators. Its results are given PyTorch's own dtypes."""

    compute: Callable[..., Any]


class Table(dict[str, Lowering | Composite]):
    def lowering(self, names: str, takes_op: bool = False) -> Callable[[F], F]:
        return self._register(names, lambda function: Lowering(function, takes_op))

    def composite(self, names: str) -> Callable[[F], F]:
        return self._register(names, Composite)

    def _register(self, names: str, entry: Callable[[Any], Any]) -> Callable[[F], F]:
        def register(function: F) -> F:
            self.update(dict.fromkeys(names.split(), entry(function)))
            return function

        return register


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def require(condition: Tensor) -> None:
    """An example for which this fails in any element leaves the kernel."""
    operators.assert_async(condition.all(), "An operator is given a value that it does not take.")
