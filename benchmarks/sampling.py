"""Cases of `sample`."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

import pyops
from benchmarks.cases import DTYPE, Call, Contenders, Workload, count_sets, random_sets


@dataclass(frozen=True)
class Sample:
    """pyops gets its options as tensors, as from a model. torch's chain has only the steps that the case needs."""

    label: str
    num_rows: int
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    spread: float = 4.0  # of the logits: top-p 0.9 keeps about a thousand tokens at 4, and most at 1
    vocab: int = 201_088
    flops = 0

    @property
    def name(self) -> str:
        return f"sample {self.label} {self.num_rows}"

    @property
    def nbytes(self) -> int:
        return self.num_rows * self.vocab * DTYPE.itemsize

    def _masses(self, logits: Tensor) -> Tensor:
        """Of the kept tokens, and 0 for the rest."""
        scores = logits / self.temperature
        if self.top_k:
            scores = scores.masked_fill(scores < scores.topk(self.top_k).values[:, -1:], -math.inf)
        masses = scores.softmax(1)
        if self.top_p < 1:
            descending = masses.sort(descending=True).values
            last = (descending.cumsum(1)[:, :-1] < self.top_p).sum(1, keepdim=True)
            masses = masses.masked_fill(masses < descending.gather(1, last), 0)
        if self.min_p:
            masses = masses.masked_fill(masses < self.min_p * masses.amax(1, keepdim=True), 0)
        return masses

    def workload(self, device: torch.device) -> Workload:
        sets = random_sets(count_sets(self.nbytes), self.num_rows, self.vocab, device=device)
        logits, uniforms = [each.mul_(self.spread) for each in sets], torch.rand(self.num_rows, device=device)
        options = {
            name: torch.full((self.num_rows,), getattr(self, name), device=device)
            for name in ("temperature", "top_k", "top_p", "min_p")
        }

        def with_torch(i: int) -> Tensor:
            if self.temperature == 0:
                return logits[i].argmax(1)
            running = self._masses(logits[i].float()).cumsum(1)
            return torch.searchsorted(running, uniforms[:, None] * running[:, -1:], right=True)[:, 0]

        def error(call: Call) -> float:
            """The share of rows whose token is not right. A row's top-p boundary may lie within rounding of a token."""
            tokens = call(0)[:, None]
            if self.temperature == 0:
                right = tokens == logits[0].argmax(1, keepdim=True)
            else:
                masses = self._masses(logits[0].double())
                masses /= masses.sum(1, keepdim=True)
                own, through = (each.gather(1, tokens.clamp(0, self.vocab - 1)) for each in (masses, masses.cumsum(1)))
                right = (own > 0) & ((uniforms[:, None] - through + own / 2).abs() < own / 2 + 1e-4)
            tokens.fill_(-1)  # The allocator will hand this memory to the next contender.
            return 1 - float(right.float().mean())

        contenders: Contenders = {
            "torch": lambda: with_torch,
            "pyops": lambda: lambda i: pyops.sample(logits[i], uniforms, **options),
        }
        return Workload(len(logits), contenders, error)


SAMPLE = [
    case
    for rows in (1, 64, 256)
    for case in (
        Sample("greedy", rows, temperature=0.0),
        Sample("plain", rows),
        Sample("top-k", rows, top_k=50),
        Sample("top-p", rows, top_p=0.9),
        Sample("top-p flat", rows, top_p=0.9, spread=1.0),
        Sample("all filters", rows, temperature=0.8, top_k=50, top_p=0.9, min_p=0.02),
    )
]
