"""With P = exp(scale Q K^T - lse) and delta = rowsum(dO * O) - dlse:

dV = P^T dO,  dS = P * (dO V^T - delta),  dQ = scale dS K,  dK = scale dS^T Q,  dsink = -sum(exp(sink - lse) * delta)
"""

from collections.abc import Iterable
from itertools import pairwise

import torch
from torch import Tensor

from pyops.reference.attention import key_ranges, query_blocks

_Index = tuple[int | slice, ...]


def sink_attention_backward(
    grad_out: Tensor,
    grad_lse: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    kv_starts: Tensor | None,
    kv_ends: Tensor | None,
    window: int | None,
    scale: float | None,
    causal: bool,
    *gradients: Tensor,
) -> None:
    sequences = (((b,), (b, slice(*ends))) for b, ends in enumerate(key_ranges(k, kv_starts, kv_ends)))
    _backward(sequences, (grad_out, grad_lse, out, lse, q), k, v, sinks, window, scale, causal, *gradients)


def packed_sink_attention_backward(
    grad_out: Tensor,
    grad_lse: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    sinks: Tensor | None,
    max_len: int | None,
    window: int | None,
    scale: float | None,
    *gradients: Tensor,
) -> None:
    sequences = (((slice(*ends),), (slice(*ends),)) for ends in pairwise(offsets.tolist()))
    _backward(sequences, (grad_out, grad_lse, out, lse, q), k, v, sinks, window, scale, True, *gradients)


def _backward(
    sequences: Iterable[tuple[_Index, _Index]],
    by_query: tuple[Tensor, ...],
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    window: int | None,
    scale: float | None,
    causal: bool,
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    grad_sinks: Tensor | None = None,
) -> None:
    """`sequences` has the index of each one's queries, and that of its keys."""
    for each in grad_q, grad_k, grad_v, grad_sinks:
        if each is not None:
            each.zero_()
    scale = k.shape[-1] ** -0.5 if scale is None else scale
    limits = torch.finfo(torch.float32)
    for queries, keys in sequences:
        grad_out, grad_lse, out, lse, q = (each[queries].float() for each in by_query)
        delta = (grad_out * out).sum(-1) - grad_lse
        lse = lse.clamp(limits.min, limits.max)  # Or an infinite one would give exp(inf - inf).
        if sinks is not None and grad_sinks is not None:
            grad_sinks -= ((sinks.float().clamp(max=limits.max) - lse).exp() * delta).sum(0)
        grad_q[queries], grad_k[keys], grad_v[keys] = _sequence_backward(
            grad_out, delta, lse, q, k[keys].float(), v[keys].float(), window, scale, causal
        )


def _sequence_backward(
    grad_out: Tensor,
    delta: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: int | None,
    scale: float,
    causal: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    kv_len, kv_heads, _ = k.shape
    grad_q, grad_k, grad_v = (torch.zeros_like(each) for each in (q, k, v))

    for queries, keys, hidden in query_blocks(q, kv_len, window, causal):
        # h: KV heads, g: a group's heads, q: queries, k: keys, d: dim
        rows, grad_rows, row_lse, row_delta = (
            each[queries].unflatten(1, (kv_heads, -1)) for each in (q, grad_out, lse[..., None], delta[..., None])
        )
        p = torch.einsum("qhgd,khd->qhgk", rows, k[keys]).mul_(scale).sub_(row_lse).exp_()
        if hidden is not None:
            p.masked_fill_(hidden[:, None, None], 0)
        grad_scores = torch.einsum("qhgd,khd->qhgk", grad_rows, v[keys]).sub_(row_delta).mul_(p).mul_(scale)
        grad_q[queries] = torch.einsum("qhgk,khd->qhgd", grad_scores, k[keys]).flatten(1, 2)
        grad_k[keys] += torch.einsum("qhgk,qhgd->khd", grad_scores, rows)
        grad_v[keys] += torch.einsum("qhgk,qhgd->khd", p, grad_rows)
    return grad_q, grad_k, grad_v
