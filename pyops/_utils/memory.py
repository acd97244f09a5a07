"""How much of the host's memory, or a GPU's, is free."""

import re
from pathlib import Path

import torch

# The limit, the usage, and the statistic that counts page cache, for cgroups v2 and v1.
_CGROUP_FILES = [
    ("memory.max", "memory.current", "memory.stat", "file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", "total_cache"),
]
# The limit and the usage, for `ulimit -v` and `ulimit -d`.
_PROCESS_LIMITS = [("Max address space", "VmSize:"), ("Max data size", "VmData:")]


def _read_number(path: Path, label: str = "") -> int | None:
    try:
        match = re.search(rf"^{label}\s*(\d+)", path.read_text(), re.MULTILINE)
    except OSError:
        return None
    return int(match[1]) if match else None


def available_memory_bytes(root: Path = Path("/")) -> int | None:
    """The host memory that this process could still use, within its own and its container's limits; None if unknown."""
    bounds = []
    if (available_kib := _read_number(root / "proc/meminfo", "MemAvailable:")) is not None:
        bounds.append(available_kib * 1024)
    cgroup = root / "sys/fs/cgroup"
    for limit_file, usage_file, stat_file, cache_label in _CGROUP_FILES:
        if (limit := _read_number(cgroup / limit_file)) is not None:
            reclaimable = _read_number(cgroup / stat_file, cache_label) or 0
            bounds.append(limit - (_read_number(cgroup / usage_file) or 0) + reclaimable)
    for limit_label, usage_label in _PROCESS_LIMITS:
        if (limit := _read_number(root / "proc/self/limits", limit_label)) is not None:
            bounds.append(limit - 1024 * (_read_number(root / "proc/self/status", usage_label) or 0))
    return min(bounds, default=None)


def unused_gpu_memory_bytes(device: torch.device) -> int:
    """What torch's allocator has taken from the driver, and no tensor has."""
    return torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def available_gpu_memory_bytes(device: torch.device) -> int:
    """The GPU memory that new tensors could still use, within the share that torch allows this process."""
    free, total = torch.cuda.mem_get_info(device)
    if torch.cuda.get_device_properties(device).is_integrated:
        # It shares the host's memory, and the driver does not count the page cache that the kernel would give up.
        free = max(free, available_memory_bytes() or 0)
    allowed = int(total * min(torch.cuda.get_per_process_memory_fraction(device), 1.0))
    return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)
