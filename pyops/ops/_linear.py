"""A layer's dense projections: pyops' GEMV for a few tokens, and torch's product for more."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pyops._utils.limits import WIDENED_ROWS
from pyops.ops._kv_cache import rope_append_kv
from pyops.ops._norm import add_rms_norm, rms_norm
from pyops.ops._registration import register
from pyops.reference import linear as reference

_MAX_TOKENS = 16  # that the GEMV takes in one pass over the weights, on Hopper
_MAX_FP8_TOKENS = 320  # Up to here its passes cost less than widening the weights for cuBLAS, as measured on Hopper.
_COLUMN_MULTIPLE, _MAX_COLUMNS = 16, 16384  # as in csrc/gemm/gemv.h


def _fake_qkv(x: Tensor, *others: Tensor) -> Tensor:
    _residual, _norm_weight, _eps, weight, _bias, _scale, _positions, _cos_sin, k_cache, *_ = others
    num_kv_heads, head_dim = k_cache.shape[2:]
    return x.new_empty(x.shape[0], weight.shape[0] // head_dim - 2 * num_kv_heads, head_dim)


_gemv = register("gemv", reference.gemv, lambda x, weight, *_: x.new_empty(x.shape[0], weight.shape[0]))
_qkv_gemv = register("qkv_gemv", reference.qkv_gemv, _fake_qkv)


def _suits_gemv(x: Tensor, weight_scale: Tensor | None) -> bool:
    tokens, columns = x.shape
    most = _MAX_TOKENS if weight_scale is None else _MAX_FP8_TOKENS
    return x.is_cuda and columns % _COLUMN_MULTIPLE == 0 and columns <= _MAX_COLUMNS and tokens <= most


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    weight_scale: Tensor | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """`x @ weight.T + bias` for `[tokens, columns]`, whatever autocast says.

    Args:
        weight_scale: for `float8_e4m3fn` weights, what each row is multiplied by: fp32 powers of two.
        batch_invariant: a token's bits do not depend on the others. Any number then take the GEMV.
    """
    if batch_invariant or _suits_gemv(x, weight_scale):
        out: Tensor = _gemv((x, weight, bias, weight_scale))
        return out
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):
        with torch.autocast(x.device.type, enabled=False):
            return linear(x, weight, bias, weight_scale=weight_scale)
    if weight_scale is None:
        return F.linear(x, weight, bias)
    out = x.new_empty(x.shape[0], len(weight))
    for rows in (slice(first, first + WIDENED_ROWS) for first in range(0, len(weight), WIDENED_ROWS)):
        widened = weight[rows].to(x.dtype).mul_(weight_scale[rows, None])
        out[:, rows] = F.linear(x, widened, None if bias is None else bias[rows])
    return out


def add_norm_qkv(
    x: Tensor,
    residual: Tensor | None,
    norm_weight: Tensor,
    eps: float,
    weight: Tensor,
    bias: Tensor | None,
    positions: Tensor,
    cos_sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    weight_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """`add_rms_norm` (`rms_norm` with no residual), `linear` and `rope_append_kv`, with their bits. Returns `q`.

    The rows of `weight` are the heads of Q, then K, then V. A few tokens take one launch.
    """
    rope = positions, cos_sin, k_cache, v_cache, slots
    if batch_invariant or _suits_gemv(x, weight_scale):
        q: Tensor = _qkv_gemv((x, residual, norm_weight, eps, weight, bias, weight_scale, *rope, k_scale, v_scale))
        return q
    normed = rms_norm(x, norm_weight, eps) if residual is None else add_rms_norm(x, residual, norm_weight, eps)
    q, k, v = reference.split_heads(linear(normed, weight, bias, weight_scale=weight_scale), k_cache)
    rope_append_kv(q, k, v, *rope, k_scale=k_scale, v_scale=v_scale)
    return q
