"""The ops as float64 formulas, each with the error that rounding may add. Nothing here uses pyops."""

import itertools
import math
from typing import NamedTuple

import torch

# What a short chain of fp32 sums, products and approximate functions may lose, relative to its result.
FP32_SLACK = 2.0**-19


class Expected(NamedTuple):
    value: torch.Tensor
    tolerance: torch.Tensor


def rounding(dtype):
    """The largest error of one rounding to `dtype`: relative for normal numbers, absolute for subnormal ones."""
    info = torch.finfo(dtype)
    return info.eps / 2, info.smallest_normal * info.eps / 2


def normalized(x, eps):
    x = x.double()
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def rms_norm(x, weight, eps, round_first=False):
    value = normalized(x, eps) * weight.double()
    relative, absolute = rounding(x.dtype)
    relative = (1 + relative) ** (2 if round_first else 1) - 1 + FP32_SLACK
    return Expected(value, relative * value.abs() + absolute * (1 + 2 * weight.double().abs()))


def merge_attention(out_a, lse_a, out_b, lse_b):
    """Returns (out, lse), for finite lses."""
    lses = torch.stack([lse_a, lse_b]).double()
    terms, lse = torch.stack([out_a, out_b]).double() * lses.softmax(0)[..., None], lses.logsumexp(0)
    (relative, absolute), value = rounding(out_a.dtype), terms.sum(0)
    slack = FP32_SLACK * (1 + (lses[0] - lses[1]).abs().clamp(max=128) / 4)[..., None] * terms.abs().sum(0)
    return Expected(value, relative * value.abs() + absolute + slack), Expected(lse, FP32_SLACK + 2.0**-23 * lse.abs())


def topk_route(logits, top_k, renormalize=True):
    """Returns (weights, ids)."""
    huge = torch.finfo(torch.float64).max / 4
    rank = logits.double().nan_to_num(nan=-2 * huge, neginf=-huge, posinf=huge) + 0.0  # -0.0 + 0.0 is 0.0
    rank, ids = rank.sort(dim=-1, descending=True, stable=True)
    gaps = rank - rank[:, :1]
    terms = (gaps[:, :top_k] if renormalize else gaps).exp()
    weights = (terms / terms.sum(-1, keepdim=True))[:, :top_k]
    relative = FP32_SLACK * (1 + gaps[:, :top_k].abs().clamp(max=128) / 4)
    return Expected(weights, relative * weights + 2.0**-125), ids[:, :top_k].int()


def scored_route(logits, top_k, *, renormalize, scoring, selection_bias, num_groups, top_groups, scale, error=0.0):
    """Returns (weights, ids, which rows are clear), for logits that are within `error` of the op's.

    In a clear row, no two values that decide it are so close that rounding could swap them. Exact ties are clear.
    """
    logits, huge = logits.double(), torch.finfo(torch.float64).max / 8
    rows, experts = logits.shape
    error = torch.as_tensor(error, dtype=torch.float64, device=logits.device)
    if scoring == "sigmoid":
        scores = (-logits).exp().add(1).reciprocal().nan_to_num(0.0)
        relative = FP32_SLACK * (1 - logits.nan_to_num().clamp(-128, 0) / 4)
    else:
        (ranked, tolerance), ranking = topk_route(logits, experts, renormalize=False)
        scores, tolerance = (torch.empty_like(logits).scatter(1, ranking.long(), part) for part in (ranked, tolerance))
        relative = (tolerance / scores).nan_to_num(0.0, 0.0)
    values, slack = logits, error.expand(rows, experts)
    if selection_bias is not None:
        values = torch.where(logits.isnan(), logits, scores + selection_bias.double())
        slack = scores * (relative + (2 * error).expm1()) + 2.0**-23 * values.nan_to_num(0, 0, 0).abs() + 2.0**-125

    def rank(values, slack, count):
        """The best `count` indices, and whether each of those is clear of the next."""
        ranked, indices = (values.nan_to_num(-2 * huge, huge, -huge) + 0.0).sort(descending=True, stable=True)
        gaps, slack = -ranked[..., : count + 1].diff(), slack.gather(-1, indices)[..., : count + 1]
        return indices[..., :count], ((gaps == 0) | (gaps > slack[..., 1:] + slack[..., :-1])).all(-1)

    groups, group_slack = (part.unflatten(1, (num_groups, -1)) for part in (values, slack))
    best, _ = rank(groups, group_slack, 1 if selection_bias is None else 2)
    kept, groups_are_clear = rank(groups.gather(2, best).sum(2), 2 * group_slack.gather(2, best).sum(2), top_groups)
    size = experts // num_groups
    eligible = (kept.sort().values[..., None] * size + torch.arange(size, device=logits.device)).flatten(1)
    places, is_clear = rank(values.gather(1, eligible), slack.gather(1, eligible), top_k)
    ids = eligible.gather(1, places)

    weights, relative = scores.gather(1, ids), relative.gather(1, ids)
    tolerance = weights * relative + 2.0**-125
    if renormalize and scoring == "sigmoid":
        total = weights.sum(-1, keepdim=True).clamp(min=2.0**-126)
        weights, tolerance = weights / total, (tolerance + weights / total * tolerance.sum(-1, keepdim=True)) / total
    elif renormalize:
        ranked, ranking = topk_route(logits.gather(1, ids), top_k)
        weights, tolerance = (torch.empty_like(weights).scatter(1, ranking.long(), part) for part in ranked)
    tolerance = tolerance + weights * (2 * error).expm1()
    return Expected(scale * weights, abs(scale) * tolerance + 2.0**-125), ids.int(), is_clear & groups_are_clear


