"""An attention backend for any causal model with a head size of 64 or 128."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.config import CUDAGraphMode
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MultipleOf,
)

from pyops import _library, ops
from pyops.integrations._support import refuse
from pyops.integrations.vllm._support import warn_if_untested

_NAME = "pyops' attention"


@dataclass
class PyopsMetadata:
    """vLLM's own tensors, which keep their addresses for CUDA graphs. The kernels need no plan."""

    num_actual_tokens: int
    max_query_len: int | None
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor


class PyopsMetadataBuilder(AttentionMetadataBuilder[PyopsMetadata]):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)  # It is abstract.

    @classmethod
    def get_cudagraph_support(cls, vllm_config: object, kv_cache_spec: object) -> AttentionCGSupport:
        return AttentionCGSupport.ALWAYS

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> PyopsMetadata:
        common = common_attn_metadata
        refuse(_NAME, {"non-causal attention": common.causal is not True})
        # In 0.26, a graph of a mixed batch may be replayed on longer queries than it was captured with.
        may_grow = self.vllm_config.compilation_config.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL
        return PyopsMetadata(
            common.num_actual_tokens,
            None if may_grow else common.max_query_len,
            common.query_start_loc,
            common.seq_lens,
            common.block_table_tensor,
            common.slot_mapping,
        )


class PyopsImpl(AttentionImpl[PyopsMetadata]):
    supports_dcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: object,
    ) -> None:
        warn_if_untested()
        unsupported = {
            "ALiBi": alibi_slopes is not None,
            "a soft cap on the logits": logits_soft_cap,
            "--decode-context-parallel-size": self.dcp_world_size > 1,
        }
        refuse(_NAME, unsupported | {name: value is not None for name, value in others.items()})
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.window, self.sinks, self.kv_cache_dtype = scale, sliding_window, sinks, kv_cache_dtype
        self.batch_invariant = envs.VLLM_BATCH_INVARIANT

    def cache_arguments(self, layer: Any, kv_cache: Tensor) -> dict[str, Any]:
        """The keywords that describe a layer's cache to the ops. Nothing is copied."""
        scales = {}
        if self.kv_cache_dtype.startswith("fp8"):
            kv_cache = kv_cache.view(torch.float8_e4m3fn)
            scales = {"k_scale": layer._k_scale, "v_scale": layer._v_scale}  # vLLM's AttentionLayer protocol
        k_cache, v_cache = kv_cache.transpose(1, 2).chunk(2, dim=-1)
        return {"k_cache": k_cache, "v_cache": v_cache, **scales}

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        live = slice(len(slot_mapping))  # The rest pad the batch.
        ops.append_kv(key[live], value[live], slots=slot_mapping, **self.cache_arguments(layer, kv_cache))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: PyopsMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if attn_metadata is None:  # vLLM is measuring memory, or capturing the graphs around attention.
            return output.zero_()
        ops.paged_sink_attention(  # It zeroes the rows that pad the batch.
            query,
            page_table=attn_metadata.block_table,
            kv_lens=attn_metadata.seq_lens,
            sinks=self.sinks,
            q_offsets=attn_metadata.query_start_loc,
            max_q_len=attn_metadata.max_query_len,
            window=self.window,
            scale=self.scale,
            batch_invariant=self.batch_invariant,
            out=output,
            **self.cache_arguments(layer, kv_cache),
        )
        return output


class PyopsBackend(AttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[PyopsImpl]:
        return PyopsImpl

    @staticmethod
    def get_builder_cls() -> type[PyopsMetadataBuilder]:
        return PyopsMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[MultipleOf]:
        return [MultipleOf(16)]  # Any size would run, but 0.26 gives window layers the smallest that is listed.

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [64, 128]

    @classmethod
    def supports_compute_capability(cls, capability: tuple[int, int]) -> bool:
        return _library.runs_on((capability[0], capability[1]))

    supports_sink = supports_sliding_window = staticmethod(lambda: True)
    supports_per_head_quant_scales = supports_batch_invariance = staticmethod(lambda: True)

    # Only 0.26 calls these two. Later releases give every backend this shape.

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        from vllm.v1.attention.backends.utils import get_kv_cache_layout

        if get_kv_cache_layout() == "NHD":
            return (1, 0, 3, 2, 4) if include_num_layers_dimension else (0, 2, 1, 3)
        return (1, 2, 0, 3, 4) if include_num_layers_dimension else (0, 1, 2, 3)
