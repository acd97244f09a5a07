"""Attention's gradients. The backward ops work the probabilities out again from `q`, `k` and the lse."""

from typing import Any

import torch
from torch import Tensor

from pyops.ops._autograd import backward_op_of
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

backward_op_of("sink_attention", "out", "lse", call=_dense_backward, gradients=_INPUTS)
backward_op_of("packed_sink_attention", "out", "lse", call=_packed_backward, gradients=_INPUTS)
