"""Hand-written CUDA kernels for GPT-OSS."""

import importlib
from typing import TYPE_CHECKING, Any

from pyops.ops import Routing, add_rms_norm, paged_sink_attention, rms_norm, rope_append_kv, sink_attention, topk_route

if TYPE_CHECKING:
    from pyops.integrations.transformers import patch_transformers
    from pyops.tokenizers import get_tokenizer

__version__ = "0.1.0"
__all__ = [
    "Routing",
    "add_rms_norm",
    "get_tokenizer",
    "paged_sink_attention",
    "patch_transformers",
    "rms_norm",
    "rope_append_kv",
    "sink_attention",
    "topk_route",
]

# These need transformers, which takes seconds to import, so they load on first use.
_LAZY = {"get_tokenizer": "pyops.tokenizers", "patch_transformers": "pyops.integrations.transformers"}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name]), name)
    if name in ("integrations", "tokenizers"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
