"""The ops. CUDA tensors run the kernels and CPU tensors plain PyTorch, behind the same checks.

Those that `__all__` leaves out serve pyops' own layers and adapters, and may change.
"""

import importlib
from typing import Any

from pyops.ops import _backward  # noqa: F401 (attaches the gradients)
from pyops.ops._attention import paged_sink_attention, sink_attention
from pyops.ops._attention import varlen_sink_attention as varlen_sink_attention
from pyops.ops._experts import dense_experts as dense_experts
from pyops.ops._experts import mxfp4_experts
from pyops.ops._kv_cache import append_kv, rope_append_kv
from pyops.ops._linear import add_norm_qkv as add_norm_qkv
from pyops.ops._linear import linear as linear
from pyops.ops._merge import merge_attention
from pyops.ops._norm import add_rms_norm, rms_norm
from pyops.ops._packed_attention import packed_sink_attention
from pyops.ops._routing import Routing, add_norm_route, route, sort_routing, topk_route
from pyops.ops._sampling import sample

__all__ = [
    "DenseExperts",
    "Mxfp4Experts",
    "Routing",
    "add_norm_route",
    "add_rms_norm",
    "append_kv",
    "merge_attention",
    "mxfp4_experts",
    "packed_sink_attention",
    "paged_sink_attention",
    "rms_norm",
    "rope_append_kv",
    "route",
    "sample",
    "sink_attention",
    "sort_routing",
    "topk_route",
]


def __getattr__(name: str) -> Any:
    if name in ("DenseExperts", "Mxfp4Experts"):  # They live in pyops.layers, and may be imported from here too.
        return getattr(importlib.import_module("pyops.layers"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
