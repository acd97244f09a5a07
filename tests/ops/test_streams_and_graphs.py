"""Ordering on the GPU: streams, CUDA graphs, host synchronisation and programmatic dependent launch."""

import dataclasses
import gc
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import pyops

from .attention_cases import Dense, Paged
from .expert_cases import Experts
from .rope_cases import Rope
from .support import FP8, Random, assert_same_bits, grid
from .workloads import every_workload, workload

pytestmark = pytest.mark.cuda


def stall():
    """Keeps the current stream busy for some milliseconds, so that what follows queues up and runs back to back."""
    torch.cuda._sleep(20_000_000)


def capture(function, stream=None):
    """Returns (graph, result). Quicker than `torch.cuda.graph`, which empties the allocator's cache."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream or torch.cuda.Stream()):
        graph.capture_begin()
        gc.disable()  # destroying an older graph would invalidate the capture
        try:
            result = function()
        finally:
            gc.enable()
            graph.capture_end()
    return graph, result


def start_together(streams):
    stall()
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())


@every_workload
def test_no_host_synchronisation(name):
    call = workload(name, "cuda")
    want = call()
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            got = call()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert_same_bits(got, want)


@every_workload
def test_runs_on_the_current_stream(name):
    call, fresh = workload(name, "cuda"), workload(name, "cuda", seed=1)
    want = fresh()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        stall()
        for key, tensor in call.tensors.items():
            tensor.copy_(fresh.tensors[key])
        got = call()
    torch.cuda.synchronize()
    assert_same_bits(got, want)


@every_workload
def test_two_streams_at_once(name):
    calls, streams = [workload(name, "cuda", seed) for seed in (0, 1)], [torch.cuda.Stream(), torch.cuda.Stream()]
    wants, results = [call() for call in calls], [[], []]
    start_together(streams)
    for _ in range(15):
        for call, stream, runs in zip(calls, streams, results, strict=True):
            with torch.cuda.stream(stream):
                runs.append(call())
    torch.cuda.synchronize()
    assert_same_bits(results, [[want] * 15 for want in wants])


def test_threads_with_their_own_streams():
    calls = [workload("paged_decode", "cuda", seed) for seed in range(4)]
    wants = [call() for call in calls]
    torch.cuda.synchronize()

    def work(call):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [call() for _ in range(10)]

    with ThreadPoolExecutor(len(calls)) as pool:
        results = list(pool.map(work, calls))
    torch.cuda.synchronize()
    assert_same_bits(results, [[want] * 10 for want in wants])


@every_workload
def test_graph_replays_read_new_inputs(name):
    call = workload(name, "cuda")
    graph, got = capture(call)
    for seed in 1, 2, 3:
        fresh = workload(name, "cuda", seed)
        for key, tensor in call.tensors.items():
            tensor.copy_(fresh.tensors[key])
        graph.replay()
        assert_same_bits(got, fresh(), f"replay {seed}")


@grid("name", ["dense_decode", "paged_decode", "paged_mixed", "add_norm_route"])
def test_graphs_from_one_stream_replay_at_once_beside_eager_calls(name):
    calls, streams = [workload(name, "cuda", seed) for seed in range(3)], [torch.cuda.Stream() for _ in range(3)]
    wants = [call() for call in calls]
    captured = [capture(lambda call=call: [call() for _ in range(8)], streams[2]) for call in calls[:2]]
    for replay in range(3):
        for _, runs in captured:
            for out, *_ in runs:
                out.fill_(math.nan)
        start_together(streams)
        for (graph, _), stream in zip(captured, streams[:2], strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        with torch.cuda.stream(streams[2]):
            eager = [calls[2]() for _ in range(8)]
        torch.cuda.synchronize()
        assert_same_bits([*(runs for _, runs in captured), eager], [[want] * 8 for want in wants], f"replay {replay}")


def test_parallel_branches_of_one_graph():
    calls, side = [workload("paged_decode", "cuda", seed) for seed in (0, 1)], torch.cuda.Stream()

    def fork_and_join():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            first = [calls[0]() for _ in range(8)]
        second = [calls[1]() for _ in range(8)]
        torch.cuda.current_stream().wait_stream(side)
        return first, second

    graph, got = capture(fork_and_join)
    graph.replay()
    graph.replay()
    assert_same_bits(got, [[call()] * 8 for call in calls])


def test_as_many_graphs_as_an_engine_captures():
    call, stream = workload("paged_decode", "cuda"), torch.cuda.Stream()
    captured = [capture(call, stream) for _ in range(70)]
    del captured[::2]
    torch.cuda.empty_cache()
    for graph, _ in reversed(captured):
        graph.replay()
    assert_same_bits([got for _, got in captured], [call()] * 35)


def test_first_call_of_a_process_may_be_captured():
    script = """
