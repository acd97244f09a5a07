"""Rows that hold several documents, marked by `position_ids` that restart or by `cu_seq_lens_q`.

transformers would mask by the positions, but GPT-OSS does so only in its newer releases, and Granite's attention never
sees them. So a hook on the model turns them into offsets, once a forward pass, and the layers get those.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils.import_utils import is_tracing

from pyops.integrations.transformers._batching import is_continuous_batch
from pyops.integrations.transformers._checks import require
from pyops.ops import packed_sink_attention

_POSITIONAL = "input_ids", "attention_mask", "position_ids", "past_key_values"  # in every family's `forward`
_MASKED = "cu_seq_lens_q cannot be combined with an attention_mask that hides tokens: make the padding a document"
RESTARTS = (
    "position_ids restart: in a CUDA graph, a compiled model in eval mode or a direct call of `forward`, "
    "packed sequences need cu_seq_lens_q"
)


def find_documents(model: PreTrainedModel) -> None:
    if _pass_offsets not in model.base_model._forward_pre_hooks.values():
        model.base_model.register_forward_pre_hook(_pass_offsets, with_kwargs=True)


def _pass_offsets(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    if is_continuous_batch(kwargs):  # It has its offsets, and the masks that the model would build would refuse it.
        return args, {**kwargs, "attention_mask": kwargs["cu_seq_lens_q"][None, None, None]}  # Any 4D tensor would do.
    if len(args) > len(_POSITIONAL):
        return None
    given = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
    tokens = given.get("input_ids") if given.get("inputs_embeds") is None else given["inputs_embeds"]
    if tokens is None:
        return None
    if given.get("cu_seq_lens_q") is not None:
        offsets: Tensor | None = _checked_offsets(given, tokens)
    elif _positions_may_mark_documents(model, given):
        offsets = _restarts(given["position_ids"].expand(tokens.shape[:2]), model.training)
        if offsets is not None and not torch.compiler.is_compiling():
            given["max_length_q"] = int(offsets.diff().max())
    else:
        return None
    if args:
        del given["input_ids"]
    if offsets is not None:
        given["cu_seq_lens_q"] = offsets
    # Given a mask of four dimensions, the model builds none, and so does not read the positions again.
    return args[:1], given | {"attention_mask": tokens.new_empty(0, 0, 0, 0)}


def _positions_may_mark_documents(model: Any, given: dict[str, Any]) -> bool:
    """As in transformers: if causal, with no mask or cache. In training, the model's own empty cache is no bar."""
    positions = given.get("position_ids")
    if positions is None or any(given.get(name) is not None for name in ("attention_mask", "past_key_values", "cache")):
        return False
    layers = (layer.self_attn.is_causal for layer in model.layers)
    if False in (given.get("is_causal"), getattr(model.config, "is_causal", None), *layers):
        return False
    use_cache = model.config.use_cache if given.get("use_cache") is None else given["use_cache"]
    return model.training or not use_cache


def _restarts(positions: Tensor, training: bool) -> Tensor | None:
    """A document starts with each row, and wherever a position is not one more than the last. None if only rows do.

    Counting them waits for the device. A CUDA graph cannot, and compiled inference must not: both only assert.
    """
    follows = positions.diff() == 1
    if not (training and torch.compiler.is_compiling()):
        if is_tracing(positions):
            require(follows.all(), RESTARTS)
            return None
        if follows.all():
            return None
    is_first = nn.functional.pad(~follows, (1, 0), value=True)
    return nn.functional.pad(is_first.flatten(), (0, 1), value=True).nonzero()[:, 0].int()


def _checked_offsets(given: dict[str, Any], tokens: Tensor) -> Tensor:
    offsets, keys, mask = given["cu_seq_lens_q"], given.get("cu_seq_lens_k"), given.get("attention_mask")
    if not isinstance(offsets, Tensor) or offsets.dim() != 1 or offsets.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"cu_seq_lens_q must be an int32 or int64 tensor [documents + 1], got {offsets!r}")
    if keys is not None and keys is not offsets:
        require(keys.shape == offsets.shape and (keys == offsets).all(), "cu_seq_lens_k must equal cu_seq_lens_q")
    if mask is not None:
        is_full = isinstance(mask, Tensor) and mask.dim() == 2 and mask.all()
        require(is_full, _MASKED)
    rows, length = tokens.shape[:2]
    ends = nn.functional.pad(offsets, (0, 1), value=rows * length)
    require((ends[0] == 0) & (ends.diff() >= 0).all(), "cu_seq_lens_q must ascend from 0 to at most the batch's tokens")
    if rows > 1:
        require((offsets > (rows - 1) * length).any(), "cu_seq_lens_q must run on through the rows, into the last")
    return offsets.to(tokens.device, torch.int32)


def attend_documents(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    window: int | None,
    scale: float | None,
    kwargs: dict[str, Any],
) -> Tensor:
    """Takes and returns `[batch, tokens, heads, dim]`. The offsets run on through the rows."""
    if k.shape[1] != q.shape[1]:
        raise ValueError("packed sequences cannot follow cached tokens, or use a static cache: pass use_cache=False")
    if mask is not None and mask.numel():  # not the hook's
        raise ValueError(_MASKED)
    max_len = kwargs.get("max_length_q")
    out = packed_sink_attention(
        *(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), kwargs["cu_seq_lens_q"], sinks),
        max_len=None if isinstance(max_len, Tensor) else max_len,  # Reading one would wait for the GPU.
        window=window,
        scale=scale,
    )
    return out.view(q.shape)
