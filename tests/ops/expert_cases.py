"""Problems for Mxfp4Experts and DenseExperts."""

import math
from dataclasses import dataclass

import pytest
import torch

import pyops

from . import formulas
from .support import Random, assert_within, int32, laid_out, poisoned_allocations

KINDS = ["mxfp4_experts", "dense_experts"]


def absent_ids(num_experts):
    """What engines pad with, and ids that narrowing or wrapping would bring into range."""
    return [-1, num_experts, num_experts + 1, -num_experts, 2**16, 2**31 - 1, -(2**31)]


def make_ids(random, shape, num_experts, pattern):
    """Nothing keeps a row's ids distinct."""
    ids, absent = random.integers(shape, num_experts).int(), int32(absent_ids(num_experts), random.device)
    elsewhere = absent[random.integers(shape, len(absent))]
    match pattern:
        case "uniform":
            return ids
        case "skewed":
            return ids // (1 + random.integers(shape, num_experts)).int()
        case "one_expert":
            return torch.full_like(ids, num_experts - 1)
        case "some_absent":
            return torch.where(random.integers(shape, 3) == 0, elsewhere, ids)
        case "all_absent":
            return elsewhere
    raise ValueError(f"unknown pattern {pattern!r}")


PATTERNS = ["uniform", "skewed", "one_expert", "some_absent", "all_absent"]


@dataclass(frozen=True)
class Experts:
    kind: str = "mxfp4_experts"
    tokens: int = 9
    experts: int = 6
    top_k: int = 4
    hidden: int = 96
    width: int = 64
    dtype: torch.dtype = torch.bfloat16
    bias_dtype: torch.dtype | None = None
    pattern: str = "some_absent"
    alpha: float = 1.702
    limit: float = 7.0
    layout: str = "contiguous"
    seed: int = 0

    def tensors(self, device):
        """The first projection's outputs have a deviation of 4 to 9, so that the default limit clamps many."""
        if device == "cuda" and self.dtype == torch.float32:
            pytest.skip("experts take fp32 on the CPU only")
        random, tensors = Random(device, self.seed + 1000), {}
        for name, rows, columns, gain in (
            ("gate_up", 2 * self.width, self.hidden, 6),
            ("down", self.hidden, self.width, 1),
        ):
            std = gain / math.sqrt(max(1, columns))
            if self.kind == "dense_experts":
                tensors[name] = random.normal((self.experts, columns, rows), self.dtype, std)
            else:
                shape, least = (self.experts, rows, columns // 32), 124 + round(math.log2(std))
                tensors[f"{name}_blocks"] = random.integers((*shape, 16), 256).byte()
                tensors[f"{name}_scales"] = (least + random.integers(shape, 3)).byte()
            tensors[f"{name}_bias"] = random.normal((self.experts, rows), self.bias_dtype or self.dtype, 2.0)
        return tensors

    def module(self, tensors):
        kind = pyops.DenseExperts if self.kind == "dense_experts" else pyops.Mxfp4Experts
        return kind(**tensors, alpha=self.alpha, limit=self.limit)

    def inputs(self, device, seed=None):
        """Returns (x, weights, ids)."""
        random, shape = Random(device, self.seed if seed is None else seed), (self.tokens, self.top_k)
        x = laid_out(random.normal((self.tokens, self.hidden), self.dtype), self.layout)
        return x, random.normal(shape, torch.float32), make_ids(random, shape, self.experts, self.pattern)

    def check(self, device, tensors=None, module=None):
        """Checks `module` against the formula on `tensors`, and returns its result."""
        tensors = tensors or self.tensors(device)
        module = module or self.module(tensors)
        x, weights, ids = self.inputs(device)
        weights[(ids < 0) | (ids >= self.experts)] = math.nan
        with poisoned_allocations():
            out = module(x, pyops.Routing(weights, ids))
        assert out.dtype == self.dtype
        assert_within(out, formulas.experts(x, weights, ids, tensors, self.alpha, self.limit), str(self))
        return out
