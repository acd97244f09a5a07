"""Top-k routing for mixture-of-experts layers."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyops.ops._autograd import forbid_backward
from pyops.ops._registration import register, register_shortcut
from pyops.reference import _routing as reference

_topk_route = register("topk_route", reference.topk_route)


def _allocate_and_route(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    shape = *logits.shape[:1], top_k if 1 <= top_k <= 16 else 0  # the op refuses a bad rank or top_k
    weights, ids = logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)
    _topk_route(logits, top_k, renormalize, weights, ids)
    return weights, ids


_plain_topk_route = register_shortcut("plain_topk_route", _allocate_and_route)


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


def topk_route(logits: Tensor, top_k: int, *, renormalize: bool = True) -> Routing:
    """Chooses each token's `top_k` experts, and weighs them by a softmax.

    The lower id wins a tie. NaN ranks below everything and weighs nothing. If a row's largest logit is
    infinite, or all are NaN, the experts that tie for first place share the weight equally.

    Args:
        logits: `[tokens, experts]` in bf16, fp16 or fp32, with any strides and 1 to 512 experts.
        top_k: 1 to 16.
        renormalize: take the softmax over the chosen logits; otherwise, over all of them.
    """
    weights, ids = _plain_topk_route(logits, top_k, renormalize)
    if torch.is_grad_enabled():
        forbid_backward((weights,), (logits,))
    return Routing(weights, ids)
