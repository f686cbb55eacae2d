"""How much memory is free, and whether an error says that it ran out."""

import os
import re
import time
from pathlib import Path

import torch

_GROUPS = Path("/sys/fs/cgroup")
# Limit, usage, and the entry of memory.stat for cache that can be dropped: version 2, then 1.
_GROUP_FILES = [
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
]
_UNKNOWN = 4 << 30

_recent: dict[torch.device, tuple[float, int]] = {}


def free_for(device: torch.device, need: float) -> int:
    """`free`, or a recent answer if the need is far below it: asking takes half a millisecond."""
    asked, amount = _recent.get(device, (0.0, 0))
    if need * 16 >= amount or time.monotonic() - asked > 1:
        _, amount = _recent[device] = time.monotonic(), free(device)
    return amount


def free(device: torch.device) -> int:
    if device.type == "cpu":
        return min(_free_on_host(), *_free_in_container(), 1 << 62)
    module = torch.get_device_module(device)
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
    for mount, limit_file, usage_file, cache_entry in _GROUP_FILES:
        for folder in (root / mount / group for group in groups):
            limit, usage = _read(folder / limit_file).strip(), _read(folder / usage_file).strip()
            if limit.isdigit() and usage.isdigit():
                cache = re.search(rf"^{cache_entry} (\d+)", _read(folder / "memory.stat"), re.M)
                left.append(max(0, int(limit) - int(usage) + (int(cache[1]) if cache else 0)))
    return left


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def ran_out(error: BaseException) -> bool:
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or (
        isinstance(error, RuntimeError)
        and re.search(r"can't allocate memory|not enough memory|out of memory", str(error))
        is not None
    )
