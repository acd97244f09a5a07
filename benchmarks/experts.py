"""Cases of `Mxfp4Experts` and `DenseExperts`: both projections, the activation and the weighted sum."""

from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Literal

import torch
from torch import Tensor, nn

import pyops
from benchmarks.cases import DTYPE, Call, Contenders, Workload, error_from, random_sets
from benchmarks.expert_weights import ExpertWeights

NUM_SETS = 8  # Of tokens and routings. Even one token's four experts outgrow an L2 cache.

# Neighbouring cases share their weights, which take longer to prepare than to time.
shared_weights = lru_cache(maxsize=1)(ExpertWeights)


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
        return self.nbytes_for(self.choices()[1])

    def nbytes_for(self, ids: Tensor) -> int:
        """The tokens in and out, and the experts that an average one of these sets of ids chooses."""
        num_chosen = sum(int(each.flatten().bincount().count_nonzero()) for each in ids) / len(ids)
        biases = (2 * self.width + self.hidden) * DTYPE.itemsize
        expert = 3 * self.hidden * self.width * self.bytes_per_weight + biases
        return round(num_chosen * expert) + 2 * self.num_tokens * self.hidden * DTYPE.itemsize

    @property
    def flops(self) -> int:
        return 6 * self.num_tokens * self.top_k * self.hidden * self.width

    def choices(self) -> tuple[Tensor, Tensor]:
        """Each set's logits and ids. They are seeded on the CPU, so that `nbytes` needs no GPU."""
        generator = torch.Generator().manual_seed(0)
        ranks = torch.stack([torch.randperm(self.num_experts, generator=generator) for _ in range(NUM_SETS)])
        odds = {"": torch.ones(ranks.shape), "zipf": 1 / (ranks + 1), "same": (ranks < self.top_k).float()}[self.skew]
        # Adding Gumbel noise to the log odds and taking the largest draws without replacement.
        uniform = torch.rand(NUM_SETS, self.num_tokens, self.num_experts, generator=generator).clamp_(min=1e-9)
        logits = (odds.log()[:, None] - uniform.log_().neg_().log_()).to(DTYPE)
        return logits, logits.topk(self.top_k).indices.int()

    def contenders(self, inputs: "Inputs") -> Contenders:
        return {
            "triton_kernels": partial(_triton_kernels, inputs),
            "humming": partial(_humming, inputs, is_grouped=False),
            "humming grouped": partial(_humming, inputs, is_grouped=True),
            "pyops": inputs.mxfp4,
        }

    def workload(self, device: torch.device) -> Workload:
        inputs = Inputs(self, shared_weights(self.num_experts, self.hidden, self.width, device), device)
        return Workload(NUM_SETS, self.contenders(inputs), error_from(inputs.formula()))


class Dense(Experts):
    """`DenseExperts`. Its peer is `Mxfp4Experts` on the same values."""

    op = "dense experts"
    bytes_per_weight = DTYPE.itemsize

    def contenders(self, inputs: "Inputs") -> Contenders:
        return {"mxfp4": inputs.mxfp4, "pyops": lambda: inputs.bind(inputs.layer.dense)}


class Inputs:
    """Sets of tokens and of routings, for one layer."""

    def __init__(self, case: Experts, layer: ExpertWeights, device: torch.device, dtype: torch.dtype = DTYPE) -> None:
        self.layer = layer
        self.x = [each.to(dtype) for each in random_sets(NUM_SETS, case.num_tokens, case.hidden, device=device)]
        self.logits, self.ids = ([each.to(device) for each in sets] for sets in case.choices())
        self.routings = [
            pyops.sort_routing(logits.gather(1, ids.long()).float().softmax(-1), ids, case.num_experts)
            for logits, ids in zip(self.logits, self.ids, strict=True)
        ]

    def formula(self) -> Tensor:
        return self.layer.formula(self.x[0], self.routings[0].weights, self.ids[0])

    def bind(self, module: nn.Module) -> Call:
        return lambda i: module(self.x[i], self.routings[i])

    def mxfp4(self) -> Call:
        return self.bind(self.layer.mxfp4)


def _triton_kernels(inputs: Inputs) -> Call:
    calls = [inputs.layer.triton.bind(*each) for each in zip(inputs.x, inputs.logits, inputs.ids, strict=True)]
    return lambda i: calls[i]()


def _humming(inputs: Inputs, is_grouped: bool) -> Call:
    calls = [inputs.layer.humming.bind(*each, is_grouped) for each in zip(inputs.x, inputs.routings, strict=True)]
    return lambda i: calls[i]()


EXPERTS = [Experts(num_experts, num_tokens) for num_experts in (32, 128) for num_tokens in (1, 16, 64, 1024, 8192)]

EXPERT_CLIFFS = [
    case
    for num_experts in (32, 128)
    for case in (
        *(Experts(num_experts, num_tokens) for num_tokens in (4, 128, 256, 512, 2048, 4096)),
        *(Experts(num_experts, num_tokens, "zipf") for num_tokens in (16, 64, 1024, 8192)),
        *(Experts(num_experts, num_tokens, "same") for num_tokens in (16, 64, 1024, 8192)),
    )
]

DENSE_EXPERTS = [Dense(32, num_tokens) for num_tokens in (1, 64, 1024, 8192)]
