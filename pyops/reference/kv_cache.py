from typing import Any

import torch
from torch import Tensor


def head_scale(scales: Tensor | None, scale: float | None = None) -> Tensor | float:
    """A cache's scale, shaped to multiply `[tokens, kv_heads, dim]`."""
    return scales.reshape(-1, 1) if scales is not None else scale or 1.0


def _exist(slots: Tensor, cache: Tensor) -> Tensor:
    return (slots >= 0) & (slots.long() < cache.shape[0] * cache.shape[1])


def append_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    k_scales: Tensor | None,
    k_scale: float | None,
    v_scales: Tensor | None,
    v_scale: float | None,
) -> None:
    live, page_size = _exist(slots, k_cache), k_cache.shape[1]
    places = slots[live] // page_size, slots[live] % page_size
    for cache, heads, scales in (k_cache, k[live], (k_scales, k_scale)), (v_cache, v[live], (v_scales, v_scale)):
        if cache.dtype == torch.float8_e4m3fn:
            limit = torch.finfo(cache.dtype).max
            heads = (heads.float() / head_scale(*scales)).clamp(-limit, limit)
        cache[places] = heads.to(cache.dtype)


def rope_append_kv(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *scales: Any,
) -> None:
    live = (positions >= 0) & (positions.long() < len(cos_sin)) & _exist(slots, k_cache)
    cos, sin = cos_sin[positions[live], None].chunk(2, dim=-1)

    def rotate(heads: Tensor) -> Tensor:
        a, b = heads[live].float().chunk(2, dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)

    append_kv(rotate(k), v[live], k_cache, v_cache, slots[live], *scales)
    q[live] = rotate(q).to(q.dtype)
