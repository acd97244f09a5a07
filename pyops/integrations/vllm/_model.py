"""vLLM's GPT-OSS, with everything between a layer's two dense projections on pyops."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.attention.attention import get_attention_context, unified_attention_with_output
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models import gpt_oss
from vllm.model_executor.models.utils import PPMissingLayer, WeightsMapper, maybe_prefix
from vllm.utils.torch_utils import direct_register_custom_op
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from pyops import ops
from pyops.integrations.vllm import _BACKEND
from pyops.integrations.vllm._experts import Experts
from pyops.integrations.vllm._support import check_model_options


def _rope_and_attend(qkv: Tensor, positions: Tensor, cos_sin: Tensor, out: Tensor, layer_name: str) -> None:
    """vLLM's attention op is not given the positions, so this one takes its place and calls it."""
    _, layer, kv_cache, slots = get_attention_context(layer_name)
    q, k, v = qkv.split([layer.num_heads, layer.num_kv_heads, layer.num_kv_heads], dim=1)
    if slots is not None:  # There is no cache yet while vLLM measures memory.
        live, cache = slice(len(slots)), layer.impl.cache_arguments(layer, kv_cache)
        ops.rope_append_kv(q[live], k[live], v[live], positions[live], cos_sin, slots=slots, **cache)
    unified_attention_with_output(q, k, v, out, layer_name)


direct_register_custom_op("pyops_attention", _rope_and_attend, ["qkv", "out"], fake_impl=lambda *_: None)


class Attention(gpt_oss.OAIAttention):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # A draft model may share rotary_emb, whose own forward pass swaps its table for a rounded one.
        self.register_buffer("cos_sin", self.rotary_emb.cos_sin_cache, persistent=False)

    def forward(self, hidden_states: Tensor, positions: Tensor) -> Tensor:
        qkv = self.qkv_proj(hidden_states)[0].unflatten(1, (-1, self.head_dim))
        out = qkv.new_empty(qkv.shape[0], self.attn.num_heads, self.head_dim)
        torch.ops.vllm.pyops_attention(qkv, positions, self.cos_sin, out, self.attn.layer_name)
        projected: Tensor = self.o_proj(out.flatten(1))[0]
        return projected


class Mlp(nn.Module):
    """Only holds the weights: the block fuses the router with the norm before it."""

    def __init__(self, vllm_config: VllmConfig, layer_idx: int, prefix: str = "") -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        self.top_k = config.num_experts_per_tok
        self.router = ReplicatedLinear(config.hidden_size, config.num_local_experts, prefix=f"{prefix}.router")
        self.experts = Experts(vllm_config)


class Block(gpt_oss.TransformerBlock):
    attention_cls = Attention
    mlp_cls = Mlp

    def forward(self, hidden_states: Tensor, positions: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        norm, mlp = self.input_layernorm, self.mlp
        if residual is None:
            x, residual = ops.rms_norm(hidden_states, norm.weight, norm.variance_epsilon), hidden_states.clone()
        else:
            x = ops.add_rms_norm(hidden_states, residual, norm.weight, norm.variance_epsilon)
        x = self.attn(x, positions)

        norm, router = self.post_attention_layernorm, (mlp.router.weight, mlp.router.bias, mlp.top_k)
        x, routing = ops.add_norm_route(
            x, residual, norm.weight, norm.variance_epsilon, *router, sort=mlp.experts.has_all
        )
        return mlp.experts(x, routing), residual


class Model(gpt_oss.GptOssModel):
    block_cls = Block


class PyopsGptOssForCausalLM(gpt_oss.GptOssForCausalLM):
    # The experts keep the checkpoint's names.
    hf_to_vllm_mapper = WeightsMapper(orig_to_new_substr={".self_attn.": ".attn.", ".embed_tokens.": ".embedding."})

    def __init__(self, vllm_config: VllmConfig, prefix: str = "") -> None:
        nn.Module.__init__(self)  # The parent's would build vLLM's own layers.
        check_model_options(vllm_config)
        register_backend(AttentionBackendEnum.CUSTOM, _BACKEND)
        vllm_config.attention_config.backend = AttentionBackendEnum.CUSTOM
        splitting_ops = vllm_config.compilation_config.splitting_ops or []  # what piecewise CUDA graphs leave out
        if "vllm::unified_attention_with_output" in splitting_ops and "vllm::pyops_attention" not in splitting_ops:
            splitting_ops.append("vllm::pyops_attention")

        self.vllm_config, self.config = vllm_config, vllm_config.model_config.hf_config
        self.model = Model(vllm_config=vllm_config, prefix=maybe_prefix(prefix, "model"))
        sizes, is_last = (self.config.vocab_size, self.config.hidden_size), get_pp_group().is_last_rank
        self.lm_head = ParallelLMHead(*sizes, prefix=maybe_prefix(prefix, "lm_head")) if is_last else PPMissingLayer()
        self.logits_processor = LogitsProcessor(self.config.vocab_size)
        self.make_empty_intermediate_tensors = self.model.make_empty_intermediate_tensors
