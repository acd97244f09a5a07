"""rope_append_kv problems described by a few numbers, with NaN wherever the op must not write."""

import math
from dataclasses import dataclass

import torch

import pyops

from . import formulas
from .caches import cache_scales, empty_caches
from .support import FP8, Random, assert_same_bits, assert_within, laid_out, moved, whole_storage


def without_rope(arguments):
    """append_kv's, from those of rope_append_kv."""
    return {name: value for name, value in arguments.items() if name not in ("q", "positions", "cos_sin")}


@dataclass(frozen=True)
class Rope:
    tokens: int
    dtype: torch.dtype = torch.bfloat16
    dim: int = 64
    q_heads: int = 8
    kv_heads: int = 2
    page_size: int = 16
    num_positions: int = 300
    layout: str = "separate"
    qkv_layout: str = "fused"
    index_dtype: torch.dtype = torch.int64
    fp8: str | None = None  # the form of the scales
    seed: int = 0

    @property
    def pages(self):
        return 2 * self.tokens // self.page_size + 2

    def build(self, device):
        random = Random(device, self.seed)
        heads = [self.q_heads, self.kv_heads, self.kv_heads]
        qkv = random.normal((self.tokens, sum(heads), self.dim), self.dtype).split(heads, dim=1)
        q, k, v = qkv if self.qkv_layout == "fused" else (laid_out(part, self.qkv_layout) for part in qkv)
        angles = random.normal((self.num_positions, self.dim // 2), torch.float32, 3.0)
        shape = self.pages, self.page_size, self.kv_heads, self.dim
        k_cache, v_cache = empty_caches(self.layout, *shape, FP8 if self.fp8 else self.dtype, device)
        slots = torch.randperm(self.pages * self.page_size, generator=torch.Generator().manual_seed(self.seed))
        return {
            "q": q,
            "k": k,
            "v": v,
            "positions": random.integers((self.tokens,), self.num_positions).to(self.index_dtype),
            "cos_sin": 1.35 * torch.cat([angles.cos(), angles.sin()], -1),  # YaRN scales the table
            "k_cache": k_cache,
            "v_cache": v_cache,
            "slots": slots[: self.tokens].to(device, self.index_dtype),
            **cache_scales(self.fp8, self.kv_heads, random),
        }

    def check(self, device, arguments=None):
        """Runs the op on `device`, and compares with the formula, computed wherever `arguments` are."""
        arguments = arguments or self.build(device)
        home = arguments["q"].device.type
        want_q, written, *want_caches = formulas.rope_append_kv(**arguments)
        want_kv = [arguments[name].clone() for name in "kv"]
        on_device = {name: moved(value, device) for name, value in arguments.items()}
        assert pyops.rope_append_kv(**on_device) is None

        q, k, v, *caches = (moved(on_device[name], home) for name in ("q", "k", "v", "k_cache", "v_cache"))
        assert_within(q, want_q, f"q of {self}")
        assert_same_bits([k, v], want_kv, f"k and v of {self}")
        for name, cache, want in zip("kv", caches, want_caches, strict=True):
            assert_within(cache[written], want, f"{name}_cache of {self}")
            cache[written] = torch.full(want.value.shape, math.nan, dtype=cache.dtype, device=home)
        for name, cache in zip("kv", caches, strict=True):
            stray = int((~whole_storage(cache).float().isnan()).sum())
            assert stray == 0, f"{name}_cache of {self}: {stray} elements were written outside the slots"
