"""What the model calls where vLLM's compiler must not look: it traces once, for any number of tokens."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.attention import get_attention_context, unified_attention_with_output
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.utils.torch_utils import direct_register_custom_op

from pyops import ops

# vLLM's attention op is not given the positions, so these take its place and call it.
ATTENTION_OPS = "vllm::pyops_project_and_attend", "vllm::pyops_rope_and_attend"
_MAX_FUSED_TOKENS = 16


def _project_many(
    x: Tensor, residual: Tensor, norm_weight: Tensor, eps: float, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """Piecewise CUDA graphs hold this, but not attention. A few tokens are left to the kernel that writes the cache."""
    if len(x) <= _MAX_FUSED_TOKENS:
        return x.new_empty(len(x), len(weight))
    return ops.linear(ops.add_rms_norm(x, residual, norm_weight, eps), weight, bias)


def _project_and_attend(
    x: Tensor,
    residual: Tensor,
    norm_weight: Tensor,
    eps: float,
    weight: Tensor,
    bias: Tensor | None,
    qkv: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    out: Tensor,
    layer_name: str,
) -> None:
    if len(x) > _MAX_FUSED_TOKENS:
        return _rope_and_attend(qkv, positions, cos_sin, out, layer_name)
    _, layer, kv_cache, slots = get_attention_context(layer_name)
    if slots is None or len(slots) < len(x):  # There is no cache yet, or some rows only pad the batch.
        qkv = ops.linear(ops.add_rms_norm(x, residual, norm_weight, eps), weight, bias)
        return _rope_and_attend(qkv, positions, cos_sin, out, layer_name)
    cache = layer.impl.cache_arguments(layer, kv_cache)
    q = ops.add_norm_qkv(x, residual, norm_weight, eps, weight, bias, positions, cos_sin, slots=slots, **cache)
    unified_attention_with_output(q, None, None, out, layer_name)


def _rope_and_attend(qkv: Tensor, positions: Tensor, cos_sin: Tensor, out: Tensor, layer_name: str) -> None:
    _, layer, kv_cache, slots = get_attention_context(layer_name)
    heads = qkv.unflatten(1, (-1, layer.head_size))
    q, k, v = heads.split([layer.num_heads, layer.num_kv_heads, layer.num_kv_heads], dim=1)
    if slots is not None:
        live, cache = slice(len(slots)), layer.impl.cache_arguments(layer, kv_cache)
        ops.rope_append_kv(q[live], k[live], v[live], positions[live], cos_sin, slots=slots, **cache)
    unified_attention_with_output(q, k, v, out, layer_name)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return ops.linear(x.flatten(0, -2), weight, bias).view(*x.shape[:-1], len(weight))


direct_register_custom_op(
    "pyops_project_many", _project_many, ["residual"], lambda x, *rest: x.new_empty(x.shape[0], rest[3].shape[0])
)
direct_register_custom_op("pyops_project_and_attend", _project_and_attend, ["residual", "qkv", "out"], lambda *_: None)
direct_register_custom_op("pyops_rope_and_attend", _rope_and_attend, ["qkv", "out"], lambda *_: None)
direct_register_custom_op("pyops_linear", _linear, [], lambda x, weight, _: x.new_empty(*x.shape[:-1], len(weight)))


class _OnPyops:
    def process_weights_after_loading(self, layer: Any) -> None:
        """vLLM's own would rearrange them for its kernels."""


class LinearMethod(_OnPyops, UnquantizedLinearMethod):
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        out: Tensor = torch.ops.vllm.pyops_linear(x, layer.weight, bias)
        return out


class HeadMethod(_OnPyops, UnquantizedEmbeddingMethod):
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return _linear(x, layer.weight, bias)  # vLLM does not compile this, so an op would only cost the host.
