"""The norms' gradients, in torch's own ops and fp32. Roundings count as the identity."""

import torch
from torch import Tensor

from pyops.ops._autograd import Gradients, backward_of


def normalize(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """`x` over its root mean square, and the inverse of that."""
    wide = x.float()
    inverse_rms = torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return wide * inverse_rms, inverse_rms


def norm_gradients(
    grad_out: Tensor, x: Tensor, weight: Tensor, eps: float, round_first: bool, with_weight: bool
) -> tuple[Tensor, Tensor | None]:
    (normed, inverse_rms), grad_out = normalize(x, eps), grad_out.float()
    grad_normed = grad_out * weight
    grad_x = (grad_normed - normed * (grad_normed * normed).mean(-1, keepdim=True)) * inverse_rms
    if not with_weight:
        return grad_x, None
    return grad_x, (grad_out * (normed.to(x.dtype) if round_first else normed)).sum_to_size(weight.shape)


@backward_of("rms_norm", "out")
def _rms_norm(
    grad_out: Tensor, *, x: Tensor, weight: Tensor, eps: float, round_first: bool, needs: set[str]
) -> Gradients:
    grad_x, grad_weight = norm_gradients(grad_out, x, weight, eps, round_first, "weight" in needs)
    return {"x": grad_x, "weight": grad_weight}


@backward_of("add_rms_norm", "out", "total")
def _add_rms_norm(
    grad_out: Tensor,
    grad_total: Tensor,
    *,
    total: Tensor,
    weight: Tensor,
    eps: float,
    round_first: bool,
    needs: set[str],
) -> Gradients:
    grad, grad_weight = norm_gradients(grad_out, total, weight, eps, round_first, "weight" in needs)
    grad = (grad + grad_total).to(total.dtype)
    return {"x": grad, "residual": grad, "weight": grad_weight}
