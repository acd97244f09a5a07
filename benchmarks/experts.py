"""Cases of `Mxfp4Experts` and `DenseExperts`: both projections, the activation and the weighted sum."""

import functools
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

import pyops
from benchmarks.cases import DTYPE, Call, Contenders, Workload, error_from, random_sets
from benchmarks.expert_weights import ExpertWeights

_NUM_SETS = 8  # Of tokens and routings. Even one token's four experts outgrow an L2 cache.

# Neighbouring cases share their weights, which take longer to prepare than to time.
_shared_weights = functools.lru_cache(maxsize=1)(ExpertWeights)


@dataclass(frozen=True)
class Experts:
    """Every contender gets its routing already sorted, and allocates its output.

    Attributes:
        skew: With "zipf", the nth most popular expert is drawn 1/n as often as the first. With "same", all tokens
            choose the same experts. Which ones are popular changes from set to set.
    """

    num_experts: int
    num_tokens: int
    skew: Literal["", "zipf", "same"] = ""
    top_k: int = 4
    hidden: int = 2880
    width: int = 2880
    op = "experts"
    bytes_per_weight = 17 / 32

    @property
    def name(self) -> str:
        return f"{self.op} E{self.num_experts} {self.num_tokens} {self.skew}".rstrip()

    @property
    def nbytes(self) -> int:
        """The tokens in and out, and the experts that an average set chooses."""
        num_chosen = sum(len(ids.unique()) for ids in self.choices()[1]) / _NUM_SETS
        biases = (2 * self.width + self.hidden) * DTYPE.itemsize
        expert = 3 * self.hidden * self.width * self.bytes_per_weight + biases
        return round(num_chosen * expert) + 2 * self.num_tokens * self.hidden * DTYPE.itemsize

    @property
    def flops(self) -> int:
        return 6 * self.num_tokens * self.top_k * self.hidden * self.width

    def choices(self) -> tuple[Tensor, Tensor]:
        """Each set's logits and ids. They are seeded on the CPU, so that `nbytes` needs no GPU."""
        generator = torch.Generator().manual_seed(0)
        ranks = torch.stack([torch.randperm(self.num_experts, generator=generator) for _ in range(_NUM_SETS)])
        odds = {"": torch.ones(ranks.shape), "zipf": 1 / (ranks + 1), "same": (ranks < self.top_k).float()}[self.skew]
        # Adding Gumbel noise to the log odds and taking the largest draws without replacement.
        uniform = torch.rand(_NUM_SETS, self.num_tokens, self.num_experts, generator=generator).clamp_(min=1e-9)
        logits = (odds.log()[:, None] - uniform.log_().neg_().log_()).to(DTYPE)
        return logits, logits.topk(self.top_k).indices.int()

    def workload(self, device: torch.device) -> Workload:
        layer = _shared_weights(self.num_experts, self.hidden, self.width, device)
        x = random_sets(_NUM_SETS, self.num_tokens, self.hidden, device=device)
        logits, ids = ([each.to(device) for each in sets] for sets in self.choices())
        weights = [each.gather(1, chosen.long()).float().softmax(-1) for each, chosen in zip(logits, ids, strict=True)]
        want = layer.formula(x[0], weights[0], ids[0])

        def with_module(module: nn.Module) -> Call:
            routings = [pyops.sort_routing(*each, self.num_experts) for each in zip(weights, ids, strict=True)]
            return lambda i: module(x[i], routings[i])

        def with_triton_kernels() -> Call:
            calls = [layer.triton.bind(*each) for each in zip(x, logits, ids, strict=True)]
            return lambda i: calls[i]()

        contenders: Contenders = {"triton_kernels": with_triton_kernels, "pyops": lambda: with_module(layer.mxfp4)}
        if isinstance(self, Dense):
            contenders = {"mxfp4": contenders["pyops"], "pyops": lambda: with_module(layer.dense)}
        return Workload(_NUM_SETS, contenders, error_from(want))


class Dense(Experts):
    """`DenseExperts`. Its peer is `Mxfp4Experts` on the same values."""

    op = "dense experts"
    bytes_per_weight = DTYPE.itemsize


EXPERTS = [Experts(num_experts, num_tokens) for num_experts in (32, 128) for num_tokens in (1, 16, 64, 1024, 8192)]

EXPERT_CLIFFS = [
    case
    for num_experts in (32, 128)
    for case in (
        *(Experts(num_experts, num_tokens) for num_tokens in (4, 128, 256, 512, 4096)),
        *(Experts(num_experts, num_tokens, "zipf") for num_tokens in (16, 64, 1024, 8192)),
        *(Experts(num_experts, num_tokens, "same") for num_tokens in (16, 64, 1024, 8192)),
    )
]

DENSE_EXPERTS = [Dense(32, num_tokens) for num_tokens in (1, 64, 1024, 8192)]
