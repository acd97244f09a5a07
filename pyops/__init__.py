"""Hand-written CUDA kernels for GPT-OSS."""

import importlib
from typing import TYPE_CHECKING, Any

from pyops import _interrupt  # noqa: F401 (must precede torch)
from pyops.layers import DenseExperts, Mxfp4Experts
from pyops.ops import (
    Routing,
    add_norm_route,
    add_rms_norm,
    append_kv,
    merge_attention,
    mxfp4_experts,
    packed_sink_attention,
    paged_sink_attention,
    rms_norm,
    rope_append_kv,
    route,
    sample,
    sink_attention,
    sort_routing,
    topk_route,
)

if TYPE_CHECKING:
    from pyops.integrations.transformers import patch_transformers
    from pyops.loader import load_weights, stream_weights
    from pyops.tokenizers import get_tokenizer

__version__ = "0.1.0"
__all__ = [
    "DenseExperts",
    "Mxfp4Experts",
    "Routing",
    "add_norm_route",
    "add_rms_norm",
    "append_kv",
    "get_tokenizer",
    "load_weights",
    "merge_attention",
    "mxfp4_experts",
    "packed_sink_attention",
    "paged_sink_attention",
    "patch_transformers",
    "rms_norm",
    "rope_append_kv",
    "route",
    "sample",
    "sink_attention",
    "sort_routing",
    "stream_weights",
    "topk_route",
]

# These load on first use, so that the ops need none of their dependencies: transformers takes seconds to import.
_LAZY = {
    "get_tokenizer": "pyops.tokenizers",
    "load_weights": "pyops.loader",
    "patch_transformers": "pyops.integrations.transformers",
    "stream_weights": "pyops.loader",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name]), name)
    if name in ("gpt_oss", "integrations", "loader", "tokenizers"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
