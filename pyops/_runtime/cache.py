"""Where the keys and values of one request go. This is all worked out on the host."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyops._runtime.batch import PagedBatch
from pyops._runtime.device import empty, upload
from pyops._runtime.pages import PAGE_SIZE, Span, cut_prompts, pages_for, plan_pages
from pyops._runtime.prefix import Origin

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
    """The memory that a request needs."""

    spec: CacheSpec
    num_pages: dict[int | None, int]  # by window
    table: tuple[int, int]

    @property
    def size_bytes(self) -> int:
        return sum(shape.numel() for shape in self._layers()) * self.spec.dtype.itemsize

    @property
    def copy_bytes(self) -> int:
        """The most that `CachePlan.resume` holds on its way: one layer's keys."""
        return max(shape[1:].numel() for shape in self._layers()) * self.spec.dtype.itemsize

    def holds(self, other: "CacheShape") -> bool:
        """Attention chooses its kernels by the tables' shape, so a larger table would not do."""
        is_alike = (self.spec, self.table) == (other.spec, other.table)
        return is_alike and all(count >= other.num_pages[window] for window, count in self.num_pages.items())

    def allocate(self) -> Caches:
        return [empty(shape, self.spec.dtype, self.spec.device).unbind() for shape in self._layers()]

    def _layers(self) -> list[torch.Size]:
        page = PAGE_SIZE, self.spec.num_kv_heads, self.spec.head_dim
        return [torch.Size([2, self.num_pages[window], *page]) for window in self.spec.windows]


class CachePlan:
    """The page tables for prefilling from `origins` and decoding to `final_lengths`, in multiples of `grain` pages."""

    def __init__(
        self, spec: CacheSpec, origins: Sequence[Origin], final_lengths: Sequence[int], chunk_size: int, grain: int = 1
    ) -> None:
        self.origins = origins
        self.is_resumed = any(each.start for each in origins)
        self.chunks = cut_prompts([range(each.start, each.prompt_length) for each in origins], chunk_size)
        self.tables: dict[int | None, Integers] = {}
        table_shape = len(final_lengths), _round_up(pages_for(max(final_lengths)), grain)
        num_pages = {}
        for window in dict.fromkeys(spec.windows):
            rows, count = plan_pages(self.chunks, final_lengths, window, [each.pinned(window) for each in origins])
            num_pages[window] = _round_up(count, grain)
            table = self.tables[window] = np.zeros(table_shape, np.int32)
            for sequence, row in enumerate(rows):
                table[sequence, : len(row)] = row
        self.shape = CacheShape(spec, num_pages, table_shape)

    def slots(self, window: int | None, sequences: Integers, positions: Integers) -> Integers:
        pages: Integers = self.tables[window][sequences, positions // PAGE_SIZE]
        return pages * PAGE_SIZE + positions % PAGE_SIZE

    def resume(self, caches: Caches, last: "CachePlan", last_caches: Caches) -> None:
        """Copies the keys and values before each sequence's start. The two requests may have the same caches."""
        spec, moves = self.shape.spec, {}
        for window, table in self.tables.items():
            places = [
                (origin.source, sequence, entry)
                for sequence, origin in enumerate(self.origins)
                for entry in origin.pinned(window).intersection(range(pages_for(origin.start)))
            ]
            sources, sequences, entries = np.array(places, np.int64).reshape(-1, 3).T
            pages = np.stack([last.tables[window][sources, entries], table[sequences, entries]]).astype(np.int64)
            if caches is last_caches:
                pages = pages.compress(pages[0] != pages[1], axis=1)
            if pages.size:
                moves[window] = upload(pages, spec.device).unbind()
        for window, layer, last_layer in zip(spec.windows, caches, last_caches, strict=True):
            if window not in moves:
                continue
            old_pages, new_pages = moves[window]
            for new, old in zip(layer, last_layer, strict=True):  # as words, since torch cannot index every dtype
                new.view(torch.int32).index_copy_(0, new_pages, old.view(torch.int32).index_select(0, old_pages))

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
