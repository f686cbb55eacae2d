"""Turning a mapped tensor into one answer for Python, or splitting the examples that disagree."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from batching.core import levels
from batching.core.errors import CannotRunAgain, user_place
from batching.core.internals import dispatcher, native, tensors


def by_level(tensor: Tensor) -> tuple[Tensor, list[int]]:
    """The plain data with one leading dim for each level that maps it, and those levels.

    The outermost level comes first. Work on the data inside `native.without_transforms()`.
    """
    numbers: list[int] = []
    positions: list[int] = []
    while native.is_wrapped(tensor):
        if native.is_batched(tensor):
            dim = native.batch_dim_of(tensor)
            positions = [dim, *(p + (p >= dim) for p in positions)]
            numbers.insert(0, native.level_of(tensor))
        tensor = native.unwrapped(tensor)
    leading = list(range(len(positions)))
    if positions != leading:
        with native.without_transforms():
            tensor = tensor.movedim(positions, leading)
    return tensor, numbers


def labels_along(data: Tensor, dim: int) -> Tensor | None:
    """A label for each slice of plain data, equal where the slices are. None if all are equal."""
    size = data.shape[dim]
    if size <= 1 or data.numel() == 0:
        return None
    rows = data.detach().movedim(dim, 0).reshape(size, -1) if data.ndim > 1 else data.detach()
    if rows.is_floating_point() or rows.is_complex():
        # By bits, so that NaN equals NaN and the two zeros differ.
        rows = rows.resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
        rows = rows.view(-1).view(torch.uint8).view(size, -1)
    if torch.equal(rows, rows[:1].expand_as(rows)):
        return None
    if rows.numel() == size:
        return rows.reshape(size).cpu()
    labels: Tensor = torch.unique(rows, dim=0, return_inverse=True)[1]
    return labels.cpu()


def labels_of(values: Sequence[Hashable]) -> Tensor:
    """A label for each Python value, equal where the values are."""
    known: dict[Hashable, int] = {}
    with native.without_modes(), native.without_transforms():
        return torch.tensor([known.setdefault(x, len(known)) for x in values], device="cpu")


def agree(tensor: Tensor, cause: str, cure: str, *, split: bool = True) -> Tensor:
    """The plain tensor that this one equals in every example, at every level.

    Where examples disagree, the run ends here and they run again in groups that agree. Without
    `split` they go to the loop, as so many values are unlikely to fall into few groups.
    """
    data, numbers = by_level(tensor)
    if numbers and (dispatcher.is_tracing() or tensors.is_fake(data) or data.is_meta):
        return _agree_blindly(data, len(numbers), cause, cure)
    owners = [levels.find(number) for number in numbers]
    with native.without_modes(), native.without_transforms():
        disputed = False
        for dim, level in enumerate(owners):
            if level is not None:
                level.run.questions += 1
                if data.shape[dim] == 0 or level.run.questions > level.run.most_questions:
                    levels.refuse(cause, cure, level=level)
            labels = labels_along(data, dim)
            disputed = disputed or labels is not None
            if labels is not None and level is not None:
                if not split:
                    levels.refuse(cause, cure, level=level)
                signal = levels.Split(level, cause, cure)
                signal.labels = _for_all_rows(level, labels)
                levels.send(signal)
        if disputed:
            raise CannotRunAgain(
                f"Under torch.vmap, {cause}, and the examples disagree. Use batching.vmap for "
                f"that map too."
            )
        return data[(0,) * len(numbers)] if numbers else data


def _agree_blindly(data: Tensor, depth: int, cause: str, cure: str) -> Tensor:
    if not levels.state.shapes_only:
        raise NotImplementedError(
            f"At {user_place()}, {cause}. That cannot be traced, nor run on fake or meta tensors, "
            f"since the examples may disagree. {cure}"
        )
    with native.without_transforms():
        return data[(0,) * depth]


def _for_all_rows(level: levels.Level, labels: Tensor) -> Tensor:
    """Inside `cond`, only some rows were asked. The others make a group of their own."""
    if level.rows is None:
        if len(labels) != level.size:
            cause = "the backward pass of a branch asks for the value of a mapped tensor"
            levels.refuse(cause, "Compute with torch.where there.", level=level)
        return labels
    dense = torch.unique(labels, return_inverse=True)[1]
    return dense.new_full((level.full_size,), -1).index_copy_(0, level.rows, dense)


def groups(labels: Tensor) -> list[Tensor]:
    """The rows of each label, in order."""
    with native.without_transforms():
        ordered, rows = labels.sort(stable=True)
        counts = torch.unique_consecutive(ordered, return_counts=True)[1]
        return list(rows.split_with_sizes(counts.tolist()))
