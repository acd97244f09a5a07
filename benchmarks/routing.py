"""Cases of `topk_route` without the sort."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import pyops
from benchmarks.cases import DTYPE, Call, Workload, count_sets, random_sets, row_error
from benchmarks.peers import vllm

_SCORE_SLACK = 1e-5  # Approximate sigmoids may rank scores this close either way.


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


@dataclass(frozen=True)
class SigmoidTopk:
    """Biased and grouped routing, on the fp32 logits that such models' routers give. The rest is as in `TopkRoute`."""

    num_tokens: int
    num_experts: int
    num_groups: int = 1
    top_groups: int = 1
    top_k: int = 8
    scale: float = 2.5
    flops = 0

    @property
    def name(self) -> str:
        return f"topk {'grouped' if self.num_groups > 1 else 'sigmoid'} E{self.num_experts} {self.num_tokens}"

    @property
    def nbytes(self) -> int:
        """The logits, the bias, the weights and the ids."""
        return 4 * (self.num_tokens * (self.num_experts + 2 * self.top_k) + self.num_experts)

    def _eligible(self, biased: Tensor) -> tuple[Tensor, Tensor]:
        """The biased scores, with -inf outside the best groups; and the groups' scores."""
        groups = biased.unflatten(1, (self.num_groups, -1))
        group_scores = groups.topk(2).values.sum(-1)
        floor = group_scores.topk(self.top_groups).values[:, -1:]
        return groups.masked_fill((group_scores < floor)[..., None], -torch.inf).flatten(1), group_scores

    def _weights(self, scores: Tensor, ids: Tensor) -> Tensor:
        chosen = scores.gather(1, ids.long())
        return self.scale * chosen / chosen.sum(-1, keepdim=True)

    def workload(self, device: torch.device) -> Workload:
        shape = self.num_tokens, self.num_experts
        logits = [torch.randn(shape, device=device) for _ in range(count_sets(self.nbytes))]
        bias = torch.randn(self.num_experts, device=device) / 10
        options = {"selection_bias": bias, "num_groups": self.num_groups, "top_groups": self.top_groups}

        def with_torch(i: int) -> tuple[Tensor, Tensor]:
            scores = logits[i].sigmoid()
            ids = (self._eligible(scores + bias)[0] if self.num_groups > 1 else scores + bias).topk(self.top_k).indices
            return self._weights(scores, ids), ids

        def error(call: Call) -> float:
            """A token's choices may be in any order, and are not judged if its groups nearly tie."""
            weights, ids, *_ = call(0)
            if not (((ids >= 0) & (ids < self.num_experts)).all() and ids.sort().values.diff().all()):
                return math.inf
            scores = logits[0].sigmoid()
            eligible, group_scores = self._eligible(scores + bias)
            shortfall = eligible.topk(self.top_k).values[:, -1:] - eligible.gather(1, ids.long())
            is_judged = (group_scores.sort().values.diff() > _SCORE_SLACK).all(-1)
            right = bool((shortfall[is_judged] <= _SCORE_SLACK).all())
            distance = row_error(weights, self._weights(scores, ids)) if right else math.inf
            weights.fill_(torch.nan)  # The allocator will hand this memory to the next contender.
            return distance

        contenders: dict[str, Callable[[], Call]] = {
            "torch": lambda: with_torch,
            "vllm": lambda: lambda i: vllm.grouped_topk(logits[i], self.top_k, scale=self.scale, **options),
            "pyops": lambda: (
                lambda i: pyops.topk_route(logits[i], self.top_k, scoring="sigmoid", scale=self.scale, **options)
            ),
        }
        return Workload(len(logits), contenders, error)


_TOKENS = 1, 64, 8192
_SIGMOID_ROUTERS = [(256, 8, 4), (160,), (384,), (1024, 1, 1, 16)]  # DeepSeek-V3's, GLM-4.5's, Kimi K2's, the largest
ROUTE = [
    *(TopkRoute(num_experts, num_tokens) for num_experts in (32, 128) for num_tokens in _TOKENS),
    *(SigmoidTopk(num_tokens, *router) for router in _SIGMOID_ROUTERS for num_tokens in _TOKENS),
]
