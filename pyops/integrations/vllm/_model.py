"""vLLM's GPT-OSS, with its layers and its vocabulary projection on pyops."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.linear import QKVParallelLinear, ReplicatedLinear
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models import gpt_oss
from vllm.model_executor.models.utils import PPMissingLayer, WeightsMapper, maybe_prefix
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from pyops import ops
from pyops.integrations.vllm import _BACKEND
from pyops.integrations.vllm._experts import Experts
from pyops.integrations.vllm._ops import ATTENTION_OPS, HeadMethod, LinearMethod
from pyops.integrations.vllm._support import check_model_options


class Attention(gpt_oss.OAIAttention):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # A draft model may share rotary_emb, whose own forward pass swaps its table for a rounded one.
        self.register_buffer("cos_sin", self.rotary_emb.cos_sin_cache, persistent=False)
        self.qkv_proj.quant_method = self.o_proj.quant_method = LinearMethod()

    def forward(self, x: Tensor, residual: Tensor, norm: Any, positions: Tensor) -> Tensor:
        """From the norm before it, which adds `x` to `residual`."""
        out = x.new_empty(x.shape[0], self.attn.num_heads, self.head_dim)
        tokens = x, residual, norm.weight, norm.variance_epsilon
        rest = positions, self.cos_sin, out, self.attn.layer_name
        if isinstance(self.qkv_proj, QKVParallelLinear):
            projection = *tokens, self.qkv_proj.weight, self.qkv_proj.bias
            torch.ops.vllm.pyops_project_and_attend(*projection, torch.ops.vllm.pyops_project_many(*projection), *rest)
        else:  # LoRA has wrapped it.
            torch.ops.vllm.pyops_rope_and_attend(self.qkv_proj(ops.add_rms_norm(*tokens))[0], *rest)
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
        mlp, residual = self.mlp, torch.zeros_like(hidden_states) if residual is None else residual
        x = self.attn(hidden_states, residual, self.input_layernorm, positions)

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
        if "vllm::unified_attention_with_output" in splitting_ops:
            splitting_ops += [name for name in ATTENTION_OPS if name not in splitting_ops]

        self.vllm_config, self.config = vllm_config, vllm_config.model_config.hf_config
        self.model = Model(vllm_config=vllm_config, prefix=maybe_prefix(prefix, "model"))
        sizes, is_last = (self.config.vocab_size, self.config.hidden_size), get_pp_group().is_last_rank
        self.lm_head = ParallelLMHead(*sizes, prefix=maybe_prefix(prefix, "lm_head")) if is_last else PPMissingLayer()
        self.lm_head.quant_method = HeadMethod()
        self.logits_processor = LogitsProcessor(self.config.vocab_size)
        self.make_empty_intermediate_tensors = self.model.make_empty_intermediate_tensors
