"""The rules that need no knowledge of the operator, tried when it has no kernel of its own."""

from typing import Any

from batching.core import dispatcher
from batching.core.dispatcher import Op
from batching.rules import looped


def run(op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
    if dispatcher.has_kernel(op.name(), dispatcher.COMPOSITE):
        return dispatcher.decompose(op, *args, **kwargs)
    return looped.run(op, args, kwargs)
