"""The experts' gradients. Each backward op works the first projection out again, so the forward pass keeps only `x`."""

from typing import Any

import torch
from torch import Tensor

from pyops.ops._autograd import backward_op_of
from pyops.ops._grouped_products import grouped_products_backward
from pyops.ops._registration import register
from pyops.reference import experts as reference


def _fake(grad_out: Tensor, x: Tensor, weights: Tensor, *others: Any) -> tuple[Tensor | None, ...]:
    *_, gate_up_bias, _down_blocks, _down_scales, down_bias, _alpha, _limit, with_biases = others
    biases = (
        x.new_empty(each.shape, dtype=torch.float32) if with_biases else None for each in (gate_up_bias, down_bias)
    )
    return x.new_empty(x.shape), weights.new_empty(weights.shape), *biases


backward_op_of(
    "mxfp4_experts",
    "out",
    call=register("mxfp4_experts_backward", reference.mxfp4_experts_backward, _fake),
    gradients=("x", "weights", "gate_up_bias", "down_bias"),
    optional=("gate_up_bias", "down_bias"),
)
backward_op_of(
    "dense_experts",
    "out",
    call=grouped_products_backward,
    gradients=("x", "weights", "gate_up", "gate_up_bias", "down", "down_bias"),
    optional=("gate_up", "down"),
)
