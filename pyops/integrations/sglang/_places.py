"""Where a batch's keys and values lie, in the form that the ops take.

One Triton launch looks them up in SGLang's table of tokens. Torch's ops would take a dozen, and at small batches the
scheduler's Python already takes longer than a step's kernels.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@dataclass
class Places:
    """For each pool: first the full one, then that of the window layers if they have their own."""

    page_tables: Tensor  # [pools, batch, pages]
    slots: Tensor  # [pools, tokens]
    kv_lens: Tensor
    q_offsets: Tensor | None = None
    max_q_len: int | None = None

    def fill(self, batch: Any, req_to_token: Tensor, full_to_window: Tensor | None, page_size: int) -> None:
        """Entries past a sequence's end keep whatever they held, which the kernels allow."""
        num_slots, num_pages = self.slots.shape[1], triton.cdiv(longest(batch), page_size)
        _fill[len(self.kv_lens), triton.cdiv(max(num_slots, num_pages), _BLOCK)](
            self.page_tables,
            self.slots,
            self.kv_lens,
            req_to_token,
            full_to_window,
            batch.req_pool_indices,
            batch.seq_lens,
            batch.out_cache_loc,
            len(batch.out_cache_loc),
            num_slots,
            *self.page_tables.stride()[:2],
            self.slots.stride(0),
            req_to_token.stride(0),
            page_size,
            _BLOCK,
        )


def longest(batch: Any) -> int:
    return int(batch.seq_lens_cpu.max())


# Triton would compile again, in the middle of serving, for each new pattern of values that are 1 or multiples of 16.
@triton.jit(
    do_not_specialize=["num_tokens", "num_slots", "table_stride", "row_stride", "slot_stride"],
    do_not_specialize_on_alignment=["requests", "seq_lens", "new_slots"],
)
def _fill(
    page_tables: tl.tensor,
    slots: tl.tensor,
    kv_lens: tl.tensor,
    req_to_token: tl.tensor,
    full_to_window: tl.tensor,
    requests: tl.tensor,
    seq_lens: tl.tensor,
    new_slots: tl.tensor,
    num_tokens: tl.int64,
    num_slots: tl.int64,
    table_stride: tl.int64,
    row_stride: tl.int64,
    slot_stride: tl.int64,
    request_stride: tl.int64,
    page_size: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, index = tl.program_id(0), tl.program_id(1) * block + tl.arange(0, block)
    length = tl.load(seq_lens + row)
    tl.store(kv_lens + row, length)
    is_page, is_slot = index < tl.cdiv(length, page_size), index < tl.where(row == 0, num_slots, 0)
    start = tl.load(req_to_token + tl.load(requests + row) * request_stride + index * page_size, is_page)
    slot = tl.load(new_slots + index, is_slot & (index < num_tokens), -1)  # The rows that pad a batch write nothing.
    for pool in tl.static_range(1 if full_to_window is None else 2):
        if pool == 1:
            start, slot = tl.load(full_to_window + start, is_page), tl.load(full_to_window + slot, slot >= 0, -1)
        tl.store(page_tables + pool * table_stride + row * row_stride + index, start // page_size, is_page)
        tl.store(slots + pool * slot_stride + index, slot, is_slot)
