"""A call as torch.compile and torch.export record it."""

from typing import Any

from batching.schedule import calls
from batching.schedule.plan import Plan


def call(plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return calls.call(plan, args, kwargs)
