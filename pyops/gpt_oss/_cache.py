"""The keys and values of one request."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pyops.gpt_oss._batch import PagedBatch
from pyops.gpt_oss._layer import GptOssLayer
from pyops.gpt_oss._pages import PAGE_SIZE, Span, plan_pages

# Layers with the same window have the same page tables, and so the same batch.
Batches = dict[int | None, PagedBatch]


class KvCache:
    """Making one only plans it, so that `size_bytes` can be refused before `allocate`."""

    def __init__(
        self, layers: Sequence[GptOssLayer], chunks: Sequence[Sequence[Span]], final_lengths: Sequence[int]
    ) -> None:
        self._like = layers[0].qkv_weight
        self._tables: dict[int | None, Tensor] = {}
        num_pages = {}
        for window in {layer.window for layer in layers}:
            tables, num_pages[window] = plan_pages(chunks, final_lengths, window)
            self._tables[window] = pad_sequence([self._integers(table) for table in tables], batch_first=True)
        self._shapes = [
            torch.Size([2, num_pages[layer.window], PAGE_SIZE, layer.num_kv_heads, layer.config.head_dim])
            for layer in layers
        ]
        self.size_bytes = sum(shape.numel() for shape in self._shapes) * self._like.itemsize
        self.layers: list[tuple[Tensor, ...]] = []

    def allocate(self) -> None:
        self.layers = [self._like.new_empty(shape).unbind() for shape in self._shapes]

    def prefill(self, chunk: Sequence[Span]) -> Batches:
        lengths = [span.stop - span.start for span in chunk]
        positions = self._integers([position for _, start, stop in chunk for position in range(start, stop)])
        sequences = self._integers([span.sequence for span in chunk])
        kv_lens = self._integers([span.stop for span in chunk])
        owners = sequences.repeat_interleave(self._integers(lengths), output_size=len(positions))
        q_offsets = self._integers([0, *accumulate(lengths)])
        return {
            window: PagedBatch(
                positions, _slots(table, owners, positions), table[sequences], kv_lens, q_offsets, max(lengths)
            )
            for window, table in self._tables.items()
        }

    def decode(self, sequences: Tensor, positions: Tensor) -> Batches:
        """For one token of each of these sequences. Both tensors are int32, and nothing waits for their values."""
        return {
            window: PagedBatch(positions, _slots(table, sequences, positions), table[sequences], positions + 1)
            for window, table in self._tables.items()
        }

    def _integers(self, values: Sequence[int]) -> Tensor:
        return self._like.new_tensor(values, dtype=torch.int32)


def _slots(table: Tensor, sequences: Tensor, positions: Tensor) -> Tensor:
    return table[sequences, positions // PAGE_SIZE].long() * PAGE_SIZE + positions % PAGE_SIZE
