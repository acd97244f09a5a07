"""What this machine can run: its GPUs and its free memory."""

import re
from pathlib import Path

import torch

from pyops import _library
from pyops._commands import CommandError, note

# The limit, the usage, and the statistic that counts page cache, for cgroups v2 and v1.
_CGROUP_FILES = [
    ("memory.max", "memory.current", "memory.stat", "file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", "total_cache"),
]


def why_no_gpu() -> str | None:
    if torch.cuda.is_available():
        return None
    return "this torch was built without CUDA" if torch.version.cuda is None else "torch finds no CUDA GPU"


def why_no_kernels(index: int) -> str | None:
    """What keeps the kernels from running on a GPU, and the remedy; None if they do run."""
    major, minor = torch.cuda.get_device_capability(index)
    if major < 8:
        return f"the kernels need sm_80 or later, and this GPU is sm_{major}{minor}"
    if not _library.cuda_architectures():
        return "pyops was built without CUDA kernels: reinstall it with nvcc on the PATH"
    if not _library.runs_on((major, minor)):
        return f"pyops was not built for sm_{major}{minor}: reinstall it with TORCH_CUDA_ARCH_LIST={major}.{minor}"
    return None


def choose_device(requested: str) -> torch.device:
    if requested == "cpu" or (requested == "auto" and why_no_gpu()):
        return torch.device("cpu")
    if requested == "auto":
        problems = [why_no_kernels(index) for index in range(torch.cuda.device_count())]
        if None in problems:
            return torch.device("cuda", problems.index(None))
        note(f"using the CPU, because {problems[0]}")
        return torch.device("cpu")

    match = re.fullmatch(r"cuda(?::([0-9]+))?", requested)
    if match is None:
        raise CommandError(f"--device must be auto, cpu, cuda or cuda:N, got {requested!r}")
    index = int(match[1] or 0)
    problem = why_no_gpu()
    if problem is None:
        count = torch.cuda.device_count()
        problem = why_no_kernels(index) if index < count else f"the last GPU is cuda:{count - 1}"
    if problem:
        raise CommandError(f"cannot use --device {requested}: {problem}")
    return torch.device("cuda", index)


def _read_number(path: Path, label: str = "") -> int | None:
    try:
        match = re.search(rf"^{label}\s*(\d+)", path.read_text(), re.MULTILINE)
    except OSError:
        return None
    return int(match[1]) if match else None


def available_memory_bytes(root: Path = Path("/")) -> int | None:
    """The host memory that this process could still use, within its container's limit; None if unknown."""
    bounds = []
    if (available_kib := _read_number(root / "proc/meminfo", "MemAvailable:")) is not None:
        bounds.append(available_kib * 1024)
    cgroup = root / "sys/fs/cgroup"
    for limit_file, usage_file, stat_file, cache_label in _CGROUP_FILES:
        if (limit := _read_number(cgroup / limit_file)) is not None:
            reclaimable = _read_number(cgroup / stat_file, cache_label) or 0
            bounds.append(limit - (_read_number(cgroup / usage_file) or 0) + reclaimable)
    return min(bounds, default=None)
