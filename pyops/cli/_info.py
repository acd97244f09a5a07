"""`pyops info`: what was compiled, and what this machine can run."""

import argparse
import platform
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import torch

import pyops
from pyops import _library
from pyops._utils import memory
from pyops.cli import _machine as machine


def _installed_version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


def _rows() -> Iterator[tuple[str, str]]:
    yield "pyops", f"{pyops.__version__} in {Path(pyops.__file__).parent}"
    yield "Python", platform.python_version()
    yield "torch", torch.__version__
    yield "transformers", _installed_version("transformers")

    if architectures := _library.cuda_architectures():
        names = ", ".join(f"sm_{architecture}" for architecture in architectures)
        yield "CUDA kernels", f"{names}, compiled with CUDA {_library.cuda_version()}"
    else:
        yield "CUDA kernels", "none in this build: to compile them, reinstall with nvcc on the PATH"

    if driver := _library.driver_version():
        yield "Driver", _library.why_driver_is_too_old() or f"supports CUDA {driver}"

    if reason := machine.why_no_gpu():
        yield "GPU", f"none: {reason}"
    else:
        for index in range(torch.cuda.device_count()):
            gpu = torch.cuda.get_device_properties(index)
            verdict = machine.why_no_kernels(index) or "runs the CUDA kernels"
            yield f"GPU {index}", f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 1e9:.0f} GB: {verdict}"

    available = memory.available_memory_bytes()
    free = "" if available is None else f", {available / 1e9:.0f} GB available"
    yield "CPU", f"{platform.machine()}{free}: runs the CPU path, in plain PyTorch"


def run(_args: argparse.Namespace) -> None:
    for label, value in _rows():
        print(f"{label:<14}{value}")
