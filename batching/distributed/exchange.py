"""Moving outcomes and tensors between ranks. Every rank makes the same calls, in the same order."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

_ALIGNMENT = 16


class Layout(NamedTuple):
    """What the other ranks must know of a tensor to receive it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device_type: str

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.device.type)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Ranks:
    def __init__(self, name: str, group: "dist.ProcessGroup | None") -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                f"{name}: there is no process group. Start the program with torchrun, and call "
                f"torch.distributed.init_process_group first."
            )
        self.name = name
        self.group = group
        self.rank = dist.get_rank(group)
        self.count = dist.get_world_size(group)
        if self.rank < 0:
            raise RuntimeError(f"{name}: this process is not in `group`. Call it on members only.")
        accelerator = torch.accelerator.current_accelerator()
        on_cpu = accelerator is None or "gloo" in str(dist.get_backend(group))
        self.device = torch.device("cpu") if on_cpu else accelerator

    def attempt(self, work: Callable[[], tuple[T, Any]]) -> tuple[T, list[Any]]:
        """Do work that gives a result and a note, and collect all notes. All raise if one does."""
        failure, note = None, None
        try:
            result, note = work()
        except BaseException as error:  # Ctrl-C on one rank must not leave the others waiting
            failure = error
        outcomes: list[Any] = [None] * self.count
        text = failure and f"{type(failure).__name__}: {failure}"
        dist.all_gather_object(outcomes, (text, note), self.group)
        if failure is not None:
            raise failure
        for rank, (text, _) in enumerate(outcomes):
            if text is not None:
                raise RuntimeError(f"{self.name}: rank {rank} failed with {text}")
        return result, [note for _, note in outcomes]

    def gather(self, tensors: list[Tensor], layouts: list[list[Layout]]) -> list[list[Tensor]]:
        """Each rank's tensors. They travel as bytes, since backends lack some dtypes."""
        length = max(sum(_padded(layout.bytes) for layout in each) for each in layouts)
        buffers = list(torch.zeros(self.count, length, dtype=torch.uint8, device=self.device))
        mine = torch.zeros_like(buffers[0])
        for view, tensor in zip(_views(mine, layouts[self.rank]), tensors):
            view.copy_(tensor.detach())
        if length:
            dist.all_gather(buffers, mine, self.group)
        return [
            [view.to(layout.device_type) for view, layout in zip(_views(buffer, each), each)]
            for buffer, each in zip(buffers, layouts)
        ]

    def add(self, tensor: Tensor) -> Tensor:
        is_served = f"{tensor.device.type}:" in dist.get_backend_config(self.group)
        device = tensor.device if is_served else self.device
        total = tensor.detach().to(device, memory_format=torch.contiguous_format, copy=True)
        dist.all_reduce(total, group=self.group)
        return total.to(tensor.device)


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _views(buffer: Tensor, layouts: list[Layout]) -> list[Tensor]:
    views, start = [], 0
    for layout in layouts:
        views.append(buffer[start : start + layout.bytes].view(layout.dtype).view(layout.shape))
        start += _padded(layout.bytes)
    return views
