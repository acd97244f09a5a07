"""Sorts FlashAttention's many keywords into those that are translated, ignored and refused."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

# These tune a kernel or choose a build, or only qualify an option that is refused.
_IGNORED = frozenset(
    {
        "aux_tensor_leading_dims",
        "cp_rank",
        "deterministic",
        "fa_version",
        "max_seqlen_k",
        "pack_gqa",
        "scheduler_metadata",
        "sm_margin",
        "ver",
    }
)

# What each keyword asks for, and the value besides None that turns it off.
_REFUSED: dict[str, tuple[str, int | None]] = {
    "alibi_slopes": ("ALiBi", None),
    "attention_chunk": ("chunked local attention", 0),
    "aux_tensors": ("custom scores or masks", None),
    "block_sparse_tensors": ("sparse attention", None),
    "cache_batch_idx": ("an index into the cache's rows; use page_table", None),
    "cache_leftpad": ("left padding; use pyops.sink_attention", None),
    "cp_tot_seqused_k": ("context parallelism", None),
    "cp_world_size": ("context parallelism", 1),
    "dropout_p": ("dropout", 0),
    "dynamic_causal": ("a choice of mask for each sequence", None),
    "gather_kv_indices": ("sparse attention", None),
    "gather_kv_valid_length": ("sparse attention", None),
    "k": ("appending to the cache; use pyops.rope_append_kv", None),
    "mask_mod": ("custom masks", None),
    "only_qv": ("multi-head latent attention", False),
    "output_scale": ("quantised output", None),
    "q_v": ("multi-head latent attention", None),
    "qv": ("multi-head latent attention", None),
    "return_attn_probs": ("attention probabilities; use return_softmax_lse for the lse", False),
    "rotary_cos": ("rotary embeddings; use pyops.rope_append_kv", None),
    "rotary_sin": ("rotary embeddings; use pyops.rope_append_kv", None),
    "score_mod": ("custom scores", None),
    "seqused_q": ("partly used queries", None),
    "softcap": ("a soft cap", 0),
    "v": ("appending to the cache; use pyops.rope_append_kv", None),
}


def check_options(options: dict[str, Any]) -> None:
    """Passes only keywords that leave the result as it is. An unknown one might not, so it is refused too."""
    for name, value in options.items():
        if name in _REFUSED:
            if value is None:
                continue
            feature, off = _REFUSED[name]
            if isinstance(value, Tensor) or value != off:
                got = "a tensor" if isinstance(value, Tensor) else repr(value)
                raise ValueError(f"{name} must be {off}, got {got}: this call does not support {feature}")
        elif name not in _IGNORED:
            raise TypeError(f"unexpected keyword argument {name!r}")


def either(name: str, value: Tensor | None, alias: str, alias_value: Tensor | None) -> Tensor | None:
    """For an argument that engines spell in two ways."""
    if value is None:
        return alias_value
    if alias_value is not None:
        raise TypeError(f"{name} and {alias} are the same argument: pass only one")
    return value


def translate_mask(
    causal: bool, window_size: Sequence[int] | None, max_seqlen_q: int | None
) -> tuple[bool, int | None]:
    """The ops' `causal` and `window` for a FlashAttention mask, which must be causal or hide nothing."""
    try:
        left, right = (-1, -1) if window_size is None else window_size
    except (TypeError, ValueError):
        raise ValueError(f"window_size must be a pair (left, right) or None, got {window_size!r}") from None
    # `causal` overrides the right side. A lone query sits on the last key, so there is nothing to its right.
    if causal or right == 0 or (max_seqlen_q is not None and max_seqlen_q <= 1):
        return True, None if left < 0 else left + 1
    if left >= 0 or right >= 0:
        raise ValueError(
            f"window_size must be (-1, -1) or (left, 0) with causal=False and max_seqlen_q={max_seqlen_q}, got "
            f"{window_size}: this call does not support a window that reaches later keys"
        )
    return False, None
