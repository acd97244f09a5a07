import torch
from torch import Tensor

from pyops.reference._reduce import row_sum


def topk_route(logits: Tensor, top_k: int, renormalize: bool, weights: Tensor, ids: Tensor) -> None:
    # An ascending sort puts NaN last, and a stable one keeps the lower id first among equals.
    negated, order = torch.sort(-logits.float(), dim=-1, stable=True)
    ranked = -negated[:, :top_k] if renormalize else -negated
    best = ranked[:, :1]
    ties_best = (ranked == best) | best.isnan()
    # In float64, so that rounding hides any difference between torch's vector and scalar loops.
    terms = torch.where(ties_best, 1.0, (ranked - best).double().exp().float().nan_to_num(0.0))
    weights.copy_(terms[:, :top_k] / row_sum(terms))
    ids.copy_(order[:, :top_k])