def sort_routing(ids, num_experts):
    """Returns (order, expert_offsets)."""
    slots = [[] for _ in range(num_experts + 1)]
    for slot, expert in enumerate(ids.flatten().tolist()):
        slots[expert if 0 <= expert < num_experts else num_experts].append(slot)
    offsets = itertools.accumulate(map(len, slots[:-1]), initial=0)
    return ids.new_tensor(list(itertools.chain(*slots))), ids.new_tensor(list(offsets))


def linear(x, weight, bias, product_dtype=None):
    """`x @ weight.T + bias`, summed in fp32. The product may be rounded to `product_dtype` before the bias is added."""
    x, weight, bias = x.double(), weight.double(), 0.0 if bias is None else bias.double()
    product, (relative, absolute) = x @ weight.T, rounding(product_dtype) if product_dtype else (0, 0)
    error = FP32_SLACK * (x.abs() @ weight.abs().T + abs(bias)) + relative * product.abs() + absolute
    return Expected(product + bias, error)


def route(x, weight, bias, ids, renormalize=True):
    """Returns (weights, the gaps from the logits of `ids` to those that belong in their places, the gap allowed).

    Logits closer than their errors may rank either way, so this judges the `ids` that an op chose.
    """
    logits, error = linear(x, weight, bias)
    error = 2 * error.amax(-1, keepdim=True)  # of a difference between two logits
    (weights, tolerance), best = topk_route(logits, ids.shape[1], renormalize)
    gaps = logits.gather(1, best.long()) - logits.gather(1, ids.long())
    return Expected(weights, tolerance + weights * error.expm1()), gaps, error


def mxfp4(blocks, scales):
    """The matrices that `blocks` and `scales` stand for. A nibble is a sign, two bits of exponent, and one more."""
    codes = torch.arange(16, dtype=torch.float64, device=blocks.device)
    sign, exponent, mantissa = codes // 8, codes // 2 % 4, codes % 2
    values = (1 - 2 * sign) * torch.where(exponent == 0, mantissa / 2, (1 + mantissa / 2) * 2 ** (exponent - 1))
    factors = values.new_tensor([*(2.0 ** (scale - 127) for scale in range(255)), math.nan])
    nibbles = torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2)
    return values[nibbles.int()].mul_(factors[scales.int(), None]).flatten(-2)


def swiglu(projected, dtype, alpha, limit):
    """The activations, rounded to `dtype`, of an `Expected` first projection."""

    def activation(gate, up):
        gate = gate.clamp(max=limit)
        return gate / (1 + (-alpha * gate).exp()) * (up.clamp(-limit, limit) + 1)

    (gate, up), (gate_error, up_error) = (part.unflatten(1, (-1, 2)).unbind(2) for part in projected)
    value, (relative, absolute) = activation(gate, up), rounding(dtype)
    corners = torch.stack([activation(gate + i * gate_error, up + j * up_error) for i in (-1, 1) for j in (-1, 1)])
    relative += FP32_SLACK * (1 + (-alpha * gate).clamp(0, 128) / 4)
    return Expected(value, (corners - value).abs().amax(0) * (1 + relative) + relative * value.abs() + absolute)


def experts(x, weights, ids, tensors, alpha=1.702, limit=7.0):
    """`tensors` are those of either kind of experts. The dense kind rounds its products, as torch's own do."""
    product_dtype = x.dtype if "down" in tensors else None

    def matrix(name, expert):
        if name in tensors:
            return tensors[name][expert].double().T
        return mxfp4(tensors[f"{name}_blocks"][expert], tensors[f"{name}_scales"][expert])

    total, tolerance = x.new_zeros((2, *x.shape), dtype=torch.float64)
    for expert in set(ids.flatten().tolist()) & set(range(len(tensors["down_bias"]))):
        tokens, choices = (ids == expert).nonzero().T
        projected = linear(x[tokens], matrix("gate_up", expert), tensors["gate_up_bias"][expert], product_dtype)
        activations, down = swiglu(projected, x.dtype, alpha, limit), matrix("down", expert)
        value, error = linear(activations.value, down, tensors["down_bias"][expert], product_dtype)
        # The activations' errors are independent, and add in quadrature as those of attention's keys do.
        error += 4 * (activations.tolerance.square() @ down.square().T).sqrt()
        shares = weights[tokens, choices, None].double()
        total.index_add_(0, tokens, shares * value)
        tolerance.index_add_(0, tokens, shares.abs() * error)
    relative, absolute = rounding(x.dtype)
    return Expected(total, tolerance * (1 + relative) + relative * total.abs() + absolute)


