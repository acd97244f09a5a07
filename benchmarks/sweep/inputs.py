"""Calls of each op at any size, quick to set up because their inputs are views of one pool of random values."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import pyops
from benchmarks.attention import Attention
from benchmarks.cases import DTYPE, Call, Case
from benchmarks.experts import Experts, shared_weights
from benchmarks.linear import Linear
from benchmarks.norm import EPS, AddRmsNorm, RmsNorm
from benchmarks.options import chains
from benchmarks.results import Row
from benchmarks.router import AddNormRoute, Route, SortedTopk
from benchmarks.routing import SigmoidTopk, TopkRoute
from benchmarks.sweep.timer import MAX_CALLS, count_calls
from pyops import ops

_FP8 = torch.float8_e4m3fn
_MAX_CONTEXT = 131072
_MAX_EXPERT_TOKENS = 4096


class Pool:
    """Hands out its values in turn, so that the sets of one graph share none until it runs out."""

    def __init__(self, device: torch.device, num_values: int = 1 << 30) -> None:
        self.device, self._next = device, 0
        self._wide = torch.randn(num_values, dtype=DTYPE, device=device)

    @cached_property
    def _narrow(self) -> Tensor:
        return self._wide.to(_FP8)

    def values(self, dtype: torch.dtype = DTYPE) -> Tensor:
        return self._narrow if dtype == _FP8 else self._wide

    def take(self, *shape: int, dtype: torch.dtype = DTYPE) -> Tensor:
        count = math.prod(shape)
        first = self._next if self._next + count <= len(self._wide) else 0
        self._next = first + -(-count // 256) * 256  # aligned, as an allocation is
        return self.values(dtype)[first : first + count].view(shape)

    def sets(self, num_sets: int, *shape: int, dtype: torch.dtype = DTYPE) -> list[Tensor]:
        return [self.take(*shape, dtype=dtype) for _ in range(num_sets)]


@dataclass
class Job:
    """A case, whose work sets its limit, and a function that binds its call to that many sets from a pool."""

    nbytes: int
    flops: int
    bind: Callable[[Pool, int], Call]

    @property
    def limit_us(self) -> float:
        return Row("", "", self.nbytes, self.flops).limit_us

    @property
    def num_calls(self) -> int:
        return count_calls(self.limit_us)


def _job(case: Case, bind: Callable[[Pool, int], Call]) -> Job:
    return Job(case.nbytes, case.flops, bind)


def attention(
    q_lens: Sequence[int],
    kv_lens: Sequence[int],
    window: int | None = None,
    *,
    kind: type[Attention] = Attention,
    head_dim: int = 64,
    is_table_wide: bool = True,
    is_tree: bool = False,
    **options: Any,
) -> Job:
    """The caches are the pool's halves, in which each sequence of each set has shuffled pages."""
    case = kind("", q_lens, kv_lens, window, num_q_heads=4096 // head_dim, head_dim=head_dim)

    def bind(pool: Pool, num_sets: int) -> Call:
        int32: dict[str, Any] = {"dtype": torch.int32, "device": pool.device}
        k, v = pool.values(case.cache_dtype).view(2, -1, case.page_size, case.num_kv_heads, head_dim)
        page_counts = [-(-kv_len // case.page_size) for kv_len in kv_lens]
        width = _MAX_CONTEXT // case.page_size if is_table_wide else max(page_counts)
        firsts = torch.tensor([0, *accumulate(page_counts * num_sets)][:-1], **int32).view(num_sets, -1, 1)
        tables = torch.randperm(len(k), **int32)[(firsts + torch.arange(width, **int32)) % len(k)].unbind()
        q = pool.sets(num_sets, sum(q_lens), case.num_q_heads, head_dim)
        shared = {
            "kv_lens": torch.tensor(kv_lens, **int32),
            "sinks": pool.take(case.num_q_heads),
            "q_offsets": torch.tensor([0, *accumulate(q_lens)], **int32),
            "max_q_len": max(q_lens),
            "window": window,
        }
        if is_tree:
            shared["tree_mask"] = chains(q_lens, pool.device)
        return lambda i: pyops.paged_sink_attention(q[i], k, v, tables[i], **shared, **options)

    return _job(case, bind)


@lru_cache(maxsize=2)
def _rankings(num_experts: int) -> Tensor:
    """For each set and token, four experts at random. Neighbouring sizes share their first tokens."""
    generator = torch.Generator().manual_seed(0)
    return torch.rand(MAX_CALLS, _MAX_EXPERT_TOKENS, num_experts, generator=generator).topk(Experts.top_k).indices.int()


def experts(num_experts: int, num_tokens: int, num_crowded: int = 0) -> Job:
    """The first `num_crowded` tokens all choose the same experts."""
    case, ids = Experts(num_experts, num_tokens), _rankings(num_experts)[:, :num_tokens].clone()
    ids[:, :num_crowded] = ids[:, :1].clone()

    def bind(pool: Pool, num_sets: int) -> Call:
        layer = shared_weights(num_experts, case.hidden, case.width, pool.device).mxfp4
        weights = torch.full(ids.shape[1:], 1 / case.top_k, device=pool.device)
        routings = [pyops.sort_routing(weights, each, num_experts) for each in ids[:num_sets].to(pool.device)]
        x = pool.sets(num_sets, num_tokens, case.hidden)
        return lambda i: layer(x[i], routings[i])

    num_sets = Job(case.nbytes_for(ids), case.flops, bind).num_calls
    return Job(case.nbytes_for(ids[:num_sets]), case.flops, bind)


def topk(num_experts: int, num_tokens: int, sort: bool = False) -> Job:
    case = (SortedTopk if sort else TopkRoute)(num_experts, num_tokens)

    def bind(pool: Pool, num_sets: int) -> Call:
        logits = pool.sets(num_sets, num_tokens, num_experts)
        return lambda i: pyops.topk_route(logits[i], case.top_k, sort=sort)

    return _job(case, bind)


def sigmoid_topk(num_experts: int, num_tokens: int, **groups: int) -> Job:
    case = SigmoidTopk(num_tokens, num_experts)

    def bind(pool: Pool, num_sets: int) -> Call:
        logits = [each.float() for each in pool.sets(num_sets, num_tokens, num_experts)]
        bias = pool.take(num_experts).float() / 10
        return lambda i: pyops.topk_route(logits[i], case.top_k, scoring="sigmoid", selection_bias=bias, **groups)

    return _job(case, bind)


def route(num_experts: int, num_tokens: int, with_norm: bool = False) -> Job:
    case = (AddNormRoute if with_norm else Route)(num_experts, num_tokens)

    def bind(pool: Pool, num_sets: int) -> Call:
        x, weight = (pool.sets(num_sets, rows, case.width) for rows in (num_tokens, num_experts))
        bias, gain = pool.take(num_experts), pool.take(case.width)
        if not with_norm:
            return lambda i: pyops.route(x[i], weight[i], bias, case.top_k, sort=True)
        residual = [each.clone() for each in x]
        return lambda i: pyops.add_norm_route(x[i], residual[i], gain, EPS, weight[i], bias, case.top_k, sort=True)

    return _job(case, bind)


def norm(num_tokens: int, width: int = RmsNorm.width, with_residual: bool = False) -> Job:
    def bind(pool: Pool, num_sets: int) -> Call:
        x, weight = pool.sets(num_sets, num_tokens, width), pool.take(width)
        if not with_residual:
            return lambda i: pyops.rms_norm(x[i], weight, EPS)
        residual = [each.clone() for each in x]
        return lambda i: pyops.add_rms_norm(x[i], residual[i], weight, EPS)

    return _job((AddRmsNorm if with_residual else RmsNorm)(num_tokens, width), bind)


def linear(case: Linear, num_tokens: int) -> Job:
    def bind(pool: Pool, num_sets: int) -> Call:
        x = pool.take(num_tokens, case.num_columns)
        weight = pool.sets(num_sets, case.num_rows, case.num_columns, dtype=_FP8 if case.is_fp8 else DTYPE)
        scales = torch.ones(case.num_rows, device=pool.device) if case.is_fp8 else None
        return lambda i: ops.linear(x, weight[i], weight_scale=scales)

    return _job(replace(case, num_tokens=num_tokens), bind)
