"""Rotary positions, stretched by YaRN."""

import math
import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from pyops._utils.values import expect_number


@dataclass(frozen=True, kw_only=True)
class Rope:
    """YaRN's parameters, under transformers' names. The defaults are GPT-OSS's, and a `factor` of 1 is plain RoPE."""

    rope_theta: float = 150_000.0
    factor: float = 32.0
    original_max_position_embeddings: int = 4096
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = False
    """Whether the ramp between the two betas starts and ends on whole pairs."""
    attention_factor: float | None = None
    """What cos and sin are multiplied by. None means `1 + ln(factor) / 10`."""

    def __post_init__(self) -> None:
        for name in "rope_theta", "factor", "original_max_position_embeddings", "beta_fast", "beta_slow":
            expect_number(f"RoPE's {name}", getattr(self, name))
        if self.attention_factor is not None:
            expect_number("RoPE's attention_factor", self.attention_factor)
        if self.rope_theta <= 1:
            raise ValueError(f"RoPE's rope_theta must be above 1, got {self.rope_theta}")
        if not isinstance(self.truncate, bool):
            raise ValueError(f"RoPE's truncate must be true or false, got {self.truncate!r}")


_TABLES: "weakref.WeakValueDictionary[object, Tensor]" = weakref.WeakValueDictionary()


def cos_sin_table(rope: Rope, head_dim: int, num_positions: int, device: torch.device) -> Tensor:
    """fp32 `[num_positions, head_dim]`, as `rope_append_kv` takes it. It is 34 MB for GPT-OSS, so layers share one."""
    key = rope, head_dim, num_positions, device
    if (table := _TABLES.get(key)) is None:
        # In fp32, as both reference implementations: late angles are rounded by more than any other error.
        angles = torch.arange(num_positions, dtype=torch.float32, device="cpu")[:, None] * _frequencies(rope, head_dim)
        gain = rope.attention_factor or 1 + math.log(max(rope.factor, 1)) / 10
        table = _TABLES[key] = torch.cat([angles.cos(), angles.sin()], dim=1).mul_(gain).to(device)
    return table


def _frequencies(rope: Rope, head_dim: int) -> Tensor:
    """Pairs that turn often within the original context keep their speed, and slow ones are slowed by `factor`."""

    def pair_that_turns(times: float) -> float:
        return head_dim / 2 * math.log(rope.original_max_position_embeddings / (times * math.tau), rope.rope_theta)

    last_kept, first_slowed = pair_that_turns(rope.beta_fast), pair_that_turns(rope.beta_slow)
    if rope.truncate:
        last_kept, first_slowed = math.floor(last_kept), math.ceil(first_slowed)
    last_kept, first_slowed = max(last_kept, 0), min(first_slowed, head_dim - 1)

    pairs = torch.arange(head_dim // 2, dtype=torch.float32, device="cpu")
    kept = 1 - ((pairs - last_kept) / (first_slowed - last_kept or 1e-3)).clamp(0, 1)
    periods: Tensor = rope.rope_theta ** (2 * pairs / head_dim)
    return (rope.factor * periods).reciprocal() * (1 - kept) + periods.reciprocal() * kept