def head_scale(scale, device):
    """A cache's scale in any of its forms, shaped to multiply [tokens, kv_heads, dim]."""
    return torch.as_tensor(1 if scale is None else scale, dtype=torch.float64, device=device).reshape(-1, 1)


def rope_append_kv(q, k, v, positions, cos_sin, k_cache, v_cache, slots, *, k_scale=None, v_scale=None):
    """Returns (q, the pages and offsets that are written, the keys there, the values there)."""
    (pages, page_size), positions, slots = k_cache.shape[:2], positions.long(), slots.long()
    live = (positions >= 0) & (positions < len(cos_sin)) & (slots >= 0) & (slots < pages * page_size)
    turns = torch.complex(*cos_sin[positions[live], None].double().chunk(2, -1))

    def rotated(heads):
        """Returns the values, and the size of the terms that they are sums of."""
        pairs = torch.complex(*heads[live].double().chunk(2, -1)) * turns
        return torch.cat([pairs.real, pairs.imag], -1), pairs.abs().repeat(1, 1, 2)

    def stored(value, size, dtype, scale=None):
        scale, limit = head_scale(scale, q.device), torch.finfo(dtype).max
        value, (relative, absolute) = (value / scale).clamp(-limit, limit), rounding(dtype)
        return Expected(value, relative * value.abs() + absolute + FP32_SLACK * size / scale)

    want_q = Expected(q.to(torch.float64, copy=True), torch.zeros_like(q, dtype=torch.float64))
    want_q.value[live], want_q.tolerance[live] = stored(*rotated(q), q.dtype)
    values = v[live].double()
    want_v = stored(values, values.abs(), v_cache.dtype, v_scale) if v_cache.dtype != v.dtype else Expected(values, 0)
    written = slots[live] // page_size, slots[live] % page_size
    return want_q, written, stored(*rotated(k), k_cache.dtype, k_scale), want_v


def first_key_seen(q_len, kv_len, window):
    """Where the keys that some query sees begin; they end at `kv_len`."""
    if q_len == 0:
        return kv_len
    return 0 if window is None else max(0, kv_len - q_len - window + 1)


def _seen_in_band(q_len, kv_len, window, device):
    age = torch.arange(kv_len - q_len, kv_len, device=device)[:, None] - torch.arange(kv_len, device=device)
    return (age >= 0) & (age < min(window or kv_len, kv_len))


def _seen_in_tree(tree, kv_len, window):
    marks = tree[:, : len(tree)].tolist()
    older, seen = kv_len - len(marks), torch.zeros(len(marks), kv_len, dtype=torch.bool)
    positions = [older + max(sum(row) - 1, 0) for row in marks]
    for node, row in enumerate(marks):
        earliest = -math.inf if window is None else positions[node] - window + 1
        seen[node, max(earliest, 0) : max(older, 0)] = True
        seen[
            node, [older + j for j, mark in enumerate(row) if mark and positions[j] >= earliest and older + j >= 0]
        ] = 1
    return seen


def _attend(q, k, v, sinks, visible, scale):
    """One sequence: q [q_len, q_heads, dim] on k, v [kv_len, kv_heads, dim]. Returns out, lse and their tolerances."""
    (q_len, q_heads, _), kv_heads, visible = q.shape, k.shape[1], visible.to(q.device)
    relative, absolute = rounding(q.dtype)
    q = q.double().unflatten(1, (kv_heads, -1)).permute(1, 2, 0, 3) * scale  # [kv_heads, group, q_len, dim]
    k, v = k.double(), v.double()

    logits = torch.einsum("hgqd,khd->hgqk", q, k).masked_fill(~visible, -math.inf)
    logits = torch.cat([logits, sinks.view(kv_heads, -1, 1, 1).expand(-1, -1, q_len, 1)], -1)
    lse = logits.logsumexp(-1, keepdim=True)
    shares = logits.softmax(-1).nan_to_num(nan=0.0)  # 0 / 0 with neither key nor sink
    p = shares[..., :-1]
    out = torch.einsum("hgqk,khd->hgqd", p, v)

    # A logit is an fp32 sum of terms as large as |q| |k|, and each probability is then rounded to the dtype. Those
    # errors are independent between keys, so they add in quadrature: the worst case would excuse anything in a long
    # context. Four times the root sum of the squared bounds is seven standard deviations.
    logit_error = FP32_SLACK * (2 + q.norm(dim=-1, keepdim=True) * k.norm(dim=-1).max() / 4)
    p_error = p * (relative + logit_error) + visible * absolute * shares.amax(-1, keepdim=True)
    spread = torch.einsum("hgqk,khd->hgqd", p_error.square(), v.square()).sqrt()
    out_tolerance = 4 * spread + (2 * relative + logit_error) * out.abs() + 2 * absolute + 2.0**-120
    lse_tolerance = logit_error + FP32_SLACK * (4 + lse.abs() / 4)
    results = out, lse, out_tolerance, lse_tolerance
    return [result.permute(2, 0, 1, 3).reshape(q_len, q_heads, -1) for result in results]


