"""Using a model: find what is cached, plan the cache, check the memory, and prefill in chunks. decoding.py goes on."""

import functools
import secrets
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, count
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pyops._runtime.cache import Batches, CachePlan, Caches, CacheSpec
from pyops._runtime.config import ModelConfig
from pyops._runtime.decoding import decode
from pyops._runtime.device import available_bytes, empty, expect_dtype_runs, upload, without_autocast
from pyops._runtime.graphs import describe_weights
from pyops._runtime.pages import Span
from pyops._runtime.parallel import Group, ParallelState
from pyops._runtime.prefix import Origin, Past, find_origins
from pyops._runtime.request import Request, check_prompt
from pyops._runtime.runner import Leftover, ModelRunner, Setup, Spare
from pyops._utils.values import expect_integer

_CHUNK_SIZE = 4096
_SCORED_ROWS = 256  # how many tokens' logits are made at once: enough to hide the reading of the weights
_BYTES_PER_LOGIT = 24  # with the copies that scoring or sampling makes

# For decoding from graphs:
_GRAIN_PAGES = 256  # what the cache's sizes are multiples of, so that requests of like size can share a runner
_GRAPH_BYTES = 64 << 20  # cuBLAS's workspace, and the least that a memory pool takes


class CausalLM(nn.Module, ABC):
    """A model that keeps its last request's KV cache. An architecture adds its weights and the abstract methods."""

    def __init__(self, config: ModelConfig, group: Group) -> None:
        super().__init__()
        self.config = config
        self._parallel = ParallelState(config, group)
        self._spare = Spare()
        self._era = 0  # how many times the cached keys have been declared stale
        self.register_load_state_dict_post_hook(CausalLM._forget)  # Inference tensors do not count their edits.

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
    def _working_bytes(self, num_tokens: int) -> int:
        """An upper bound on what a pass takes, beside the cache and the logits."""

    @abstractmethod
    def _is_graphed(self) -> bool:
        """Whether a CUDA graph can hold a decode step."""

    def _expect_invariance(self) -> None:
        """Refuses `batch_invariant=True`, if the model cannot honour it."""

    @torch.no_grad()
    def logits(
        self, token_ids: Sequence[int], *, chunk_size: int = _CHUNK_SIZE, batch_invariant: bool = False
    ) -> Tensor:
        """`[len(token_ids), vocab]` in the model's dtype: row `i` predicts the token after `token_ids[i]`."""
        prompt = check_prompt("token_ids", token_ids, self.config, may_be_empty=True)
        shape, dtype = torch.Size([len(prompt), self.config.vocab_size]), self._cache_spec().model_dtype
        return self._score(prompt, chunk_size, batch_invariant, shape, dtype, lambda logits, _: logits)

    @torch.no_grad()
    def logprobs(
        self, token_ids: Sequence[int], *, chunk_size: int = _CHUNK_SIZE, batch_invariant: bool = False
    ) -> Tensor:
        """fp32 `[len(token_ids) - 1]`: the log-probability of each token but the first, given those before it.

        Only a few hundred tokens' logits exist at a time, so any text that fits the context can be scored.
        """
        prompt = check_prompt("token_ids", token_ids, self.config)

        def pick(logits: Tensor, rows: slice) -> Tensor:
            targets = upload(np.array(prompt[rows.start + 1 : rows.stop + 1], np.int64), logits.device)
            # On a GPU, the order of a row's sum depends on its alignment, which must not depend on its place.
            aligned = F.pad(logits.float(), (0, -logits.shape[1] % 16), value=-torch.inf)
            return aligned.log_softmax(dim=1).gather(1, targets[:, None])[:, 0]

        return self._score(prompt[:-1], chunk_size, batch_invariant, torch.Size([len(prompt) - 1]), torch.float32, pick)

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int | Sequence[int],
        *,
        temperature: float | Sequence[float] = 0.0,
        top_k: int | Sequence[int] = 0,
        top_p: float | Sequence[float] = 1.0,
        min_p: float | Sequence[float] = 0.0,
        seed: int | Sequence[int | None] | None = None,
        stop_ids: Iterable[int] | Sequence[Iterable[int] | None] | None = None,
        chunk_size: int = _CHUNK_SIZE,
        batch_invariant: bool = False,
    ) -> list[list[int]]:
        """The new ids that follow each prompt, up to and including a stop id.

        A prompt that carries on one of the last request's runs only from where the two part. The arguments from
        `max_new_tokens` to `stop_ids` are each one value, or a list with one for each prompt.

        Args:
            prompts: lists of token ids, of any lengths from 1.
            temperature: 0 takes the likeliest token; more samples.
            top_k: sample from this many of the likeliest tokens. 0 means all.
            top_p: and of those, from the fewest whose probabilities add up to this.
            min_p: and of those, from the ones that are at least this many times as likely as the likeliest.
            seed: makes sampling repeatable. None is a new one each time. A prompt with its own samples as if alone.
            stop_ids: None means the checkpoint's own, and `()` none.
            chunk_size: how many prompt tokens run at once, which bounds the memory for activations.
            batch_invariant: makes a reply independent of the other prompts, of `chunk_size` and of what was cached.

        Raises:
            ValueError: if a prompt and `max_new_tokens` exceed the context.
            torch.OutOfMemoryError: before any work, if the request needs more memory than is available.
        """
        options = temperature, top_k, top_p, min_p, seed, stop_ids, chunk_size, self._checked(batch_invariant)
        request = Request(self.config, prompts, max_new_tokens, *options)
        replies: list[list[int]] = [[] for _ in range(request.num_prompts)]
        for new in self._start(request):
            for sequence, token_id in new.items():
                replies[request.tasks[sequence].place].append(token_id)
        return replies

    def stream(
        self,
        prompt: Sequence[int],
        max_new_tokens: int,
        *,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        seed: int | None = None,
        stop_ids: Iterable[int] | None = None,
        chunk_size: int = _CHUNK_SIZE,
        batch_invariant: bool = False,
    ) -> Iterator[int]:
        """`generate` for one prompt, an id at a time. This call, not the iterator, refuses a bad request."""
        options = temperature, top_k, top_p, min_p, seed, stop_ids, chunk_size, self._checked(batch_invariant)
        request = Request(self.config, [check_prompt("prompt", prompt, self.config)], max_new_tokens, *options)
        return (new[0] for new in self._start(request))

    def release_memory(self) -> None:
        """Frees the keys and values, and the CUDA graphs, that the model keeps from one request for the next."""
        self._forget()
        self._spare.take()

    def _forget(self, *_hook_arguments: object) -> None:
        """No later request uses the keys and values of earlier ones, not even of one under way. Graphs stay."""
        self._era += 1

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "CausalLM":
        """What `to`, `cpu` and the like call."""
        self.release_memory()
        return cast(CausalLM, super()._apply(fn, recurse))

    def _checked(self, batch_invariant: bool) -> bool:
        if not isinstance(batch_invariant, bool | np.bool_):
            raise TypeError(f"batch_invariant must be True or False, got {batch_invariant!r}")
        if batch_invariant:
            self._expect_invariance()
        return bool(batch_invariant)

    def _score(
        self,
        prompt: list[int],
        chunk_size: int,
        batch_invariant: bool,
        shape: torch.Size,
        dtype: torch.dtype,
        reduce: Callable[[Tensor, slice], Tensor],
    ) -> Tensor:
        """Fills a result with what `reduce` makes of the logits, some rows at a time."""
        batch_invariant, chunk_size = self._checked(batch_invariant), expect_integer("chunk_size", chunk_size)
        spec = self._cache_spec()
        plan = CachePlan(spec, [Origin(len(prompt))], [len(prompt)], chunk_size)
        logit_bytes = min(len(prompt), chunk_size, _SCORED_ROWS) * self.config.vocab_size * _BYTES_PER_LOGIT
        self._expect_room(plan, plan.shape.size_bytes + logit_bytes + shape.numel() * dtype.itemsize)
        caches, result = plan.shape.allocate(), empty(shape, dtype, spec.device)
        with without_autocast(spec.device):
            for chunk in plan.chunks:
                [(_, start, stop)] = chunk
                states = self._prefill([prompt], chunk, plan, caches, batch_invariant)
                parts = [each.split(_SCORED_ROWS) for each in states]
                for first, x, residual in zip(range(start, stop, _SCORED_ROWS), *parts, strict=True):
                    rows = slice(first, first + len(x))
                    result[rows] = reduce(self._unembed(x, residual, batch_invariant), rows)
        return result

    def _start(self, request: Request) -> Iterator[dict[int, int]]:
        """Takes the request's memory, and gives an iterator of each step's new ids, by task."""
        if not request.tasks:
            return iter(())
        spec, last = self._cache_spec(), self._spare.take()
        stream = torch.cuda.current_stream(spec.device) if spec.device.type == "cuda" else None
        setup = Setup(self._is_graphed(), request.batch_invariant, stream)
        stamp = functools.cache(functools.partial(self._stamp, spec, setup, self._era))
        leftover = last.leftover if last else None
        plan = self._plan(request, leftover, stamp, _GRAIN_PAGES if setup.is_graphed else 1)

        runner = last if last and last.setup == setup and last.shape.holds(plan.shape) else None
        needed = logit_bytes = len(request.tasks) * self.config.vocab_size * _BYTES_PER_LOGIT
        if runner is None:
            needed += plan.shape.size_bytes + (logit_bytes + _GRAPH_BYTES if setup.is_graphed else 0)
        if last and leftover and plan.is_resumed:
            if self._missing_bytes(plan, needed + plan.shape.copy_bytes):
                del last, runner  # There may be room without the old cache.
                return self._start(request)
            runner = runner or ModelRunner(plan.shape, setup)
            with runner.working():
                plan.resume(runner.caches, leftover.plan, last.caches)
        else:
            del last
            self._expect_room(plan, needed)
            runner = runner or ModelRunner(plan.shape, setup)
        return self._generate(request, plan, runner, stamp, self._parallel.least(secrets.randbits(63), spec.device))

    def _plan(self, request: Request, leftover: Leftover | None, stamp: Callable[[], object], grain: int) -> CachePlan:
        spec, prompts = self._cache_spec(), [task.prompt for task in request.tasks]
        origins = find_origins(prompts, leftover.pasts if leftover else [])
        if leftover and any(each.start for each in origins) and leftover.stamp != stamp():
            origins = find_origins(prompts, [])
        # One rank may have lost its keys, or had its share of the weights edited. Then all start afresh.
        digest = hash(tuple(each.start for each in origins))
        if self._parallel.least(digest, spec.device) != ~self._parallel.least(~digest, spec.device):
            origins = find_origins(prompts, [])
        final_lengths = [len(task.prompt) + task.max_new_tokens - 1 for task in request.tasks]  # The last is never run.
        return CachePlan(spec, origins, final_lengths, request.chunk_size, grain)

    def _generate(
        self, request: Request, plan: CachePlan, runner: ModelRunner, stamp: Callable[[], object], default_seed: int
    ) -> Iterator[dict[int, int]]:
        """Leaves the runner for the next request, which queues behind whatever this one has left on its stream."""
        replies: list[list[int]] = [[] for _ in request.tasks]
        try:
            with runner.working():
                logits = self._last_logits(request, plan, runner.caches)
            stamp()  # It takes a millisecond or two, which the prefill hides.
            for new in decode(self, self._forward, runner, plan, request.tasks, logits, default_seed):
                for sequence, token_id in new.items():
                    replies[sequence].append(token_id)
                yield new
        finally:
            tokens = (task.prompt + reply[:-1] for task, reply in zip(request.tasks, replies, strict=True))
            pasts = list(map(Past, tokens, count(), plan.origins))
            runner.leftover = Leftover(stamp(), plan, pasts) if all(replies) else None
            self._spare.put(runner)

    def _stamp(self, *settings: object) -> object:
        """Differs once the model may compute other keys, as far as torch can tell. Hooks may do anything."""
        if (layout := describe_weights(self)) is None:
            return object()
        tensors = [*self.parameters(), *self.buffers()]
        versions = [None if each.is_inference() else each._version for each in tensors]
        # An address may be given to another tensor, but a dead reference equals no live one.
        owners = [*map(weakref.ref, self.modules()), *(weakref.ref(each.untyped_storage()) for each in tensors)]
        return settings, layout, versions, owners

    def _missing_bytes(self, plan: CachePlan, other_bytes: int) -> int:
        """How much the rank that has the least lacks for a request's activations and `other_bytes`."""
        device = plan.shape.spec.device
        first_chunk = plan.chunks[0] if plan.chunks else ()
        num_tokens = max(plan.shape.table[0], sum(stop - start for _, start, stop in first_chunk))
        needed = other_bytes + self._working_bytes(num_tokens)

        available = available_bytes(device)
        if available is not None and available < needed:
            self._spare.take()
            available = available_bytes(device)
        return -self._parallel.least(0 if available is None else min(0, available - needed), device)

    def _expect_room(self, plan: CachePlan, other_bytes: int) -> None:
        device = plan.shape.spec.device
        expect_dtype_runs(device.type, plan.shape.spec.model_dtype)
        if missing_bytes := self._missing_bytes(plan, other_bytes):
            raise torch.OutOfMemoryError(
                f"the request has {plan.shape.size_bytes / 1e9:.2f} GB of keys and values, and needs about "
                f"{missing_bytes / 1e9:.2f} GB more than is available on {device}. "
                "Use fewer or shorter prompts, or fewer new tokens"
            )

    def _last_logits(self, request: Request, plan: CachePlan, caches: Caches) -> Tensor:
        """Prefills, and gives the logits that follow each prompt."""
        prompts, last_rows = [task.prompt for task in request.tasks], []
        for chunk in plan.chunks:
            ends = accumulate(span.stop - span.start for span in chunk)
            rows = [end - 1 for span, end in zip(chunk, ends, strict=True) if span.stop == len(prompts[span.sequence])]
            states = self._prefill(prompts, chunk, plan, caches, request.batch_invariant)
            if rows:
                index = upload(np.array(rows), plan.shape.spec.device)
                last_rows.append([part[index] for part in states])
        x, residual = map(torch.cat, zip(*last_rows, strict=True))
        return self._unembed(x, residual, request.batch_invariant)

    def _prefill(
        self, prompts: list[list[int]], chunk: Sequence[Span], plan: CachePlan, caches: Caches, batch_invariant: bool
    ) -> tuple[Tensor, Tensor]:
        token_ids = chain.from_iterable(prompts[sequence][start:stop] for sequence, start, stop in chunk)
        tokens = upload(np.fromiter(token_ids, np.int64), plan.shape.spec.device)
        return self._run_layers(tokens, plan.prefill(chunk), caches, batch_invariant)

    def _forward(self, tokens: Tensor, batches: Batches, caches: Caches, batch_invariant: bool) -> Tensor:
        return self._unembed(*self._run_layers(tokens, batches, caches, batch_invariant), batch_invariant)
