import torch
from torch import Tensor

# Torch sums a contiguous row in the same order in any batch, unless it is long enough to share among threads.
_MAX_SUMMED = 2**14


def rms_norm(x: Tensor, weight: Tensor, eps: float, round_first: bool, out: Tensor) -> None:
    wide = x.float().contiguous()
    squares = torch.cat([part.square().sum(-1, keepdim=True) for part in wide.split(_MAX_SUMMED, -1)], -1)
    normed = wide * torch.rsqrt(squares.sum(-1, keepdim=True) / x.shape[-1] + eps)
    if round_first:
        normed = normed.to(x.dtype).float()
    out.copy_(normed * weight)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, round_first: bool, out: Tensor) -> None:
    residual.copy_(residual + x)
    rms_norm(residual, weight, eps, round_first, out)
