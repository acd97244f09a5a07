"""What the runtime reads from an architecture's config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from pyops._utils.values import is_integer, whole


@dataclass(frozen=True, kw_only=True)  # makes the attributes read-only, so that a frozen config fits
class ModelConfig(Protocol):
    vocab_size: int
    max_position_embeddings: int
    num_attention_heads: int
    num_key_value_heads: int
    num_local_experts: int
    stop_ids: tuple[int, ...]


def stop_ids_of(values: Mapping[str, Any]) -> tuple[int, ...]:
    """From config.json or generation_config.json."""
    stored = values.get("eos_token_id")
    ids = tuple(map(whole, () if stored is None else stored if isinstance(stored, list | tuple) else [stored]))
    if not all(map(is_integer, ids)):
        raise ValueError(f"eos_token_id must be an id or a list of ids, got {stored!r}")
    return ids
