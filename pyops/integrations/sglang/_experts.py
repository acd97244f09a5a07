"""A rank's share of a layer's experts, under the checkpoint's names and in its layout."""

from typing import Any

import torch
from sglang.srt.runtime_context import get_parallel
from torch import Tensor, nn

from pyops import ops

_NAMES = [f"{matrix}_proj_{kind}" for matrix in ("gate_up", "down") for kind in ("blocks", "scales", "bias")]


class Experts(nn.Module):
    """`--ep-size` groups of ranks divide the experts, and a group's ranks each expert's width, unevenly if need be."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        count, hidden, width = config.num_local_experts, config.hidden_size, config.intermediate_size
        parallel = get_parallel()
        experts = _share(count, parallel.moe_ep_rank, parallel.moe_ep_size)
        blocks = _share(width // 32, parallel.moe_tp_rank, parallel.moe_tp_size)
        rows, columns = (experts, slice(64 * blocks.start, 64 * blocks.stop)), (experts, slice(None), blocks)
        self.first, self.has_all = experts.start, parallel.moe_ep_size == 1
        self.alpha, self.limit = getattr(config, "hidden_act_alpha", 1.702), config.swiglu_limit

        self._add("gate_up_proj_blocks", (count, 2 * width, hidden // 32, 16), rows)
        self._add("gate_up_proj_scales", (count, 2 * width, hidden // 32), rows)
        self._add("gate_up_proj_bias", (count, 2 * width), rows)
        self._add("down_proj_blocks", (count, hidden, width // 32, 16), columns)
        self._add("down_proj_scales", (count, hidden, width // 32), columns)
        # The ranks' terms are summed, so one rank adds an expert's bias.
        self._add("down_proj_bias", (count, hidden), (experts,), stays_zero=parallel.moe_tp_rank > 0)

    def forward(self, x: Tensor, routing: ops.Routing) -> Tensor:
        """This rank's term of the sum."""
        if not self.has_all:  # The other ranks' experts fall out of range, and add nothing.
            routing = ops.Routing(routing.weights, routing.ids - self.first)
        tensors = (getattr(self, name) for name in _NAMES)
        return ops.mxfp4_experts(x, routing, *tensors, alpha=self.alpha, limit=self.limit)

    def _add(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...], stays_zero: bool = False) -> None:
        whole = torch.empty(shape, dtype=None if name.endswith("bias") else torch.uint8, device="meta")

        def load(param: Tensor, loaded_weight: Tensor) -> None:
            if loaded_weight.shape != whole.shape or loaded_weight.is_floating_point() != whole.is_floating_point():
                raise ValueError(
                    f"config.json makes the experts' {name} {whole.dtype} {list(whole.shape)}, "
                    f"but the checkpoint's is {loaded_weight.dtype} {list(loaded_weight.shape)}"
                )
            param.data.copy_(torch.zeros_like(param) if stays_zero else loaded_weight[part])

        parameter: Any = nn.Parameter(torch.zeros(whole[part].shape, dtype=whole.dtype), requires_grad=False)
        parameter.weight_loader = load
        self.register_parameter(name, parameter)


def _share(size: int, rank: int, num_ranks: int) -> slice:
    return slice(size * rank // num_ranks, size * (rank + 1) // num_ranks)
