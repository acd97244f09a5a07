"""Putting one loaded tensor into one parameter."""

import math
from collections.abc import Sequence

import torch

from pyops.loader._errors import CheckpointError


def default_weight_loader(param: torch.Tensor, loaded_weight: torch.Tensor) -> None:
    """Copies between equal shapes, or between any two tensors of one element.

    Raises:
        CheckpointError: A ValueError, if the shapes differ or a cast would change what the values mean.
    """
    if misfit := why_unfit(param, loaded_weight.shape, loaded_weight.dtype):
        raise CheckpointError(f"cannot load {misfit}")
    if param.is_meta and not loaded_weight.is_meta:
        raise ValueError("param is on the meta device, where a copy would be lost: load_weights can fill such a module")
    param.data.copy_(loaded_weight.detach().reshape(param.shape))


def why_unfit(param: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> str | None:
    if tuple(shape) != tuple(param.shape) and not math.prod(shape) == param.numel() == 1:
        return f"a tensor of shape {list(shape)} into a parameter of shape {list(param.shape)}"
    if not _casts(dtype, param.dtype):
        return f"a tensor of {dtype} into a parameter of {param.dtype}, since that takes more than a cast"
    return None


def _casts(stored: torch.dtype, wanted: torch.dtype) -> bool:
    if stored == wanted:
        return True
    if not torch.can_cast(stored, wanted):  # a float to an integer, and the like
        return False
    if not (wanted.is_floating_point or wanted.is_complex):
        if stored == torch.bool:
            return True
        return torch.iinfo(wanted).min <= torch.iinfo(stored).min and torch.iinfo(stored).max <= torch.iinfo(wanted).max
    # One-byte values are quantised, and mean nothing without their scales. E8M0 values are such scales.
    return wanted.itemsize > 1 and (stored.itemsize > 1 or stored in (torch.bool, torch.float8_e8m0fnu))
