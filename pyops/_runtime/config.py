"""What the runtime reads from an architecture's config."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True, kw_only=True)  # makes the attributes read-only, so that a frozen config fits
class ModelConfig(Protocol):
    vocab_size: int
    max_position_embeddings: int
    num_attention_heads: int
    num_key_value_heads: int
    num_local_experts: int
    stop_ids: tuple[int, ...]