import torch
from tests.ops.support import assert_same_bits
from tests.ops.workloads import ONE_PER_OP, OTHER_KERNELS, workload

calls = [workload(name, "cuda") for name in ONE_PER_OP + OTHER_KERNELS]
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    got = [call() for call in calls]
graph.replay()
graph.replay()
assert_same_bits(got, [call() for call in calls])
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


def test_dense_experts_in_fp16_refuse_a_capture():
    call = workload("dense_experts", "cuda")
    call = call.replace(x=call.tensors["x"].half(), experts=call.arguments["experts"].half())
    want = call()
    with pytest.raises(ValueError, match=r"CUDA graph .* bfloat16 .*float16"):
        capture(call)
    assert_same_bits(call(), want)


@grid("tokens", [1, 64, 1700])
def test_ten_thousand_replays_of_router_then_experts(tokens):
    """Each replay runs two layers on different tokens, so whatever a kernel reads too early is the other layer's."""
    random, case = Random("cuda"), Experts(experts=32, hidden=2880, width=256)
    experts = case.module(case.tensors("cuda"))
    inputs = random.normal((2, 2, tokens, case.hidden), case.dtype)
    gain, weight = random.normal((case.hidden,), case.dtype), random.normal((32, case.hidden), case.dtype, 0.03)

    def layers():
        outs = []
        for x, residual in inputs.clone():
            _, routing = pyops.add_norm_route(x, residual, gain, 1e-5, weight, None, 4, sort=True, out=x)
            outs.append(experts(x, routing))
        return torch.stack(outs).view(torch.int16)

    want = layers()
    differed = torch.zeros_like(want, dtype=torch.bool)
    graph, _ = capture(lambda: differed.logical_or_(layers() != want))
    for _ in range(10_000):
        graph.replay()
    assert want.view(case.dtype).isfinite().all() and not differed.any()


def _check_replays(cases):
    """Captures the first case, then replays the graph on each of the others."""
    static = cases[0].build("cuda")
    graph, (out, lse) = capture(lambda: cases[0].op(**static, return_lse=True))
    for case in cases[1:]:
        for name, value in case.build("cuda").items():
            if isinstance(value, torch.Tensor):
                static[name].copy_(value)
        out.fill_(math.nan)
        lse.fill_(math.nan)
        graph.replay()
        case.verify(static, out, lse)


@grid("window", [None, 128, 4096])
@grid("max_kv_len", [None, 5])
def test_decode_replays_with_changing_lengths(window, max_kv_len):
    options = {"window": window, "max_kv_len": max_kv_len, "min_pages": 4000, "min_table_width": 2048}
    lengths = [5, 5, 5], [32768, 0, 17], [5, 0, 0], [9000, 20000, 3000], [0, 0, 0], [1, 600, 32767]
    _check_replays([Paged(None, kv_lens, **options) for kv_lens in lengths])


@grid("window", [None, 128])
@grid("max_q_len", [None, 200])
def test_mixed_replays_with_changing_lengths(window, max_q_len):
    options = {"window": window, "max_q_len": max_q_len, "min_pages": 2000, "min_table_width": 1024}
    steps = [
        ([1, 1, 1, 1], [5, 5, 5, 5]),
        ([200, 1, 8, 9], [200, 16000, 3000, 500]),
        ([0, 0, 0, 0], [0, 0, 0, 0]),
        ([1, 2, 150, 0], [7000, 2, 4000, 0]),
        ([1, 1, 1, 1], [100, 9000, 0, 64]),
    ]
    _check_replays([Paged(q_lens, kv_lens, spare_rows=256 - sum(q_lens), **options) for q_lens, kv_lens in steps])


