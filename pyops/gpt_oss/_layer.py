"""One decoder layer, over a paged cache that its caller owns."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyops import layers, ops
from pyops._runtime.batch import PagedBatch
from pyops._runtime.parallel import Group, ParallelState
from pyops._utils.checks import expect, expect_device
from pyops._utils.values import is_integer
from pyops.gpt_oss import _names
from pyops.gpt_oss._checkpoint import Checkpoint
from pyops.gpt_oss._config import as_config
from pyops.gpt_oss._module import GptOssModule, expect_fp8_or_none, invariance_option, new_weight
from pyops.gpt_oss._rope import cos_sin_table
from pyops.loader import StrPath


def _expect_vector_rows(name: str, cache: Tensor) -> None:
    steps = [cache.stride(dim) * cache.itemsize for dim in range(3) if cache.shape[dim] > 1]
    if cache.numel() and (cache.stride(3) != 1 or any(step % 16 for step in steps)):
        raise ValueError(
            f"pyops: {name} must have stride 1 in its last dimension and multiples of 16 bytes in the others, "
            f"got {cache.stride()}"
        )


class GptOssLayer(GptOssModule):
    """Attention, then experts. Its weights are zero until they are loaded; `from_pretrained` reads them.

    Args:
        config: a `GptOssConfig`, ours or transformers', or the contents of config.json.
        index: the layer's place in the model, which decides whether it has the window.
        group: the ranks that divide the layer's heads and experts. They call it together, with the same tokens.
        dtype: of the weights that are not MXFP4, and of `x`.
        dense_dtype: `torch.float8_e4m3fn` stores the QKV and output projections in FP8, with a scale for each row.

    Attributes:
        window: how many keys a query sees; None if all.
        num_kv_heads: how many this rank's caches have.
        k_scale: for an FP8 cache, what keys are divided by: fp32 `[num_kv_heads]`, or None for 1.
        v_scale: likewise, for values.
    """

    qkv_weight: Tensor
    qkv_weight_scale: Tensor | None
    out_weight: Tensor
    out_weight_scale: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None

    def __init__(
        self,
        config: Any,
        index: int,
        *,
        group: Group = None,
        dtype: torch.dtype = torch.bfloat16,
        dense_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.config = config = as_config(config)
        if not is_integer(index) or not 0 <= index < config.num_hidden_layers:
            raise ValueError(f"index must be 0 to {config.num_hidden_layers - 1}, got {index!r}")
        dense_dtype = expect_fp8_or_none("dense_dtype", dense_dtype) or dtype
        self._parallel = parallel = ParallelState(config, group)
        self.window: int | None = config.window_of(index)
        self.num_kv_heads = len(parallel.kv_heads)
        num_q_heads = len(parallel.q_heads)

        hidden, qkv_size = config.hidden_size, (num_q_heads + 2 * self.num_kv_heads) * config.head_dim
        self.attention_norm = new_weight(hidden, dtype=dtype)
        self._add_projection("qkv_weight", qkv_size, hidden, dense_dtype)
        self.qkv_bias = new_weight(qkv_size, dtype=dtype)
        self.sinks = new_weight(num_q_heads, dtype=dtype)
        self._add_projection("out_weight", hidden, num_q_heads * config.head_dim, dense_dtype)
        self.out_bias = new_weight(hidden, dtype=dtype)
        self.experts_norm = new_weight(hidden, dtype=dtype)
        self.router_weight = new_weight(config.num_local_experts, hidden, dtype=dtype)
        self.router_bias = new_weight(config.num_local_experts, dtype=dtype)
        shapes = layers.expert_shapes(len(parallel.experts), hidden, config.intermediate_size, mxfp4=config.mxfp4)
        tensors = {
            name: new_weight(*shape, dtype=torch.uint8 if name.endswith(_names.PACKED) else dtype)
            for name, shape in shapes.items()
        }
        experts = layers.Mxfp4Experts if config.mxfp4 else layers.DenseExperts
        self.experts = experts(**tensors, alpha=config.swiglu_alpha, limit=config.swiglu_limit)
        for name in _names.SCALE_NAMES:
            self.register_buffer(name, None)
        self.register_load_state_dict_pre_hook(GptOssLayer._match_scales)

        # Not a buffer, which `.to()` would round, and would copy for each layer. torch.compile cannot trace its making,
        # so it is made and moved with the weights; `forward` only follows any that were moved one by one.
        self._cos_sin = torch.empty(0, device="meta")
        self._place_cos_sin()
        self.register_load_state_dict_post_hook(GptOssLayer._place_cos_sin)

    @classmethod
    def from_pretrained(
        cls,
        source: StrPath,
        index: int,
        *,
        device: torch.device | str | int = "cpu",
        dtype: torch.dtype = torch.bfloat16,
        dense_dtype: torch.dtype | None = None,
        group: Group = None,
        **options: Any,
    ) -> "GptOssLayer":
        """Reads one layer of a checkpoint, with the arguments of `GptOss.from_pretrained`."""
        checkpoint = Checkpoint(source, device, dtype, options)
        prefix = _names.layer_prefix(index, checkpoint.is_original)
        layer = checkpoint.prepare(partial(cls, index=index, group=group, dtype=dtype, dense_dtype=dense_dtype), prefix)
        which = layer.config, layer._parallel, index, checkpoint.is_original
        checkpoint.fill(layer, _names.layer_recipes(*which) | _names.scale_recipes(*which, checkpoint.tensors))
        layer._place_cos_sin()
        return layer

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None,
        batch: PagedBatch,
        k_cache: Tensor,
        v_cache: Tensor,
        *,
        batch_invariant: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Appends the tokens' keys and values to the caches, and returns the next layer's `x` and `residual`.

        The hidden state is `x + residual`. That sum is left to the next norm, which does it for free.

        Args:
            x: `[tokens, hidden]`: the embeddings, or the last layer's `x`. It is not changed.
            residual: None for the first layer. Otherwise it is updated in place, and returned.
            k_cache: `[pages, page_size, num_kv_heads, head_dim]`, in any layout that `paged_sink_attention` takes.
            v_cache: like `k_cache`.
            batch_invariant: makes a token's bits independent of the rest of the batch, and of how it is chunked.
        """
        self._check(x, residual, batch, k_cache, v_cache)
        if batch_invariant:
            self._expect_invariance()
        if self._cos_sin.device != x.device:
            self._place_cos_sin()
        parallel = self._parallel
        attended = parallel.sum(self._attend(x, residual, batch, k_cache, v_cache, batch_invariant), batch_invariant)

        # The first layer's hidden state starts as its attention's output, which spares a copy of `x`.
        term, residual, out = (x, attended, None) if residual is None else (attended, residual, attended)
        norm, eps, sort = self.experts_norm, self.config.rms_norm_eps, parallel.num_ranks == 1
        router = self.router_weight, self.router_bias, self.config.num_experts_per_tok
        normed, routing = ops.add_norm_route(
            term, residual, norm, eps, *router, sort=sort, out=out, batch_invariant=batch_invariant
        )
        if parallel.num_ranks > 1:  # The other ranks' experts fall out of range, and add nothing.
            routing = ops.Routing(routing.weights, routing.ids - parallel.experts.start)
        x = self.experts(normed, routing, **invariance_option(batch_invariant))
        return parallel.sum(x, batch_invariant), residual

    def extra_repr(self) -> str:
        return f"window={self.window}, num_kv_heads={self.num_kv_heads}"

    def _attend(
        self,
        x: Tensor,
        residual: Tensor | None,
        batch: PagedBatch,
        k_cache: Tensor,
        v_cache: Tensor,
        batch_invariant: bool,
    ) -> Tensor:
        """This rank's term of the output projection. It adds `x` to any `residual`."""
        k_scale, v_scale = (None, None) if k_cache.dtype == x.dtype else (self.k_scale, self.v_scale)
        q = ops.add_norm_qkv(
            x,
            residual,
            self.attention_norm,
            self.config.rms_norm_eps,
            self.qkv_weight,
            self.qkv_bias,
            batch.positions,
            self._cos_sin,
            k_cache,
            v_cache,
            batch.slots,
            weight_scale=self.qkv_weight_scale,
            k_scale=k_scale,
            v_scale=v_scale,
            batch_invariant=batch_invariant,
        )
        out = ops.paged_sink_attention(
            q,
            k_cache,
            v_cache,
            batch.page_table,
            batch.kv_lens,
            self.sinks,
            q_offsets=batch.q_offsets,
            max_q_len=batch.max_q_len,
            window=self.window,
            k_scale=k_scale,
            v_scale=v_scale,
            batch_invariant=batch_invariant,
        )
        bias, scale = self.out_bias if self._parallel.rank == 0 else None, self.out_weight_scale
        return ops.linear(out.flatten(1), self.out_weight, bias, weight_scale=scale, batch_invariant=batch_invariant)

    def _check(self, x: Tensor, residual: Tensor | None, batch: PagedBatch, k_cache: Tensor, v_cache: Tensor) -> None:
        """The ops check all this and more, but by then `residual` has been written."""
        dtype, int32, integers = self.attention_norm.dtype, (torch.int32,), (torch.int32, torch.int64)
        num_tokens, _ = expect("x", x, (dtype,), ("tokens", self.config.hidden_size))
        expect_device("x", x, "the layer", self.qkv_weight)
        if residual is not None:
            expect("residual", residual, (dtype,), x.shape)
        cache_shape = "pages", "page_size", self.num_kv_heads, self.config.head_dim
        expect("k_cache", k_cache, (dtype, torch.float8_e4m3fn), cache_shape)
        expect("v_cache", v_cache, (k_cache.dtype,), k_cache.shape)
        if not isinstance(batch, PagedBatch):
            raise TypeError(f"pyops: batch must be a PagedBatch, got {type(batch).__name__}")
        expect("batch.positions", batch.positions, integers, (num_tokens,))
        expect("batch.slots", batch.slots, integers, (num_tokens,))
        [size] = expect("batch.kv_lens", batch.kv_lens, int32, (num_tokens if batch.q_offsets is None else "batch",))
        expect("batch.page_table", batch.page_table, int32, (size, "max_pages"))
        if batch.q_offsets is not None:
            expect("batch.q_offsets", batch.q_offsets, int32, (size + 1,))
        if batch.max_q_len is not None and not (is_integer(batch.max_q_len) and batch.max_q_len >= 0):
            raise ValueError(f"pyops: batch.max_q_len must be an integer that is not negative, got {batch.max_q_len!r}")
        for name, field in zip(PagedBatch._fields, batch, strict=True):
            if isinstance(field, Tensor):
                expect_device(f"batch.{name}", field, "x", x)
        for name, cache in ("k_cache", k_cache), ("v_cache", v_cache):
            expect_device(name, cache, "x", x)
            _expect_vector_rows(name, cache)

    def _match_scales(self, state_dict: dict[str, Any], prefix: str, *_hook_arguments: object) -> None:
        """Gives the layer the scales that a `state_dict` has, so that one with or without them loads strictly."""
        is_whole = all(prefix + name in state_dict for name, _ in self.named_parameters(recurse=False))
        for name in _names.SCALE_NAMES:
            if (scale := state_dict.get(prefix + name)) is not None:
                copies = self.num_kv_heads if scale.numel() == 1 else 1
                state_dict[prefix + name] = scale.float().flatten().repeat(copies)
                if getattr(self, name) is None:
                    setattr(self, name, self.qkv_weight.new_ones(self.num_kv_heads, dtype=torch.float32))
            elif is_whole:  # The old scales were measured for the old weights.
                setattr(self, name, None)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)._place_cos_sin()
        return self

    def _place_cos_sin(self, *_hook_arguments: object) -> None:
        config, device = self.config, self.qkv_weight.device
        if device.type != "meta":
            self._cos_sin = cos_sin_table(config.rope, config.head_dim, config.max_position_embeddings, device)
