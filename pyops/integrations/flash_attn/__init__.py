"""The attention ops behind the FlashAttention calls that LightLLM, SGLang and vLLM make. See docs/flash-attn.md."""

from pyops.integrations.flash_attn._functions import (
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    get_scheduler_metadata,
)

__all__ = ["flash_attn_varlen_func", "flash_attn_with_kvcache", "get_scheduler_metadata"]
