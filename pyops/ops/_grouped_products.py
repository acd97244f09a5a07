"""Dense experts and their backward pass, in torch's own ops on every device.

No shape here depends on the routing, so nothing waits for the device. The products leave the rows of absent experts
unwritten.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pyops.ops._registration import LIBRARY, caller
from pyops.reference import experts as reference

_ALIGNMENT = 8  # rows: 16 bytes of bf16


class _Positions:
    """The slots in their sorted order."""

    def __init__(self, weights: Tensor, order: Tensor, expert_offsets: Tensor) -> None:
        self.shape, self.order, self.ends = weights.shape, order, expert_offsets[1:].contiguous()
        self.tokens, self.weights = order // self.shape[1], weights.flatten()[order, None]
        experts = torch.searchsorted(self.ends, torch.arange(len(order), device=order.device), right=True)
        self.is_absent, self.experts = (experts == len(self.ends))[:, None], experts.clamp(max=len(self.ends) - 1)

    def project(self, rows: Tensor, matrices: Tensor) -> Tensor:
        matrices = matrices.clone() if matrices.is_cuda and matrices.data_ptr() % 16 else matrices
        return F.grouped_mm(rows.contiguous(), matrices, offs=self.ends).float()

    def by_token(self, rows: Tensor) -> Tensor:
        """`[tokens, top_k, columns]`, with zeros for absent experts. It overwrites `rows`."""
        by_slot = torch.empty_like(rows).index_copy_(0, self.order.long(), rows.masked_fill_(self.is_absent, 0))
        return by_slot.view(*self.shape, -1)

    def bias_gradient(self, grad: Tensor) -> Tensor:
        """As a product, because `index_add_` gives other bits on every run."""
        is_own = self.experts == torch.arange(len(self.ends), device=grad.device)[:, None]
        return is_own.float() @ grad.masked_fill(self.is_absent, 0)

    def matrix_gradient(self, rows: Tensor, grad: Tensor) -> Tensor:
        """`rows.T @ grad` for each expert. Zeros pad the sums, so that none is empty or unaligned."""
        counts = self.ends.diff(prepend=self.ends.new_zeros(1))
        padding = (_ALIGNMENT - counts % _ALIGNMENT).cumsum(0, dtype=torch.int32)
        places = (
            torch.arange(len(rows), device=rows.device) + F.pad(padding, (1, 0))[self.experts + self.is_absent[:, 0]]
        )
        length = (len(rows) // _ALIGNMENT + len(counts) + 1) * _ALIGNMENT
        left, right = (
            rows.new_zeros(length, each.shape[1]).index_copy_(
                0, places, each.masked_fill(self.is_absent, 0).to(rows.dtype)
            )
            for each in (rows, grad)
        )
        return F.grouped_mm(left.T, right, offs=self.ends + padding).contiguous()


def _forward(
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
) -> Tensor:
    if not len(x):
        return x.new_empty(x.shape)
    positions = _Positions(weights, order, expert_offsets)
    projected = positions.project(x[positions.tokens], gate_up) + gate_up_bias[positions.experts]
    activations = reference.swiglu(projected, alpha, limit).to(x.dtype)
    results = positions.project(activations, down) + down_bias[positions.experts]
    return positions.by_token(results.mul_(positions.weights)).sum(1).to(x.dtype)


def _backward(
    grad_out: Tensor,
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
    with_matrices: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The gradients of the float tensors, in their order. Those of the matrices are empty unless asked for."""
    if not len(x):
        tensors = x, weights, order, expert_offsets, gate_up, gate_up_bias, down, down_bias
        return tuple(each.zero_() for each in _fake_backward(grad_out, *tensors, alpha, limit, with_matrices))  # type: ignore[return-value]
    positions = _Positions(weights, order, expert_offsets)
    inputs, grad = x[positions.tokens], grad_out[positions.tokens]
    projected = positions.project(inputs, gate_up) + gate_up_bias[positions.experts]
    activations = reference.swiglu(projected, alpha, limit).to(x.dtype)
    unweighted = positions.project(grad, down.mT)
    grad_weights = reference.weights_backward(grad.float(), unweighted, activations, down_bias[positions.experts])
    grad_projected = reference.swiglu_backward(unweighted * positions.weights, projected, alpha, limit)
    grad_results = grad * positions.weights
    return (
        positions.by_token(positions.project(grad_projected.to(x.dtype), gate_up.mT)).sum(1).to(x.dtype),
        positions.by_token(grad_weights[:, None]).sum(-1),
        positions.matrix_gradient(inputs, grad_projected) if with_matrices else x.new_empty(0),
        positions.bias_gradient(grad_projected),
        positions.matrix_gradient(activations, grad_results) if with_matrices else x.new_empty(0),
        positions.bias_gradient(grad_results),
    )


def _fake_backward(grad_out: Tensor, x: Tensor, weights: Tensor, *others: Any) -> tuple[Tensor, ...]:
    _order, _expert_offsets, gate_up, gate_up_bias, down, down_bias, _alpha, _limit, with_matrices = others
    grad_gate_up, grad_down = (x.new_empty(each.shape if with_matrices else 0) for each in (gate_up, down))
    grad_weights, *biases = (weights.new_empty(each.shape) for each in (weights, gate_up_bias, down_bias))
    return x.new_empty(x.shape), grad_weights, grad_gate_up, biases[0], grad_down, biases[1]


def _define(name: str, function: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    def run(first: Tensor, *others: Any) -> Any:
        # As a decorator, autocast would keep one state to restore for all threads.
        with torch.no_grad(), torch.autocast(first.device.type, enabled=False):
            return function(first, *others)

    LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=()))
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"pyops::{name}", fake, lib=LIBRARY)
    return caller(name)


grouped_products = _define("dense_experts", _forward, lambda x, *_: x.new_empty(x.shape))
grouped_products_backward = _define("dense_experts_backward", _backward, _fake_backward)
