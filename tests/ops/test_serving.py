"""What an engine relies on over a long run: graphs replayed without end, a whole context, and bounded scratch."""

import gc
import itertools

import pytest
import torch

import pyops

from .attention_cases import Paged
from .rope_cases import Rope
from .support import FP8, Random, grid, int32
from .test_streams_and_graphs import capture, start_together

CONTEXT = 131072


class Layer:
    """Norm, rope_append_kv and attention on a cycle of steps. It keeps its place on the device, so a graph can too.

    Each set of lengths comes twice a cycle with other inputs, so a slot never already holds what a step writes.
    """

    BATCH, HEADS, DIM, PAGE, CAPACITY, STEPS = 6, [24, 3, 3], 64, 16, 4096, 50

    def __init__(self, device, max_q_len, cache_dtype, seed):
        random, self.max_q_len = Random(device, seed), max_q_len
        self.tokens, pages = self.BATCH - 1 + max_q_len, self.BATCH * self.CAPACITY // self.PAGE
        self.inputs = random.normal((self.STEPS, self.tokens, sum(self.HEADS) * self.DIM), torch.bfloat16)
        self.weight, self.sinks = (random.normal((n,), torch.bfloat16) for n in (self.inputs.shape[2], self.HEADS[0]))
        self.cos_sin = random.normal((self.CAPACITY, self.DIM), torch.float32, 0.7)
        self.caches = [random.normal((pages, self.PAGE, self.HEADS[1], self.DIM), cache_dtype) for _ in "kv"]
        generator = torch.Generator().manual_seed(seed)
        table = torch.randperm(pages, generator=generator).view(self.BATCH, -1)
        self.indices = int32([self._draw_indices(table, generator) for _ in range(self.STEPS // 2)] * 2, device)
        self.table = table.int().to(device)
        self.count = torch.zeros(1, dtype=torch.int64, device=device)

    def _draw_indices(self, table, generator):
        """One step's positions, slots, q_offsets and kv_lens, end to end."""

        def draw(values):
            return values[int(torch.randint(len(values), (), generator=generator))]

        q_lens = [draw([0, 1, 1, 1]) for _ in range(self.BATCH)]
        q_lens[draw(range(self.BATCH))] = draw(range(1, self.max_q_len + 1))
        kv_lens = [n and draw(range(n, draw([100, 700, self.CAPACITY]) + 1)) for n in q_lens]
        places = [(b, position) for b, end in enumerate(kv_lens) for position in range(end - q_lens[b], end)]
        padding = [-1] * (self.tokens - len(places))
        slots = [int(table[b, position // self.PAGE]) * self.PAGE + position % self.PAGE for b, position in places]
        return [*(p for _, p in places), *padding, *slots, *padding, 0, *itertools.accumulate(q_lens), *kv_lens]

    def step(self):
        """Returns (the step's number in the cycle, the bits of a full and a window attention)."""
        number = self.count % self.STEPS
        self.count += 1
        x, indices = self.inputs.index_select(0, number)[0], self.indices.index_select(0, number)[0]
        positions, slots, q_offsets, kv_lens = indices.split([self.tokens, self.tokens, self.BATCH + 1, self.BATCH])
        q, k, v = pyops.rms_norm(x, self.weight, 1e-5).view(self.tokens, -1, self.DIM).split(self.HEADS, dim=1)
        pyops.rope_append_kv(q, k, v, positions, self.cos_sin, *self.caches, slots)
        arguments = q, *self.caches, self.table, kv_lens, self.sinks
        options = {"q_offsets": q_offsets, "max_q_len": self.max_q_len}
        outs = [pyops.paged_sink_attention(*arguments, window=window, **options) for window in (None, 128)]
        return number, torch.stack(outs).view(torch.int16)

    def record(self):
        """Runs eagerly. From the second cycle on, the cache goes through the same states."""
        self.wants = torch.stack([self.step()[1] for _ in range(2 * self.STEPS)][self.STEPS :])
        self.mismatches = torch.zeros_like(self.count).repeat(self.STEPS)
        assert self.wants.view(torch.bfloat16).isfinite().all()

    def step_and_compare(self):
        number, got = self.step()
        self.mismatches.index_add_(0, number, (got != self.wants.index_select(0, number)).sum()[None])


@pytest.mark.cuda
@grid("max_q_len, cache_dtype", [(1, FP8), (40, torch.bfloat16)])
def test_ten_thousand_replays_beside_another_graph(max_q_len, cache_dtype):
    layers = [Layer("cuda", max_q_len, cache_dtype, seed) for seed in (0, 1)]
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    for layer in layers:
        layer.record()
        layer.step_and_compare()  # loads torch's kernels before the capture
    before = int(layers[0].count)
    graphs = [capture(layer.step_and_compare, streams[0])[0] for layer in layers]
    start_together(streams)
    for _ in range(10_000):
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    for layer in layers:
        assert int(layer.count) == before + 10_000
        assert layer.mismatches.tolist() == [0] * Layer.STEPS


@grid("fp8", [None, "float"])
def test_last_queries_of_a_whole_context(device, fp8):
    for q_lens in None, [5]:
        Paged(q_lens, [CONTEXT], kv_heads=1, group=8, fp8=fp8).check(device)


@pytest.mark.cuda
@grid("window, fp8", [(None, None), (128, None), (None, "float")])
def test_prefill_of_a_whole_context(window, fp8):
    case = Paged([CONTEXT], [CONTEXT], kv_heads=1, group=4, window=window, fp8=fp8)
    arguments = case.build("cuda")
    out, lse = case.op(**arguments, return_lse=True)
    assert out.isfinite().all()
    for end in 50, 65536 + 25, CONTEXT:
        rows = slice(end - 50, end)
        chunk = {"q": arguments["q"][rows], "kv_lens": int32([end], "cuda"), "q_offsets": int32([0, 50], "cuda")}
        case.verify(arguments | chunk, out[rows], lse[rows])


def test_last_position_of_a_whole_context(device):
    case = Rope(2, num_positions=CONTEXT)
    case.check(device, case.build(device) | {"positions": int32([65536, CONTEXT - 1], device)})


def _scratch_bytes(case):
    arguments = case.build("cuda")
    out = torch.empty_like(arguments["q"])
    torch.cuda.reset_peak_memory_stats()
    case.op(**arguments, out=out)
    statistics = torch.cuda.memory_stats()
    return statistics["requested_bytes.all.peak"] - statistics["requested_bytes.all.current"]


@pytest.mark.cuda
@grid("q_len", [1, 4])
def test_decode_scratch_does_not_grow_with_the_cache(q_len):
    small = Paged([q_len] * 2, [4096] * 2, kv_heads=1, group=8)
    large = Paged([q_len] * 2, [CONTEXT] * 2, kv_heads=1, group=8, min_pages=50_000, min_table_width=2**16)
    gc.collect()  # or tensors freed during a call would count as its scratch
    assert _scratch_bytes(large) <= _scratch_bytes(small) < 2**24
