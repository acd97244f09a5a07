"""Cases of `rope_append_kv`."""

from dataclasses import dataclass

import torch
from torch import Tensor

import pyops
from benchmarks.cases import DTYPE, Call, Workload, compiled, count_sets, random_sets, row_error

_HEADS = [64, 8, 8]  # of Q, K and V
_HEAD_DIM = 64
_PAGE_SIZE = 16
_NUM_POSITIONS = 8192


def _formula(qkv: Tensor, positions: Tensor, cos_sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    cos, sin = cos_sin[positions, None].chunk(2, dim=-1)

    def rotate(heads: Tensor) -> Tensor:
        a, b = heads.chunk(2, dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)

    q, k, v = qkv.float().split(_HEADS, dim=1)
    return rotate(q), rotate(k), v


def _append(qkv: Tensor, positions: Tensor, cos_sin: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> Tensor:
    """In the form that suits `torch.compile`: the caches are flat, and Q is returned instead of changed in place."""
    q, keys[slots], values[slots] = (heads.to(DTYPE) for heads in _formula(qkv, positions, cos_sin))
    return q


@dataclass(frozen=True)
class RopeAppendKv:
    """On the slices of a fused projection, into scattered slots. A call returns the rotated Q."""

    num_tokens: int
    flops = 0

    @property
    def name(self) -> str:
        return f"rope_append_kv {self.num_tokens}"

    @property
    def nbytes(self) -> int:
        return self.num_tokens * _HEAD_DIM * (2 * sum(_HEADS) * DTYPE.itemsize + torch.float32.itemsize)

    def workload(self, device: torch.device) -> Workload:
        num_sets, num_slots = count_sets(self.nbytes), (self.num_tokens // _PAGE_SIZE + 1) * _PAGE_SIZE
        qkv = random_sets(num_sets, self.num_tokens, sum(_HEADS), _HEAD_DIM, device=device)
        keys, values = (random_sets(num_sets, num_slots, _HEADS[1], _HEAD_DIM, device=device) for _ in range(2))
        positions = torch.randint(_NUM_POSITIONS, (self.num_tokens,), device=device)
        slots = torch.randperm(num_slots, device=device)[: self.num_tokens]
        angles = 3 * torch.randn(_NUM_POSITIONS, _HEAD_DIM // 2, device=device)
        cos_sin = torch.cat([angles.cos(), angles.sin()], dim=-1)
        original = qkv[0].clone()
        want = torch.cat(_formula(original, positions, cos_sin), dim=1)

        def with_compile() -> Call:
            append = compiled(_append)
            return lambda i: append(qkv[i], positions, cos_sin, keys[i], values[i], slots)

        def ours(i: int) -> Tensor:
            q, k, v = qkv[i].split(_HEADS, dim=1)
            k_cache, v_cache = (cache[i].unflatten(0, (-1, _PAGE_SIZE)) for cache in (keys, values))
            pyops.rope_append_kv(q, k, v, positions, cos_sin, k_cache, v_cache, slots)
            return q

        def error(call: Call) -> float:
            qkv[0].copy_(original)
            keys[0].fill_(torch.nan)
            values[0].fill_(torch.nan)
            q = call(0)
            return row_error(torch.cat([q, keys[0][slots], values[0][slots]], dim=1), want)

        return Workload(num_sets, {"compile": with_compile, "pyops": lambda: ours}, error)


ROPE = [RopeAppendKv(num_tokens) for num_tokens in (16, 8192)]
