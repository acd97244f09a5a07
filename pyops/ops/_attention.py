"""Attention with sinks and a sliding window, over dense or paged keys."""

from numbers import Integral
from typing import Any, Literal, overload

import torch
from torch import Tensor

from pyops.ops._kv_cache import split_scales
from pyops.ops._registration import register
from pyops.reference import attention as reference

_INTEGERS = int, torch.SymInt, Integral  # the last for NumPy's
_PLAIN = *split_scales(None, None), None, True, False, False  # built once, which spares the host


def _fake(q: Tensor, *arguments: Any) -> tuple[Tensor, Tensor | None]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:-1], dtype=torch.float32) if arguments[-1] else None


_sink_attention = register("sink_attention", reference.sink_attention, _fake)
_paged_sink_attention = register("paged_sink_attention", reference.paged_sink_attention, _fake)
# For the flash_attn calls: `k` and `v` are `[keys, kv_heads, dim]`, in which each sequence has a range.
varlen_sink_attention = register("varlen_sink_attention", reference.varlen_sink_attention, _fake)


@overload
def sink_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None = None,
    *,
    window: int | None = None,
    scale: float | None = None,
    kv_starts: Tensor | None = None,
    kv_ends: Tensor | None = None,
    causal: bool = True,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    return_lse: Literal[False] = False,
) -> Tensor: ...
@overload
def sink_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None = None,
    *,
    window: int | None = None,
    scale: float | None = None,
    kv_starts: Tensor | None = None,
    kv_ends: Tensor | None = None,
    causal: bool = True,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...
@overload
def sink_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None = None,
    *,
    window: int | None = None,
    scale: float | None = None,
    kv_starts: Tensor | None = None,
    kv_ends: Tensor | None = None,
    causal: bool = True,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    return_lse: bool,
) -> Tensor | tuple[Tensor, Tensor]: ...
def sink_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None = None,
    *,
    window: int | None = None,
    scale: float | None = None,
    kv_starts: Tensor | None = None,
    kv_ends: Tensor | None = None,
    causal: bool = True,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention in which a sequence's last query sits on its last key.

    A query that sees no key gives zeros. Keys that no query sees never affect the result, even if NaN.

    Args:
        q: `[batch, q_len, q_heads, dim]` in bf16 or fp16 (or fp32 on the CPU). `dim` is 64 or 128 with
            stride 1; the other strides are multiples of 16 bytes.
        k: `[batch, kv_len, kv_heads, dim]`, likewise. `kv_heads` divides `q_heads`.
        v: like `k`.
        sinks: `[q_heads]` in bf16, fp16 or fp32: one more logit in each head's softmax, unscaled, with
            no value. `-inf` is the same as no sink.
        window: how many keys a query sees, its own included. None means all.
        scale: multiplies `q @ k.T`. None means `dim ** -0.5`.
        kv_starts: int32 `[batch]`. Sequence `b` has the keys `kv_starts[b] <= j < kv_ends[b]`.
        kv_ends: int32 `[batch]`. Both are clamped to `0..kv_len`.
        causal: False shows every query all its sequence's keys, and takes no `window`.
        batch_invariant: give each query the same bits whatever else is in the batch, and whether it comes
            in a prefill or a decode, at some cost in speed.
        out: where to write the result. It may be `q`.
        return_lse: return `(out, lse)`, where `lse` is the natural log of the softmax's denominator,
            sink included: fp32 `[batch, q_len, q_heads]`.
    """
    arguments = q, k, v, sinks, kv_starts, kv_ends, window, scale, causal, batch_invariant, bool(return_lse)
    results = _sink_attention(arguments, out)
    return results if return_lse else results[0]  # type: ignore[no-any-return]


@overload
def paged_sink_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    sinks: Tensor | None = None,
    *,
    q_offsets: Tensor | None = None,
    max_q_len: int | None = None,
    max_kv_len: int | None = None,
    window: int | None = None,
    scale: float | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    causal: bool = True,
    tree_mask: Tensor | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    return_lse: Literal[False] = False,
) -> Tensor: ...
@overload
def paged_sink_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    sinks: Tensor | None = None,
    *,
    q_offsets: Tensor | None = None,
    max_q_len: int | None = None,
    max_kv_len: int | None = None,
    window: int | None = None,
    scale: float | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    causal: bool = True,
    tree_mask: Tensor | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...
@overload
def paged_sink_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    sinks: Tensor | None = None,
    *,
    q_offsets: Tensor | None = None,
    max_q_len: int | None = None,
    max_kv_len: int | None = None,
    window: int | None = None,
    scale: float | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    causal: bool = True,
    tree_mask: Tensor | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    return_lse: bool,
) -> Tensor | tuple[Tensor, Tensor]: ...
def paged_sink_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    sinks: Tensor | None = None,
    *,
    q_offsets: Tensor | None = None,
    max_q_len: int | None = None,
    max_kv_len: int | None = None,
    window: int | None = None,
    scale: float | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    causal: bool = True,
    tree_mask: Tensor | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`sink_attention` for any mix of prefills and decodes over a paged cache.

    Args:
        q: `[tokens, q_heads, dim]`: the sequences' queries, one after another.
        k_cache: `[pages, page_size, kv_heads, dim]`, with any page size, in the dtype of `q` or
            `float8_e4m3fn`.
        v_cache: like `k_cache`.
        page_table: int32 `[batch, max_pages]`. Entries for keys that no query sees may hold anything, and
            no entry makes the op read outside the cache.
        kv_lens: int32 `[batch]`, the new tokens included. Clamped to what the table can hold.
        sinks: as in `sink_attention`, like `window`, `scale`, `causal`, `batch_invariant`, `out` and
            `return_lse`.
        q_offsets: int32 `[batch + 1]`, ascending: sequence `b` has the rows `q_offsets[b]:q_offsets[b + 1]`.
            Rows that belong to no sequence give zeros, with an lse of `-inf`. None means one query each.
        max_q_len: a bound on any sequence's queries, across graph replays too. None means `tokens`, or
            the width of `tree_mask`. The CPU refuses a longer sequence; a GPU gives it the right
            result or NaN.
        max_kv_len: a hint that never changes the result. The kernels do without it: they divide their
            work by the lengths that they find in `kv_lens`.
        k_scale: for an FP8 cache, what its keys are multiplied by: a float, or an fp32 tensor of one
            element or one per KV head. None means 1.
        v_scale: likewise, for values.
        tree_mask: bool `[tokens, max_q_len]`, up to 64 wide. `tree_mask[t, j]` says whether query `t` sees its
            sequence's `j`-th new token: a row marks a node's ancestors and itself. A node's position is the
            number of older keys plus its depth, and a window counts back from there.
    """
    if max_kv_len is not None and not (isinstance(max_kv_len, _INTEGERS) and max_kv_len >= 0):
        raise ValueError(f"pyops: max_kv_len must be an integer that is not negative, got {max_kv_len!r}")
    arguments = q, k_cache, v_cache, page_table, kv_lens, sinks, q_offsets, max_q_len, window, scale
    if (
        k_scale is None
        and v_scale is None
        and tree_mask is None
        and causal is True
        and not (batch_invariant or return_lse)
    ):
        return _paged_sink_attention(arguments + _PLAIN, out)[0]  # type: ignore[no-any-return]
    results = _paged_sink_attention(
        (*arguments, *split_scales(k_scale, v_scale), tree_mask, causal, batch_invariant, bool(return_lse)), out
    )
    return results if return_lse else results[0]  # type: ignore[no-any-return]
