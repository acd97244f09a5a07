"""The experts, divided as vLLM's options say."""

from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import (
    get_tensor_model_parallel_rank,
    get_tensor_model_parallel_world_size,
    tensor_model_parallel_all_reduce,
)

from pyops import ops
from pyops.integrations._experts import ShardedExperts


class Experts(ShardedExperts):
    """Ranks divide each expert's width, unevenly if need be, or with expert parallelism the experts themselves."""

    def __init__(self, vllm_config: VllmConfig) -> None:
        ranks, whole = (get_tensor_model_parallel_rank(), get_tensor_model_parallel_world_size()), (0, 1)
        by_expert, by_width = (ranks, whole) if vllm_config.parallel_config.enable_expert_parallel else (whole, ranks)
        super().__init__(vllm_config.model_config.hf_config, by_expert, by_width)

    def forward(self, x: Tensor, routing: ops.Routing) -> Tensor:
        total: Tensor = tensor_model_parallel_all_reduce(self.term(x, routing))
        return total
