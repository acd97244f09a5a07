"""The whole model: its weights, and a pass through them. The runtime generates with it."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pyops import ops
from pyops._runtime.cache import Batches, Caches, CacheSpec
from pyops._runtime.model import CausalLM
from pyops._runtime.parallel import Group
from pyops._utils.limits import WIDENED_ROWS
from pyops.gpt_oss import _names
from pyops.gpt_oss._checkpoint import Checkpoint
from pyops.gpt_oss._config import GptOssConfig, as_config
from pyops.gpt_oss._formats import FP8, convert
from pyops.gpt_oss._layer import GptOssLayer
from pyops.gpt_oss._module import GptOssModule, expect_fp8_or_none, invariance_option, new_weight, place_of
from pyops.gpt_oss._update import NamedTensors, Streams, Update
from pyops.loader import StrPath


class GptOss(GptOssModule, CausalLM):
    """GPT-OSS, with a KV cache for each request. Its weights are zero until they are loaded: see `from_pretrained`.

    With a `group`, every rank makes the same calls and gets the same results.

    Attributes:
        config: its `GptOssConfig`.
        layers: its `GptOssLayer`s.
    """

    config: GptOssConfig
    unembedding: Tensor
    unembedding_scale: Tensor | None

    def __init__(
        self,
        config: Any,
        *,
        group: Group = None,
        dtype: torch.dtype = torch.bfloat16,
        dense_dtype: torch.dtype | None = None,
        cache_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(config := as_config(config), group)
        self._cache_dtype = expect_fp8_or_none("cache_dtype", cache_dtype)
        self._is_tied = config.tie_word_embeddings
        self._streams = Streams()
        self.embedding = new_weight(len(self._parallel.vocabulary), config.hidden_size, dtype=dtype)
        layer = partial(GptOssLayer, config, group=group, dtype=dtype, dense_dtype=dense_dtype)
        self.layers = cast(Sequence[GptOssLayer], nn.ModuleList(map(layer, range(config.num_hidden_layers))))
        self.norm = new_weight(config.hidden_size, dtype=dtype)
        self._add_projection("unembedding", len(self.embedding), config.hidden_size, dense_dtype or dtype)

    @classmethod
    def from_pretrained(
        cls,
        source: StrPath,
        *,
        device: torch.device | str | int = "cpu",
        dtype: torch.dtype = torch.bfloat16,
        dense_dtype: torch.dtype | None = None,
        cache_dtype: torch.dtype | None = None,
        group: Group = None,
        **options: Any,
    ) -> "GptOss":
        """Streams a checkpoint in the Hugging Face layout or the `original/` one. MXFP4 experts stay packed.

        Args:
            source: a folder with config.json and the weights, or a hub id.
            device: "cpu", "cuda", "cuda:N" or a GPU's number. Each tensor goes there as it is read.
            dtype: of the activations, the cache and the weights that are not MXFP4: bf16, fp16 or, on the CPU, fp32.
            dense_dtype: `torch.float8_e4m3fn` stores the attention's and the vocabulary's projections in FP8, with a
                scale for each row. They are quantised as they are read. Activations stay in `dtype`.
            cache_dtype: `torch.float8_e4m3fn` stores keys and values in FP8, over each layer's `k_scale` and `v_scale`.
            group: the ranks that divide the heads, the experts and the vocabulary. Each reads only its share.
            options: `subfolder`, `revision`, `cache_dir`, `token`, `variant`, `allow_pickle`, `backend`, `progress`
                and `direct_io`, as for `stream_weights`.

        Raises:
            CheckpointError: before any weight is read, for another architecture or a tensor that is missing,
                misshapen or unexpected.
            torch.OutOfMemoryError: as early, if the weights need more memory than is available.
        """
        checkpoint = Checkpoint(source, device, dtype, options)
        model = checkpoint.prepare(
            partial(cls, group=group, dtype=dtype, dense_dtype=dense_dtype, cache_dtype=cache_dtype)
        )
        config, parallel = model.config, model._parallel
        is_original, stored = checkpoint.is_original, checkpoint.tensors
        recipes = _names.model_recipes(config, parallel, is_original)
        if model._is_tied and "lm_head.weight" not in stored:
            del recipes["unembedding"]
            if dense_dtype:  # The embedding itself stays in `dtype`.
                recipes["unembedding"] = recipes["embedding"]
        for index in range(config.num_hidden_layers):
            scales = _names.scale_recipes(config, parallel, index, is_original, stored)
            recipes |= {f"layers.{index}.{name}": pieces for name, pieces in scales.items()}
        checkpoint.fill(model, recipes)
        if "unembedding" not in recipes:
            model.unembedding = nn.Parameter(model.embedding.data, requires_grad=False)
        elif model._is_tied and "lm_head.weight" in stored:  # transformers unties matrices that differ.
            model._is_tied = model._embeds_as_it_unembeds()
        for layer in model.layers:
            layer._place_cos_sin()
        return model

    def load_weights(self, named_tensors: NamedTensors) -> None:
        """Writes new values over any of the weights, in place, so that CUDA graphs stay valid. Cached keys are dropped.

        The tensors are whole, on any device, and each rank takes its share. They are cast to the model's dtype, or
        quantised where it holds FP8 or MXFP4. Packed experts given to a dense model are widened.

        Args:
            named_tensors: `(name, tensor)` pairs or a dict, under transformers' names. A generator's tensors wait on
                the model's device, in its format, until the last has been checked. A list or a dict needs no such room.

        Raises:
            ValueError: with nothing written, for a wrong name, shape or dtype, or a weight that comes twice.
        """
        update = Update(self, named_tensors)
        try:
            with self._streams.held(self.norm.device):
                update.write()
        finally:
            self._forget()

    def _run_layers(
        self, tokens: Tensor, batches: Batches, caches: Caches, batch_invariant: bool
    ) -> tuple[Tensor, Tensor]:
        self._streams.note(tokens.device)
        x, residual = self._embed(tokens), None
        for layer, (k_cache, v_cache) in zip(self.layers, caches, strict=True):
            x, residual = layer(
                x, residual, batches[layer.window], k_cache, v_cache, **invariance_option(batch_invariant)
            )
        return x, cast(Tensor, residual)

    def _embed(self, tokens: Tensor) -> Tensor:
        if self._parallel.num_ranks == 1:
            return self.embedding[tokens]  # A step that runs ahead may get NO_TOKEN, on which F.embedding would fault.
        rows = tokens - self._parallel.vocabulary.start
        held = rows.clamp(0, len(self.embedding) - 1)
        return self._parallel.sum(F.embedding(held, self.embedding).masked_fill_((rows != held)[:, None], 0))

    def _unembed(self, x: Tensor, residual: Tensor, batch_invariant: bool) -> Tensor:
        normed = ops.add_rms_norm(x, residual, self.norm, self.config.rms_norm_eps, out=x)
        logits = ops.linear(
            normed, self.unembedding, weight_scale=self.unembedding_scale, batch_invariant=batch_invariant
        )
        return self._parallel.join(logits, self.config.vocab_size)

    def _cache_spec(self) -> CacheSpec:
        windows = tuple(layer.window for layer in self.layers)
        heads, dtype = (len(self._parallel.kv_heads), self.config.head_dim), self.norm.dtype
        return CacheSpec(windows, *heads, self._cache_dtype or dtype, self.norm.device, model_dtype=dtype)

    def _working_bytes(self, num_tokens: int) -> int:
        """A few fp32 copies of each stage's results, for every expert that a token chooses, and any widened weights."""
        config = self.config
        attention = 3 * config.num_attention_heads * config.head_dim
        width, hidden = config.intermediate_size, config.hidden_size
        expert = width + hidden if config.mxfp4 and self.norm.is_cuda else 6 * width + 3 * hidden
        activations = 4 * num_tokens * (attention + config.num_experts_per_tok * expert + 4 * hidden)
        dense = self.unembedding, *self.layers[0].parameters()
        widened = max((each[:WIDENED_ROWS].numel() for each in dense if each.dtype == FP8), default=0)
        return activations + widened * (4 if self.norm.is_cuda else 12)  # two parts, and the CPU's copies in fp32

    def _is_graphed(self) -> bool:
        """Collectives are not captured, and experts that make the host wait cannot be."""
        return self.norm.is_cuda and self._parallel.num_ranks == 1 and not self._waits_for_gpu()

    def _embeds_as_it_unembeds(self) -> bool:
        conversion, held = place_of(self, "unembedding")
        convert(conversion, [self.embedding], tied := [torch.empty_like(each) for each in held])
        return all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in zip(held, tied, strict=True))
