import torch
from torch import Tensor

from pyops.reference._reduce import row_sum


def rms_norm(x: Tensor, weight: Tensor, eps: float, round_first: bool, out: Tensor) -> None:
    wide = x.float()
    normed = wide * torch.rsqrt(row_sum(wide * wide) / x.shape[-1] + eps)
    if round_first:
        normed = normed.to(x.dtype).float()
    out.copy_(normed * weight)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, round_first: bool, out: Tensor) -> None:
    residual.copy_(residual + x)
    rms_norm(residual, weight, eps, round_first, out)
