"""FlashAttention's signatures, translated to the paged and the packed op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyops.integrations.flash_attn._fp8 import FP8, dequantize, scale_heads_
from pyops.integrations.flash_attn._options import check_options, either, translate_mask
from pyops.ops import paged_sink_attention, varlen_sink_attention


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: None = None,
    v: None = None,
    qv: None = None,
    rotary_cos: None = None,
    rotary_sin: None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: None = None,
    cache_leftpad: None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = (-1, -1),
    *,
    block_table: Tensor | None = None,
    rotary_interleaved: bool = True,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
    s_aux: Tensor | None = None,
    out: Tensor | None = None,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over a cache that already holds the new tokens, as SGLang, LightLLM and nano-vllm call it.

    Args:
        q: `[tokens, q_heads, dim]` with `cu_seqlens_q`, or `[batch, q_len, q_heads, dim]` without.
        k_cache: `[pages, page_size, kv_heads, dim]` with `page_table`, or `[batch, kv_len, kv_heads, dim]` without.
        v_cache: like `k_cache`.
        cache_seqlens: int32 `[batch]`, or one length for all. None means all that the cache or table holds.
        page_table: int32 `[batch, max_pages]`. Also spelled `block_table`.
        cu_seqlens_k_new: ignored, like `rotary_seqlens` and `rotary_interleaved`: they describe the new keys
            `k`, which are refused.

    The other arguments and the result are those of `flash_attn_varlen_func`. For a `q` of four dimensions the lse
    is `[batch, q_heads, q_len]`.
    """
    if not (k is v is qv is rotary_cos is rotary_sin is cache_batch_idx is cache_leftpad is None):
        check_options({"k": k, "v": v, "qv": qv, "rotary_cos": rotary_cos, "rotary_sin": rotary_sin})
        check_options({"cache_batch_idx": cache_batch_idx, "cache_leftpad": cache_leftpad})
    check_options(options)
    sinks = either("sinks", sinks, "s_aux", s_aux)
    page_table = either("page_table", page_table, "block_table", block_table)

    if page_table is None:  # each sequence has one long page
        page_table = torch.arange(len(k_cache), dtype=torch.int32, device=q.device)[:, None]
    if not isinstance(cache_seqlens, Tensor):
        length = page_table.shape[-1] * k_cache.shape[1] if cache_seqlens is None else cache_seqlens
        cache_seqlens = page_table.new_full(page_table.shape[:1], length)

    rows, out_rows = q, out
    if cu_seqlens_q is None:
        rows, out_rows, cu_seqlens_q = _pack_batch(q, out)
        max_seqlen_q = q.shape[1]
    causal, window = translate_mask(causal, window_size, max_seqlen_q)
    descales = q_descale, k_descale, v_descale
    queries, k_scale, v_scale, out_scale = dequantize(rows, k_cache, descales, cu_seqlens_q, out_rows, num_splits == 1)
    attended = paged_sink_attention(
        queries,
        k_cache,
        v_cache,
        page_table,
        cache_seqlens,
        sinks,
        q_offsets=cu_seqlens_q,
        max_q_len=max_seqlen_q,
        window=window,
        scale=softmax_scale,
        k_scale=k_scale,
        v_scale=v_scale,
        causal=causal,
        batch_invariant=num_splits == 1,
        out=out_rows,
        return_lse=return_softmax_lse,
    )
    result, lse = _descaled(attended, out_scale)
    if rows is not q:
        result, lse = result.view(q.shape), None if lse is None else lse.view(q.shape[:-1])
        if out is not None:
            result = out.copy_(result) if out_rows is None else out
    return _result(result, lse)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    *,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = (-1, -1),
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
    s_aux: Tensor | None = None,
    out: Tensor | None = None,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention for packed queries, over packed keys or, as vLLM and nano-vllm call it, a paged cache.

    Args:
        q: `[tokens, q_heads, dim]`. It may be `float8_e4m3fn` if `k` and `v` are.
        k: `[keys, kv_heads, dim]` with `cu_seqlens_k`, or `[pages, page_size, kv_heads, dim]` with `block_table`.
        v: like `k`.
        cu_seqlens_q: int32 `[batch + 1]`: where each sequence's queries start.
        cu_seqlens_k: likewise, for keys. With `block_table`, only its differences matter.
        max_seqlen_q: a bound on any sequence's queries, across graph replays too. None means `tokens`.
        max_seqlen_k: ignored.
        seqused_k: int32 `[batch]`: each sequence's keys, in place of the differences of `cu_seqlens_k`.
        block_table: int32 `[batch, max_pages]`. Also spelled `page_table`.
        softmax_scale: None means `dim ** -0.5`.
        causal: False shows each query all its sequence's keys, unless `window_size` hides some.
        window_size: `(left, right)`. A query sees its own key and `left` before it; -1 means all. A window that
            reaches later keys is refused.
        q_descale: fp32 `[batch, kv_heads]`: what an FP8 `q` is multiplied by. Ignored for other dtypes.
        k_descale: likewise for `k`, as `v_descale` is for `v`.
        num_splits: 1 asks for batch invariance, which is slower. Other values are ignored.
        return_softmax_lse: return `(out, lse)`, with a contiguous fp32 `[q_heads, tokens]` that includes the sink.
        sinks: `[q_heads]`, as in `pyops.sink_attention`. Also spelled `s_aux`.
        out: where to write the result, which has the shape and dtype of `q`, or is bf16 for an FP8 `q`.
        options: FlashAttention's other keywords. Tuning hints are ignored; the rest must be turned off.
    """
    check_options(options)
    if not isinstance(cu_seqlens_q, Tensor):
        raise TypeError(
            f"cu_seqlens_q must be a tensor, got {type(cu_seqlens_q).__name__}; "
            "vLLM's build orders the lengths differently, so pass them by keyword"
        )
    page_table = either("block_table", block_table, "page_table", page_table)
    sinks = either("sinks", sinks, "s_aux", s_aux)
    if page_table is not None:
        if seqused_k is not None:
            kv_ends = seqused_k
        elif cu_seqlens_k is not None:
            kv_ends = cu_seqlens_k.diff()
        else:
            raise ValueError("with block_table, the lengths must be in seqused_k or cu_seqlens_k; got neither")
    elif cu_seqlens_k is None:
        raise ValueError("cu_seqlens_k is required for packed keys, and block_table for paged ones; got neither")
    else:
        kv_starts = cu_seqlens_k[:-1]
        kv_ends = cu_seqlens_k[1:] if seqused_k is None else kv_starts + seqused_k

    causal, window = translate_mask(causal, window_size, max_seqlen_q)
    descales = q_descale, k_descale, v_descale
    q, k_scale, v_scale, out_scale = dequantize(q, k, descales, cu_seqlens_q, out, num_splits == 1)
    if page_table is None:
        keys, queries = (k, v, kv_starts, kv_ends, sinks), (cu_seqlens_q, max_seqlen_q, window, softmax_scale)
        flags = causal, num_splits == 1, return_softmax_lse
        attended = varlen_sink_attention((q, *keys, *queries, k_scale, v_scale, *flags), out)
    else:
        attended = paged_sink_attention(
            q,
            k,
            v,
            page_table,
            kv_ends,
            sinks,
            q_offsets=cu_seqlens_q,
            max_q_len=max_seqlen_q,
            window=window,
            scale=softmax_scale,
            k_scale=k_scale,
            v_scale=v_scale,
            causal=causal,
            batch_invariant=num_splits == 1,
            out=out,
            return_lse=return_softmax_lse,
        )
    return _result(*_descaled(attended, out_scale))


def get_scheduler_metadata(*args: Any, **kwargs: Any) -> None:
    """Returns None, which engines take for "no plan": the kernels divide their work as they run."""


def _pack_batch(q: Tensor, out: Tensor | None) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The rows of `q`, the rows of `out` if they can be viewed so, and the offsets of sequences of equal length."""
    if q.dim() != 4:
        raise ValueError(f"q must be [batch, q_len, q_heads, dim] when cu_seqlens_q is None, got {list(q.shape)}")
    if out is not None and out.shape != q.shape:
        raise ValueError(f"out must have the shape of q, {list(q.shape)}, got {list(out.shape)}")
    if out is not None and q.dtype not in (out.dtype, FP8):
        raise ValueError(f"out must have the dtype of q, {q.dtype}, got {out.dtype}")
    batch, q_len = q.shape[:2]
    offsets = None if q_len == 1 else torch.arange(batch + 1, dtype=torch.int32, device=q.device) * q_len
    return q.flatten(0, 1), out.flatten(0, 1) if out is not None and out.is_contiguous() else None, offsets


def _descaled(
    attended: Tensor | tuple[Tensor, Tensor | None], out_scale: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """An op's output, times what `dequantize` left for it, and its lse if it gave one."""
    out, lse = (attended, None) if isinstance(attended, Tensor) else attended
    return out if out_scale is None else scale_heads_(out, out_scale), lse


def _result(out: Tensor, lse: Tensor | None) -> Tensor | tuple[Tensor, Tensor]:
    # Heads come first in FlashAttention's lse. A view would not do: engines hand it to kernels of their own.
    return out if lse is None else (out, lse.mT.contiguous())
