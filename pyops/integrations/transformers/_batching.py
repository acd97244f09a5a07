"""transformers' continuous batching, which `generate_batch` runs on.

It lays all requests' new tokens in one row, and passes offsets in place of a mask. Its cache gathers each request's
keys into one row too, so attention needs no page table.
"""

import functools
from typing import Any

import transformers
from torch import Tensor
from transformers import ContinuousBatchingManager, PreTrainedModel

from pyops.ops import varlen_sink_attention

_KEEPS_WINDOWS = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 16)


def is_continuous_batch(kwargs: dict[str, Any]) -> bool:
    return "read_index" in kwargs


def attend_continuous_batch(
    layer_index: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    window: int | None,
    scale: float | None,
    kwargs: dict[str, Any],
) -> Tensor:
    """Takes `[1, heads, tokens, dim]` and returns `[1, tokens, heads, dim]`."""
    if window and not _KEEPS_WINDOWS:
        raise ValueError(
            f"continuous batching with a sliding window needs transformers 5.16 or later: {transformers.__version__} "
            "reads the wrong keys from its cache"
        )
    cache = kwargs.get("cache")  # Newer attention layers keep it, and have updated it.
    if "max_seqlen_q" in kwargs:  # before transformers 5.19
        k, v = kwargs["cache"].update(key, value, layer_index, kwargs["read_index"], kwargs["write_index"])
    else:
        if cache is not None:
            key, value = cache.update(key, value, layer_index, kwargs)
        k, v = key[0].transpose(0, 1), value[0].transpose(0, 1)
    offsets = kwargs["cu_seq_lens_k"]
    if isinstance(offsets, dict):
        offsets = offsets["sliding_attention" if window else "full_attention"]

    # No bound on a request's queries is given: transformers' own does not hold across replays of its CUDA graphs.
    q, q_offsets = query[0].transpose(0, 1), kwargs["cu_seq_lens_q"]
    out: Tensor = varlen_sink_attention(
        (q, k, v, offsets[:-1], offsets[1:], sinks, q_offsets, None, window, scale, None, None, True, False, False)
    )[0]
    return out[None]


def admit(implementation: str) -> None:
    """Has the manager leave this attention in place.

    From transformers 5.15 it swaps in FlashAttention if it can, and from 5.19 it refuses any that is not its own.
    Neither has a registry, so this wraps the method. Other models go through it as before.
    """
    if switch := getattr(ContinuousBatchingManager, "switch_to_cb_friendly_attn", None):

        @functools.wraps(switch)
        def switch_others(manager: Any, model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
            if model.config._attn_implementation != implementation:
                switch(manager, model, *args, **kwargs)

        ContinuousBatchingManager.switch_to_cb_friendly_attn = switch_others  # type: ignore[method-assign,assignment]
