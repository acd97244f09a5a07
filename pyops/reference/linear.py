import torch
from torch import Tensor

from pyops.reference.kv_cache import rope_append_kv
from pyops.reference.norm import add_rms_norm, rms_norm

_WIDENED_ROWS = 1024  # at a time


def token_by_token(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`. The CPU's libraries choose their order of summation by a product's sizes and alignment."""
    out = x.new_empty(len(x), len(weight))
    for token, result in zip(x, out, strict=True):
        result.copy_(weight @ token.clone())
    return out


def gemv(x: Tensor, weight: Tensor, bias: Tensor | None, weight_scale: Tensor | None, out: Tensor) -> None:
    parts = [token_by_token(x.float(), rows.float()) for rows in weight.split(_WIDENED_ROWS)]
    out.copy_(torch.cat(parts, dim=1) * (1 if weight_scale is None else weight_scale) + (0 if bias is None else bias))


def split_heads(projected: Tensor, k_cache: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Q, K and V. Unlike `split`'s, these views may be written in grad mode."""
    *_, num_kv_heads, head_dim = k_cache.shape
    heads = projected.unflatten(1, (-1, head_dim))
    return heads[:, : -2 * num_kv_heads], heads[:, -2 * num_kv_heads : -num_kv_heads], heads[:, -num_kv_heads:]


def qkv_gemv(
    x: Tensor,
    residual: Tensor | None,
    norm_weight: Tensor,
    eps: float,
    weight: Tensor,
    bias: Tensor | None,
    weight_scale: Tensor | None,
    positions: Tensor,
    cos_sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    out: Tensor,
) -> None:
    normed, projected = x.new_empty(x.shape), x.new_empty(len(x), len(weight))
    if residual is None:
        rms_norm(x, norm_weight, eps, False, normed)
    else:
        add_rms_norm(x, residual, norm_weight, eps, False, normed)
    gemv(normed, weight, bias, weight_scale, projected)
    q, k, v = split_heads(projected, k_cache)
    rope_append_kv(q, k, v, positions, cos_sin, k_cache, v_cache, slots, k_scale, None, v_scale, None)
    out.copy_(q)
