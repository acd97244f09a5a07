"""What a layer is told about the tokens of one step."""

from typing import NamedTuple

from torch import Tensor


class PagedBatch(NamedTuple):
    """Any mix of prefills and decodes. The fields are the arguments of `rope_append_kv` and `paged_sink_attention`."""

    positions: Tensor
    """int32 or int64 `[tokens]`: each token's place in its sequence."""
    slots: Tensor
    """int32 or int64 `[tokens]`: where its key and value go, as `page * page_size + offset`; -1 for padding."""
    page_table: Tensor
    """int32 `[batch, max_pages]`."""
    kv_lens: Tensor
    """int32 `[batch]`, the new tokens included."""
    q_offsets: Tensor | None = None
    """int32 `[batch + 1]`: sequence `b` has the tokens `q_offsets[b]:q_offsets[b + 1]`. None means one each."""
    max_q_len: int | None = None
    """A bound on any sequence's new tokens."""
