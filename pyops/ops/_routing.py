"""Top-k routing for mixture-of-experts layers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyops.ops._registration import register
from pyops.reference import routing as reference


def _fake_sort(weights: Tensor, ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    return ids.new_empty(ids.numel()), ids.new_empty(num_experts + 1)


def _fake_routing(x: Tensor, num_experts: int, top_k: int, renormalize: bool, sort: bool) -> tuple[Tensor | None, ...]:
    weights, ids = (x.new_empty(x.shape[0], top_k, dtype=dtype) for dtype in (torch.float32, torch.int32))
    return weights, ids, *(_fake_sort(weights, ids, num_experts) if sort else (None, None))


def _fake_route(x: Tensor, weight: Tensor, bias: Tensor | None, *choice: Any) -> tuple[Tensor | None, ...]:
    return _fake_routing(x, weight.shape[0], *choice[:-1])


_sort_routing = register("sort_routing", reference.sort_routing, _fake_sort)
_topk_route = register("topk_route", reference.topk_route, lambda x, *choice: _fake_routing(x, x.shape[1], *choice))
_route = register("route", reference.route, _fake_route)
_add_norm_route = register(
    "add_norm_route",
    reference.add_norm_route,
    lambda x, residual, norm_weight, eps, *router: (torch.empty_like(x), *_fake_route(x, *router)),
)


class Routing(NamedTuple):
    """The experts that each token goes to."""

    weights: Tensor
    """fp32 `[tokens, top_k]`, largest first."""
    ids: Tensor
    """int32 `[tokens, top_k]`, distinct within a row."""
    order: Tensor | None = None
    """int32 `[tokens * top_k]`, the stable argsort of `ids.flatten()`; None if unsorted."""
    expert_offsets: Tensor | None = None
    """int32 `[experts + 1]`: expert `e` owns `order[offsets[e]:offsets[e + 1]]`; None if unsorted."""


def topk_route(logits: Tensor, top_k: int, *, renormalize: bool = True, sort: bool = False) -> Routing:
    """Chooses each token's `top_k` experts, and weighs them by a softmax.

    The lower id wins a tie. NaN ranks below everything and weighs nothing. If a row's largest logit is
    infinite, or all are NaN, the experts that tie for first place share the weight equally.

    Args:
        logits: `[tokens, experts]` in bf16, fp16 or fp32, with any strides and 1 to 512 experts.
        top_k: 1 to 16.
        renormalize: take the softmax over the chosen logits; otherwise, over all of them.
        sort: also give `order` and `expert_offsets`, as `sort_routing` does.
    """
    return Routing(*_topk_route((logits, top_k, renormalize, bool(sort))))


def sort_routing(weights: Tensor, ids: Tensor, num_experts: int) -> Routing:
    """Groups an engine's own routing by expert.

    Args:
        weights: fp32 `[tokens, top_k]`, with `top_k` from 1 to 16. It is returned as it is, and so is `ids`.
        ids: int32 `[tokens, top_k]`. Those outside `0..num_experts - 1` sort last, past `expert_offsets[-1]`.
        num_experts: 1 to 512.
    """
    return Routing(weights, ids, *_sort_routing((weights, ids, num_experts)))


def route(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    top_k: int,
    *,
    renormalize: bool = True,
    sort: bool = False,
    batch_invariant: bool = False,
) -> Routing:
    """`topk_route` of the fp32 logits `x @ weight.T + bias`.

    Args:
        x: `[tokens, hidden]` in bf16, fp16 or fp32, with any strides.
        weight: `[experts, hidden]`, in the dtype of `x`.
        bias: `[experts]`, in the dtype of `x` or fp32; or None.
        batch_invariant: a token's bits do not depend on the others. It slows large batches.
    """
    return Routing(*_route((x, weight, bias, top_k, renormalize, bool(sort), batch_invariant)))


def add_norm_route(
    x: Tensor,
    residual: Tensor,
    norm_weight: Tensor,
    eps: float,
    weight: Tensor,
    bias: Tensor | None,
    top_k: int,
    *,
    renormalize: bool = True,
    sort: bool = False,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> tuple[Tensor, Routing]:
    """`add_rms_norm`, then `route` of its result as rounded. Returns both results.

    `residual` receives `residual + x`. `out` may be `x`, but not `residual`.
    """
    results = _add_norm_route(
        (x, residual, norm_weight, eps, weight, bias, top_k, renormalize, bool(sort), batch_invariant), out
    )
    return results[0], Routing(*results[1:])
