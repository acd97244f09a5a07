"""GPT-OSS from SGLang's embedding and vocabulary projection, with everything between them on pyops."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from sglang.srt.distributed import tensor_model_parallel_all_reduce
from sglang.srt.layers.linear import ReplicatedLinear
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.model_loader.weight_utils import default_weight_loader
from sglang.srt.models import gpt_oss
from sglang.srt.runtime_context import get_parallel
from torch import Tensor, nn

from pyops import ops
from pyops._utils.messages import quoted
from pyops.integrations.sglang._experts import Experts
from pyops.integrations.sglang._switch import choose_attention


class Attention(gpt_oss.GptOssAttention):
    def __init__(self, config: Any, layer_id: int) -> None:
        super().__init__(
            config.hidden_size,
            config.num_attention_heads,
            config.num_key_value_heads,
            layer_id,
            rope_theta=config.rope_parameters["rope_theta"],
            rope_scaling=config.rope_parameters,
            max_position_embeddings=config.max_position_embeddings,
            head_dim=config.head_dim,
            attention_bias=config.attention_bias,
            prefix=f"model.layers.{layer_id}.self_attn",
            sliding_window_size=gpt_oss.get_attention_sliding_window_size(config),
            layer_type=config.layer_types[layer_id],
        )
        for name in "k_scale", "v_scale":  # A graph would keep a float, whatever was loaded later.
            delattr(self.attn, name)
            self.attn.register_buffer(name, torch.ones(self.num_kv_heads, dtype=torch.float32), persistent=False)

    def load_scale(self, name: str, scale: Tensor) -> None:
        """For an FP8 cache: one number, or one for each KV head."""
        count, parallel = self.total_num_kv_heads, get_parallel()
        scale = scale.float().flatten()
        if len(scale) not in (1, count) or not (scale.isfinite() & (scale > 0)).all():
            raise ValueError(f"{name} must be 1 or {count} positive, finite numbers, got {quoted(scale.tolist())}")
        own = scale.expand(count).narrow(0, count * parallel.tp_rank // parallel.tp_size, self.num_kv_heads)
        self.attn.get_buffer(name.rpartition(".")[2]).copy_(own)

    def forward(self, x: Tensor, residual: Tensor, norm: tuple[Tensor, float], forward_batch: Any) -> Tensor:
        """From the norm before it, which adds `x` to `residual`, to this rank's term of the sum."""
        projection, cos_sin = (self.qkv_proj.weight, self.qkv_proj.bias), self.rotary_emb.cos_sin_cache
        if forward_batch.forward_mode.is_decode():
            backend = get_attn_backend()
            cache = backend.cache_arguments(self.attn) | {"slots": backend.slots(self.attn, len(x))}
            q = ops.add_norm_qkv(x, residual, *norm, *projection, forward_batch.positions, cos_sin, **cache)
            out = self.attn(q, None, None, forward_batch, sinks=self.sinks)
        else:  # A prefill's graph cannot hold the slots, so the backend writes the cache.
            qkv = ops.linear(ops.add_rms_norm(x, residual, *norm), *projection)
            q, k, v = qkv.split([self.q_size, self.kv_size, self.kv_size], dim=1)
            out = self.attn(q, k, v, forward_batch, sinks=self.sinks, cos_sin_cache=cos_sin)
        return ops.linear(out, self.o_proj.weight, self.o_proj.bias if get_parallel().tp_rank == 0 else None)


class Layer(nn.Module):
    def __init__(self, config: Any, layer_id: int) -> None:
        super().__init__()
        self.eps, self.top_k = config.rms_norm_eps, config.num_experts_per_tok
        self.input_layernorm = nn.RMSNorm(config.hidden_size)
        self.self_attn = Attention(config, layer_id)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size)
        router = ReplicatedLinear(config.hidden_size, config.num_local_experts)
        self.mlp = nn.ModuleDict({"router": router, "experts": Experts(config)})

    def forward(self, x: Tensor, residual: Tensor, forward_batch: Any) -> Tensor:
        """Updates `residual` in place. The hidden state is its sum with the result."""
        x = self.self_attn(x, residual, (self.input_layernorm.weight, self.eps), forward_batch)
        x = tensor_model_parallel_all_reduce(x)

        mlp: Any = self.mlp
        norm, router = (self.post_attention_layernorm.weight, self.eps), (mlp.router.weight, mlp.router.bias)
        x, routing = ops.add_norm_route(x, residual, *norm, *router, self.top_k, sort=mlp.experts.has_all)
        x = tensor_model_parallel_all_reduce(mlp.experts(x, routing))
        return x


