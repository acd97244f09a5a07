"""RMSNorm, alone or fused with the residual add."""

import torch
from torch import Tensor

from pyops.ops._registration import register
from pyops.reference import norm as reference

_rms_norm = register("rms_norm", reference.rms_norm, lambda x, *_: torch.empty_like(x))
_add_rms_norm = register("add_rms_norm", reference.add_rms_norm, lambda x, *_: torch.empty_like(x))


def rms_norm(x: Tensor, weight: Tensor, eps: float, *, round_first: bool = False, out: Tensor | None = None) -> Tensor:
    """Returns `x / sqrt(mean(x ** 2) + eps) * weight` over the last dimension, computed in fp32.

    Args:
        x: `[..., width]` in bf16, fp16 or fp32, with any strides.
        weight: `[width]`, in the dtype of `x` or fp32.
        eps: added to the mean square.
        round_first: round to the dtype of `x` before multiplying by `weight`, as Llama and Granite do.
            By default the result is rounded once, as in GPT-OSS.
        out: where to write the result. It may be `x`.
    """
    normed: Tensor = _rms_norm((x, weight, eps, round_first), out)
    return normed


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, *, round_first: bool = False, out: Tensor | None = None
) -> Tensor:
    """Stores `residual + x` in `residual`, and returns the `rms_norm` of that rounded sum.

    `residual` has the shape and dtype of `x`. `out` may be `x`, but not `residual`.
    """
    normed: Tensor = _add_rms_norm((x, residual, weight, eps, round_first), out)
    return normed
