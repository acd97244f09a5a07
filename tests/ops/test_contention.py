"""Chains of every op, replayed by several processes at once, keep the bits of a run that waits after each op.

Sharing a GPU stalls warps in ways that one process, and the sanitizer, never see.
"""

import ctypes
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import pyops
from pyops import ops

from .expert_cases import Experts
from .support import Random, grid, int32
from .test_streams_and_graphs import capture

pytestmark = pytest.mark.cuda

NUM_PROCESSES = 8
# With how many replays of each. The first has narrow tiles, several blocks to an SM, and a ring that turns quickly.
CASES = [
    (Experts(tokens=16, experts=128, hidden=256, width=2048), 600),
    (Experts(tokens=302, experts=128, hidden=256, width=2048), 200),
    (Experts(tokens=1, experts=32, hidden=2880, width=256), 100),
    (Experts(tokens=40, experts=32, hidden=2880, width=256), 100),
    (Experts(tokens=1700, experts=32, hidden=2880, width=256), 30),
]


def make_chain(case, seed, device="cuda"):
    """Two layers that share a cache, so whatever a kernel reads too early or too late is the other layer's."""
    random, tokens = Random(device, seed), case.tokens
    weights = list(case.tensors(device).values())
    inputs = random.normal((2, tokens, case.hidden), case.dtype)
    gain, router = (
        random.normal((case.hidden,), case.dtype),
        random.normal((case.experts, case.hidden), case.dtype, 0.03),
    )
    cos_sin, sinks = random.normal((tokens, 64), torch.float32), random.normal((case.hidden // 64,), torch.float32)
    qkv = random.normal((case.hidden + 128, case.hidden), case.dtype, case.hidden**-0.5)
    old_pages = 80  # enough keys that a decode is split
    pages = old_pages + tokens // 16 + 1
    caches = random.normal((2, pages, 16, 1, 64), case.dtype)
    positions = torch.arange(tokens, device=device)
    slots, table = positions + 16 * old_pages, torch.arange(pages, device=device).int()[None]
    lengths, offsets = int32([16 * old_pages + tokens], device), int32([0, tokens], device)
    uniforms = torch.rand(tokens, device=device, generator=random.generator)

    def chain(pause=lambda: None):
        def step(op, *arguments, **options):
            pause()
            return op(*arguments, **options)

        x, residual = inputs.clone()
        for _ in range(2):
            q = step(pyops.add_rms_norm, x, residual, gain, 1e-5).view(tokens, -1, 64)
            k, v = step(pyops.rms_norm, x, gain, 1e-5).view(tokens, -1, 64)[:, :2].split(1, dim=1)
            step(pyops.rope_append_kv, q, k, v, positions, cos_sin, *caches, slots)
            q = step(pyops.paged_sink_attention, q, *caches, table, lengths, sinks, q_offsets=offsets, window=128)
            step(pyops.append_kv, v, k, *caches, slots)
            whole = step(
                pyops.paged_sink_attention, q, *caches, table, lengths, sinks, q_offsets=offsets, return_lse=True
            )
            q, _ = step(pyops.merge_attention, *whole, q, whole[1])
            dense = q[None], k[None], v[None], sinks
            results = step(pyops.sink_attention, *dense, return_lse=True)
            x = results[0].view_as(x)
            if tokens <= 40:
                rope = positions, cos_sin, *caches, slots
                q = step(ops.add_norm_qkv, x, residual, gain, 1e-5, qkv, None, *rope, batch_invariant=True)
                q = step(pyops.paged_sink_attention, q, *caches, table, lengths, sinks, q_offsets=offsets)
                x = step(ops.linear, q.flatten(1), qkv[128:], batch_invariant=True)
            else:
                grads = step(torch.ops.pyops.sink_attention_backward, *results, *results, *dense, *[None] * 4, True)
                x = x + (grads[0] + grads[1] + grads[2]).tanh().view_as(x)
            x, routing = step(pyops.add_norm_route, x, residual, gain, 1e-5, router, None, 4, sort=True)
            if tokens > 40:
                grads = step(torch.ops.pyops.mxfp4_experts_backward, x, x, *routing, *weights, 1.702, 7.0, False)
                x = x + grads[0].tanh()
            x = step(pyops.mxfp4_experts, x, routing, *weights)
            scored = {"scoring": "sigmoid", "num_groups": 2, "sort": True}
            x, routing = step(pyops.add_norm_route, x, residual, gain, 1e-5, router, None, 4, **scored)
            x = step(pyops.mxfp4_experts, x, routing, *weights)
            routing = step(pyops.route, x, router, None, 4)
            x = step(pyops.mxfp4_experts, x, step(pyops.sort_routing, *routing[:2], case.experts), *weights)
            x = step(pyops.mxfp4_experts, x, step(pyops.topk_route, x[:, : case.experts], 4, sort=True), *weights)
        drawn = step(pyops.sample, x, uniforms, top_k=100, top_p=0.9)
        pause()
        return torch.stack([x, residual, x.gather(1, drawn[:, None]).expand_as(x)])

    return chain


def _replay(process, barrier, counts):
    for index, (case, replays) in enumerate(CASES):
        chains = [make_chain(case, 2 * process + i) for i in range(2)]
        wants = [chain(torch.cuda.synchronize) for chain in chains]
        assert all(want.isfinite().all() for want in wants)
        differed, streams = torch.zeros(2, dtype=torch.int64, device="cuda"), [torch.cuda.Stream() for _ in chains]

        def compare(chain, want, count):
            count += (chain().view(torch.int16) != want.view(torch.int16)).any()

        graphs = [capture(lambda each=each: compare(*each))[0] for each in zip(chains, wants, differed, strict=True)]
        barrier.wait(timeout=300)
        for _ in range(replays):
            for graph, stream in zip(graphs, streams, strict=True):
                with torch.cuda.stream(stream):
                    graph.replay()
        torch.cuda.synchronize()
        counts[process, index] = differed.sum().item()


def test_chains_under_contention():
    barrier = multiprocessing.get_context("spawn").Barrier(NUM_PROCESSES)
    counts = torch.full((NUM_PROCESSES, len(CASES)), -1).share_memory_()
    torch.multiprocessing.spawn(_replay, (barrier, counts), NUM_PROCESSES)
    assert not counts.any(), f"replays that differed, by process and case:\n{counts}"


def count_dependent_launches():
    """Among the edges of a chain's graph, as the driver lists them."""
    chain, graph = make_chain(CASES[2][0], 0), torch.cuda.CUDAGraph(keep_graph=True)
    want = chain(torch.cuda.synchronize)
    with torch.cuda.graph(graph):
        got = chain()
    graph.replay()
    assert torch.equal(got, want)
    count, handle = ctypes.c_size_t(1000), ctypes.c_void_p(graph.raw_cuda_graph())
    sources, targets, edges = (ctypes.create_string_buffer(8 * count.value) for _ in range(3))
    assert ctypes.CDLL("libcuda.so.1").cuGraphGetEdges_v2(handle, sources, targets, edges, ctypes.byref(count)) == 0
    return sum(edges.raw[2 : 8 * count.value : 8])  # the type: 1 is programmatic


@grid("disabled", [False, True])
def test_dependent_launch_can_be_disabled(disabled):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("dependent launch needs sm_90")
    script = f"import {__name__} as tests; print(tests.count_dependent_launches())"
    options = {"env": os.environ | {"PYOPS_DISABLE_PDL": str(int(disabled))}, "cwd": Path(__file__).parents[2]}
    assert (int(subprocess.check_output([sys.executable, "-c", script], **options)) == 0) == disabled
