"""Replaying a model's steps from CUDA graphs."""

import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from pyops._utils import memory

_NUM_STREAMS = 32  # torch has this many of each priority, and hands them out in turn
_MAX_UNUSED_BYTES = 1 << 30

_LOCK = threading.Lock()  # torch allows one capture at a time
_LIVE: "weakref.WeakSet[Graphs]" = weakref.WeakSet()


class Graphs:
    """A graph for each size of one step. They share a memory pool, so they must be replayed on one stream.

    The step leaves its results in tensors made before it, since whatever it allocates is scratch for all the graphs.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._warm_sizes: set[int] = set()
        self._weights: list[object] | None = None
        self._capture_stream: torch.cuda.Stream | None = None

    def run(self, size: int, step: Callable[[], None], model: nn.Module) -> None:
        """Has the effect of `step`. A size's first step is eager, so that whatever is lazy precedes the capture."""
        if (weights := describe_weights(model)) != self._weights:
            self._weights = weights
            self._graphs.clear()
            self._warm_sizes.clear()
        if weights is not None and size in self._warm_sizes and size not in self._graphs:
            self._capture(size, step)
        if size in self._graphs:
            self._graphs[size].replay()
        else:
            step()
            self._warm_sizes.add(size)

    def _capture(self, size: int, step: Callable[[], None]) -> None:
        """Without `torch.cuda.graph`, which would wait for the GPU and empty the allocator's cache every time."""
        with _LOCK, _without_collection():
            if (stream := self._claim_stream()) is None:
                return
            # A capture can neither use nor free what the allocator has cached, which includes dead graphs' pools.
            free_bytes, _ = torch.cuda.mem_get_info(self._device)
            if memory.unused_gpu_memory_bytes(self._device) > min(free_bytes, _MAX_UNUSED_BYTES):
                torch.cuda.empty_cache()

            graph = torch.cuda.CUDAGraph()
            pool = next((other.pool() for other in self._graphs.values()), None)
            # Beginning a capture writes tensors that all graphs share, and in torch 2.10 may create them. As inference
            # tensors they would fail any capture that the caller makes outside that mode.
            current = torch.cuda.current_stream(self._device)
            stream.wait_stream(current)
            with torch.cuda.stream(stream), torch.inference_mode(False):
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                try:
                    with torch.inference_mode():
                        step()
                finally:
                    graph.capture_end()
            current.wait_stream(stream)
            self._graphs[size] = graph

    def _claim_stream(self) -> torch.cuda.Stream | None:
        """One that no other live graphs were captured on, if any is left.

        Graphs captured on one stream share cuBLAS's workspace for it, which torch frees when any of them is destroyed.
        """
        if self._capture_stream is None:
            taken = [other._capture_stream for other in _LIVE]
            self._capture_stream = next((each for each in _streams(self._device) if each not in taken), None)
            _LIVE.add(self)
        return self._capture_stream


@functools.cache
def _streams(device: torch.device) -> list[torch.cuda.Stream]:
    """In the order that a caller is least likely to use them: of high priority, and far from its last and its next."""
    streams = [torch.cuda.Stream(device, priority=-1) for _ in range(_NUM_STREAMS)]
    return streams[_NUM_STREAMS // 2 :] + streams[: _NUM_STREAMS // 2]


@contextmanager
def _without_collection() -> Iterator[None]:
    """Destroying a graph, as the garbage collector might, would invalidate a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def describe_weights(model: nn.Module) -> list[object] | None:
    """What a graph assumes of the model's tensors; None if it has hooks, which a replay would skip.

    This runs at every step, and `parameters()` and `buffers()` would take several times as long. RoPE's table is
    neither: layers share it as the plain attribute `_cos_sin`.
    """
    facts: list[object] = []
    modules = [model]
    for module in modules:
        if module._forward_hooks or module._forward_pre_hooks:
            return None
        modules += filter(None, module._modules.values())
        for tensor in *module._parameters.values(), *module._buffers.values(), vars(module).get("_cos_sin"):
            if tensor is not None:
                facts += tensor.data_ptr(), tensor.dtype, tensor.stride()
    return facts
