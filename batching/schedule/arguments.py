"""Changes in place to the arguments of a call, which another run would make a second time."""

from torch import Tensor

from batching.core.internals import native
from batching.core.levels import Level
from batching.core.values import trees
from batching.core.values.inputs import Batch
from batching.core.values.selections import IN_GROUPS, Items, Selection, as_list, versions


class Changes:
    """Tells which of some values a run has changed."""

    def __init__(self, values: list[object], before: list[int] | None = None) -> None:
        self.values = values
        self.before = versions(values) if before is None else before

    def made_by(self, level: Level) -> list[int]:
        after, written = versions(self.values), level.run.written
        if after == self.before and not written:
            return []
        return [
            n
            for n, value in enumerate(self.values)
            if after[n] != self.before[n]
            or any(native.storage_id(tensor) in written for tensor in trees.tensors_in(value))
        ]


def forbid_changes(batch: Batch, changes: Changes, level: Level) -> None:
    """Before the function runs again."""
    for n in changes.made_by(level):
        name = (batch.names(level.options.func) + list(batch.kwargs))[n]
        signal = level.run.signal
        why = IN_GROUPS if signal is None else f"{signal.cause} at {signal.place}"
        raise RuntimeError(
            f"{level.options.name}: the argument {name} was changed in place, and the function "
            f"has to run again, because {why}. That would change it twice. Clone it first, as in "
            f"`{name} = {name}.clone()`."
        )


def write_back(chunk: Selection, group: Selection, rows: Tensor, changed: list[int]) -> None:
    """Pass on to the arguments what the function changed in a group's copies of them."""
    for n in changed:
        own, original, dim = group.leaves[n], chunk.leaves[n], group.dims[n]
        if dim is None or type(own) is Items:
            continue
        if isinstance(original, tuple):
            for row, example in zip(as_list(rows), own.unbind(dim)):
                original[row].copy_(example)
        else:
            original.index_copy_(dim, rows.to(original.device), own)
