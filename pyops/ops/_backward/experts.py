"""The experts' gradients. Each backward op works the first projection out again, so the forward pass keeps only `x`."""

from typing import Any

import torch
from torch import Tensor

from pyops.ops._autograd import Gradients, backward_of
from pyops.ops._grouped_products import grouped_products_backward
from pyops.ops._registration import register
from pyops.reference import experts as reference


def _fake(grad_out: Tensor, x: Tensor, weights: Tensor, *others: Any) -> tuple[Tensor | None, ...]:
    *_, gate_up_bias, _down_blocks, _down_scales, down_bias, _alpha, _limit, with_biases = others
    biases = (
        x.new_empty(each.shape, dtype=torch.float32) if with_biases else None for each in (gate_up_bias, down_bias)
    )
    return x.new_empty(x.shape), weights.new_empty(weights.shape), *biases


_mxfp4_experts_backward = register("mxfp4_experts_backward", reference.mxfp4_experts_backward, _fake)


@backward_of("mxfp4_experts", "out")
def _mxfp4_experts(
    grad_out: Tensor,
    *,
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    order: Tensor,
    expert_offsets: Tensor,
    gate_up_blocks: Tensor,
    gate_up_scales: Tensor,
    gate_up_bias: Tensor,
    down_blocks: Tensor,
    down_scales: Tensor,
    down_bias: Tensor,
    alpha: float,
    limit: float,
    needs: set[str],
) -> Gradients:
    routing = weights, ids, order, expert_offsets
    tensors = gate_up_blocks, gate_up_scales, gate_up_bias, down_blocks, down_scales, down_bias
    with_biases = not needs.isdisjoint(("gate_up_bias", "down_bias"))
    gradients = _mxfp4_experts_backward((grad_out, x, *routing, *tensors, alpha, limit, with_biases))
    return dict(zip(("x", "weights", "gate_up_bias", "down_bias"), gradients, strict=True))


@backward_of("dense_experts", "out")
def _dense_experts(
    grad_out: Tensor,
    *,
    x: Tensor,
    weights: Tensor,
    order: Tensor,
    expert_offsets: Tensor,
    gate_up: Tensor,
    gate_up_bias: Tensor,
    down: Tensor,
    down_bias: Tensor,
    alpha: float,
    limit: float,
    needs: set[str],
) -> Gradients:
    tensors = x, weights, order, expert_offsets, gate_up, gate_up_bias, down, down_bias
    gradients = grouped_products_backward((grad_out, *tensors, alpha, limit, not needs.isdisjoint(("gate_up", "down"))))
    return dict(zip(("x", "weights", "gate_up", "gate_up_bias", "down", "down_bias"), gradients, strict=True))
