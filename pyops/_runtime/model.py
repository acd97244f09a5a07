"""Generating with a model: plan the cache, check the memory, prefill in chunks, then decode step by step."""

import secrets
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from pyops._runtime.cache import Batches, CachePlan, Caches, CacheSpec
from pyops._runtime.config import ModelConfig
from pyops._runtime.device import Download, available_bytes, empty, expect_dtype_runs, upload, without_autocast
from pyops._runtime.pages import Span, cut_prompts
from pyops._runtime.parallel import Group, ParallelState
from pyops._runtime.request import Request, check_prompt
from pyops._runtime.runner import ModelRunner, Setup, Spare
from pyops._runtime.sampling import NO_TOKEN, draw_uniform
from pyops._utils.values import expect_integer

_CHUNK_SIZE = 4096
_SAMPLING_BYTES = 48  # for each logit: its fp32 copies, and the int64 masses, their order and their running sum

# For decoding from graphs:
_STEPS_AHEAD = 2  # how many are queued behind the one that the host waits for
_GRAIN_PAGES = 256  # what the cache's sizes are multiples of, so that requests of like size can share a runner
_GRAPH_BYTES = 64 << 20  # cuBLAS's workspace, and the least that a memory pool takes


class CausalLM(nn.Module, ABC):
    """A model with a KV cache for each request. An architecture adds its weights and the abstract methods."""

    def __init__(self, config: ModelConfig, group: Group) -> None:
        super().__init__()
        self.config = config
        self._parallel = ParallelState.of(config, group)
        self._spare = Spare()

    @abstractmethod
    def _run_layers(
        self, tokens: Tensor, batches: Batches, caches: Caches, batch_invariant: bool
    ) -> tuple[Tensor, Tensor]:
        """The last layer's `x` and `residual`, a row for each token."""

    @abstractmethod
    def _unembed(self, x: Tensor, residual: Tensor, batch_invariant: bool) -> Tensor:
        """The logits of any of those rows."""

    @abstractmethod
    def _cache_spec(self) -> CacheSpec: ...

    @abstractmethod
    def _activation_bytes(self) -> int:
        """An upper bound, for each token that runs."""

    @abstractmethod
    def _is_graphed(self) -> bool:
        """Whether a CUDA graph can hold a decode step."""

    def _expect_invariance(self) -> None:
        """Refuses `batch_invariant=True`, if the model cannot honour it."""

    @torch.no_grad()
    def logits(self, token_ids: Sequence[int], *, chunk_size: int = _CHUNK_SIZE) -> Tensor:
        """`[len(token_ids), vocab]` in the model's dtype: row `i` predicts the token after `token_ids[i]`."""
        prompt = check_prompt("token_ids", token_ids, self.config, may_be_empty=True)
        chunks = cut_prompts([len(prompt)], expect_integer("chunk_size", chunk_size))
        shape = torch.Size([len(prompt), self.config.vocab_size])
        chunk_logits = min(len(prompt), chunk_size) * self.config.vocab_size
        spec = self._cache_spec()
        plan = CachePlan(spec, chunks, [len(prompt)])
        self._expect_room(plan, plan.shape.size_bytes + (shape.numel() + 3 * chunk_logits) * spec.model_dtype.itemsize)
        caches, logits = plan.shape.allocate(), empty(shape, spec.model_dtype, spec.device)
        for chunk in chunks:
            [(_, start, stop)] = chunk
            with without_autocast(logits.device):
                logits[start:stop] = self._unembed(*self._prefill([prompt], chunk, plan, caches), False)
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

    def _forget(self) -> None:
        """Drops the keys and values that earlier requests left, since the weights have changed. Graphs stay."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "CausalLM":
        """What `to`, `cpu` and the like call."""
        self.release_memory()
        return cast(CausalLM, super()._apply(fn, recurse))

    def _start(self, request: Request) -> Iterator[dict[int, int]]:
        """Takes the request's memory, and gives an iterator of each step's new ids, by sequence."""
        if not (request.prompts and request.max_new_tokens):
            return iter(())
        spec, is_graphed = self._cache_spec(), self._is_graphed()
        lengths = [len(prompt) for prompt in request.prompts]
        chunks = cut_prompts(lengths, request.chunk_size)
        final_lengths = [length + request.max_new_tokens - 1 for length in lengths]  # The last token is never run.
        plan = CachePlan(spec, chunks, final_lengths, _GRAIN_PAGES if is_graphed else 1)
        stream = torch.cuda.current_stream(spec.device) if spec.device.type == "cuda" else None
        setup = Setup(plan.shape, request.sampler, is_graphed, stream)

        runner = self._spare.take(setup)
        needed = sampling_bytes = len(lengths) * self.config.vocab_size * _SAMPLING_BYTES
        if runner is None:
            needed += plan.shape.size_bytes + (sampling_bytes + _GRAPH_BYTES if is_graphed else 0)
        self._expect_room(plan, needed)
        seed = self._parallel.least(secrets.randbits(63), spec.device) if request.seed is None else request.seed
        draws = draw_uniform(seed, len(lengths), request.max_new_tokens)
        return self._generate(request, plan, runner or ModelRunner(setup), draws)

    def _generate(
        self, request: Request, plan: CachePlan, runner: ModelRunner, draws: NDArray[np.float64]
    ) -> Iterator[dict[int, int]]:
        """Queues each step, then reads one that may be a few behind it.

        A sequence leaves the batch when its stop id is read. The steps already queued for it are dropped unseen, and
        stay within its pages, which are planned for all of `max_new_tokens`.
        """
        lag = _STEPS_AHEAD if runner.setup.is_graphed else 0
        lengths = np.array([len(prompt) for prompt in request.prompts], np.int32)
        is_live = np.ones(len(lengths), bool)
        queued: deque[tuple[list[int], Download]] = deque()
        try:
            for step in range(request.max_new_tokens + lag):
                if step < request.max_new_tokens:
                    live = is_live.nonzero()[0].astype(np.int32)
                    with runner.working():
                        if step == 0:
                            tokens = runner.start(plan, self._last_logits(request, plan, runner.caches), draws[0])
                        else:
                            positions = lengths[live] + (step - 1)
                            tokens = runner.advance(self, self._forward, plan, live, positions, draws[step, live])
                    queued.append((live.tolist(), tokens))
                if step < lag:
                    continue

                sequences, tokens = queued.popleft()
                new = {each: token_id for each, token_id in zip(sequences, tokens.wait(), strict=True) if is_live[each]}
                for sequence, token_id in new.items():
                    if token_id == NO_TOKEN:
                        raise FloatingPointError(
                            f"the logits for new token {step - lag} of prompt {sequence} are not finite: "
                            f"the weights hold NaN, or the activations overflow {plan.shape.spec.model_dtype}"
                        )
                    is_live[sequence] = token_id not in request.stop_ids
                yield new
                if not is_live.any():
                    return
        finally:
            if runner.setup.is_graphed:  # Its next request queues behind whatever this one has left on its stream.
                self._spare.put(runner)

    def _expect_room(self, plan: CachePlan, other_bytes: int) -> None:
        """Refuses a request whose activations and `other_bytes` do not fit on every rank."""
        device = plan.shape.spec.device
        expect_dtype_runs(device.type, plan.shape.spec.model_dtype)
        first_chunk = plan.chunks[0] if plan.chunks else ()
        num_tokens = max(plan.shape.table[0], sum(stop - start for _, start, stop in first_chunk))
        needed = other_bytes + num_tokens * self._activation_bytes()

        available = available_bytes(device)
        if available is not None and available < needed:
            self.release_memory()
            available = available_bytes(device)
        if (spare := self._parallel.least(0 if available is None else available - needed, device)) < 0:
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
                index = upload(np.array(rows), plan.shape.spec.device)
                last_rows.append([part[index] for part in states])
        return self._unembed(*map(torch.cat, zip(*last_rows, strict=True)), False)

    def _prefill(
        self, prompts: list[list[int]], chunk: Sequence[Span], plan: CachePlan, caches: Caches
    ) -> tuple[Tensor, Tensor]:
        token_ids = chain.from_iterable(prompts[sequence][start:stop] for sequence, start, stop in chunk)
        tokens = upload(np.fromiter(token_ids, np.int64), plan.shape.spec.device)
        return self._run_layers(tokens, plan.prefill(chunk), caches, False)

    def _forward(self, tokens: Tensor, batches: Batches, caches: Caches) -> Tensor:
        return self._unembed(*self._run_layers(tokens, batches, caches, False), False)
