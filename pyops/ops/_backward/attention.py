"""Attention's gradients. The backward ops work the probabilities out again from `q`, `k` and the lse."""

from typing import Any

import torch
from torch import Tensor

from pyops.ops._autograd import Gradients, backward_of
from pyops.ops._registration import register
from pyops.reference import attention_backward as reference

_INPUTS = "q", "k", "v", "sinks"


def _fake(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor | None, ...]:
    grad_sinks = None if sinks is None else q.new_empty(sinks.shape, dtype=torch.float32)
    return *(each.new_empty(each.shape) for each in (q, k, v)), grad_sinks


def _fake_dense(*arguments: Any) -> tuple[Tensor | None, ...]:
    q, k, v, sinks = arguments[4:8]
    return _fake(q, k, v, sinks)


def _fake_packed(*arguments: Any) -> tuple[Tensor | None, ...]:
    q, k, v, _offsets, sinks = arguments[4:9]
    return _fake(q, k, v, sinks)


_dense_backward = register("sink_attention_backward", reference.sink_attention_backward, _fake_dense)
_packed_backward = register("packed_sink_attention_backward", reference.packed_sink_attention_backward, _fake_packed)


@backward_of("sink_attention", "out", "lse")
def _sink_attention(
    grad_out: Tensor,
    grad_lse: Tensor,
    *,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    kv_starts: Tensor | None,
    kv_ends: Tensor | None,
    window: int | None,
    scale: float | None,
    causal: bool,
) -> Gradients:
    arguments = q, k, v, sinks, kv_starts, kv_ends, window, scale, causal
    return dict(zip(_INPUTS, _dense_backward((grad_out, grad_lse, out, lse, *arguments)), strict=True))


@backward_of("packed_sink_attention", "out", "lse")
def _packed_sink_attention(
    grad_out: Tensor,
    grad_lse: Tensor,
    *,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    sinks: Tensor | None,
    max_len: int | None,
    window: int | None,
    scale: float | None,
) -> Gradients:
    arguments = q, k, v, offsets, sinks, max_len, window, scale
    return dict(zip(_INPUTS, _packed_backward((grad_out, grad_lse, out, lse, *arguments)), strict=True))
