"""The whole model, and generating with it."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pyops import _memory, ops
from pyops.gpt_oss import _names
from pyops.gpt_oss._cache import Batches, KvCache
from pyops.gpt_oss._checkpoint import Checkpoint
from pyops.gpt_oss._config import as_config
from pyops.gpt_oss._layer import GptOssLayer, new_weight
from pyops.gpt_oss._pages import Span, cut_prompts
from pyops.gpt_oss._ranks import Group, Share
from pyops.gpt_oss._request import Request, check_prompt
from pyops.gpt_oss._sampling import NO_TOKEN, draw_uniform
from pyops.gpt_oss._values import expect_integer
from pyops.loader._files import StrPath

_CHUNK_SIZE = 4096
_SAMPLING_BYTES = 48  # for each logit: its fp32 copies, and the int64 masses, their order and their running sum


class GptOss(nn.Module):
    """GPT-OSS, with a KV cache for each call. Its weights are zero until they are loaded: see `from_pretrained`.

    With a `group`, every rank makes the same calls and gets the same results.

    Attributes:
        config: its `GptOssConfig`.
        layers: its `GptOssLayer`s.
    """

    def __init__(self, config: Any, *, group: Group = None, dtype: torch.dtype = torch.bfloat16) -> None:
        super().__init__()
        self.config = config = as_config(config)
        self._share = Share.of(config, group)
        self.embedding = new_weight(len(self._share.vocabulary), config.hidden_size, dtype=dtype)
        layers = (GptOssLayer(config, index, group=group, dtype=dtype) for index in range(config.num_hidden_layers))
        self.layers = cast(Sequence[GptOssLayer], nn.ModuleList(layers))
        self.norm = new_weight(config.hidden_size, dtype=dtype)
        self.unembedding = new_weight(*self.embedding.shape, dtype=dtype)

    @classmethod
    def from_pretrained(
        cls,
        source: StrPath,
        *,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.bfloat16,
        group: Group = None,
        **options: Any,
    ) -> "GptOss":
        """Streams a checkpoint in the Hugging Face layout or the `original/` one. MXFP4 experts stay packed.

        Args:
            source: a folder with config.json and the weights, or a hub id.
            device: only "cpu" is supported.
            dtype: bf16, fp16 or fp32, for the activations, the cache and the weights that are not MXFP4.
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
        has_head = "lm_head.weight" in checkpoint
        checkpoint.fill(model, _names.model_recipes(model.config, model._share, checkpoint.is_original, has_head))
        return model

    @torch.no_grad()
    def logits(self, token_ids: Sequence[int], *, chunk_size: int = _CHUNK_SIZE) -> Tensor:
        """`[len(token_ids), vocab]` in the model's dtype: row `i` predicts the token after `token_ids[i]`."""
        prompt = check_prompt("token_ids", token_ids, self.config, may_be_empty=True)
        chunks = cut_prompts([len(prompt)], expect_integer("chunk_size", chunk_size))
        shape = torch.Size([len(prompt), self.config.vocab_size])
        chunk_logits = min(len(prompt), chunk_size) * self.config.vocab_size
        cache = self._new_cache(chunks, [len(prompt)], (shape.numel() + 3 * chunk_logits) * self.norm.itemsize)
        logits = self.norm.new_empty(shape)
        for chunk in chunks:
            [(_, start, stop)] = chunk
            logits[start:stop] = self._unembed(*self._prefill([prompt], chunk, cache))
        return logits

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop_ids: Iterable[int] | None = None,
        chunk_size: int = _CHUNK_SIZE,
    ) -> list[list[int]]:
        """The new ids that follow each prompt, up to and including a stop id.

        Args:
            prompts: lists of token ids, of any lengths from 1.
            temperature: 0 takes the likeliest token; more samples.
            top_p: sample from the fewest likeliest tokens whose probabilities add up to this.
            seed: makes sampling repeatable. None is a new one each time.
            stop_ids: None means the checkpoint's own, and `()` none.
            chunk_size: how many prompt tokens run at once, which bounds the memory for activations.

        Raises:
            ValueError: if a prompt and `max_new_tokens` exceed the context.
            torch.OutOfMemoryError: before any work, if the request needs more memory than is available.
        """
        request = Request(self.config, prompts, max_new_tokens, temperature, top_p, seed, stop_ids, chunk_size)
        replies: list[list[int]] = [[] for _ in request.prompts]
        for sequence, token_id in self._start(request):
            replies[sequence].append(token_id)
        return replies

    def stream(
        self,
        prompt: Sequence[int],
        max_new_tokens: int,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop_ids: Iterable[int] | None = None,
        chunk_size: int = _CHUNK_SIZE,
    ) -> Iterator[int]:
        """`generate` for one prompt, an id at a time. This call, not the iterator, refuses a bad request."""
        prompts = [check_prompt("prompt", prompt, self.config)]
        request = Request(self.config, prompts, max_new_tokens, temperature, top_p, seed, stop_ids, chunk_size)
        return (token_id for _, token_id in self._start(request))

    def _start(self, request: Request) -> Iterator[tuple[int, int]]:
        """Takes the request's memory, and gives an iterator of each new token's sequence and id."""
        if not (request.prompts and request.max_new_tokens):
            return iter(())
        lengths = [len(prompt) for prompt in request.prompts]
        chunks = cut_prompts(lengths, request.chunk_size)
        final_lengths = [length + request.max_new_tokens - 1 for length in lengths]  # The last token is never run.
        cache = self._new_cache(chunks, final_lengths, len(lengths) * self.config.vocab_size * _SAMPLING_BYTES)
        seed = self._share.least(secrets.randbits(63), self.norm.device) if request.seed is None else request.seed
        draws = draw_uniform(seed, len(lengths), request.max_new_tokens).to(self.norm.device)
        return self._generate(request, chunks, cache, draws)

    @torch.inference_mode()  # With no_grad, a cache made in the caller's inference mode could not be written after it.
    def _generate(
        self, request: Request, chunks: list[list[Span]], cache: KvCache, draws: Tensor
    ) -> Iterator[tuple[int, int]]:
        prompts = request.prompts
        last_rows = []
        for chunk in chunks:
            ends = accumulate(span.stop - span.start for span in chunk)
            rows = [end - 1 for span, end in zip(chunk, ends, strict=True) if span.stop == len(prompts[span.sequence])]
            last_rows.append([part[rows] for part in self._prefill(prompts, chunk, cache)])
        x, residual = map(torch.cat, zip(*last_rows, strict=True))

        # Sequences leave the batch as they stop.
        live = list(range(len(prompts)))
        sequences, positions = self.norm.new_tensor([live, list(map(len, prompts))], dtype=torch.int32)
        for step in range(request.max_new_tokens):
            tokens = request.sampler(self._unembed(x, residual), draws[sequences, step])
            token_ids = tokens.tolist()
            if NO_TOKEN in token_ids:
                raise FloatingPointError(
                    f"the logits for new token {step} of prompt {live[token_ids.index(NO_TOKEN)]} are not finite: "
                    f"the weights hold NaN, or the activations overflow {self.norm.dtype}"
                )
            yield from zip(live, token_ids, strict=True)

            going = [row for row, token_id in enumerate(token_ids) if token_id not in request.stop_ids]
            if not going or step == request.max_new_tokens - 1:
                return
            if len(going) < len(live):
                live = [live[row] for row in going]
                tokens, sequences, positions = tokens[going], sequences[going], positions[going]
            x, residual = self._run_layers(tokens, cache.decode(sequences, positions), cache)
            positions = positions + 1

    def _new_cache(self, chunks: list[list[Span]], final_lengths: list[int], other_bytes: int) -> KvCache:
        """Refuses a request whose cache, activations and `other_bytes` do not fit on every rank."""
        config, device = self.config, self.norm.device
        cache = KvCache(self.layers, chunks, final_lengths)
        num_tokens = max(len(final_lengths), sum(stop - start for _, start, stop in chunks[0]) if chunks else 0)
        # An upper bound, in fp32 values: a few copies of each stage's results, for every expert that a token chooses.
        attention = 3 * config.num_attention_heads * config.head_dim
        experts = config.num_experts_per_tok * (6 * config.intermediate_size + 3 * config.hidden_size)
        needed = cache.size_bytes + other_bytes + 4 * num_tokens * (attention + experts + 4 * config.hidden_size)

        available = _memory.available_memory_bytes()
        if (spare := self._share.least(0 if available is None else available - needed, device)) < 0:
            raise torch.OutOfMemoryError(
                f"the request needs about {needed / 1e9:.2f} GB, {cache.size_bytes / 1e9:.2f} GB of it for keys and "
                f"values, which is {-spare / 1e9:.2f} GB more than is available. "
                "Use fewer or shorter prompts, fewer new tokens or a smaller chunk_size"
            )
        cache.allocate()
        return cache

    def _prefill(self, prompts: list[list[int]], chunk: list[Span], cache: KvCache) -> tuple[Tensor, Tensor]:
        token_ids = [token_id for sequence, start, stop in chunk for token_id in prompts[sequence][start:stop]]
        return self._run_layers(self.norm.new_tensor(token_ids, dtype=torch.int64), cache.prefill(chunk), cache)

    def _run_layers(self, tokens: Tensor, batches: Batches, cache: KvCache) -> tuple[Tensor, Tensor]:
        x, residual = self._embed(tokens), None
        for layer, (k_cache, v_cache) in zip(self.layers, cache.layers, strict=True):
            x, residual = layer(x, residual, batches[layer.window], k_cache, v_cache)
        return x, cast(Tensor, residual)

    def _embed(self, tokens: Tensor) -> Tensor:
        if self._share.num_ranks == 1:
            return F.embedding(tokens, self.embedding)
        rows = tokens - self._share.vocabulary.start
        held = rows.clamp(0, len(self.embedding) - 1)
        return self._share.sum(F.embedding(held, self.embedding).masked_fill_((rows != held)[:, None], 0))

    def _unembed(self, x: Tensor, residual: Tensor) -> Tensor:
        normed = ops.add_rms_norm(x, residual, self.norm, self.config.rms_norm_eps, out=x)
        return self._share.join(F.linear(normed, self.unembedding), self.config.vocab_size)
