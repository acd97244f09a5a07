"""Loads the compiled library, and tells what it was compiled for."""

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


def runs_on(capability: tuple[int, int]) -> bool:
    """Whether a GPU of this compute capability can run the compiled kernels."""
    return any(_serves(name, capability) for name in cuda_architectures())


def _serves(architecture: str, capability: tuple[int, int]) -> bool:
    number, suffix = re.findall(r"(\d+)(.*)", architecture)[0]
    compiled = divmod(int(number), 10)
    if suffix.startswith("a"):
        return capability == compiled
    return capability >= compiled and (suffix == "+PTX" or capability[0] == compiled[0])
