"""Faults that other attention libraries have shipped, each with a value that can be worked out by hand.

With q = 0, v = 1, n visible keys and a sink s: out = n / (n + e^s) and lse = ln(n + e^s).
"""

import math

import pytest
import torch

import pyops

from .support import FLOAT_DTYPES, Random, assert_same_bits, assert_within, grid, int32

HEADS, DIM, PAGE = 8, 64, 16


@pytest.fixture(params=["dense", "paged"])
def attend(request, device):
    """Attention for one sequence, through either op: q [q_len, 8, 64] on the first `kv_len` of k, v [slots, 1, 64]."""

    def run(q, k, v, kv_len, sinks=None, window=None):
        options = {"window": window, "return_lse": True}
        lengths = int32([kv_len], device)
        if request.param == "dense":
            out, lse = pyops.sink_attention(q[None], k[None], v[None], sinks, kv_ends=lengths, **options)
            return out[0], lse[0]
        k, v = k.view(-1, PAGE, 1, DIM), v.view(-1, PAGE, 1, DIM)
        table, q_offsets = int32([list(range(len(k)))], device), int32([0, len(q)], device)
        return pyops.paged_sink_attention(q, k, v, table, lengths, sinks, q_offsets=q_offsets, **options)

    return run


def uniform(q_len, kv_len, device):
    """(q, k, v) with q = 0 and v = 1."""
    k = Random(device).normal(((kv_len // PAGE + 1) * PAGE, 1, DIM), torch.bfloat16)
    return k.new_zeros(q_len, HEADS, DIM), k, torch.ones_like(k)


def sinks_of(value, device, dtype=torch.float32):
    return torch.full((HEADS,), value, dtype=dtype, device=device)


@grid("q_len", [1, 40])
@grid("window, visible", [(None, 4096), (4096, 4096), (2048, 2048), (128, 128)])
def test_sink_counts_once_however_keys_are_split(attend, device, window, visible, q_len):
    out, lse = attend(*uniform(q_len, 4096, device), 4096, sinks_of(math.log(visible), device), window)
    assert_within(out[-1], (0.5, 2**-8))
    assert_within(lse[-1], (math.log(2 * visible), 1e-5))


@grid("q_len", [1, 40])
def test_sink_counts_in_prefill_and_decode(attend, device, q_len):
    out, _ = attend(*uniform(q_len, q_len, device), q_len, sinks_of(0, device))
    assert_within(out[0], (0.5, 0))


@grid("q_len", [1, 40])
@grid("dtype", FLOAT_DTYPES)
def test_every_sink_dtype(attend, device, dtype, q_len):
    out, lse = attend(*uniform(q_len, q_len, device), q_len, sinks_of(0.5, device, dtype))
    assert_within(out[0], (0.3775, 2**-9))
    assert_within(lse[0], (math.log(1 + math.exp(0.5)), 1e-5))


@grid("q_len", [1, 40])
@grid("kv_len, sink", [(50, 100.0), (4096, 100.0), (0, 0.5)])
def test_sink_is_inside_the_running_maximum(attend, device, kv_len, sink, q_len):
    out, lse = attend(*uniform(q_len, kv_len, device), kv_len, sinks_of(sink, device))
    assert_within(out, (0, 1e-30 if kv_len else 0))
    assert_within(lse, (sink, 5e-7 * (1 + sink)))


@grid("prefill", [False, True])
@grid("row, want", [(127, 1), (128, 0)])
def test_window_includes_the_query_and_no_more(attend, device, row, want, prefill):
    q, k, v = uniform(row + 1 if prefill else 1, row + 1, device)
    v.zero_()[0] = 128
    out, _ = attend(q, k, v, row + 1, window=128)
    assert_within(out[-1], (want, 0))


@grid("q_len", [1, 40])
@grid("junk", [math.nan, math.inf])
def test_unused_slots_do_not_change_a_bit(attend, device, junk, q_len):
    random = Random(device)
    q = random.normal((q_len, HEADS, DIM), torch.bfloat16)
    k, v = random.normal((2, 256, 1, DIM), torch.bfloat16)
    clean = attend(q, k, v, 200, window=128)
    for cache in k, v:
        cache[: 73 - q_len] = cache[200:] = junk
    assert_same_bits(attend(q, k, v, 200, window=128), clean)


@pytest.mark.cuda
def test_graph_padding_gives_zeros():
    random = Random("cuda")
    q = random.normal((3, HEADS, DIM), torch.bfloat16)
    k, v = random.normal((2, 3, PAGE, 1, DIM), torch.bfloat16)
    table, kv_lens = int32([[0], [1], [2]], "cuda"), int32([5, 5, 5], "cuda")
    want = pyops.paged_sink_attention(q, k, v, table, kv_lens)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = pyops.paged_sink_attention(q, k, v, table, kv_lens)

    kv_lens[1:] = 0
    q[1:] = k[1:] = v[1:] = out[:] = math.nan
    graph.replay()
    assert_same_bits(out[0], want[0])
    assert_within(out[1:], (0, 0))
