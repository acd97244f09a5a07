"""Where the keys and values of one request go. This is all worked out on the host."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyops.gpt_oss._batch import PagedBatch
from pyops.gpt_oss._device import empty, upload
from pyops.gpt_oss._layer import GptOssLayer
from pyops.gpt_oss._pages import PAGE_SIZE, Span, pages_for, plan_pages

Integers = NDArray[np.int32]
# Layers with the same window have the same page tables, and so the same batch.
Batches = dict[int | None, PagedBatch]
Caches = list[tuple[Tensor, ...]]  # each layer's K and V


class CacheShape(NamedTuple):
    """Requests that agree on this can use the same memory."""

    layers: tuple[torch.Size, ...]
    windows: tuple[int | None, ...]
    table: tuple[int, int]
    dtype: torch.dtype
    device: torch.device

    @property
    def size_bytes(self) -> int:
        return sum(shape.numel() for shape in self.layers) * self.dtype.itemsize

    def allocate(self) -> Caches:
        return [empty(shape, self.dtype, self.device).unbind() for shape in self.layers]


class CachePlan:
    """The page tables for prefilling `chunks` and decoding to `final_lengths`. Sizes are multiples of `grain` pages."""

    def __init__(
        self,
        layers: Sequence[GptOssLayer],
        chunks: Sequence[Sequence[Span]],
        final_lengths: Sequence[int],
        grain: int = 1,
    ) -> None:
        self.chunks = chunks
        self.tables: dict[int | None, Integers] = {}
        table_shape = len(final_lengths), _round_up(pages_for(max(final_lengths)), grain)
        num_pages = {}
        for window in dict.fromkeys(layer.window for layer in layers):
            rows, count = plan_pages(chunks, final_lengths, window)
            num_pages[window] = _round_up(count, grain)
            table = self.tables[window] = np.zeros(table_shape, np.int32)
            for sequence, row in enumerate(rows):
                table[sequence, : len(row)] = row
        shapes = tuple(
            torch.Size([2, num_pages[layer.window], PAGE_SIZE, layer.num_kv_heads, layer.config.head_dim])
            for layer in layers
        )
        like = layers[0].qkv_weight
        self.shape = CacheShape(shapes, tuple(self.tables), table_shape, like.dtype, like.device)

    def slots(self, window: int | None, sequences: Integers, positions: Integers) -> Integers:
        pages: Integers = self.tables[window][sequences, positions // PAGE_SIZE]
        return pages * PAGE_SIZE + positions % PAGE_SIZE

    def prefill(self, chunk: Sequence[Span]) -> Batches:
        device = self.shape.device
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
