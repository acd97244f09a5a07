"""Loads the compiled library, and tells what it was compiled for."""

import contextlib
import ctypes
import re
from pathlib import Path

import torch

_PATH = Path(__file__).with_name("libpyops.so")

if not _PATH.exists():
    raise ImportError(
        f"pyops is not compiled: {_PATH} is missing. In a checkout, run `pip install -e .`, "
        "or leave the checkout to use an installed copy."
    )
torch.ops.load_library(str(_PATH))


def _build_string(symbol: str) -> str:
    return (ctypes.c_char_p.in_dll(ctypes.CDLL(str(_PATH)), symbol).value or b"").decode()


def cuda_architectures() -> tuple[str, ...]:
    """Names such as "90a" and "120+PTX"; none in a build without CUDA."""
    return tuple(_build_string("pyops_architectures").split())


def cuda_version() -> str | None:
    """The version of the toolkit that compiled the kernels."""
    return _build_string("pyops_cuda_version") or None


def driver_version() -> str | None:
    """The latest CUDA that this machine's driver supports. Asking does not initialise it."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return f"{version.value // 1000}.{version.value % 1000 // 10}" if version.value else None


def why_driver_is_too_old(capability: tuple[int, int] | None = None) -> str | None:
    """Machine code needs the toolkit's major version. A GPU that only PTX serves needs its minor version too."""
    built, driver = cuda_version(), driver_version()
    if built is None or driver is None:
        return None
    machine_code = (name.removesuffix("+PTX") for name in cuda_architectures())
    needs_ptx = capability and runs_on(capability) and not any(_serves(name, capability) for name in machine_code)
    needed = built.split(".")[: 2 if needs_ptx else 1]
    if [*map(int, driver.split("."))] >= [*map(int, needed)]:
        return None
    return (
        f"pyops was compiled with CUDA {built}, and the driver supports only CUDA {driver}: "
        f"update the driver, or reinstall pyops with the nvcc of CUDA {driver} or earlier"
    )


def runs_on(capability: tuple[int, int]) -> bool:
    """Whether a GPU of this compute capability can run the compiled kernels."""
    return any(_serves(name, capability) for name in cuda_architectures())


def _serves(architecture: str, capability: tuple[int, int]) -> bool:
    number, suffix = re.findall(r"(\d+)(.*)", architecture)[0]
    compiled = divmod(int(number), 10)
    if suffix.startswith("a"):
        return capability == compiled
    return capability >= compiled and (suffix == "+PTX" or capability[0] == compiled[0])
