"""What the layer and the model share, chiefly projections that may be stored in FP8."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pyops import layers
from pyops.gpt_oss._formats import FP8, Conversion, convert, from_fp8, to_fp8, unchanged


def new_weight(*shape: int, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape, dtype=dtype), requires_grad=False)


def expect_fp8_or_none(name: str, dtype: torch.dtype | None) -> torch.dtype | None:
    if dtype not in (None, FP8):
        raise ValueError(f"{name} must be torch.float8_e4m3fn, or None for the model's dtype, got {dtype!r}")
    return dtype


def invariance_option(batch_invariant: bool) -> dict[str, bool]:
    """For a submodule, which a user may have replaced with one that does not know the keyword."""
    return {"batch_invariant": True} if batch_invariant else {}


def place_of(module: nn.Module, name: str, rows: slice = slice(None)) -> tuple[Conversion, list[Tensor]]:
    """How plain values become those rows of a weight, and the tensors that hold them."""
    path, _, key = name.rpartition(".")
    owner = module.get_submodule(path)
    weight = getattr(owner, key).detach()[rows]
    return (to_fp8, [weight, getattr(owner, f"{key}_scale")[rows]]) if weight.dtype == FP8 else (unchanged, [weight])


class GptOssModule(nn.Module):
    """Its buffers are fp32 scales. A projection `name` has the buffer `name_scale`, which is None unless it is FP8."""

    _projections: tuple[str, ...] = ()

    def _add_projection(self, name: str, rows: int, columns: int, dtype: torch.dtype) -> None:
        self._projections += (name,)
        self.register_parameter(name, new_weight(rows, columns, dtype=dtype))
        self.register_buffer(f"{name}_scale", torch.ones(rows, dtype=torch.float32) if dtype == FP8 else None)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """What `to`, `half` and the like call. Scales and FP8 values follow to a device, but keep their dtypes."""

        def apply(tensor: Tensor) -> Tensor:
            is_fixed = tensor.dtype == FP8 or any(tensor is scale for scale in self._buffers.values())
            if is_fixed and (wanted := fn(tensor.new_empty(0))).dtype != tensor.dtype:
                return tensor.to(wanted.device)
            return fn(tensor)

        return super()._apply(apply, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """Converts the other kind of model's projections, which torch would cast as if they had no scales."""
        *_, errors = arguments
        for name in self._projections:
            key, own = prefix + name, getattr(self, name)
            matrix, scale = state_dict.get(key), state_dict.get(f"{key}_scale")
            if not isinstance(matrix, Tensor) or matrix.shape != own.shape:
                continue  # torch reports it.
            if getattr(scale, "shape", None) != (own.shape[:1] if matrix.dtype == FP8 else None):
                errors.append(f"{key} is {matrix.dtype}: {FP8}, and only that, takes a {key}_scale of [{len(own)}]")
                del state_dict[key]
                state_dict.pop(f"{key}_scale", None)
            elif matrix.dtype == FP8 != own.dtype:
                state_dict[key] = matrix.new_empty(own.shape, dtype=own.dtype)
                convert(from_fp8, [matrix, state_dict.pop(f"{key}_scale")], [state_dict[key]])
            elif own.dtype == FP8 != matrix.dtype:
                state_dict[key] = matrix.new_empty(own.shape, dtype=FP8)
                state_dict[f"{key}_scale"] = matrix.new_empty(len(own), dtype=torch.float32)
                convert(to_fp8, [matrix], [state_dict[key], state_dict[f"{key}_scale"]])
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _waits_for_gpu(self) -> bool:
        return any(each._waits_for_gpu() for each in self.modules() if isinstance(each, layers.DenseExperts))

    def _expect_invariance(self) -> None:
        if self._waits_for_gpu():
            raise ValueError(
                "batch_invariant=True takes DenseExperts on a GPU only in bfloat16 on sm_90 or sm_100: elsewhere "
                "torch's grouped product rounds by the size of the batch"
            )
