"""Putting one loaded tensor into one parameter."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeGuard

import torch
from torch.nn.parameter import is_lazy

from pyops.loader._files import CheckpointError

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_INTEGERS = {torch.bool: range(2)} | {
    dtype: range(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1)
    for bits in (8, 16, 32, 64)
    for dtype in (getattr(torch, f"int{bits}"), getattr(torch, f"uint{bits}"))
}


def default_weight_loader(param: torch.Tensor, loaded_weight: torch.Tensor) -> None:
    """Copies between equal shapes, or between any two tensors of one element.

    A lazy parameter takes the tensor's shape, and a DTensor takes this rank's shard of it.

    Raises:
        CheckpointError: A ValueError, if the shapes differ or a cast would change what the values mean.
    """
    if misfit := why_unfit(param, loaded_weight.shape, loaded_weight.dtype):
        raise CheckpointError(f"cannot load {misfit}")
    if param.is_meta and not loaded_weight.is_meta:
        raise ValueError("param is on the meta device, where a copy would be lost: load_weights can fill such a module")
    check_range(loaded_weight, param.dtype)
    if is_lazy(param):
        param.materialize(loaded_weight.shape)
    with writing_to(param):
        if loaded_weight.shape != param.shape:
            loaded_weight = loaded_weight.reshape(param.shape)
        if is_dtensor(param) and not is_dtensor(loaded_weight):
            from torch.distributed.tensor import distribute_tensor

            whole = loaded_weight.detach()
            loaded_weight = distribute_tensor(whole, param.device_mesh, param.placements, src_data_rank=None)
        param.copy_(loaded_weight)


@contextmanager
def writing_to(param: torch.Tensor) -> Iterator[None]:
    """A tensor made in inference mode can be written only there, and one made outside must stay fit for training."""
    with torch.inference_mode(not is_lazy(param) and param.is_inference()), torch.no_grad():
        yield


def is_dtensor(tensor: torch.Tensor) -> TypeGuard["DTensor"]:
    # Not by isinstance, since importing DTensor takes a second.
    return hasattr(tensor, "device_mesh") and hasattr(tensor, "to_local")


def why_unfit(param: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> str | None:
    if not (is_lazy(param) or tuple(shape) == tuple(param.shape) or math.prod(shape) == param.numel() == 1):
        return f"a tensor of shape {list(shape)} into a parameter of shape {list(param.shape)}"
    if not _casts(dtype, param.dtype):
        return f"a tensor of {dtype} into a parameter of {param.dtype}, since that takes more than a cast"
    return None


def check_range(loaded: torch.Tensor, dtype: torch.dtype) -> None:
    """Refuses integers that `dtype` cannot hold."""
    stored, wanted = _INTEGERS.get(loaded.dtype), _INTEGERS.get(dtype)
    if not (stored and wanted) or (stored[0] in wanted and stored[-1] in wanted) or loaded.is_meta:
        return
    values = (loaded.to_local() if is_dtensor(loaded) else loaded).numpy(force=True)
    for value in (int(values.min(initial=0)), int(values.max(initial=0))):
        if value not in wanted:
            raise CheckpointError(f"cannot load {value}, in a tensor of {loaded.dtype}, into a parameter of {dtype}")


def _casts(stored: torch.dtype, wanted: torch.dtype) -> bool:
    if stored == wanted:
        return True
    if wanted in _INTEGERS:  # int8 and uint8 weights are quantised around different zeros.
        return stored in _INTEGERS and {stored, wanted} != {torch.int8, torch.uint8}
    if not (wanted.is_complex or (wanted.is_floating_point and not stored.is_complex)) or wanted.itemsize == 1:
        return False
    # One-byte values are quantised, and mean nothing without their scales. E8M0 values are such scales.
    if stored.itemsize == 1:
        return stored in (torch.bool, torch.float8_e8m0fnu)
    return stored not in _INTEGERS or wanted.itemsize > 2
