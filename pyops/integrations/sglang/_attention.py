"""An attention backend for models with a head size of 64 or 128.

SGLang replays a decode as one CUDA graph, which reads this backend's buffers: `init_forward_metadata_out_graph`
refills them before each replay. In a prefill's graph the attention is a gap that runs eagerly, on new tensors.
"""

from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.runtime_context import get_exec, get_memory, get_schedule
from torch import Tensor
from torch.nn.functional import pad

from pyops import ops
from pyops.integrations._support import refuse
from pyops.integrations.sglang._places import Places, longest

_WHAT = "pyops' attention"


class PyopsBackend(AttentionBackend):
    forward_metadata: Places
    requires_eager_metadata = True  # How much of a table is filled depends on lengths that the host reads.

    def __init__(self, runner: Any) -> None:
        super().__init__()
        # SGLang reads these three from its backend.
        self.req_to_token_pool, self.token_to_kv_pool = runner.req_to_token_pool, runner.token_to_kv_pool
        self.runner_ids = getattr(runner, "runner_ids", None)
        self.page_size = runner.page_size
        pool = self.token_to_kv_pool
        places = pool.layers_mapping if isinstance(pool, SWAKVPool) else {}
        self.window_layers = {layer_id for layer_id, (_, is_window) in places.items() if is_window}

        graphs = get_exec().graph.cuda_graph_config.prefill.backend
        refuse(_WHAT, {f"--cuda-graph-backend-prefill {graphs}": graphs not in ("breakable", "disabled")})
        for layer in runner.model.modules():
            if isinstance(layer, RadixAttention):
                self._check(layer)

    def init_forward_metadata(self, forward_batch: Any) -> None:
        places = self._allocate(forward_batch.batch_size, len(forward_batch.out_cache_loc), longest(forward_batch))
        if forward_batch.forward_mode.is_extend():
            places.q_offsets = pad(forward_batch.extend_seq_lens.cumsum(0, dtype=torch.int32), (1, 0))
            places.max_q_len = int(max(forward_batch.extend_seq_lens_cpu))
        self._fill(places, forward_batch)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        self.buffers = self._allocate(max_bs, max_num_tokens, self.req_to_token_pool.req_to_token.shape[1])

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        rows, buffers = slice(forward_batch.batch_size), self.buffers
        self._fill(Places(buffers.page_tables[:, rows], buffers.slots[:, rows], buffers.kv_lens[rows]), forward_batch)

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
        cos_sin_cache: Tensor | None = None,
        **others: object,
    ) -> Tensor:
        """With `cos_sin_cache`, the launch that writes the cache first rotates `q` and `k`."""
        if others:
            refuse(_WHAT, {name: value is not None for name, value in others.items()})
        places, q = self.forward_metadata, q.reshape(len(q), layer.tp_q_head_num, layer.head_dim)
        cache = self.cache_arguments(layer)
        if save_kv_cache and k is not None and v is not None:
            slots = self.slots(layer, len(q))
            if cos_sin_cache is None:
                ops.append_kv(k, v, slots=slots, **cache)
            else:
                ops.rope_append_kv(q, k, v, forward_batch.positions[: len(q)], cos_sin_cache, slots=slots, **cache)
        out: Tensor = ops.paged_sink_attention(
            q,
            page_table=places.page_tables[self._pool(layer)],
            kv_lens=places.kv_lens,
            sinks=sinks,
            q_offsets=places.q_offsets,
            max_q_len=places.max_q_len,
            window=layer.sliding_window_size + 1 if layer.sliding_window_size > 0 else None,  # with a query's own key
            scale=layer.scaling,
            causal=layer.attn_type is AttentionType.DECODER,
            **cache,
        )
        return out.flatten(1)

    forward_decode = forward_extend

    def cache_arguments(self, layer: Any) -> dict[str, Any]:
        """The keywords that describe a layer's cache to the ops. Nothing is copied."""
        k, v = (each.unflatten(0, (-1, self.page_size)) for each in self.token_to_kv_pool.get_kv_buffer(layer.layer_id))
        scales = {"k_scale": layer.k_scale, "v_scale": layer.v_scale} if k.element_size() == 1 else {}
        return {"k_cache": k, "v_cache": v, **scales}

    def slots(self, layer: Any, num_tokens: int) -> Tensor:
        """Where this step's tokens go in that cache."""
        return self.forward_metadata.slots[self._pool(layer), :num_tokens]

    def _allocate(self, batch_size: int, num_tokens: int, max_len: int) -> Places:
        num_pools, num_pages = 2 if self.window_layers else 1, -(-max_len // self.page_size)
        new = self.req_to_token_pool.req_to_token.new_empty  # int32
        return Places(new(num_pools, batch_size, num_pages), new(num_pools, num_tokens), new(batch_size))

    def _fill(self, places: Places, batch: Any) -> None:
        """Never in a graph: SGLang 0.5.17 lets its scheduler write these tables as soon as a replay starts."""
        full_to_window = self.token_to_kv_pool.full_to_swa_index_mapping if self.window_layers else None
        places.fill(batch, self.req_to_token_pool.req_to_token, full_to_window, self.page_size)
        self.forward_metadata = places

    def _pool(self, layer: Any) -> int:
        return int(layer.layer_id in self.window_layers)

    def _check(self, layer: Any) -> None:
        sizes = {layer.qk_head_dim, layer.v_head_dim}
        unsupported = {
            f"heads of {layer.qk_head_dim} with values of {layer.v_head_dim}": sizes not in ({64}, {128}),
            "cross-attention": layer.is_cross_attention,
            "a non-causal window": layer.attn_type is not AttentionType.DECODER and layer.sliding_window_size > 0,
            "a soft cap on the logits": layer.logit_cap,
            "attention within chunks": layer.use_irope,
            "a window anchored at the start": getattr(layer, "window_anchor_at_start", False),
            "a temperature that depends on the position": layer.xai_temperature_len > 0,
            f"the position encoding {layer.pos_encoding_mode}": layer.pos_encoding_mode != "NONE",
        }
        refuse(_WHAT, unsupported)
        if layer.attn_type is not AttentionType.DECODER:  # Its keys depend on later tokens, so a prompt must run whole.
            splits = not get_memory().disable_radix_cache or (get_schedule().chunked_prefill_size or 0) > 0
            refuse(_WHAT, {"a non-causal layer without --disable-radix-cache and --chunked-prefill-size -1": splits})
        k, _ = self.token_to_kv_pool.get_kv_buffer(layer.layer_id)
        is_plain = k.shape[1:] == (layer.tp_k_head_num, layer.head_dim)
        is_known = k.dtype in (torch.bfloat16, torch.float16, torch.float8_e4m3fn)
        refuse(_WHAT, {f"a cache of {k.dtype} {list(k.shape)}": not (is_plain and is_known)})
