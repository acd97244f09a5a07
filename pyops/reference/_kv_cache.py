import torch
from torch import Tensor


def head_scale(scales: Tensor | None, scale: float | None = None) -> Tensor | float:
    """A cache's scale, shaped to multiply `[tokens, kv_heads, dim]`."""
    return scales.reshape(-1, 1) if scales is not None else scale or 1.0


def rope_append_kv(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    k_scales: Tensor | None,
    k_scale: float | None,
    v_scales: Tensor | None,
    v_scale: float | None,
) -> None:
    num_pages, page_size = k_cache.shape[:2]
    positions, slots = positions.long(), slots.long()
    live = (positions >= 0) & (positions < len(cos_sin)) & (slots >= 0) & (slots < num_pages * page_size)
    cos, sin = cos_sin[positions[live], None].chunk(2, dim=-1)
    places = slots[live] // page_size, slots[live] % page_size

    def rotate(heads: Tensor) -> Tensor:
        a, b = heads[live].float().chunk(2, dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)

    def append(cache: Tensor, heads: Tensor, scale: Tensor | float) -> None:
        if cache.dtype == torch.float8_e4m3fn:
            limit = torch.finfo(cache.dtype).max
            heads = (heads / scale).clamp(-limit, limit)
        cache[places] = heads.to(cache.dtype)

    append(k_cache, rotate(k), head_scale(k_scales, k_scale))
    append(v_cache, v[live].float(), head_scale(v_scales, v_scale))
    q[live] = rotate(q).to(q.dtype)
