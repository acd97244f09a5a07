"""Writing to a paged KV cache."""

from torch import Tensor

from pyops.ops._registration import register
from pyops.reference import kv_cache as reference

_append_kv = register("append_kv", reference.append_kv, lambda *_: None)
_rope_append_kv = register("rope_append_kv", reference.rope_append_kv, lambda *_: None)


def split_scales(
    k_scale: float | Tensor | None, v_scale: float | Tensor | None
) -> tuple[Tensor | None, float | None, Tensor | None, float | None]:
    """A schema has no unions, so each scale travels as a tensor or as a number."""
    if k_scale is None and v_scale is None:
        return None, None, None, None
    k = (k_scale, None) if isinstance(k_scale, Tensor) else (None, k_scale)
    v = (v_scale, None) if isinstance(v_scale, Tensor) else (None, v_scale)
    return *k, *v


def append_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
) -> None:
    """Writes `k` and `v` to the caches as they are: `rope_append_kv`, whose arguments these are, without RoPE."""
    _append_kv((k, v, k_cache, v_cache, slots, *split_scales(k_scale, v_scale)))


def rope_append_kv(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
) -> None:
    """Rotates `q` in place, and writes rotated `k` and plain `v` to the caches, in one launch.

    The two halves of a head are rotated, in fp32, and rounded once. `k` and `v` are left as they were.
    A token whose position or slot is out of range, such as -1, changes nothing.

    Args:
        q: `[tokens, q_heads, dim]`, with the dtypes and strides that `paged_sink_attention` takes.
        k: `[tokens, kv_heads, dim]`. `q`, `k` and `v` may be slices of one fused projection.
        v: like `k`.
        positions: int32 or int64 `[tokens]`: rows of `cos_sin`.
        cos_sin: fp32 `[positions, dim]`: `dim / 2` cosines, then as many sines. Rows are
            aligned like those of `q`.
        k_cache: `[pages, page_size, kv_heads, dim]`, in the dtype of `q` or `float8_e4m3fn`.
        v_cache: like `k_cache`.
        slots: int32 or int64 `[tokens]`, each `page * page_size + offset`. Those in range must differ.
        k_scale: for an FP8 cache, what keys are divided by before they saturate at 448: a float, or an
            fp32 tensor of one element or one per KV head. None means 1.
        v_scale: likewise, for values.
    """
    _rope_append_kv((q, k, v, positions, cos_sin, k_cache, v_cache, slots, *split_scales(k_scale, v_scale)))
