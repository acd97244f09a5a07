import torch
from torch import Tensor


def topk_route(logits: Tensor, top_k: int, renormalize: bool, weights: Tensor, ids: Tensor) -> None:
    # An ascending sort puts NaN last, and a stable one keeps the lower id first among equals.
    negated, order = torch.sort(-logits.float(), dim=-1, stable=True)
    ranked = -negated[:, :top_k] if renormalize else -negated
    best = ranked[:, :1]
    ties_best = (ranked == best) | best.isnan()
    shifted = torch.where(ties_best, 0.0, (ranked - best).nan_to_num(-torch.inf))
    weights.copy_(shifted.softmax(-1)[:, :top_k])
    ids.copy_(order[:, :top_k])
