"""What the model needs of a device, and copies to and from it that do not make the host wait."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from pyops import _library
from pyops._utils import memory


def expect_dtype_runs(device_type: str, dtype: torch.dtype) -> None:
    if device_type == "cuda" and dtype == torch.float32:
        raise ValueError(
            "dtype must be torch.bfloat16 or torch.float16 on a GPU, got torch.float32: use the CPU for it"
        )


def expect_kernels(device: torch.device) -> None:
    if device.type != "cuda":
        return
    if not _library.runs_on(capability := torch.cuda.get_device_capability(device)):
        built = ", ".join(f"sm_{name}" for name in _library.cuda_architectures()) or "no GPU"
        raise ValueError(
            f"device is {device}, an sm_{capability[0]}{capability[1]}, and pyops was built for {built}. "
            "`pyops info` says whether and how a rebuild would help"
        )
    if problem := _library.why_driver_is_too_old(capability):
        raise ValueError(f"device is {device}, but {problem}")


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """The model has one dtype, which its cache shares."""
    is_on = device.type in ("cpu", "cuda") and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()


def available_bytes(device: torch.device) -> int | None:
    return memory.available_gpu_memory_bytes(device) if device.type == "cuda" else memory.available_memory_bytes()


def empty(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Running out of the host's memory gives the same error as on a GPU. torch makes it a plain RuntimeError."""
    try:
        return torch.empty(shape, dtype=dtype, device=device)
    except RuntimeError as error:
        if device.type != "cpu":
            raise
        raise torch.OutOfMemoryError(f"cannot allocate {shape.numel() * dtype.itemsize / 1e9:.2f} GB on cpu") from error


def staged(values: NDArray[Any], device: torch.device) -> Tensor:
    """A source for a `non_blocking` copy to `device`. torch does not reuse pinned memory until its copies are done."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    return staged(values, device).to(device, non_blocking=True)


class Download:
    """The values that a vector has once the work now queued on the current stream is done."""

    def __init__(self, vector: Tensor) -> None:
        self._copy = torch.empty(len(vector), dtype=vector.dtype, device="cpu", pin_memory=vector.is_cuda)
        self._copy.copy_(vector, non_blocking=True)
        self._done = torch.cuda.current_stream(vector.device).record_event() if vector.is_cuda else None

    def wait(self) -> list[int]:
        if self._done is not None:
            self._done.synchronize()
        return self._copy.tolist()
