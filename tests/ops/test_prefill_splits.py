"""Prefills whose long tiles are shared among blocks, which the kernel decides from the lengths that it finds."""

import dataclasses

import pytest
import torch

from .attention_cases import VARIANTS, Dense, Paged
from .support import assert_same_bits, grid, int32

pytestmark = pytest.mark.cuda

MIXES = {
    "one tile": ([8], [9000]),
    "ragged tiles": ([53], [20001]),
    "a prompt whose first tiles have empty splits": ([1500], [1500]),
    "long among short": ([16, 9, 16, 0, 30], [256, 9, 30000, 40, 5000]),
    "long among decodes": ([1] * 40 + [64, 2] + [1] * 30, [700] * 40 + [16385, 9000] + [33] * 30),
    "many long": ([5 + b % 7 for b in range(70)], [3000 + 97 * b for b in range(70)]),
    "several waves": ([300, 40], [40000, 12000]),
}


@grid("name", list(MIXES))
@grid("batch_invariant", [False, True])
@grid("dtype, dim, kv_heads, fp8", [(*VARIANTS[0], 8, None), (*VARIANTS[1], 1, "float"), (*VARIANTS[2], 3, None)])
def test_mixes(name, batch_invariant, dtype, dim, kv_heads, fp8):
    options = {"dtype": dtype, "dim": dim, "kv_heads": kv_heads, "fp8": fp8, "batch_invariant": batch_invariant}
    Paged(*MIXES[name], group=8, spare_rows=2, **options).check("cuda")


@grid("options", [{"window": 3000}, {"window": 4097}, {"causal": False}, {"scale": -0.2}, {"q_std": 30.0}])
@grid("batch_invariant", [False, True])
def test_masks_and_scales(options, batch_invariant):
    Paged([70, 9], [12345, 2100], batch_invariant=batch_invariant, **options).check("cuda")
    ranges = {"starts": [777, 0], "ends": [9000, 30]}
    Dense(70, 9000, batch_invariant=batch_invariant, **ranges, **options).check("cuda")


@grid("batch_invariant", [False, True])
def test_the_result_may_replace_the_queries(batch_invariant):
    case = Paged([30, 700], [20000, 5000], kv_heads=8, group=8, batch_invariant=batch_invariant)
    arguments = case.build("cuda")
    want = case.op(**arguments)
    assert_same_bits(case.op(**arguments, out=arguments["q"]), want)


def test_a_graph_divides_each_replay_anew():
    case = Paged([16, 16, 16], [9000, 50, 300], kv_heads=8, group=8, min_pages=1300, min_table_width=1250)
    held = case.build("cuda") | {"max_q_len": 48}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = case.op(**held, return_lse=True)
    for q_lens, kv_lens in ([16] * 3, [9000, 50, 300]), ([1, 0, 47], [70, 0, 20000]), ([20, 20, 8], [20, 99, 8]):
        case = dataclasses.replace(case, q_lens=q_lens, kv_lens=kv_lens)
        for name, value in case.build("cuda").items():
            if isinstance(value, torch.Tensor):
                held[name].copy_(value)
        graph.replay()
        case.verify(held, *results)


def test_more_segments_than_scratch_memory_holds():
    """Some of these equal sequences are split and the others stay whole, which must not show."""
    case = Paged([20], [131072], kv_heads=8, group=8, batch_invariant=True)
    arguments = case.build("cuda")
    want = case.op(**arguments, return_lse=True)
    case.verify(arguments, *want)
    copies = {
        "q": arguments["q"].repeat(4, 1, 1),
        "page_table": arguments["page_table"].expand(4, -1),
        "kv_lens": arguments["kv_lens"].expand(4),
        "q_offsets": int32(range(0, 81, 20), "cuda"),
    }
    assert_same_bits(case.op(**arguments | copies, return_lse=True), [torch.cat([part] * 4) for part in want])