@grid("q_len", [1, 70])
def test_static_cache_replays_with_changing_ranges(q_len):
    first = Dense(q_len, 8192, starts=[0, 0], ends=[5, 5], layout="transformers")
    ranges = ([0, 100], [8192, 300]), ([0, 0], [0, 1]), ([4000, 3], [8000, 6001])
    _check_replays([first, *(dataclasses.replace(first, starts=starts, ends=ends) for starts, ends in ranges)])


def _check_after_producer(produce_and_consume, in_graph):
    """`produce_and_consume(pause)` gives the same bits whether or not `pause` lets the producer finish."""
    want = [result.clone() for result in produce_and_consume(torch.cuda.synchronize)]
    if in_graph:
        graph, got = capture(lambda: produce_and_consume(lambda: None))
        graph.replay()
    else:
        stall()
        got = produce_and_consume(lambda: None)
    assert_same_bits(got, want)


@every_workload
@grid("in_graph", [False, True])
def test_previous_kernel_writes_every_float_argument(name, in_graph):
    """The producer is our own norm, which may let its successor start early, and is slow on one very wide row."""
    call = workload(name, "cuda")
    floats = {key: t for key, t in call.tensors.items() if t.is_floating_point() and t.dtype != FP8}
    if call.takes_out:
        floats["out"] = call()[0]
    if in_graph and name in ("linear", "add_norm_qkv"):  # A graph must not write those.
        del floats["weight"]
    sizes = [tensor.nbytes // 2 for tensor in floats.values()]  # two bf16 make an fp32 of about the same size
    rooms = [2**19, *(-(-size // 64) * 64 for size in sizes)]
    source, weight = Random("cuda").normal((2, sum(rooms)), torch.bfloat16)
    buffer = torch.empty_like(source)
    parts = zip(floats.items(), sizes, buffer.split(rooms)[1:], strict=True)
    call = call.replace(**{key: part[:size].view(t.dtype).view(t.shape) for (key, t), size, part in parts})

    def produce_and_consume(pause):
        buffer.fill_(math.nan)
        pyops.rms_norm(source, weight, 1e-5, out=buffer)
        pause()
        return call.in_place()

    _check_after_producer(produce_and_consume, in_graph)


@grid("argument", ["page_table", "kv_lens", "q_offsets", "kv_starts", "kv_ends"])
@grid("q_len", [1, 40])
def test_previous_kernel_writes_an_integer_argument(argument, q_len):
    """The producer is our own router: its last row of ids, which it writes last, is the argument."""
    random = Random("cuda")
    paged = argument in ("page_table", "kv_lens", "q_offsets")
    case = Paged([q_len] * 2, [128] * 2, max_q_len=None) if paged else Dense(q_len, 128, starts=[0, 0], ends=[128, 128])
    arguments = case.build("cuda")
    values = arguments[argument].flatten().long()
    if argument in ("kv_lens", "kv_starts", "kv_ends"):
        values = values.new_tensor([70, 99])  # a row's ids are distinct
    logits = random.normal((20_000, 512), torch.float32)
    logits[-1, values] = 100 - torch.arange(len(values), device="cuda").float()

    def produce_and_consume(pause):
        ids = pyops.topk_route(logits, len(values)).ids[-1].view(arguments[argument].shape)
        pause()
        return case.op(**arguments | {argument: ids}, return_lse=True)

    _check_after_producer(produce_and_consume, in_graph=True)


@grid("argument", ["positions", "slots"])
def test_previous_kernel_writes_rope_indices(argument):
    arguments = Rope(4).build("cuda")
    logits = Random("cuda").normal((20_000, 512), torch.float32)
    logits[-1, 5:9] += 100
    fresh = arguments["q"].clone()

    def produce_and_consume(pause):
        arguments["q"].copy_(fresh)
        arguments["k_cache"].zero_()
        ids = pyops.topk_route(logits, 4).ids[-1]
        pause()
        pyops.rope_append_kv(**arguments | {argument: ids})
        return arguments["q"], arguments["k_cache"]

    _check_after_producer(produce_and_consume, in_graph=True)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_workload
def test_tensors_on_another_gpu(name):
    call = workload(name, "cuda")
    elsewhere = call.replace(**{key: tensor.to("cuda:1") for key, tensor in call.tensors.items()})
    assert_same_bits(elsewhere(), call())
    assert torch.cuda.current_device() == 0
