"""The routers' gradients, in torch's own ops and fp32. The choice of experts counts as a constant."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pyops.ops._autograd import Gradients, backward_of
from pyops.ops._backward.norm import norm_gradients, normalize

_ROUTING = "weights", "ids", "order", "expert_offsets"


def _logits_gradient(
    grad_weights: Tensor, logits: Tensor, weights: Tensor, ids: Tensor, renormalize: bool, sigmoid: bool
) -> Tensor:
    """By way of the logarithms of the weights, in which `scale` vanishes and every division is a difference."""
    logits, ids = logits.float().nan_to_num(-torch.finfo(torch.float32).max), ids.long()
    grad = grad_weights * weights
    total = grad.sum(-1, keepdim=True)
    if renormalize:
        grad = grad - total * (weights / weights.sum(-1, keepdim=True)).nan_to_num(0.0)
    if sigmoid:
        grad = grad * torch.sigmoid(-logits.gather(1, ids))
    grad = torch.zeros_like(logits).scatter(1, ids, grad)
    return grad if renormalize or sigmoid else grad - total * logits.softmax(-1)


def _router_gradients(
    grad_weights: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    choice: tuple[Tensor, Tensor, bool, bool],
    needs: set[str],
) -> tuple[Tensor, Gradients]:
    """That of `x`, and those of the router's own tensors."""
    x, weight = x.float(), weight.float()
    grad = _logits_gradient(grad_weights, F.linear(x, weight, None if bias is None else bias.float()), *choice)
    return grad @ weight, {"weight": grad.T @ x if "weight" in needs else None, "bias": grad.sum(0)}


@backward_of("topk_route", *_ROUTING)
@backward_of("scored_topk_route", *_ROUTING)
def _topk_route(
    grad_weights: Tensor,
    *_: Tensor,
    logits: Tensor,
    weights: Tensor,
    ids: Tensor,
    renormalize: bool,
    sigmoid: bool = False,
) -> Gradients:
    return {"logits": _logits_gradient(grad_weights, logits, weights, ids, renormalize, sigmoid)}


@backward_of("route", *_ROUTING)
@backward_of("scored_route", *_ROUTING)
def _route(
    grad_weights: Tensor,
    *_: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    weights: Tensor,
    ids: Tensor,
    renormalize: bool,
    sigmoid: bool = False,
    needs: set[str],
) -> Gradients:
    grad_x, own = _router_gradients(grad_weights, x, weight, bias, (weights, ids, renormalize, sigmoid), needs)
    return {"x": grad_x, **own}


@backward_of("add_norm_route", "out", *_ROUTING, "total")
@backward_of("scored_add_norm_route", "out", *_ROUTING, "total")
def _add_norm_route(
    grad_out: Tensor,
    grad_weights: Tensor,
    *others: Tensor,
    total: Tensor,
    norm_weight: Tensor,
    eps: float,
    weight: Tensor,
    bias: Tensor | None,
    weights: Tensor,
    ids: Tensor,
    renormalize: bool,
    sigmoid: bool = False,
    needs: set[str],
) -> Gradients:
    out = (normalize(total, eps)[0] * norm_weight).to(total.dtype)  # Not kept, so the experts may overwrite it.
    grad, own = _router_gradients(grad_weights, out, weight, bias, (weights, ids, renormalize, sigmoid), needs)
    grad, grad_norm_weight = norm_gradients(grad + grad_out, total, norm_weight, eps, False, "norm_weight" in needs)
    grad = (grad + others[-1]).to(total.dtype)
    return {"x": grad, "residual": grad, "norm_weight": grad_norm_weight, **own}
