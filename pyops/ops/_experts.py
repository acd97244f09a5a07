"""GPT-OSS's experts, as functions of their tensors."""

import torch
from torch import Tensor

from pyops._utils.checks import expect
from pyops._utils.limits import FLOAT_DTYPES
from pyops.ops._grouped_products import grouped_products
from pyops.ops._registration import register
from pyops.ops._routing import Routing, sort_routing
from pyops.reference import experts as reference

_mxfp4_experts = register("mxfp4_experts", reference.mxfp4_experts, lambda x, *_: x.new_empty(x.shape))


def mxfp4_experts(
    x: Tensor,
    routing: Routing,
    gate_up_blocks: Tensor,
    gate_up_scales: Tensor,
    gate_up_bias: Tensor,
    down_blocks: Tensor,
    down_scales: Tensor,
    down_bias: Tensor,
    *,
    alpha: float = 1.702,
    limit: float = 7.0,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`Mxfp4Experts` as a function of its tensors, for an engine that owns the weights.

    A tensor that is not contiguous, or on a GPU does not start on 16 bytes, is copied at every call.

    Args:
        batch_invariant: a token's bits do not depend on the others. It slows large batches.
        out: where to write the result: contiguous, and on a GPU starting on 16 bytes. It may be `x`.
    """
    tensors = gate_up_blocks, gate_up_scales, gate_up_bias, down_blocks, down_scales, down_bias
    result: Tensor = _mxfp4_experts((x, *_sorted(routing, down_bias), *tensors, alpha, limit, batch_invariant), out)
    return result


def dense_experts(
    x: Tensor, routing: Routing, *tensors: Tensor, alpha: float, limit: float, batch_invariant: bool
) -> Tensor:
    """What `DenseExperts` calls, once it has checked the arguments."""
    if batch_invariant and not x.is_cuda and len(x) > 1:
        tokens = zip(x.split(1), map(Routing, routing.weights.split(1), routing.ids.split(1)), strict=True)
        return torch.cat(
            [dense_experts(*each, *tensors, alpha=alpha, limit=limit, batch_invariant=False) for each in tokens]
        )
    weights, _, order, expert_offsets = _sorted(routing, tensors[-1])
    result: Tensor = grouped_products((x, weights, order, expert_offsets, *tensors, alpha, limit))
    return result


def _sorted(routing: Routing, down_bias: Tensor) -> Routing:
    if not isinstance(routing, Routing):
        raise TypeError(f"pyops: routing must be a pyops.Routing, got {type(routing).__name__}")
    if routing.order is not None or routing.expert_offsets is not None:
        return routing
    num_experts, _ = expect("down_bias", down_bias, FLOAT_DTYPES, ("experts", "hidden"))
    return sort_routing(routing.weights, routing.ids, num_experts)
