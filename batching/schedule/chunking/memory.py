"""How much memory is free, and whether an error says that it ran out."""

import os
import re
import time
from pathlib import Path
from typing import Any

import torch

from batching.core.internals import messages
from batching.core.internals.messages import Message
from batching.core.options import Options
from batching.core.sizes import format_bytes

_GROUPS = Path("/sys/fs/cgroup")
# For control groups of version 2, then 1: the folder, the files with a limit, the file with the
# usage, and the entries of memory.stat that the kernel reclaims before it enforces a limit.
_GROUP_FILES = [
    (
        "",
        ("memory.max", "memory.high"),
        "memory.current",
        ("active_file", "inactive_file", "slab_reclaimable"),
    ),
    (
        "memory",
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
]
# Below this, asking the system what is free would cost more than the call.
ALWAYS_FITS = 16 << 20
_UNKNOWN = 4 << 30

_recent: dict[torch.device, tuple[float, int]] = {}


class OutputTooLarge(torch.OutOfMemoryError):
    """Smaller chunks would not help."""


def _advice(options: Options) -> str:
    """What to do about an output that is too large."""
    if options.owner != "vmap":
        return "Pass fewer examples, or reduce them to norms."
    return (
        'Fold the examples with reduce="sum", "mean", "max" or "min", or pass fewer at a time. An '
        "autograd graph counts too, which torch.no_grad() would drop."
    )


def room_beside(
    options: Options, output: float, device: torch.device, limit: object, need: float = 0
) -> float:
    """What is left of a limit, or else of the free memory, once the output is set aside."""
    room = limit if isinstance(limit, int) else _free_for(device, max(output, need))
    if output > room:
        source = "max_memory is" if limit else f"the free memory on {device} is"
        raise OutputTooLarge(
            f"{options.name}: the output needs {format_bytes(output)} however it is chunked, but "
            f"{source} {format_bytes(room)}. {_advice(options)}"
        )
    return room - output


def _free_for(device: torch.device, need: float) -> int:
    """`free`, or a recent answer if the need is far below it: asking takes half a millisecond."""
    asked, amount = _recent.get(device, (0.0, 0))
    if need * 16 >= amount or time.monotonic() - asked > 1:
        _, amount = _recent[device] = time.monotonic(), free(device)
    return amount


def free(device: torch.device) -> int:
    if device.type == "cpu":
        return min(_free_on_host(), *_free_in_container(), 1 << 62)
    module: Any = None if device.type == "meta" else torch.get_device_module(device)
    if hasattr(module, "mem_get_info"):
        cached = module.memory_reserved(device) - module.memory_allocated(device)
        return int(module.mem_get_info(device)[0] + cached)
    if hasattr(module, "recommended_max_memory"):
        return int(module.recommended_max_memory() - module.current_allocated_memory())
    return _UNKNOWN


def _free_on_host() -> int:
    if match := re.search(r"MemAvailable:\s*(\d+) kB", _read(Path("/proc/meminfo"))):
        return int(match[1]) * 1024
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    except (AttributeError, ValueError, OSError):
        return _UNKNOWN


def _free_in_container(root: Path = _GROUPS, own: Path = Path("/proc/self/cgroup")) -> list[int]:
    """What is left under each limit of this process's control group and of those above it."""
    paths = {Path(line.split(":", 2)[-1].lstrip("/")) for line in _read(own).splitlines()}
    groups = {Path(), *paths, *(parent for path in paths for parent in path.parents)}
    left = []
    for mount, limit_files, usage_file, reclaimable in _GROUP_FILES:
        for folder in (root / mount / group for group in groups):
            usage, *limits = (_read(folder / name).strip() for name in (usage_file, *limit_files))
            if usage.isdigit() and (numbers := [int(x) for x in limits if x.isdigit()]):
                stat = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
                cache = sum(int(stat.get(entry, 0)) for entry in reclaimable)
                left.append(max(0, min(numbers) - max(0, int(usage) - cache)))
    return left


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def ran_out(error: BaseException) -> bool:
    is_typed = isinstance(error, (torch.OutOfMemoryError, MemoryError))
    return is_typed or messages.identify(error) is Message.OUT_OF_MEMORY
