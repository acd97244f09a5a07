"""Where the keys and values of one request go. This is all worked out on the host."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyops._runtime.batch import PagedBatch
from pyops._runtime.device import empty, upload
from pyops._runtime.pages import PAGE_SIZE, Span, pages_for, plan_pages

Integers = NDArray[np.int32]
# Layers with the same window have the same page tables, and so the same batch.
Batches = dict[int | None, PagedBatch]
Caches = list[tuple[Tensor, ...]]  # each layer's K and V


class CacheSpec(NamedTuple):
    """What a model's layers store on this rank."""

    windows: tuple[int | None, ...]  # one for each layer
    num_kv_heads: int
    head_dim: int
    dtype: torch.dtype  # the cache's
    device: torch.device
    model_dtype: torch.dtype  # of the activations and the logits


class CacheShape(NamedTuple):
    """Requests that agree on this can use the same memory."""

    spec: CacheSpec
    num_pages: dict[int | None, int]  # by window
    table: tuple[int, int]

    @property
    def size_bytes(self) -> int:
        return sum(shape.numel() for shape in self._layers()) * self.spec.dtype.itemsize

    def allocate(self) -> Caches:
        return [empty(shape, self.spec.dtype, self.spec.device).unbind() for shape in self._layers()]

    def _layers(self) -> list[torch.Size]:
        page = PAGE_SIZE, self.spec.num_kv_heads, self.spec.head_dim
        return [torch.Size([2, self.num_pages[window], *page]) for window in self.spec.windows]


class CachePlan:
    """The page tables for prefilling `chunks` and decoding to `final_lengths`. Sizes are multiples of `grain` pages."""

    def __init__(self, spec: CacheSpec, chunks: list[list[Span]], final_lengths: Sequence[int], grain: int = 1) -> None:
        self.chunks = chunks
        self.tables: dict[int | None, Integers] = {}
        table_shape = len(final_lengths), _round_up(pages_for(max(final_lengths)), grain)
        num_pages = {}
        for window in dict.fromkeys(spec.windows):
            rows, count = plan_pages(chunks, final_lengths, window)
            num_pages[window] = _round_up(count, grain)
            table = self.tables[window] = np.zeros(table_shape, np.int32)
            for sequence, row in enumerate(rows):
                table[sequence, : len(row)] = row
        self.shape = CacheShape(spec, num_pages, table_shape)

    def slots(self, window: int | None, sequences: Integers, positions: Integers) -> Integers:
        pages: Integers = self.tables[window][sequences, positions // PAGE_SIZE]
        return pages * PAGE_SIZE + positions % PAGE_SIZE

    def prefill(self, chunk: Sequence[Span]) -> Batches:
        device = self.shape.spec.device
        sequences, starts, stops = np.array(chunk, np.int32).T.copy()
        lengths = stops - starts
        owners = sequences.repeat(lengths)
        positions = np.concatenate([np.arange(start, stop, dtype=np.int32) for _, start, stop in chunk])
        width = pages_for(int(stops.max()))  # Attention chooses its kernels by the most keys that a table can hold.
        shared = {
            "positions": upload(positions, device),
            "kv_lens": upload(stops, device),
            "q_offsets": upload(np.append(0, lengths.cumsum()).astype(np.int32), device),
        }
        return {
            window: PagedBatch(
                slots=upload(self.slots(window, owners, positions), device),
                page_table=upload(table[sequences, :width], device),
                max_q_len=int(lengths.max()),
                **shared,
            )
            for window, table in self.tables.items()
        }


def _round_up(count: int, grain: int) -> int:
    return -(-count // grain) * grain
