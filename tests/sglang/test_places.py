"""The launch that fills a step's page tables and slots does what indexing does, past one block of either."""

from types import SimpleNamespace

import pytest
import torch

from pyops.integrations.sglang._places import Places

from .support import HAS_GPU

REQUESTS, LENGTHS, UNTOUCHED = [3, 0, 2], [2500, 1, 1024], -7


@pytest.mark.parametrize("num_tokens, num_slots", [(2, 3), (3, 3), (3100, 3100)], ids=["padded", "decode", "prefill"])
@pytest.mark.parametrize("page_size, num_pools", [(1, 1), (1, 2), (16, 2)])
def test_fill(page_size, num_pools, num_tokens, num_slots):
    with torch.device("cuda" if HAS_GPU else "cpu"):
        req_to_token, full_to_window = torch.randperm(12_000).int().view(4, -1), torch.randperm(12_000)
        new_slots, lengths = torch.randperm(12_000)[1 : 1 + num_tokens], torch.tensor(LENGTHS)
        batch = SimpleNamespace(req_pool_indices=torch.tensor(REQUESTS), out_cache_loc=new_slots, seq_lens=lengths)
        shapes = (num_pools, 5, 3000), (num_pools, 3200), (5,)
        tables, slots, kv_lens = (torch.full(shape, UNTOUCHED, dtype=torch.int32) for shape in shapes)
    batch.seq_lens_cpu = lengths.cpu()
    places = Places(tables[:, :3], slots[:, :num_slots], kv_lens[:3])
    places.fill(batch, req_to_token, full_to_window if num_pools == 2 else None, page_size)

    def padded(values, length):
        return values + [UNTOUCHED] * (length - len(values))

    assert kv_lens.tolist() == padded(LENGTHS, 5)
    for pool, translate in enumerate([torch.clone, full_to_window.__getitem__][:num_pools]):
        assert slots[pool].tolist() == padded(translate(new_slots).tolist() + [-1] * (num_slots - num_tokens), 3200)
        starts = [req_to_token[request, :length:page_size] for request, length in zip(REQUESTS, LENGTHS, strict=True)]
        rows = [(translate(row) // page_size).tolist() for row in starts]
        assert tables[pool].tolist() == [padded(row, 3000) for row in [*rows, [], []]]
