from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from pyops.reference.kv_cache import head_scale

# Queries go a block at a time, so that memory is linear in the length and a window's cost does not depend on it.
_MAX_BLOCK_QUERIES = 128
_MAX_BLOCK_SCORES = 2**23


def sink_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    kv_starts: Tensor | None,
    kv_ends: Tensor | None,
    window: int | None,
    scale: float | None,
    causal: bool,
    batch_invariant: bool,
    out: Tensor,
    lse: Tensor | None,
) -> None:
    attend = partial(_attend, sinks, window, scale, causal, batch_invariant)
    for b, (start, end) in enumerate(key_ranges(k, kv_starts, kv_ends)):
        seen = slice(max(start, _first_seen_key(q.shape[1], end, window)), end)
        attend(q[b], k[b, seen], v[b, seen], out[b], None if lse is None else lse[b])


def varlen_sink_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_starts: Tensor,
    kv_ends: Tensor,
    sinks: Tensor | None,
    q_offsets: Tensor,
    max_q_len: int | None,
    window: int | None,
    scale: float | None,
    k_scales: Tensor | None,
    v_scales: Tensor | None,
    causal: bool,
    batch_invariant: bool,
    out: Tensor,
    lse: Tensor | None,
) -> None:
    attend = partial(_attend, sinks, window, scale, causal, batch_invariant)
    starts, ends = kv_starts.clamp(0, len(k)).tolist(), kv_ends.clamp(0, len(k)).tolist()
    for b, rows in _sequences(_checked_offsets(q_offsets, len(q), max_q_len), out, lse):
        seen = slice(max(starts[b], _first_seen_key(len(q[rows]), ends[b], window)), ends[b])
        keys, values = k[seen].float() * head_scale(k_scales), v[seen].float() * head_scale(v_scales)
        attend(q[rows], keys, values, out[rows], None if lse is None else lse[rows])


def packed_sink_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    sinks: Tensor | None,
    max_len: int | None,
    window: int | None,
    scale: float | None,
    out: Tensor,
    lse: Tensor | None,
) -> None:
    for _, rows in _sequences(_checked_offsets(offsets, len(q), max_len, "offsets", "max_len"), out, lse):
        results = out[rows], None if lse is None else lse[rows]
        _attend(sinks, window, scale, True, False, q[rows], k[rows], v[rows], *results)


