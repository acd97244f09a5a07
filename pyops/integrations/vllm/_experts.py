"""A rank's share of a layer's experts, under the checkpoint's names and in its layout."""

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import (
    get_tensor_model_parallel_rank,
    get_tensor_model_parallel_world_size,
    tensor_model_parallel_all_reduce,
)
from vllm.model_executor.utils import set_weight_attrs

from pyops import ops

_NAMES = [f"{matrix}_proj_{kind}" for matrix in ("gate_up", "down") for kind in ("blocks", "scales", "bias")]


class Experts(nn.Module):
    """Ranks divide each expert's width, unevenly if need be, or with expert parallelism the experts themselves."""

    def __init__(self, vllm_config: VllmConfig) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        count, hidden, width = config.num_local_experts, config.hidden_size, config.intermediate_size
        rank, num_ranks = get_tensor_model_parallel_rank(), get_tensor_model_parallel_world_size()

        def share(size: int) -> slice:
            return slice(size * rank // num_ranks, size * (rank + 1) // num_ranks)

        self.has_all = num_ranks == 1 or not vllm_config.parallel_config.enable_expert_parallel
        experts = slice(0, count) if self.has_all else share(count)
        blocks = share(width // 32) if self.has_all else slice(0, width // 32)
        rows, columns = (experts, slice(64 * blocks.start, 64 * blocks.stop)), (experts, slice(None), blocks)
        self.first = experts.start

        self._add("gate_up_proj_blocks", (count, 2 * width, hidden // 32, 16), rows)
        self._add("gate_up_proj_scales", (count, 2 * width, hidden // 32), rows)
        self._add("gate_up_proj_bias", (count, 2 * width), rows)
        self._add("down_proj_blocks", (count, hidden, width // 32, 16), columns)
        self._add("down_proj_scales", (count, hidden, width // 32), columns)
        # The ranks' terms are summed, so one rank adds an expert's bias.
        self._add("down_proj_bias", (count, hidden), (experts,), stays_zero=self.has_all and rank > 0)

    def forward(self, x: Tensor, routing: ops.Routing) -> Tensor:
        if not self.has_all:  # The other ranks' experts fall out of range, and add nothing.
            routing = ops.Routing(routing.weights, routing.ids - self.first)
        term = ops.mxfp4_experts(x, routing, *(getattr(self, name) for name in _NAMES))
        total: Tensor = tensor_model_parallel_all_reduce(term)
        return total

    def _add(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...], stays_zero: bool = False) -> None:
        whole = torch.empty(shape, dtype=None if name.endswith("bias") else torch.uint8, device="meta")

        def load(param: Tensor, loaded_weight: Tensor) -> None:
            if loaded_weight.shape != whole.shape or loaded_weight.is_floating_point() != whole.is_floating_point():
                raise ValueError(
                    f"config.json makes the experts' {name} {whole.dtype} {list(whole.shape)}, "
                    f"but the checkpoint's is {loaded_weight.dtype} {list(loaded_weight.shape)}"
                )
            param.data.copy_(torch.zeros_like(param) if stays_zero else loaded_weight[part])

        parameter = nn.Parameter(torch.zeros(whole[part].shape, dtype=whole.dtype), requires_grad=False)
        set_weight_attrs(parameter, {"weight_loader": load})
        self.register_parameter(name, parameter)
