"""Packed MXFP4 experts for transformers' GPT-OSS, and taking them over from transformers' own."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from pyops.integrations._experts import stored_shapes
from pyops.ops import Routing, mxfp4_experts

_PROJECTIONS = "gate_up_proj", "down_proj"


class PyopsMxfp4Experts(nn.Module):
    """Called as transformers' dense experts are. Its tensors have the released names and layout, and start on meta."""

    def __init__(self, config: PreTrainedConfig, dtype: torch.dtype) -> None:
        super().__init__()
        self.alpha, self.limit = getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0)
        for name, shape in stored_shapes(config).items():
            self.hold(name, torch.empty(shape, dtype=dtype if name.endswith("_bias") else torch.uint8, device="meta"))

    def hold(self, name: str, tensor: Tensor) -> None:
        self.register_parameter(name, nn.Parameter(tensor, requires_grad=False))

    def forward(self, hidden_states: Tensor, router_indices: Tensor, routing_weights: Tensor) -> Tensor:
        x = hidden_states
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        tensors: tuple[Any, ...] = (
            *(self.gate_up_proj_blocks, self.gate_up_proj_scales, self.gate_up_proj_bias),
            *(self.down_proj_blocks, self.down_proj_scales, self.down_proj_bias),
        )
        routing = Routing(routing_weights.float(), router_indices.int())
        return mxfp4_experts(x, routing, *tensors, alpha=self.alpha, limit=self.limit).to(hidden_states.dtype)


def why_not_adoptable(theirs: nn.Module, config: PreTrainedConfig) -> str | None:
    shapes = stored_shapes(config)
    for projection in _PROJECTIONS:
        experts, rows, blocks = shapes[f"{projection}_scales"]
        precision = getattr(theirs, f"{projection}_precision_config")
        if precision is None or getattr(theirs, f"{projection}_bias").is_meta:
            return "is offloaded, or was never loaded"
        if (shape := list(precision.weight_scale.shape)) != (expected := [experts, blocks, rows]):
            return f"has {projection} scales of shape {shape}, not the whole layer's {expected}"
    return None


def adopt(theirs: nn.Module, config: PreTrainedConfig, dtype: torch.dtype) -> PyopsMxfp4Experts:
    """Our module, with the weights of transformers' `Mxfp4GptOssExperts`."""
    ours = PyopsMxfp4Experts(config, dtype).train(theirs.training)
    for projection in _PROJECTIONS:
        bias = getattr(theirs, f"{projection}_bias").detach()
        # transformers puts the matrices on any GPU that it finds, and `model.to` leaves them. Biases follow the model.
        scales = _unswizzled(getattr(theirs, f"{projection}_precision_config").weight_scale, bias.device)
        blocks = _unswizzled(getattr(theirs, projection), bias.device)
        ours.hold(f"{projection}_blocks", blocks.view(*scales.shape, 16))
        ours.hold(f"{projection}_scales", scales)
        ours.hold(f"{projection}_bias", bias.to(dtype))
    return ours


def _unswizzled(tensor: Any, device: torch.device) -> Tensor:
    """The bytes of a `triton_kernels` tensor as they were stored. Its temporaries are large, so it goes by expert."""
    layout, data = tensor.storage.layout, tensor.storage.data
    return torch.cat([layout.unswizzle_data(expert).mT.to(device) for expert in data.split(1)]).contiguous()
