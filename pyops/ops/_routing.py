"""Top-k routing for mixture-of-experts layers."""

from collections.abc import Callable
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyops._utils.checks import expect_tensor
from pyops._utils.limits import MAX_EXPERTS, MAX_TOP_K
from pyops.ops._autograd import forbid_backward
from pyops.ops._registration import register, register_shortcut
from pyops.reference import _routing as reference

_topk_route = register("topk_route", reference.topk_route)
_sort_routing = register("sort_routing", reference.sort_routing)
_route = register("route", reference.route)
_add_norm_route = register("add_norm_route", reference.add_norm_route)


def _size(count: int, most: int) -> int:
    """For allocating a result before the op has refused a bad count."""
    return count if isinstance(count, (Integral, torch.SymInt)) and 1 <= count <= most else 0


def _new_choices(tokens: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    shape = *tokens.shape[:1], _size(top_k, MAX_TOP_K)
    return tokens.new_empty(shape, dtype=torch.float32), tokens.new_empty(shape, dtype=torch.int32)


def _new_sorting(ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    num_offsets = _size(num_experts, MAX_EXPERTS) + 1
    return ids.new_empty(ids.numel(), dtype=torch.int32), ids.new_empty(num_offsets, dtype=torch.int32)


def _length(tensor: Tensor, dim: int) -> int:
    return tensor.shape[dim] if tensor.dim() > dim else 0


def _fill_new(op: Callable[..., None], arguments: tuple[Any, ...], num_experts: int, top_k: int, sort: bool) -> Any:
    """What the shortcuts do: the four tensors of a routing, of which the last two are empty without `sort`."""
    weights, ids = _new_choices(arguments[0], top_k)
    sorting = _new_sorting(ids, num_experts) if sort else (ids.new_empty(0), ids.new_empty(0))
    op(*arguments, weights, ids, *(sorting if sort else (None, None)))
    return weights, ids, *sorting


def _long_topk_route(logits: Tensor, top_k: int, renormalize: bool, *, sort: bool = True) -> Any:
    return _fill_new(_topk_route, (logits, top_k, renormalize), _length(logits, 1), top_k, sort)


def _long_route(*arguments: Any, sort: bool = True) -> Any:
    _, weight, _, top_k, _ = arguments
    return _fill_new(_route, arguments, _length(weight, 0), top_k, sort)


def _long_add_norm_route(*arguments: Any) -> Any:
    *_, weight, _, top_k, _, _, sort = arguments
    return _fill_new(_add_norm_route, arguments[:-1], _length(weight, 0), top_k, sort)


_plain_topk_route = register_shortcut("plain_topk_route", lambda *given: _long_topk_route(*given, sort=False)[:2])
_sorted_topk_route = register_shortcut("sorted_topk_route", _long_topk_route)
_plain_route = register_shortcut("plain_route", lambda *given: _long_route(*given, sort=False)[:2])
_sorted_route = register_shortcut("sorted_route", _long_route)
_new_add_norm_route = register_shortcut("new_add_norm_route", _long_add_norm_route)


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
    routing = Routing(*(_sorted_topk_route if sort else _plain_topk_route)(logits, top_k, renormalize))
    if torch.is_grad_enabled():
        forbid_backward((routing.weights,), (logits,))
    return routing


def sort_routing(weights: Tensor, ids: Tensor, num_experts: int) -> Routing:
    """Groups an engine's own routing by expert.

    Args:
        weights: fp32 `[tokens, top_k]`, with `top_k` from 1 to 16. It is returned as it is, and so is `ids`.
        ids: int32 `[tokens, top_k]`. Those outside `0..num_experts - 1` sort last, past `expert_offsets[-1]`.
        num_experts: 1 to 512.
    """
    order, expert_offsets = _new_sorting(expect_tensor("ids", ids), num_experts)
    _sort_routing(weights, ids, num_experts, order, expert_offsets)
    return Routing(weights, ids, order, expert_offsets)


def route(
    x: Tensor, weight: Tensor, bias: Tensor | None, top_k: int, *, renormalize: bool = True, sort: bool = False
) -> Routing:
    """`topk_route` of the fp32 logits `x @ weight.T + bias`.

    Args:
        x: `[tokens, hidden]` in bf16, fp16 or fp32, with any strides.
        weight: `[experts, hidden]`, in the dtype of `x`.
        bias: `[experts]`, in the dtype of `x` or fp32; or None.
    """
    routing = Routing(*(_sorted_route if sort else _plain_route)(x, weight, bias, top_k, renormalize))
    if torch.is_grad_enabled():
        forbid_backward((routing.weights,), (x, weight, bias))
    return routing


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
    out: Tensor | None = None,
) -> tuple[Tensor, Routing]:
    """`add_rms_norm`, then `route` of its result as rounded. Returns both results.

    `residual` receives `residual + x`. `out` may be `x`, but not `residual`.
    """
    if out is None:
        out = torch.empty_like(expect_tensor("x", x))
    if torch.is_grad_enabled():
        forbid_backward((residual,), (x,))
        forbid_backward((out,), (residual, norm_weight))
    tensors = _new_add_norm_route(x, residual, norm_weight, eps, weight, bias, top_k, renormalize, out, bool(sort))
    if torch.is_grad_enabled():
        forbid_backward(tensors[:1], (out, weight, bias))
    return out, Routing(*(tensors if sort else tensors[:2]))
