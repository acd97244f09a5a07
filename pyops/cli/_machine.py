"""Which of this machine's GPUs the kernels run on."""

import re

import torch

from pyops import _library
from pyops.cli._errors import CommandError, note


def why_no_gpu() -> str | None:
    if torch.cuda.is_available():
        return None
    if torch.version.cuda is None:
        return "this torch was built without CUDA"
    if driver := _library.driver_version():
        return f"torch, built for CUDA {torch.version.cuda}, finds no GPU with a driver for CUDA {driver}"
    return "torch finds no CUDA GPU"


def why_no_kernels(index: int) -> str | None:
    """What keeps the kernels from running on a GPU, and the remedy; None if they do run."""
    major, minor = torch.cuda.get_device_capability(index)
    if major < 8:
        return f"the kernels need sm_80 or later, and this GPU is sm_{major}{minor}"
    if not _library.cuda_architectures():
        return "pyops was built without CUDA kernels: reinstall it with nvcc on the PATH"
    if not _library.runs_on((major, minor)):
        return f"pyops was not built for sm_{major}{minor}: reinstall it with TORCH_CUDA_ARCH_LIST={major}.{minor}"
    return _library.why_driver_is_too_old((major, minor))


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
