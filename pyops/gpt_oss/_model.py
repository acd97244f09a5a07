"""The whole model: its weights, and a pass through them. The runtime generates with it."""

from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pyops import layers, ops
from pyops._runtime.cache import Batches, Caches, CacheSpec
from pyops._runtime.model import CausalLM
from pyops._runtime.parallel import Group
from pyops.gpt_oss import _names
from pyops.gpt_oss._checkpoint import Checkpoint
from pyops.gpt_oss._config import GptOssConfig, as_config
from pyops.gpt_oss._layer import GptOssLayer, new_weight
from pyops.loader import StrPath


class GptOss(CausalLM):
    """GPT-OSS, with a KV cache for each request. Its weights are zero until they are loaded: see `from_pretrained`.

    With a `group`, every rank makes the same calls and gets the same results.

    Attributes:
        config: its `GptOssConfig`.
        layers: its `GptOssLayer`s.
    """

    config: GptOssConfig

    def __init__(self, config: Any, *, group: Group = None, dtype: torch.dtype = torch.bfloat16) -> None:
        super().__init__(config := as_config(config), group)
        self.embedding = new_weight(len(self._parallel.vocabulary), config.hidden_size, dtype=dtype)
        layers = (GptOssLayer(config, index, group=group, dtype=dtype) for index in range(config.num_hidden_layers))
        self.layers = cast(Sequence[GptOssLayer], nn.ModuleList(layers))
        self.norm = new_weight(config.hidden_size, dtype=dtype)
        self.unembedding = new_weight(*self.embedding.shape, dtype=dtype)

    @classmethod
    def from_pretrained(
        cls,
        source: StrPath,
        *,
        device: torch.device | str | int = "cpu",
        dtype: torch.dtype = torch.bfloat16,
        group: Group = None,
        **options: Any,
    ) -> "GptOss":
        """Streams a checkpoint in the Hugging Face layout or the `original/` one. MXFP4 experts stay packed.

        Args:
            source: a folder with config.json and the weights, or a hub id.
            device: "cpu", "cuda", "cuda:N" or a GPU's number. Each tensor goes there as it is read.
            dtype: of the activations, the cache and the weights that are not MXFP4: bf16, fp16 or, on the CPU, fp32.
            group: the ranks that divide the heads, the experts and the vocabulary. Each reads only its share.
            options: `subfolder`, `revision`, `cache_dir`, `token`, `variant`, `allow_pickle`, `backend`, `progress`
                and `direct_io`, as for `stream_weights`.

        Raises:
            CheckpointError: before any weight is read, for another architecture or a tensor that is missing,
                misshapen or unexpected.
            torch.OutOfMemoryError: as early, if the weights need more memory than is available.
        """
        checkpoint = Checkpoint(source, device, dtype, options)
        model = checkpoint.prepare(lambda config: cls(config, group=group, dtype=dtype))
        config, parallel = model.config, model._parallel
        is_original, stored = checkpoint.is_original, checkpoint.tensors
        recipes = _names.model_recipes(config, parallel, is_original, has_head="lm_head.weight" in stored)
        for index in range(config.num_hidden_layers):
            scales = _names.scale_recipes(config, parallel, index, is_original, stored)
            recipes |= {f"layers.{index}.{name}": pieces for name, pieces in scales.items()}
        checkpoint.fill(model, recipes)
        if "unembedding" not in recipes:
            model.unembedding = nn.Parameter(model.embedding.data, requires_grad=False)
        for layer in model.layers:
            layer._place_cos_sin()
        return model

    def _run_layers(
        self, tokens: Tensor, batches: Batches, caches: Caches, batch_invariant: bool
    ) -> tuple[Tensor, Tensor]:
        x, residual = self._embed(tokens), None
        for layer, (k_cache, v_cache) in zip(self.layers, caches, strict=True):
            x, residual = layer(x, residual, batches[layer.window], k_cache, v_cache)
        return x, cast(Tensor, residual)

    def _embed(self, tokens: Tensor) -> Tensor:
        if self._parallel.num_ranks == 1:
            return self.embedding[tokens]  # A step that runs ahead may get NO_TOKEN, on which F.embedding would fault.
        rows = tokens - self._parallel.vocabulary.start
        held = rows.clamp(0, len(self.embedding) - 1)
        return self._parallel.sum(F.embedding(held, self.embedding).masked_fill_((rows != held)[:, None], 0))

    def _unembed(self, x: Tensor, residual: Tensor, batch_invariant: bool) -> Tensor:
        normed = ops.add_rms_norm(x, residual, self.norm, self.config.rms_norm_eps, out=x)
        return self._parallel.join(F.linear(normed, self.unembedding), self.config.vocab_size)

    def _cache_spec(self) -> CacheSpec:
        windows = tuple(layer.window for layer in self.layers)
        dtype, device = self.norm.dtype, self.norm.device
        return CacheSpec(windows, len(self._parallel.kv_heads), self.config.head_dim, dtype, device, model_dtype=dtype)

    def _activation_bytes(self) -> int:
        """A few fp32 copies of each stage's results, for every expert that a token chooses."""
        config = self.config
        attention = 3 * config.num_attention_heads * config.head_dim
        width, hidden = config.intermediate_size, config.hidden_size
        expert = width + hidden if config.mxfp4 and self.norm.is_cuda else 6 * width + 3 * hidden
        return 4 * (attention + config.num_experts_per_tok * expert + 4 * hidden)

    def _is_graphed(self) -> bool:
        """Collectives are not captured, and experts that make the host wait cannot be."""
        waits = (each._waits_for_gpu() for each in self.modules() if isinstance(each, layers.DenseExperts))
        return self.norm.is_cuda and self._parallel.num_ranks == 1 and not any(waits)
