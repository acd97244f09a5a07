"""One decoder layer, over a paged cache that its caller owns."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pyops import layers, ops
from pyops._runtime.batch import PagedBatch
from pyops._runtime.device import without_autocast
from pyops._runtime.parallel import Group, ParallelState
from pyops._utils.checks import expect, expect_device
from pyops._utils.values import is_integer
from pyops.gpt_oss import _names
from pyops.gpt_oss._checkpoint import Checkpoint
from pyops.gpt_oss._config import as_config
from pyops.gpt_oss._rope import cos_sin_table
from pyops.loader import StrPath

_PACKED = ("_blocks", "_scales")


def new_weight(*shape: int, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape, dtype=dtype), requires_grad=False)


def _expect_vector_rows(name: str, cache: Tensor) -> None:
    steps = [cache.stride(dim) * cache.itemsize for dim in range(3) if cache.shape[dim] > 1]
    if cache.numel() and (cache.stride(3) != 1 or any(step % 16 for step in steps)):
        raise ValueError(
            f"pyops: {name} must have stride 1 in its last dimension and multiples of 16 bytes in the others, "
            f"got {cache.stride()}"
        )


class GptOssLayer(nn.Module):
    """Attention, then experts. Its weights are zero until they are loaded; `from_pretrained` reads them.

    Args:
        config: a `GptOssConfig`, ours or transformers', or the contents of config.json.
        index: the layer's place in the model, which decides whether it has the window.
        group: the ranks that divide the layer's heads and experts. They call it together, with the same tokens.
        dtype: of the weights that are not MXFP4, and of `x`.

    Attributes:
        window: how many keys a query sees; None if all.
        num_kv_heads: how many this rank's caches have.
        k_scale: for an FP8 cache, what keys are divided by: fp32 `[num_kv_heads]`, or None for 1.
        v_scale: likewise, for values.
    """

    k_scale: Tensor | None
    v_scale: Tensor | None

    def __init__(self, config: Any, index: int, *, group: Group = None, dtype: torch.dtype = torch.bfloat16) -> None:
        super().__init__()
        self.config = config = as_config(config)
        if not is_integer(index) or not 0 <= index < config.num_hidden_layers:
            raise ValueError(f"index must be 0 to {config.num_hidden_layers - 1}, got {index!r}")
        self._parallel = parallel = ParallelState.of(config, group)
        self.window: int | None = config.window_of(index)
        self.num_kv_heads = len(parallel.kv_heads)
        self._num_q_heads = len(parallel.q_heads)

        hidden, qkv_size = config.hidden_size, (self._num_q_heads + 2 * self.num_kv_heads) * config.head_dim
        self.attention_norm = new_weight(hidden, dtype=dtype)
        self.qkv_weight = new_weight(qkv_size, hidden, dtype=dtype)
        self.qkv_bias = new_weight(qkv_size, dtype=dtype)
        self.sinks = new_weight(self._num_q_heads, dtype=dtype)
        self.out_weight = new_weight(hidden, self._num_q_heads * config.head_dim, dtype=dtype)
        self.out_bias = new_weight(hidden, dtype=dtype)
        self.experts_norm = new_weight(hidden, dtype=dtype)
        self.router_weight = new_weight(config.num_local_experts, hidden, dtype=dtype)
        self.router_bias = new_weight(config.num_local_experts, dtype=dtype)
        tensors = {
            name: new_weight(len(parallel.experts), *shape, dtype=torch.uint8 if name.endswith(_PACKED) else dtype)
            for name, shape in _names.expert_shapes(config).items()
        }
        experts = layers.Mxfp4Experts if config.mxfp4 else layers.DenseExperts
        self.experts = experts(**tensors, alpha=config.swiglu_alpha, limit=config.swiglu_limit)
        for name in _names.SCALE_NAMES:
            self.register_buffer(name, None)
        self.register_load_state_dict_pre_hook(GptOssLayer._match_scales)

        # Not a buffer, which `.to()` would round, and would copy for each layer. torch.compile cannot trace its making,
        # so it is made with the weights; `forward` only follows them to another device.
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
        group: Group = None,
        **options: Any,
    ) -> "GptOssLayer":
        """Reads one layer of a checkpoint, with the arguments of `GptOss.from_pretrained`."""
        checkpoint = Checkpoint(source, device, dtype, options)
        prefix = _names.layer_prefix(index, checkpoint.is_original)
        layer = checkpoint.prepare(lambda config: cls(config, index, group=group, dtype=dtype), prefix)
        which = layer.config, layer._parallel, index, checkpoint.is_original
        checkpoint.fill(layer, _names.layer_recipes(*which) | _names.scale_recipes(*which, checkpoint.tensors))
        layer._place_cos_sin()
        return layer

    def forward(
        self, x: Tensor, residual: Tensor | None, batch: PagedBatch, k_cache: Tensor, v_cache: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Appends the tokens' keys and values to the caches, and returns the next layer's `x` and `residual`.

        The hidden state is `x + residual`. That sum is left to the next norm, which does it for free.

        Args:
            x: `[tokens, hidden]`: the embeddings, or the last layer's `x`. It is not changed.
            residual: None for the first layer. Otherwise it is updated in place, and returned.
            k_cache: `[pages, page_size, num_kv_heads, head_dim]`, in any layout that `paged_sink_attention` takes.
            v_cache: like `k_cache`.
        """
        self._check(x, residual, batch, k_cache, v_cache)
        if self._cos_sin.device != x.device:
            self._place_cos_sin()
        eps, parallel = self.config.rms_norm_eps, self._parallel

        if residual is None:
            normed, residual = ops.rms_norm(x, self.attention_norm, eps), x.clone()
        else:
            normed = ops.add_rms_norm(x, residual, self.attention_norm, eps)
        with without_autocast(x.device):
            attended = parallel.sum(self._attend(normed, batch, k_cache, v_cache))

        router = self.router_weight, self.router_bias, self.config.num_experts_per_tok
        normed, routing = ops.add_norm_route(
            attended, residual, self.experts_norm, eps, *router, sort=parallel.num_ranks == 1, out=attended
        )
        if parallel.num_ranks > 1:  # The other ranks' experts fall out of range, and add nothing.
            routing = ops.Routing(routing.weights, routing.ids - parallel.experts.start)
        return parallel.sum(self.experts(normed, routing)), residual

    def extra_repr(self) -> str:
        return f"window={self.window}, num_kv_heads={self.num_kv_heads}"

    def _attend(self, normed: Tensor, batch: PagedBatch, k_cache: Tensor, v_cache: Tensor) -> Tensor:
        """This rank's term of the output projection."""
        heads = F.linear(normed, self.qkv_weight, self.qkv_bias).unflatten(1, (-1, self.config.head_dim))
        first_k, first_v = self._num_q_heads, self._num_q_heads + self.num_kv_heads
        q, k, v = heads[:, :first_k], heads[:, first_k:first_v], heads[:, first_v:]
        k_scale, v_scale = (None, None) if k_cache.dtype == q.dtype else (self.k_scale, self.v_scale)
        ops.rope_append_kv(
            q, k, v, batch.positions, self._cos_sin, k_cache, v_cache, batch.slots, k_scale=k_scale, v_scale=v_scale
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
        )
        return F.linear(out.flatten(1), self.out_weight, self.out_bias if self._parallel.rank == 0 else None)

    def _check(self, x: Tensor, residual: Tensor | None, batch: PagedBatch, k_cache: Tensor, v_cache: Tensor) -> None:
        """The ops check all this and more, but by then `residual` has been written."""
        dtype, int32, integers = self.qkv_weight.dtype, (torch.int32,), (torch.int32, torch.int64)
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

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "GptOssLayer":
        """What `to`, `half` and the like call. The scales follow the weights to a device, but stay in fp32."""
        scales = dict(self.named_buffers(recurse=False, remove_duplicate=False))
        super()._apply(fn, recurse)
        for name, before in scales.items():
            if (after := getattr(self, name)).dtype != before.dtype:
                setattr(self, name, before.to(after.device))
        return self

    def _place_cos_sin(self, *_hook_arguments: object) -> None:
        config, device = self.config, self.qkv_weight.device
        if device.type != "meta":
            self._cos_sin = cos_sin_table(config.rope, config.head_dim, config.max_position_embeddings, device)
