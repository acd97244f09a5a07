"""Checks of tensors for the modules, whose arguments no binding sees first."""

from collections.abc import Sequence

import torch
from torch import Tensor


def expect_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"pyops: {name} must be a tensor, got {type(value).__name__}") from None
    return value


def expect(name: str, value: object, dtypes: Sequence[torch.dtype], shape: Sequence[int | str]) -> torch.Size:
    """Checks a tensor and returns its shape. A word in `shape` stands for any size."""
    tensor = expect_tensor(name, value)
    if tensor.dtype not in dtypes:
        names = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise ValueError(f"pyops: {name} must have dtype {names}, got {str(tensor.dtype).removeprefix('torch.')}")
    if tensor.dim() != len(shape) or any(
        not isinstance(expected, str) and size != expected for size, expected in zip(tensor.shape, shape, strict=True)
    ):
        raise ValueError(f"pyops: {name} must have shape [{', '.join(map(str, shape))}], got {list(tensor.shape)}")
    return tensor.shape


def expect_device(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.device != other.device:
        raise ValueError(f"pyops: {name} must be on the device of {other_name}, {other.device}, got {tensor.device}")
