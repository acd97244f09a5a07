from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pyops.reference.linear import token_by_token
from pyops.reference.norm import add_rms_norm

_SMALLEST_NORMAL = torch.finfo(torch.float32).smallest_normal


def _rank(values: Tensor) -> Tensor:
    """Indices, best first. An ascending sort puts NaN last, and a stable one keeps the lower index first in a tie."""
    return torch.argsort(-values, dim=-1, stable=True)


def _softmax(logits: Tensor) -> Tensor:
    """Logits that tie for first place share alike, even infinities or NaNs. Any other NaN gets nothing."""
    is_nan = logits.isnan()
    best = logits.masked_fill(is_nan, -torch.inf).amax(-1, keepdim=True)
    ties_best = (logits == best) | is_nan.all(-1, keepdim=True)
    return torch.where(ties_best, 0.0, (logits - best).nan_to_num(-torch.inf)).softmax(-1)


def _sigmoid(logits: Tensor) -> Tensor:
    """NaN and subnormal scores are 0. torch's own rounds otherwise at a tensor's end, so equal logits might not tie."""
    scores = 1 / (1 + (-logits).exp())
    return scores.where(scores >= _SMALLEST_NORMAL, 0)


def _rank_in_best_groups(values: Tensor, num_groups: int, top_groups: int, num_summed: int) -> Tensor:
    """The ranking of the experts in the best groups, and then of the others."""
    groups = values.unflatten(1, (num_groups, -1))
    group_values = groups.gather(2, _rank(groups)[..., :num_summed]).sum(2)
    is_left_out = _rank(group_values).argsort(-1) >= top_groups
    ranking = _rank(values)
    return ranking.gather(1, is_left_out.gather(1, ranking // groups.shape[2]).argsort(dim=-1, stable=True))


def _select(
    logits: Tensor,
    top_k: int,
    renormalize: bool,
    sigmoid: bool = False,
    selection_bias: Tensor | None = None,
    num_groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    values = logits = logits.float().contiguous()
    scores = _sigmoid(logits) if sigmoid else _softmax(logits)
    if selection_bias is not None:
        values = torch.where(logits.isnan(), logits, scores + selection_bias)
    if top_groups < num_groups:
        chosen = _rank_in_best_groups(values, num_groups, top_groups, 1 if selection_bias is None else 2)[:, :top_k]
    else:
        chosen = _rank(values)[:, :top_k]

    scores = scores.gather(1, chosen)
    if renormalize and sigmoid:
        scores /= scores.sum(-1, keepdim=True).clamp(min=_SMALLEST_NORMAL)
    elif renormalize:
        scores = _softmax(logits.gather(1, chosen))
    return scores * scale, chosen


def topk_route(logits: Tensor, *others: Any) -> None:
    """`others` are the arguments of `_select` after its logits, and then the four tensors of the routing."""
    *options, weights, ids, order, expert_offsets = others
    for result, value in zip((weights, ids), _select(logits, *options), strict=True):
        result.copy_(value)
    if order is not None and expert_offsets is not None:
        sort_routing(weights, ids, logits.shape[1], order, expert_offsets)


def sort_routing(weights: Tensor, ids: Tensor, num_experts: int, order: Tensor, expert_offsets: Tensor) -> None:
    keys = torch.where((ids >= 0) & (ids < num_experts), ids, num_experts).flatten()
    ascending, slots = keys.sort(stable=True)
    order.copy_(slots)
    expert_offsets.copy_(torch.searchsorted(ascending, torch.arange(num_experts + 1, device=ids.device)))


def route(x: Tensor, weight: Tensor, bias: Tensor | None, batch_invariant: bool, *selection: Any) -> None:
    """`selection` is what `topk_route` takes after its logits."""
    logits = (token_by_token if batch_invariant else F.linear)(x.float(), weight.float())
    topk_route(logits if bias is None else logits + bias, *selection)


def add_norm_route(x: Tensor, residual: Tensor, norm_weight: Tensor, eps: float, *others: Any) -> None:
    """`others` are the arguments of `route` after its `x`, then `out`, and then the four tensors of the routing."""
    router, out, routing = others[:-5], others[-5], others[-4:]
    add_rms_norm(x, residual, norm_weight, eps, False, out)
    route(out, *router, *routing)
