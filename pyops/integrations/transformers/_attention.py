"""`sink_attention` behind transformers' attention and mask interfaces.

transformers builds a mask once per forward pass and kind of layer, then hands it to each layer's attention function.
Ours is not a matrix but each sequence's range of keys: int32 `[3, 1, 1, batch]`, the starts, then the ends for a causal
layer and for a bidirectional one. It has four dimensions because `generate` builds masks ahead of the model for a
static cache, and the model passes on only 4D tensors untouched.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from pyops.integrations.transformers._batching import admit, attend_continuous_batch, is_continuous_batch
from pyops.integrations.transformers._checks import require
from pyops.integrations.transformers._packing import RESTARTS, attend_documents
from pyops.integrations.transformers._support import check_non_causal
from pyops.ops import sink_attention

IMPLEMENTATION = "pyops"


def _real_tokens(padding_mask: Tensor, num_tokens: int | Tensor) -> Tensor:
    """Where each row's real tokens start and end, as `[2, batch]`, from a boolean `[batch, tokens]` mask."""
    runs = padding_mask[:, :1].sum(dim=1) + (padding_mask[:, 1:] & ~padding_mask[:, :-1]).sum(dim=1)
    require(
        (runs <= 1).all(),
        "attention_mask has holes: pyops attention needs each row's tokens to be contiguous. "
        "Pad on the left to generate, and pad a conversation as a whole, not turn by turn",
    )
    too_short = "attention_mask is too short: it must cover the cached tokens as well as the new ones"
    require(num_tokens <= padding_mask.shape[1], too_short)
    counts = padding_mask.cumsum(dim=1)
    firsts = (counts == 0).sum(dim=1)
    return torch.stack([firsts, firsts + counts[:, -1]])


def _key_ranges(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor,
    kv_offset: int,
    mask_function: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor],
    attention_mask: Tensor | None,
    device: torch.device,
    allow_is_causal_skip: bool = True,
    use_vmap: bool = False,
    **_: Any,
) -> Tensor | None:
    """The slots of the cache that each sequence may see, or None for all of them.

    Slot 0 holds position `kv_offset`, which is positive once a window layer has dropped old keys. The first query is
    at position `q_offset`. A causal range ends at the last query, even if that is padding: this is what aligns
    queries with keys, and causality already hides right padding from every real token.
    """
    if use_vmap:
        raise ValueError("pyops attention does not support or_mask_function or and_mask_function")
    if not allow_is_causal_skip and q_length > 1:
        # transformers has added to the causal rule. Where it packed two sequences, a token cannot see the one before.
        rows = torch.arange(batch_size, device=device)[:, None]
        queries = torch.arange(1, q_length, device=device)[None] + q_offset
        require(mask_function(rows, rows.new_zeros(()), queries, queries - 1).all(), RESTARTS)

    num_tokens = q_offset + q_length
    end = num_tokens - kv_offset
    if attention_mask is None and not isinstance(end, Tensor) and end == kv_length:
        return None

    zeros = torch.zeros(batch_size, dtype=torch.int64, device=device)
    ends = zeros + end
    starts, real_ends = zeros, ends
    if attention_mask is not None:
        if attention_mask.ndim != 2 or attention_mask.shape[0] != batch_size:
            raise ValueError(f"attention_mask must be [{batch_size}, tokens], got {list(attention_mask.shape)}")
        starts, real_ends = (_real_tokens(attention_mask, num_tokens) - kv_offset).clamp(zeros, ends)
    return torch.stack([starts, ends, real_ends]).to(torch.int32).view(3, 1, 1, batch_size)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes `[batch, heads, tokens, dim]` and returns `[batch, tokens, heads, dim]`, as transformers expects."""
    if dropout:
        raise ValueError(
            f"pyops attention has no dropout, got {dropout}: set attention_dropout=0, or call model.eval()"
        )
    if kwargs.get("output_attentions"):
        raise ValueError("output_attentions is not supported: pyops attention never forms the attention weights")
    causal = bool(module.is_causal if is_causal is None else is_causal)
    if not causal:
        check_non_causal(module)
    if not causal and (sliding_window or kwargs.get("cu_seq_lens_q") is not None):
        raise ValueError(
            "pyops attention does not support is_causal=False with a sliding window, packed sequences or "
            "continuous batching"
        )
    if is_continuous_batch(kwargs):
        out = attend_continuous_batch(module.layer_idx, query, key, value, s_aux, sliding_window, scaling, kwargs)
        return out, None

    # Under autocast, RoPE leaves queries and keys in fp32.
    if torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)

    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if kwargs.get("cu_seq_lens_q") is not None:
        return attend_documents(q, k, v, attention_mask, s_aux, sliding_window, scaling, kwargs), None

    starts = ends = None
    if attention_mask is not None and attention_mask.numel():  # An empty one hides nothing.
        if attention_mask.dtype != torch.int32 or attention_mask.shape != (3, 1, 1, query.shape[0]):
            raise ValueError(
                f"pyops attention does not support a 4D or prebuilt attention_mask, got {list(attention_mask.shape)}: "
                "pass the [batch, tokens] padding mask. If `generate` built it, patch the whole model, not `.model`"
            )
        starts, causal_ends, real_ends = attention_mask.view(3, -1).unbind()
        ends = causal_ends if causal else real_ends
    out = sink_attention(
        q, k, v, s_aux, window=sliding_window, scale=scaling, kv_starts=starts, kv_ends=ends, causal=causal
    )
    return out, None


# On import, so that a patched model also works when it is unpickled in another process.
for name in IMPLEMENTATION, f"paged|{IMPLEMENTATION}":  # Before transformers 5.15, continuous batching adds the prefix.
    AttentionInterface.register(name, _attention)
    AttentionMaskInterface.register(name, _key_ranges)
admit(IMPLEMENTATION)
