"""The whole model, and generating with it."""

import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from pyops import ops
from pyops.gpt_oss import _device, _names
from pyops.gpt_oss._cache import Batches, CachePlan, Caches
from pyops.gpt_oss._checkpoint import Checkpoint
from pyops.gpt_oss._config import as_config
from pyops.gpt_oss._decoder import Decoder, Setup, Spare
from pyops.gpt_oss._layer import GptOssLayer, new_weight
from pyops.gpt_oss._pages import Span, cut_prompts
from pyops.gpt_oss._ranks import Group, Share
from pyops.gpt_oss._request import Request, check_prompt
from pyops.gpt_oss._sampling import NO_TOKEN, draw_uniform
from pyops.gpt_oss._values import expect_integer
from pyops.loader._files import StrPath

_CHUNK_SIZE = 4096
_SAMPLING_BYTES = 48  # for each logit: its fp32 copies, and the int64 masses, their order and their running sum

# For decoding from graphs:
_STEPS_AHEAD = 2  # how many are queued behind the one that the host waits for
_GRAIN_PAGES = 256  # what the cache's sizes are multiples of, so that requests of like size can share a decoder
_GRAPH_BYTES = 64 << 20  # cuBLAS's workspace, and the least that a memory pool takes


class GptOss(nn.Module):
    """GPT-OSS, with a KV cache for each request. Its weights are zero until they are loaded: see `from_pretrained`.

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
        self._spare = Spare()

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
        config, share, is_original, stored = model.config, model._share, checkpoint.is_original, checkpoint.entries
        recipes = _names.model_recipes(config, share, is_original, has_head="lm_head.weight" in stored)
        for index in range(config.num_hidden_layers):
            scales = _names.scale_recipes(config, share, index, is_original, stored)
            recipes |= {f"layers.{index}.{name}": pieces for name, pieces in scales.items()}
        checkpoint.fill(model, recipes)
        return model

    @torch.no_grad()
    def logits(self, token_ids: Sequence[int], *, chunk_size: int = _CHUNK_SIZE) -> Tensor:
        """`[len(token_ids), vocab]` in the model's dtype: row `i` predicts the token after `token_ids[i]`."""
        prompt = check_prompt("token_ids", token_ids, self.config, may_be_empty=True)
        chunks = cut_prompts([len(prompt)], expect_integer("chunk_size", chunk_size))
        shape = torch.Size([len(prompt), self.config.vocab_size])
        chunk_logits = min(len(prompt), chunk_size) * self.config.vocab_size
        plan = CachePlan(self.layers, chunks, [len(prompt)])
        self._expect_room(plan, plan.shape.size_bytes + (shape.numel() + 3 * chunk_logits) * self.norm.itemsize)
        caches, logits = plan.shape.allocate(), _device.empty(shape, self.norm.dtype, self.norm.device)
        for chunk in chunks:
            [(_, start, stop)] = chunk
            with _device.without_autocast(logits.device):
                logits[start:stop] = self._unembed(*self._prefill([prompt], chunk, plan, caches))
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
        for new in self._start(request):
            for sequence, token_id in new.items():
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
        return (new[0] for new in self._start(request))

    def release_memory(self) -> None:
        """Frees the cache and the CUDA graphs that a model on a GPU keeps from one request for the next."""
        self._spare.take(None)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "GptOss":
        """What `to`, `cpu` and the like call."""
        self.release_memory()
        return cast(GptOss, super()._apply(fn, recurse))

    def _is_graphed(self) -> bool:
        """Collectives are not captured, and experts that make the host wait cannot be."""
        waits = (each._waits_for_gpu() for each in self.modules() if isinstance(each, ops.DenseExperts))
        return self.norm.is_cuda and self._share.num_ranks == 1 and not any(waits)

    def _start(self, request: Request) -> Iterator[dict[int, int]]:
        """Takes the request's memory, and gives an iterator of each step's new ids, by sequence."""
        if not (request.prompts and request.max_new_tokens):
            return iter(())
        device, is_graphed = self.norm.device, self._is_graphed()
        lengths = [len(prompt) for prompt in request.prompts]
        chunks = cut_prompts(lengths, request.chunk_size)
        final_lengths = [length + request.max_new_tokens - 1 for length in lengths]  # The last token is never run.
        plan = CachePlan(self.layers, chunks, final_lengths, _GRAIN_PAGES if is_graphed else 1)
        stream = torch.cuda.current_stream(device) if self.norm.is_cuda else None
        setup = Setup(plan.shape, request.sampler, is_graphed, stream)

        decoder = self._spare.take(setup)
        needed = sampling_bytes = len(lengths) * self.config.vocab_size * _SAMPLING_BYTES
        if decoder is None:
            needed += plan.shape.size_bytes + (sampling_bytes + _GRAPH_BYTES if is_graphed else 0)
        self._expect_room(plan, needed)
        seed = self._share.least(secrets.randbits(63), device) if request.seed is None else request.seed
        draws = draw_uniform(seed, len(lengths), request.max_new_tokens)
        return self._generate(request, plan, decoder or Decoder(setup), draws)

    def _generate(
        self, request: Request, plan: CachePlan, decoder: Decoder, draws: NDArray[np.float64]
    ) -> Iterator[dict[int, int]]:
        """Queues each step, then reads one that may be a few behind it.

        A sequence leaves the batch when its stop id is read. The steps already queued for it are dropped unseen, and
        stay within its pages, which are planned for all of `max_new_tokens`.
        """
        lag = _STEPS_AHEAD if decoder.setup.is_graphed else 0
        lengths = np.array([len(prompt) for prompt in request.prompts], np.int32)
        is_live = np.ones(len(lengths), bool)
        queued: deque[tuple[list[int], _device.Download]] = deque()
        try:
            for step in range(request.max_new_tokens + lag):
                if step < request.max_new_tokens:
                    live = is_live.nonzero()[0].astype(np.int32)
                    with decoder.working():
                        if step == 0:
                            tokens = decoder.start(plan, self._last_logits(request, plan, decoder.caches), draws[0])
                        else:
                            tokens = decoder.advance(self, plan, live, lengths[live] + (step - 1), draws[step, live])
                    queued.append((live.tolist(), tokens))
                if step < lag:
                    continue

                sequences, tokens = queued.popleft()
                new = {each: token_id for each, token_id in zip(sequences, tokens.wait(), strict=True) if is_live[each]}
                for sequence, token_id in new.items():
                    if token_id == NO_TOKEN:
                        raise FloatingPointError(
                            f"the logits for new token {step - lag} of prompt {sequence} are not finite: "
                            f"the weights hold NaN, or the activations overflow {self.norm.dtype}"
                        )
                    is_live[sequence] = token_id not in request.stop_ids
                yield new
                if not is_live.any():
                    return
        finally:
            if decoder.setup.is_graphed:  # Its next request queues behind whatever this one has left on its stream.
                self._spare.put(decoder)

    def _expect_room(self, plan: CachePlan, other_bytes: int) -> None:
        """Refuses a request whose activations and `other_bytes` do not fit on every rank."""
        config, device = self.config, self.norm.device
        _device.expect_dtype_runs(device.type, self.norm.dtype)
        first_chunk = plan.chunks[0] if plan.chunks else ()
        num_tokens = max(plan.shape.table[0], sum(stop - start for _, start, stop in first_chunk))
        # An upper bound, in fp32 values: a few copies of each stage's results, for every expert that a token chooses.
        attention = 3 * config.num_attention_heads * config.head_dim
        width, hidden = config.intermediate_size, config.hidden_size
        expert = width + hidden if config.mxfp4 and device.type == "cuda" else 6 * width + 3 * hidden
        needed = other_bytes + 4 * num_tokens * (attention + config.num_experts_per_tok * expert + 4 * hidden)

        available = _device.available_bytes(device)
        if available is not None and available < needed:
            self.release_memory()
            available = _device.available_bytes(device)
        if (spare := self._share.least(0 if available is None else available - needed, device)) < 0:
            raise torch.OutOfMemoryError(
                f"the request has {plan.shape.size_bytes / 1e9:.2f} GB of keys and values, and needs about "
                f"{-spare / 1e9:.2f} GB more than is available on {device}. "
                "Use fewer or shorter prompts, or fewer new tokens"
            )

    def _last_logits(self, request: Request, plan: CachePlan, caches: Caches) -> Tensor:
        """Prefills, and gives the logits that follow each prompt."""
        prompts, last_rows = request.prompts, []
        for chunk in plan.chunks:
            ends = accumulate(span.stop - span.start for span in chunk)
            rows = [end - 1 for span, end in zip(chunk, ends, strict=True) if span.stop == len(prompts[span.sequence])]
            states = self._prefill(prompts, chunk, plan, caches)
            if rows:
                index = _device.upload(np.array(rows), self.norm.device)
                last_rows.append([part[index] for part in states])
        return self._unembed(*map(torch.cat, zip(*last_rows, strict=True)))

    def _prefill(
        self, prompts: list[list[int]], chunk: Sequence[Span], plan: CachePlan, caches: Caches
    ) -> tuple[Tensor, Tensor]:
        token_ids = chain.from_iterable(prompts[sequence][start:stop] for sequence, start, stop in chunk)
        tokens = _device.upload(np.fromiter(token_ids, np.int64), self.norm.device)
        return self._run_layers(tokens, plan.prefill(chunk), caches)

    def _run_layers(self, tokens: Tensor, batches: Batches, caches: Caches) -> tuple[Tensor, Tensor]:
        x, residual = self._embed(tokens), None
        for layer, (k_cache, v_cache) in zip(self.layers, caches, strict=True):
            x, residual = layer(x, residual, batches[layer.window], k_cache, v_cache)
        return x, cast(Tensor, residual)

    def _embed(self, tokens: Tensor) -> Tensor:
        if self._share.num_ranks == 1:
            return self.embedding[tokens]  # A step that runs ahead may get NO_TOKEN, on which F.embedding would fault.
        rows = tokens - self._share.vocabulary.start
        held = rows.clamp(0, len(self.embedding) - 1)
        return self._share.sum(F.embedding(held, self.embedding).masked_fill_((rows != held)[:, None], 0))

    def _unembed(self, x: Tensor, residual: Tensor) -> Tensor:
        normed = ops.add_rms_norm(x, residual, self.norm, self.config.rms_norm_eps, out=x)
        return self._share.join(F.linear(normed, self.unembedding), self.config.vocab_size)