def _attend_all(q, sequences, sinks, window, scale, causal=True, tree_mask=None):
    """q [tokens, q_heads, dim]; `sequences` yields (first row, last row + 1, k, v). Returns (out, lse)."""
    _, q_heads, dim = q.shape
    scale = dim**-0.5 if scale is None else scale
    sinks = q.new_full((q_heads,), -math.inf).double() if sinks is None else sinks.double().contiguous()
    out, out_tolerance = q.new_zeros((2, *q.shape), dtype=torch.float64)
    lse, lse_tolerance = q.new_zeros((2, *q.shape[:2], 1), dtype=torch.float64)
    lse.fill_(-math.inf)
    for begin, end, k, v in sequences:
        step = max(1, 2**24 // (q_heads * max(1, len(k))))  # queries at a time, to bound memory
        for low in range(begin, end, step):
            high = min(low + step, end)
            if tree_mask is not None:
                keys, visible = (
                    slice(len(k)),
                    _seen_in_tree(tree_mask[begin:end], len(k), window)[low - begin : high - begin],
                )
            elif causal:
                last = max(0, len(k) - (end - high))
                keys = slice(first_key_seen(high - low, last, window), last)
                visible = _seen_in_band(high - low, last - keys.start, window, q.device)
            else:
                keys, visible = slice(len(k)), q.new_ones((high - low, len(k)), dtype=torch.bool)
            if keys.stop == 0:
                lse[low:high, :, 0] = sinks
                lse_tolerance[low:high, :, 0] = FP32_SLACK * (1 + sinks.abs() / 4)
            else:
                results = _attend(q[low:high], k[keys], v[keys], sinks, visible, scale)
                out[low:high], lse[low:high], out_tolerance[low:high], lse_tolerance[low:high] = results
    return Expected(out, out_tolerance), Expected(lse[..., 0], lse_tolerance[..., 0])


def sink_attention(
    q, k, v, sinks=None, *, window=None, scale=None, kv_starts=None, kv_ends=None, causal=True, **_hints
):
    """Returns (out, lse)."""
    batch, q_len, kv_len = *q.shape[:2], k.shape[1]
    starts = [0] * batch if kv_starts is None else kv_starts.clamp(0, kv_len).tolist()
    ends = [kv_len] * batch if kv_ends is None else kv_ends.clamp(0, kv_len).tolist()
    sequences = (
        (b * q_len, (b + 1) * q_len, k[b, start:end], v[b, start:end])
        for b, (start, end) in enumerate(zip(starts, ends, strict=True))
    )
    results = _attend_all(q.flatten(0, 1), sequences, sinks, window, scale, causal)
    return [Expected(*(part.unflatten(0, (batch, q_len)) for part in result)) for result in results]


def paged_sink_attention(
    q,
    k_cache,
    v_cache,
    page_table,
    kv_lens,
    sinks=None,
    *,
    q_offsets=None,
    window=None,
    scale=None,
    k_scale=None,
    v_scale=None,
    causal=True,
    tree_mask=None,
    **_hints,
):
    """Returns (out, lse)."""
    page_size, k_scale, v_scale = k_cache.shape[1], head_scale(k_scale, q.device), head_scale(v_scale, q.device)
    offsets = range(len(kv_lens) + 1) if q_offsets is None else q_offsets.tolist()

    def sequences():
        for b, kv_len in enumerate(kv_lens.clamp(0, page_table.shape[1] * page_size).tolist()):
            begin, end = offsets[b], offsets[b + 1]
            if begin == end:
                continue
            positions = torch.arange(first_key_seen(end - begin, kv_len, window), kv_len, device=q.device)
            slots = page_table[b, positions // page_size].long(), positions % page_size
            yield begin, end, k_cache[slots].double() * k_scale, v_cache[slots].double() * v_scale

    return _attend_all(q, sequences(), sinks, window, scale, causal, tree_mask)
