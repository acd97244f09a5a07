"""GPT-OSS's experts, as functions of their tensors."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pyops._utils.checks import expect
from pyops._utils.limits import FLOAT_DTYPES
from pyops.ops._registration import LIBRARY, caller, register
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
    result: Tensor = _dense_experts((x, weights, order, expert_offsets, *tensors, alpha, limit))
    return result


def _sorted(routing: Routing, down_bias: Tensor) -> Routing:
    if not isinstance(routing, Routing):
        raise TypeError(f"pyops: routing must be a pyops.Routing, got {type(routing).__name__}")
    if routing.order is not None or routing.expert_offsets is not None:
        return routing
    num_experts, _ = expect("down_bias", down_bias, FLOAT_DTYPES, ("experts", "hidden"))
    return sort_routing(routing.weights, routing.ids, num_experts)


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
@torch.autocast("cuda", enabled=False)
def _grouped_products(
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
    """Torch's own ops, on every device. No shape here depends on the routing, so nothing waits for the device."""
    if not len(x):
        return x.new_empty(x.shape)
    gate_up, down = (each.clone() if each.is_cuda and each.data_ptr() % 16 else each for each in (gate_up, down))
    (num_tokens, top_k), ends = weights.shape, expert_offsets[1:].contiguous()
    experts = torch.searchsorted(ends, torch.arange(len(order), device=x.device), right=True)
    is_absent = experts == len(ends)
    experts.clamp_(max=len(ends) - 1)

    # The products leave the rows of absent experts unwritten.
    projected = F.grouped_mm(x[order // top_k].contiguous(), gate_up, offs=ends).float() + gate_up_bias[experts]
    activations = reference.swiglu(projected, alpha, limit).to(x.dtype)
    results = F.grouped_mm(activations, down, offs=ends).float() + down_bias[experts]
    results.mul_(weights.flatten()[order, None]).masked_fill_(is_absent[:, None], 0)

    by_slot = torch.empty_like(results).index_copy_(0, order.long(), results)
    return by_slot.view(num_tokens, top_k, -1).sum(1).to(x.dtype)


LIBRARY.define("dense_experts" + torch.library.infer_schema(_grouped_products, mutates_args=()))
LIBRARY.impl("dense_experts", _grouped_products, "CompositeExplicitAutograd")
torch.library.register_fake("pyops::dense_experts", lambda x, *_: x.new_empty(x.shape), lib=LIBRARY)
_dense_experts = caller("dense_experts")