def paged_sink_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    sinks: Tensor | None,
    q_offsets: Tensor | None,
    max_q_len: int | None,
    window: int | None,
    scale: float | None,
    k_scales: Tensor | None,
    k_scale: float | None,
    v_scales: Tensor | None,
    v_scale: float | None,
    tree_mask: Tensor | None,
    causal: bool,
    batch_invariant: bool,
    out: Tensor,
    lse: Tensor | None,
) -> None:
    attend = partial(_attend, sinks, window, scale, causal, batch_invariant)
    if tree_mask is not None and max_q_len is None:
        max_q_len = tree_mask.shape[1]
    num_pages, page_size = k_cache.shape[:2]
    ends = kv_lens.long().clamp(0, page_table.shape[1] * page_size if num_pages else 0).tolist()
    for b, rows in _sequences(_checked_offsets(q_offsets, len(q), max_q_len), out, lse):
        seen = torch.arange(_first_seen_key(len(q[rows]), ends[b], window), ends[b], device=q.device)
        slots = page_table[b, seen // page_size].long().clamp(0, num_pages - 1), seen % page_size
        keys = k_cache[slots].float().mul_(head_scale(k_scales, k_scale))
        values = v_cache[slots].float().mul_(head_scale(v_scales, v_scale))
        tree = None if tree_mask is None else tree_mask[rows, : len(q[rows])]
        attend(q[rows], keys, values, out[rows], None if lse is None else lse[rows], tree)


def key_ranges(k: Tensor, kv_starts: Tensor | None, kv_ends: Tensor | None) -> Iterator[tuple[int, int]]:
    """Where each sequence's keys start and end, in a dense batch."""
    batch, kv_len = k.shape[:2]
    starts = [0] * batch if kv_starts is None else kv_starts.clamp(0, kv_len).tolist()
    ends = [kv_len] * batch if kv_ends is None else kv_ends.clamp(0, kv_len).tolist()
    return zip(starts, ends, strict=True)


def query_blocks(
    q: Tensor, kv_len: int, window: int | None, causal: bool, one_at_a_time: bool = False
) -> Iterator[tuple[slice, slice, Tensor | None]]:
    """A sequence's queries in blocks, each with the keys that it sees and, if causal, which each query does not."""
    q_len, q_heads, _ = q.shape
    window = min(window, kv_len) if window and causal else kv_len
    block = 1 if one_at_a_time else max(1, min(_MAX_BLOCK_QUERIES, _MAX_BLOCK_SCORES // (q_heads * max(window, 1))))
    for begin in range(0, q_len, block):
        end = min(begin + block, q_len)
        if not causal:
            yield slice(begin, end), slice(kv_len), None
            continue
        end_key = max(0, kv_len - q_len + end)
        first_key = _first_seen_key(end - begin, end_key, window)
        positions = torch.arange(begin, end, device=q.device) + (kv_len - q_len)
        distances = positions[:, None] - torch.arange(first_key, end_key, device=q.device)
        yield slice(begin, end), slice(first_key, end_key), (distances < 0) | (distances >= window)


def _sequences(offsets: list[int], out: Tensor, lse: Tensor | None) -> list[tuple[int, slice]]:
    """Each sequence that has queries, with its rows. Clears the rows that belong to none."""
    for padding in slice(offsets[0]), slice(offsets[-1], None):
        out[padding] = 0
        if lse is not None:
            lse[padding] = -torch.inf
    return [(b, slice(begin, end)) for b, (begin, end) in enumerate(pairwise(offsets)) if begin < end]


def _checked_offsets(
    q_offsets: Tensor | None, tokens: int, max_q_len: int | None, name: str = "q_offsets", bound: str = "max_q_len"
) -> list[int]:
    """The CPU can read the offsets without waiting for a device, so it reports what a kernel could only contain."""
    if q_offsets is None:
        return list(range(tokens + 1))
    offsets: list[int] = q_offsets.tolist()
    if any(after < before for before, after in pairwise([0, *offsets, tokens])):
        raise ValueError(f"{name} must ascend from 0 to at most the {tokens} tokens of q, got {offsets}")
    longest = max((end - begin for begin, end in pairwise(offsets)), default=0)
    if max_q_len is not None and longest > max_q_len:
        raise ValueError(f"{bound} must bound every sequence's queries: got {max_q_len}, but one has {longest}")
    return offsets


def _first_seen_key(q_len: int, kv_end: int, window: int | None) -> int:
    return 0 if window is None else max(0, kv_end - q_len - window + 1)


def _seen_in_tree(tree: Tensor, kv_len: int, window: int | None) -> Tensor:
    """Which of `kv_len` keys each node sees. The last of them are the nodes' own."""
    num_older = kv_len - len(tree)
    depths = (tree.sum(-1) - 1).clamp(min=0)
    positions = torch.cat([torch.arange(-max(num_older, 0), 0, device=tree.device), depths])
    seen = F.pad(tree, (max(num_older, 0), 0), value=True)
    if window is not None:
        seen = seen & (depths[:, None] - positions < window)
    return seen[:, max(-num_older, 0) :]


def _attend(
    sinks: Tensor | None,
    window: int | None,
    scale: float | None,
    causal: bool,
    one_at_a_time: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor | None,
    tree: Tensor | None = None,
) -> None:
    """One sequence: `q` is `[q_len, q_heads, dim]`; `k` and `v` are `[kv_len, kv_heads, dim]`."""
    (q_len, q_heads, dim), (kv_len, kv_heads, _) = q.shape, k.shape
    seen = None if tree is None else _seen_in_tree(tree, kv_len, window)
    is_band = causal and tree is None
    scale = dim**-0.5 if scale is None else scale
    k, v = k.float().transpose(0, 1), v.float().transpose(0, 1)
    no_sinks = q.new_full((q_heads,), -torch.inf)
    if sinks is None and is_band and not one_at_a_time and 0 < q_len == kv_len <= (window or kv_len) and scale > 0:
        # Plain causal attention. Torch's own is fused, and leaves the bits of a patched fp32 model as they were.
        heads_first = q.float().transpose(0, 1)[None], k[None], v[None]
        result = F.scaled_dot_product_attention(*heads_first, is_causal=True, scale=scale, enable_gqa=True)
        if lse is not None:  # by the path below
            _attend(no_sinks, None, scale, True, False, q, k.transpose(0, 1), v.transpose(0, 1), out, lse)
        out.copy_(result[0].transpose(0, 1))
        return

    sinks = no_sinks if sinks is None else sinks
    sinks = sinks.float().reshape(kv_heads, -1, 1, 1)

    for queries, keys, hidden in query_blocks(q, kv_len, window, is_band, one_at_a_time):
        # [kv_heads, group, queries, keys], with the sink as one more key
        rows = q[queries].float().transpose(0, 1).reshape(kv_heads, -1, dim)
        scores = (rows @ k[:, keys].mT * scale).unflatten(1, (q_heads // kv_heads, -1))
        if hidden is not None:
            scores.masked_fill_(hidden, -torch.inf)
        elif seen is not None:
            scores.masked_fill_(~seen[queries], -torch.inf)
        scores = torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], dim=-1)

        limits = torch.finfo(torch.float32)
        row_max = scores.amax(-1, keepdim=True).clamp_(limits.min, limits.max)
        p = scores.sub_(row_max).exp_()
        row_sum = p.sum(-1, keepdim=True)
        values = (p[..., :-1].flatten(1, 2) @ v[:, keys]).unflatten(1, (q_heads // kv_heads, -1))
        out[queries] = (values / row_sum.clamp(min=limits.tiny)).flatten(0, 1).transpose(0, 1)
        if lse is not None:
            lse[queries] = (row_max + row_sum.log()).reshape(q_heads, -1).T
