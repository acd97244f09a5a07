"""The ops as float64 formulas that torch differentiates, and the comparison of an op's gradients with theirs.

A formula returns its op's float results. Its roundings count as the identity.
"""

import math

import torch

from . import formulas
from .support import Random, assert_within, poisoned_allocations


def rounded(value, dtype):
    return value + (value.to(dtype).double() - value).detach()


def rms_norm(dtype, x, weight, eps, round_first=False):
    normed = formulas.normalized(x, eps)
    return [(rounded(normed, dtype) if round_first else normed) * weight]


def add_rms_norm(dtype, x, residual, weight, eps, round_first=False):
    total = rounded(x + residual, dtype)
    return [*rms_norm(dtype, total, weight, eps, round_first), total]


def topk_route(ids, logits, renormalize=True, scoring="softmax", scale=1.0, **_choosing):
    scores = (logits.sigmoid() if scoring == "sigmoid" else logits.softmax(-1)).gather(1, ids.long())
    return [scale * (scores / scores.sum(-1, keepdim=True) if renormalize else scores)]


def route(ids, x, weight, bias, **options):
    return topk_route(ids, x @ weight.T + (0 if bias is None else bias), **options)


def add_norm_route(dtype, ids, x, residual, norm_weight, eps, **router):
    normed, total = add_rms_norm(dtype, x, residual, norm_weight, eps)
    return [normed, *route(ids, rounded(normed, dtype), **router), total]


def experts(case, x, weights, ids, **tensors):
    def project(rows, name, expert):
        if name in tensors:
            product = rounded(rows @ tensors[name][expert], case.dtype)
        else:
            product = rows @ formulas.mxfp4(tensors[f"{name}_blocks"][expert], tensors[f"{name}_scales"][expert]).T
        return product + tensors[f"{name}_bias"][expert]

    total = torch.zeros_like(x)
    for expert in range(case.experts):
        tokens, choices = (ids == expert).nonzero().T
        projected = project(x[tokens], "gate_up", expert)
        gate, up = projected[:, 0::2].clamp(max=case.limit), projected[:, 1::2].clamp(-case.limit, case.limit)
        activations = rounded(gate * (case.alpha * gate).sigmoid() * (up + 1), case.dtype)
        total = total.index_add(0, tokens, weights[tokens, choices, None] * project(activations, "down", expert))
    return [total]


def _attend(q, k, v, sinks, seen, scale):
    """`seen` is `[..., queries, keys]`. Keys that are not may be NaN."""
    k, v = (each.nan_to_num().repeat_interleave(q.shape[-2] // k.shape[-2], -2) for each in (k, v))
    logits = torch.einsum("...qhd,...khd->...qhk", q, k) * (q.shape[-1] ** -0.5 if scale is None else scale)
    sinks = q.new_full(q.shape[-2:-1], -math.inf) if sinks is None else sinks
    logits = torch.cat([logits.masked_fill(~seen[..., None, :], -math.inf), sinks.expand(q.shape[:-1])[..., None]], -1)
    is_void = logits.isneginf().all(-1, keepdim=True)
    logits = logits.masked_fill(is_void, 0)
    out = torch.einsum("...qhk,...khd->...qhd", logits.softmax(-1)[..., :-1], v)
    return [out.masked_fill(is_void, 0), logits.logsumexp(-1).masked_fill(is_void[..., 0], 0)]


def sink_attention(q, k, v, sinks, kv_starts, kv_ends, window, scale, causal, **_hints):
    (batch, q_len), keys = q.shape[:2], torch.arange(k.shape[1], device=q.device)
    starts, ends = (
        (keys.new_full((batch,), default) if given is None else given.clamp(0, len(keys)))[:, None, None]
        for given, default in ((kv_starts, 0), (kv_ends, len(keys)))
    )
    age = ends - q_len + torch.arange(q_len, device=q.device)[:, None] - keys
    is_in_band = (age >= 0) & (age < (window or math.inf)) | (not causal)
    return _attend(q, k, v, sinks, (keys >= starts) & (keys < ends) & is_in_band, scale)


def packed_sink_attention(q, k, v, offsets, sinks, window, scale, **_hints):
    tokens = torch.arange(len(q), device=q.device)
    documents, age = torch.searchsorted(offsets, tokens.int(), right=True), tokens[:, None] - tokens
    is_inside = ((documents > 0) & (documents < len(offsets)))[:, None]
    seen = is_inside & (documents[:, None] == documents) & (age >= 0) & (age < (window or math.inf))
    out, lse = _attend(q.nan_to_num(), k, v, sinks, seen, scale)
    return [out, lse.masked_fill(~is_inside, 0)]


def learning(call, dtype=None):
    """`call` on new leaves for its float tensors, with their strides, and those leaves."""
    leaves = {
        name: (tensor.to(dtype) if dtype else tensor).detach().requires_grad_()
        for name, tensor in call.tensors.items()
        if tensor.is_floating_point() and name != "selection_bias"
    }
    return call.replace(**leaves), leaves


def gradients(results, leaves):
    """Of a seeded sum of the float results, which is the same in every dtype."""
    results = [each for each in results if each.is_floating_point()]
    random = Random(results[0].device.type, 7)
    incoming = [(random.integers(each.shape, 65).to(each.dtype) - 32) / 16 for each in results]
    return dict(zip(leaves, torch.autograd.grad(results, list(leaves.values()), incoming), strict=True))


def size_of_sinks_terms(call, formula):
    """A sink's gradient is a sum over the queries, which may cancel. Its terms' roundings do not."""
    exact, leaves = learning(call, torch.float64)
    terms = {"sinks": leaves["sinks"].expand(leaves["q"].shape[:-1])}
    return gradients(formula(**exact.arguments | terms), terms)["sinks"].flatten(0, -2).norm(dim=0)


def check(call, formula, noise=0.0):
    """Each element is within its own rounding, and a share of its tensor's root mean square.

    `noise` is that share, in roundings of the first argument's dtype, for a backward pass that rounds on its way.
    """
    exact, exact_leaves = learning(call, torch.float64)
    want = gradients(formula(**exact.arguments), exact_leaves)
    call, leaves = learning(call)
    with poisoned_allocations():
        got = gradients(call(), leaves)
    rounding, _ = formulas.rounding(next(iter(leaves.values())).dtype)
    share = 32 * formulas.FP32_SLACK + noise * rounding
    for name, value in want.items():
        assert got[name].dtype == leaves[name].dtype
        relative, absolute = formulas.rounding(got[name].dtype)
        size = value.abs() + (value.square().sum() / max(1, value.count_nonzero())).sqrt()
        if name == "sinks":
            absolute = absolute + 2 * rounding * size_of_sinks_terms(call, formula)
        assert_within(got[name], (value, relative * value.abs() + absolute + share * size), f"the gradient of {name}")
    return got
