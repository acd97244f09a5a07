"""An attention backend for any model with a head size of 64 or 128."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from vllm import envs
from vllm.config import CUDAGraphMode
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)

from pyops import _library, ops
from pyops.integrations._support import refuse
from pyops.integrations.vllm._support import warn_if_untested

_NAME = "pyops' attention"
_WITHOUT_CACHE = AttentionType.ENCODER, AttentionType.ENCODER_ONLY
# Cascade attention spares a request its own pass over the common prefix, and costs two more launches.
_MAX_SHARING_ROWS = 64  # With more rows for a KV head, a request's pass is mostly arithmetic, which stays.
_MIN_SPARED_KEYS = 8 * 65536  # over all of this rank's KV heads


@dataclass
class PyopsMetadata:
    """vLLM's own tensors, which keep their addresses for CUDA graphs. The kernels need no plan."""

    num_actual_tokens: int
    max_query_len: int | None
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool
    common_prefix_len: int  # that cascade attention reads once for all requests; usually 0
    suffix_lens: Tensor | None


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
        if not isinstance(common.causal, bool):
            refuse(_NAME, {"a batch of both causal and non-causal requests": True})
        # vLLM turns chunked prefill off for non-causal models, but this option cuts their prompts all the same.
        if not common.causal and self.vllm_config.scheduler_config.long_prefill_token_threshold:
            refuse(_NAME, {"--long-prefill-token-threshold with non-causal attention": True})
        # In 0.26, a graph of a mixed batch may be replayed on longer queries than it was captured with.
        may_grow = self.vllm_config.compilation_config.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL
        return PyopsMetadata(
            common.num_actual_tokens,
            None if may_grow else common.max_query_len,
            common.query_start_loc,
            common.seq_lens,
            common.block_table_tensor,
            common.slot_mapping,
            common.causal,
            common_prefix_len,
            common.seq_lens - common_prefix_len if common_prefix_len else None,
        )

    def use_cascade_attention(
        self,
        common_prefix_len: int,
        query_lens: np.ndarray,
        num_query_heads: int,
        num_kv_heads: int,
        use_sliding_window: bool,
        use_local_attention: bool,
        **others: object,
    ) -> bool:
        num_sharing = np.count_nonzero(query_lens * (num_query_heads // num_kv_heads) <= _MAX_SHARING_ROWS)
        is_full = not (use_sliding_window or use_local_attention)
        return is_full and bool((num_sharing - 1) * common_prefix_len * num_kv_heads >= _MIN_SPARED_KEYS)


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
            "a window in an encoder": sliding_window and attn_type in _WITHOUT_CACHE,
            "--decode-context-parallel-size": self.dcp_world_size > 1,
        }
        refuse(_NAME, unsupported | {name: value is not None for name, value in others.items()})
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.window, self.sinks, self.kv_cache_dtype = scale, sliding_window, sinks, kv_cache_dtype
        self.has_cache, self.batch_invariant = attn_type not in _WITHOUT_CACHE, envs.VLLM_BATCH_INVARIANT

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
        if self.has_cache:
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
        if not self.has_cache:
            return self._encode(query, key, value, attn_metadata, output)
        if attn_metadata.suffix_lens is not None:
            return self._cascade(query, self.cache_arguments(layer, kv_cache), attn_metadata, output)
        ops.paged_sink_attention(  # It zeroes the rows that pad the batch.
            query,
            page_table=attn_metadata.block_table,
            kv_lens=attn_metadata.seq_lens,
            sinks=self.sinks,
            q_offsets=attn_metadata.query_start_loc,
            max_q_len=attn_metadata.max_query_len,
            window=self.window,
            scale=self.scale,
            causal=attn_metadata.causal,
            batch_invariant=self.batch_invariant,
            out=output,
            **self.cache_arguments(layer, kv_cache),
        )
        return output

    def _encode(self, query: Tensor, key: Tensor, value: Tensor, metadata: PyopsMetadata, output: Tensor) -> Tensor:
        """Each request's tokens see one another, and nothing else."""
        offsets, causal, return_lse = metadata.query_start_loc, False, False
        keys, queries = (key, value, offsets[:-1], offsets[1:], self.sinks), (offsets, metadata.max_query_len)
        options = self.window, self.scale, None, None, causal, self.batch_invariant, return_lse
        ops.varlen_sink_attention((query, *keys, *queries, *options), output)
        return output

    def _cascade(self, query: Tensor, cache: dict[str, Any], metadata: PyopsMetadata, output: Tensor) -> Tensor:
        """All queries see the common prefix as one sequence, and then their own keys and the sinks."""
        attend = partial(
            ops.paged_sink_attention, query, window=self.window, scale=self.scale, return_lse=True, **cache
        )
        table, offsets = metadata.block_table, metadata.query_start_loc
        num_pages = metadata.common_prefix_len // cache["k_cache"].shape[1]
        prefix = attend(
            page_table=table[:1, :num_pages],
            kv_lens=metadata.seq_lens[:1],  # The table cuts it short.
            q_offsets=offsets[:: len(offsets) - 1],
            causal=False,
        )
        suffix = attend(
            page_table=table[:, num_pages:],
            kv_lens=metadata.suffix_lens,
            sinks=self.sinks,
            q_offsets=offsets,
            max_q_len=metadata.max_query_len,
            causal=metadata.causal,
            out=output,
        )
        return ops.merge_attention(*prefix, *suffix, out=output)[0]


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

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_DECODER, *_WITHOUT_CACHE)

    supports_sink = supports_sliding_window = supports_non_causal = staticmethod(lambda: True)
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
