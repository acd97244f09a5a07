"""Top-k routing for mixture-of-experts layers."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from pyops.ops._registration import register
from pyops.reference import routing as reference

Scoring = Literal["softmax", "sigmoid"]


def _fake_sort(weights: Tensor, ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    return ids.new_empty(ids.numel()), ids.new_empty(num_experts + 1)


def _fake_routing(
    x: Tensor, num_experts: int, top_k: int, renormalize: bool, sort: bool, *_: Any
) -> tuple[Tensor | None, ...]:
    weights, ids = (x.new_empty(x.shape[0], top_k, dtype=dtype) for dtype in (torch.float32, torch.int32))
    return weights, ids, *(_fake_sort(weights, ids, num_experts) if sort else (None, None))


def _fake_route(
    x: Tensor, weight: Tensor, bias: Tensor | None, batch_invariant: bool, *choice: Any
) -> tuple[Tensor | None, ...]:
    return _fake_routing(x, weight.shape[0], *choice)


def _register_router(
    name: str, reference: Callable[..., None], fake: Callable[..., Any]
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Its op, and the one that also takes `_scoring_arguments`."""
    return register(name, reference, fake), register(f"scored_{name}", reference, fake)


_sort_routing = register("sort_routing", reference.sort_routing, _fake_sort)
_topk_route, _scored_topk_route = _register_router(
    "topk_route", reference.topk_route, lambda x, *choice: _fake_routing(x, x.shape[1], *choice)
)
_route, _scored_route = _register_router("route", reference.route, _fake_route)
_add_norm_route, _scored_add_norm_route = _register_router(
    "add_norm_route",
    reference.add_norm_route,
    lambda x, residual, norm_weight, eps, *router: (torch.empty_like(x), *_fake_route(x, *router)),
)


class Routing(NamedTuple):
    """The experts that each token goes to."""

    weights: Tensor
    """fp32 `[tokens, top_k]`."""
    ids: Tensor
    """int32 `[tokens, top_k]`, distinct within a row, in the order in which they were chosen."""
    order: Tensor | None = None
    """int32 `[tokens * top_k]`, the stable argsort of `ids.flatten()`; None if unsorted."""
    expert_offsets: Tensor | None = None
    """int32 `[experts + 1]`: expert `e` owns `order[offsets[e]:offsets[e + 1]]`; None if unsorted."""


def _scoring_arguments(
    scoring: Scoring, selection_bias: Tensor | None, num_groups: int, top_groups: int, scale: float
) -> tuple[Any, ...]:
    """None of them, if all are the defaults."""
    if scoring == "softmax" and selection_bias is None and num_groups == 1 and top_groups == 1 and scale == 1.0:
        return ()
    if scoring not in ("softmax", "sigmoid"):
        raise ValueError(f"pyops: scoring must be 'softmax' or 'sigmoid', got {scoring!r}")
    return scoring == "sigmoid", selection_bias, num_groups, top_groups, scale


def topk_route(
    logits: Tensor,
    top_k: int,
    *,
    renormalize: bool = True,
    sort: bool = False,
    scoring: Scoring = "softmax",
    selection_bias: Tensor | None = None,
    num_groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
) -> Routing:
    """Chooses each token's `top_k` experts, and weighs them by their scores.

    The lower id wins a tie. NaN ranks below everything and weighs nothing. Under a softmax, if the largest logit is
    infinite, or all are NaN, the experts that tie for first place share the weight equally.

    Args:
        logits: `[tokens, experts]` in bf16, fp16 or fp32, with any strides and 1 to 1024 experts.
        top_k: 1 to 16.
        renormalize: divide the chosen scores by their sum.
        sort: also give `order` and `expert_offsets`, as `sort_routing` does.
        scoring: the scores are the "softmax" of a row, or the "sigmoid" of each logit.
        selection_bias: fp32 `[experts]`, added to the scores for choosing only.
        num_groups: divides the experts into equal runs. A group ranks by its best score or, with a `selection_bias`,
            by the sum of its two best biased scores.
        top_groups: experts are chosen from this many of the best groups.
        scale: multiplies the weights.
    """
    scored = _scoring_arguments(scoring, selection_bias, num_groups, top_groups, scale)
    arguments = logits, top_k, renormalize, bool(sort)
    return Routing(*(_scored_topk_route(arguments + scored) if scored else _topk_route(arguments)))


def sort_routing(weights: Tensor, ids: Tensor, num_experts: int) -> Routing:
    """Groups an engine's own routing by expert.

    Args:
        weights: fp32 `[tokens, top_k]`, with `top_k` from 1 to 16. It is returned as it is, and so is `ids`.
        ids: int32 `[tokens, top_k]`. Those outside `0..num_experts - 1` sort last, past `expert_offsets[-1]`.
        num_experts: 1 to 1024.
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
    scoring: Scoring = "softmax",
    selection_bias: Tensor | None = None,
    num_groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    batch_invariant: bool = False,
) -> Routing:
    """`topk_route` of the fp32 logits `x @ weight.T + bias`.

    Args:
        x: `[tokens, hidden]` in bf16, fp16 or fp32, with any strides.
        weight: `[experts, hidden]`, in the dtype of `x`.
        bias: `[experts]`, in the dtype of `x` or fp32; or None.
        batch_invariant: a token's bits do not depend on the others. It slows large batches.
    """
    scored = _scoring_arguments(scoring, selection_bias, num_groups, top_groups, scale)
    arguments = x, weight, bias, batch_invariant, top_k, renormalize, bool(sort)
    return Routing(*(_scored_route(arguments + scored) if scored else _route(arguments)))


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
    scoring: Scoring = "softmax",
    selection_bias: Tensor | None = None,
    num_groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> tuple[Tensor, Routing]:
    """`add_rms_norm`, then `route` of its result as rounded. Returns both results.

    `residual` receives `residual + x`. `out` may be `x`, but not `residual`.
    """
    scored = _scoring_arguments(scoring, selection_bias, num_groups, top_groups, scale)
    arguments = x, residual, norm_weight, eps, weight, bias, batch_invariant, top_k, renormalize, bool(sort)
    results = _scored_add_norm_route(arguments + scored, out) if scored else _add_norm_route(arguments, out)
    return results[0], Routing(*results[1:])