class Model(nn.Module):
    """SGLang captures this `forward` for prefills, and finds its arguments by their names."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.start_layer, self.end_layer, self.eps = 0, config.num_hidden_layers, config.rms_norm_eps
        self.embed_tokens = VocabParallelEmbedding(config.vocab_size, config.hidden_size, prefix="model.embed_tokens")
        self.layers = nn.ModuleList(Layer(config, layer_id) for layer_id in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size)

    def forward(
        self, input_ids: Tensor, positions: Tensor, forward_batch: Any, input_embeds: Tensor | None = None
    ) -> Tensor:
        x = self.embed_tokens(input_ids) if input_embeds is None else input_embeds
        residual = torch.zeros_like(x)
        for layer in self.layers:
            x = layer(x, residual, forward_batch)
        return ops.add_rms_norm(x, residual, self.norm.weight, self.eps)


class PyopsGptOssForCausalLM(nn.Module):
    fall_back_to_pt_during_load = False

    def __init__(self, config: Any, quant_config: Any = None) -> None:
        super().__init__()
        choose_attention()
        self.config, self.quant_config = config, quant_config
        self.model = Model(config)
        self.lm_head = ParallelLMHead(config.vocab_size, config.hidden_size, prefix="lm_head")
        self.logits_processor = LogitsProcessor(config)
        self.requires_grad_(False)
        self.begin_full_weight_load()

    @torch.no_grad()
    def forward(
        self, input_ids: Tensor, positions: Tensor, forward_batch: Any, input_embeds: Tensor | None = None
    ) -> Any:
        hidden_states = self.model(input_ids, positions, forward_batch, input_embeds)
        return self.logits_processor(input_ids, hidden_states, self.lm_head, forward_batch)

    def get_input_embeddings(self) -> Any:
        return self.model.embed_tokens

    def get_attention_sliding_window_size(self) -> Any:
        return gpt_oss.get_attention_sliding_window_size(self.config)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Takes any of the checkpoint's tensors, and holds one at a time."""
        parameters: dict[str, Any] = dict(self.named_parameters())
        for name, tensor in weights:
            self._missing.discard(name)
            if scale := re.fullmatch(r"(.*\.self_attn)\.(?:\w+\.)?[kv]_scale", name):
                attention: Any = self.get_submodule(scale[1])
                attention.load_scale(name, tensor)
                continue
            part = re.search(r"\.([qkv])_proj\.", name)
            parameter = parameters.get(name.replace(part[0], ".qkv_proj.") if part else name)
            if parameter is None:
                raise ValueError(f"the checkpoint has {name}, which GPT-OSS in MXFP4 does not")
            if name.endswith(".sinks"):
                tensor = tensor.chunk(get_parallel().tp_size)[get_parallel().tp_rank]
            load = getattr(parameter, "weight_loader", default_weight_loader)
            load(parameter, tensor, *(part.groups() if part else ()))

    # From 1.0, SGLang calls these two around the loading of a whole checkpoint.

    def begin_full_weight_load(self) -> None:
        names = [name for name, _ in self.named_parameters()]
        self._missing = {name.replace(".qkv_proj.", f".{part}_proj.") for name in names for part in "qkv"}
        for name, buffer in self.named_buffers():
            if name.endswith("_scale"):  # It was measured for the old weights.
                buffer.fill_(1)

    def validate_loaded_weights(self) -> None:
        if self._missing:
            raise ValueError(f"the checkpoint lacks {len(self._missing)} of GPT-OSS's tensors: {min(self._missing)}")
