import torch
import torch.nn.functional as F
from torch import Tensor

from pyops.reference.linear import token_by_token
from pyops.reference.norm import add_rms_norm


def topk_route(
    logits: Tensor,
    top_k: int,
    renormalize: bool,
    weights: Tensor,
    ids: Tensor,
    order: Tensor | None,
    expert_offsets: Tensor | None,
) -> None:
    # An ascending sort puts NaN last, and a stable one keeps the lower id first among equals.
    negated, experts = torch.sort(-logits.float(), dim=-1, stable=True)
    ranked = -negated[:, :top_k] if renormalize else -negated
    best = ranked[:, :1]
    ties_best = (ranked == best) | best.isnan()
    shifted = torch.where(ties_best, 0.0, (ranked - best).nan_to_num(-torch.inf))
    weights.copy_(shifted.softmax(-1)[:, :top_k])
    ids.copy_(experts[:, :top_k])
    if order is not None and expert_offsets is not None:
        sort_routing(weights, ids, logits.shape[1], order, expert_offsets)


def sort_routing(weights: Tensor, ids: Tensor, num_experts: int, order: Tensor, expert_offsets: Tensor) -> None:
    keys = torch.where((ids >= 0) & (ids < num_experts), ids, num_experts).flatten()
    ascending, slots = keys.sort(stable=True)
    order.copy_(slots)
    expert_offsets.copy_(torch.searchsorted(ascending, torch.arange(num_experts + 1, device=ids.device)))


def route(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    top_k: int,
    renormalize: bool,
    batch_invariant: bool,
    weights: Tensor,
    ids: Tensor,
    order: Tensor | None,
    expert_offsets: Tensor | None,
) -> None:
    logits = (token_by_token if batch_invariant else F.linear)(x.float(), weight.float()) + (
        0 if bias is None else bias
    )
    topk_route(logits, top_k, renormalize, weights, ids, order, expert_offsets)


def add_norm_route(
    x: Tensor,
    residual: Tensor,
    norm_weight: Tensor,
    eps: float,
    weight: Tensor,
    bias: Tensor | None,
    top_k: int,
    renormalize: bool,
    batch_invariant: bool,
    out: Tensor,
    weights: Tensor,
    ids: Tensor,
    order: Tensor | None,
    expert_offsets: Tensor | None,
) -> None:
    add_rms_norm(x, residual, norm_weight, eps, False, out)
    route(out, weight, bias, top_k, renormalize, batch_invariant, weights, ids, order, expert_offsets)
