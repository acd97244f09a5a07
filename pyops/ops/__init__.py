"""The ops. CUDA tensors run the kernels and CPU tensors plain PyTorch, behind the same checks."""

from pyops.ops._attention import paged_sink_attention, sink_attention
from pyops.ops._kv_cache import rope_append_kv
from pyops.ops._norm import add_rms_norm, rms_norm
from pyops.ops._routing import Routing, topk_route

__all__ = [
    "Routing",
    "add_rms_norm",
    "paged_sink_attention",
    "rms_norm",
    "rope_append_kv",
    "sink_attention",
    "topk_route",
]
