"""Cases of `topk_route` without the sort."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import pyops
from benchmarks.cases import DTYPE, Call, Workload, count_sets, random_sets, row_error
from benchmarks.peers import vllm


@dataclass(frozen=True)
class TopkRoute:
    """Every contender allocates its weights and ids, and returns them in that order."""

    num_experts: int
    num_tokens: int
    top_k: int = 4
    flops = 0

    @property
    def name(self) -> str:
        return f"topk E{self.num_experts} {self.num_tokens}"

    @property
    def nbytes(self) -> int:
        """The logits, fp32 weights and int32 ids."""
        return self.num_tokens * (self.num_experts * DTYPE.itemsize + self.top_k * 8)

    def workload(self, device: torch.device) -> Workload:
        logits = random_sets(count_sets(self.nbytes), self.num_tokens, self.num_experts, device=device)
        best = logits[0].float().topk(self.top_k).values

        def with_torch(i: int) -> tuple[Tensor, Tensor]:
            values, ids = logits[i].topk(self.top_k)
            return values.softmax(-1, dtype=torch.float32), ids

        def error(call: Call) -> float:
            """Contenders break ties differently, so this compares the chosen logits rather than their ids."""
            weights, ids, *_ = call(0)
            in_range = bool(((ids >= 0) & (ids < self.num_experts)).all())
            distinct = bool(ids.sort().values.diff().all())
            right = in_range and distinct and torch.equal(logits[0].gather(1, ids.long()).float(), best)
            distance = row_error(weights, best.softmax(-1)) if right else math.inf
            weights.fill_(torch.nan)  # The allocator will hand this memory to the next contender.
            return distance

        contenders: dict[str, Callable[[], Call]] = {
            "torch": lambda: with_torch,
            "vllm": lambda: lambda i: vllm.topk(logits[i], self.top_k),
            "pyops": lambda: lambda i: pyops.topk_route(logits[i], self.top_k),
        }
        return Workload(len(logits), contenders, error)


ROUTE = [TopkRoute(num_experts, num_tokens) for num_experts in (32, 128) for num_tokens in (1, 64, 8192)]
