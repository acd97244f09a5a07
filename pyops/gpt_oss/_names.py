"""Which stored tensors, and which parts of them, make each of a rank's weights."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from pyops._runtime.parallel import ParallelState
from pyops._utils.limits import FLOAT_DTYPES
from pyops.gpt_oss._config import GptOssConfig
from pyops.layers import expert_shapes
from pyops.loader import TensorInfo

# A layer's weights: our name, the Hugging Face layout's and the original/ layout's.
_LAYER_NAMES = {
    "attention_norm": ("input_layernorm.weight", "attn.norm.scale"),
    "sinks": ("self_attn.sinks", "attn.sinks"),
    "out_weight": ("self_attn.o_proj.weight", "attn.out.weight"),
    "out_bias": ("self_attn.o_proj.bias", "attn.out.bias"),
    "experts_norm": ("post_attention_layernorm.weight", "mlp.norm.scale"),
    "router_weight": ("mlp.router.weight", "mlp.gate.weight"),
    "router_bias": ("mlp.router.bias", "mlp.gate.bias"),
    "experts.gate_up": ("mlp.experts.gate_up_proj", "mlp.mlp1_weight"),
    "experts.gate_up_blocks": ("mlp.experts.gate_up_proj_blocks", "mlp.mlp1_weight.blocks"),
    "experts.gate_up_scales": ("mlp.experts.gate_up_proj_scales", "mlp.mlp1_weight.scales"),
    "experts.gate_up_bias": ("mlp.experts.gate_up_proj_bias", "mlp.mlp1_bias"),
    "experts.down": ("mlp.experts.down_proj", "mlp.mlp2_weight"),
    "experts.down_blocks": ("mlp.experts.down_proj_blocks", "mlp.mlp2_weight.blocks"),
    "experts.down_scales": ("mlp.experts.down_proj_scales", "mlp.mlp2_weight.scales"),
    "experts.down_bias": ("mlp.experts.down_proj_bias", "mlp.mlp2_bias"),
}
# An FP8 cache's scales, which few checkpoints have: ours, and where in the attention module quantisers put them.
SCALE_NAMES = {
    "k_scale": ("k_scale", "attn.k_scale", "k_proj.k_scale", "kv_scale"),
    "v_scale": ("v_scale", "attn.v_scale", "v_proj.v_scale", "kv_scale"),
}
PACKED = ("_blocks", "_scales")  # how the names of an MXFP4 matrix's two tensors end

_CASTABLE = {*FLOAT_DTYPES, torch.float64, torch.float8_e8m0fnu}  # Other one-byte values mean nothing without scales.


class Piece(NamedTuple):
    """A stored tensor, and the part of it that is read."""

    name: str
    shape: tuple[int, ...]
    part: range | None = None  # None for all
    dim: int = 0

    @property
    def slices(self) -> tuple[slice, ...] | None:
        return None if self.part is None else (*[slice(None)] * self.dim, slice(self.part.start, self.part.stop))

    def misfit(self, shape: Sequence[int], dtype: torch.dtype) -> str | None:
        """Why a tensor cannot be this one."""
        if tuple(shape) != self.shape:
            return f"has shape {list(shape)}, expected {list(self.shape)}"
        if self.name.endswith(("blocks", "scales")):
            return None if dtype == torch.uint8 else f"has dtype {dtype}, expected torch.uint8"
        return None if dtype in _CASTABLE else f"has dtype {dtype}, expected floats of 16 bits or more"


# Each weight is its pieces' rows, one after another.
Recipes = dict[str, list[Piece]]


def with_rows(pieces: list[Piece]) -> Iterator[tuple[Piece, slice]]:
    """Each piece, and the rows of their weight that it fills."""
    start = 0
    for piece in pieces[:-1]:
        yield piece, slice(start, start := start + len(piece.part or ()))
    yield pieces[-1], slice(start, None)


def layer_prefix(index: int, is_original: bool) -> str:
    return f"block.{index}." if is_original else f"model.layers.{index}."


def layer_recipes(config: GptOssConfig, parallel: ParallelState, index: int, is_original: bool) -> Recipes:
    prefix = layer_prefix(index, is_original)
    hidden, num_experts = config.hidden_size, config.num_local_experts
    q_size, kv_size = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
    recipes: Recipes = {}

    def add(name: str, shape: tuple[int, ...], part: range | None = None, dim: int = 0) -> None:
        recipes[name] = [Piece(prefix + _LAYER_NAMES[name][is_original], shape, part, dim)]

    def channels(heads: range, offset: int = 0) -> range:
        return range(offset + heads.start * config.head_dim, offset + heads.stop * config.head_dim)

    projections = (
        ("q", parallel.q_heads, q_size, 0),
        ("k", parallel.kv_heads, kv_size, q_size),
        ("v", parallel.kv_heads, kv_size, q_size + kv_size),
    )
    for kind, row in ("weight", (hidden,)), ("bias", ()):
        recipes[f"qkv_{kind}"] = [
            Piece(f"{prefix}attn.qkv.{kind}", (q_size + 2 * kv_size, *row), channels(heads, offset))
            if is_original
            else Piece(f"{prefix}self_attn.{letter}_proj.{kind}", (size, *row), channels(heads))
            for letter, heads, size, offset in projections
        ]
    add("attention_norm", (hidden,))
    add("sinks", (config.num_attention_heads,), parallel.q_heads)
    add("out_weight", (hidden, q_size), channels(parallel.q_heads), dim=1)
    add("out_bias", (hidden,))
    add("experts_norm", (hidden,))
    add("router_weight", (num_experts, hidden))
    add("router_bias", (num_experts,))
    for name, shape in expert_shapes(num_experts, hidden, config.intermediate_size, mxfp4=config.mxfp4).items():
        add(f"experts.{name}", shape, parallel.experts)
    return recipes


def scale_recipes(
    config: GptOssConfig,
    parallel: ParallelState,
    index: int,
    is_original: bool,
    stored: Mapping[str, TensorInfo | torch.Tensor],
) -> Recipes:
    """For those of a layer's scales that are stored: as one number, or as one for each KV head."""
    attention = layer_prefix(index, is_original) + ("attn." if is_original else "self_attn.")
    recipes = {}
    for name, spellings in SCALE_NAMES.items():
        if found := next((attention + each for each in spellings if attention + each in stored), None):
            shape = stored[found].shape
            per_head = Piece(found, (config.num_key_value_heads, *(1 for _ in shape[1:])), parallel.kv_heads)
            recipes[name] = [Piece(found, shape) if math.prod(shape) == 1 else per_head]
    return recipes


def model_recipes(config: GptOssConfig, parallel: ParallelState, is_original: bool) -> Recipes:
    table = config.vocab_size, config.hidden_size
    embedding = Piece("embedding.weight" if is_original else "model.embed_tokens.weight", table, parallel.vocabulary)
    recipes = {
        "embedding": [embedding],
        "norm": [Piece("norm.scale" if is_original else "model.norm.weight", (config.hidden_size,))],
        "unembedding": [embedding._replace(name="unembedding.weight" if is_original else "lm_head.weight")],
    }
    for index in range(config.num_hidden_layers):
        layer = layer_recipes(config, parallel, index, is_original)
        recipes |= {f"layers.{index}.{name}": pieces for name, pieces in layer.items()}
    return recipes
