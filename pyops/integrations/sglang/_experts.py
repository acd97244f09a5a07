"""The experts, divided as SGLang's options say."""

from typing import Any

from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from pyops import ops
from pyops.integrations._experts import ShardedExperts


class Experts(ShardedExperts):
    """`--ep-size` groups of ranks divide the experts, and a group's ranks each expert's width, unevenly if need be."""

    def __init__(self, config: Any) -> None:
        ranks = get_parallel()
        super().__init__(config, (ranks.moe_ep_rank, ranks.moe_ep_size), (ranks.moe_tp_rank, ranks.moe_tp_size))
        alpha = getattr(config, "swiglu_alpha", 1.702)  # transformers' name for it
        self.alpha, self.limit = getattr(config, "hidden_act_alpha", alpha), getattr(config, "swiglu_limit", 7.0)

    def forward(self, x: Tensor, routing: ops.Routing) -> Tensor:
        return self.term(x, routing, alpha=self.alpha, limit=self.limit)
