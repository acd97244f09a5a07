"""The gradients of the norms, the experts and attention against their float64 formulas."""

import dataclasses
import math
from functools import partial

import pytest
import torch
from hypothesis import strategies as st

import pyops

from . import gradients
from .attention_cases import DENSE_LAYOUTS, GROUPS, SINKS, VARIANTS, WINDOWS, Dense
from .expert_cases import KINDS, PATTERNS, Experts
from .gradients import check, learning
from .packed_cases import Packed
from .support import FLOAT_DTYPES, Random, for_examples, grid, int32, laid_out, peak_cpu_bytes
from .workloads import Call


@grid("dtype", FLOAT_DTYPES)
@grid("shape", [(64,), (5, 2880), (2, 3, 101), (0, 64)])
@grid(
    "adds, round_first, fp32_weight",
    [(False, False, False), (False, True, True), (True, False, True), (True, True, False)],
)
def test_norms(device, dtype, shape, adds, round_first, fp32_weight):
    random = Random(device)
    x = laid_out(random.normal(shape, dtype, 3.0), "padded")
    weight = random.normal(shape[-1:], torch.float32 if fp32_weight else dtype)
    call = Call(pyops.rms_norm, {"x": x, "weight": weight, "eps": 0.3, "round_first": round_first})
    if adds:
        call = Call(pyops.add_rms_norm, call.arguments | {"residual": random.normal(shape, dtype)})
    # A normalised value may round the other way in float64.
    check(call, partial(gradients.add_rms_norm if adds else gradients.rms_norm, dtype), noise=8 * round_first)


def _experts_call(case, device):
    def run(x, weights, ids, **tensors):
        return case.module(tensors)(x, pyops.Routing(weights, ids))

    tensors, (x, weights, ids) = case.tensors(device), case.inputs(device)
    weights[(ids < 0) | (ids >= case.experts)] = math.nan
    return Call(run, {"x": x, "weights": weights, "ids": ids, **tensors})


@grid("kind", KINDS)
@grid(
    "options",
    [
        *({"pattern": pattern} for pattern in PATTERNS),
        {"dtype": torch.float32},
        {"dtype": torch.float16, "bias_dtype": torch.float32, "tokens": 40},
        {"dtype": torch.float32, "alpha": 0.7, "limit": math.inf, "layout": "every_other"},
        {"dtype": torch.float32, "hidden": 1056, "width": 544, "experts": 2},  # expanded in several parts
        {"tokens": 1, "top_k": 1, "pattern": "uniform"},
        {"tokens": 0},
        {"tokens": 150, "experts": 3, "hidden": 224, "width": 96, "pattern": "skewed"},  # several groups and tiles
        {"tokens": 70, "top_k": 7, "hidden": 416, "width": 160, "dtype": torch.float16},  # more steps than stages
        {"hidden": 32, "width": 32, "experts": 70, "layout": "misaligned", "alpha": 0.7, "limit": math.inf},
    ],
)
def test_experts(device, kind, options):
    case = Experts(kind, **options)
    check(_experts_call(case, device), partial(gradients.experts, case), noise=16)


def test_dense_experts_with_transposed_matrices(device):
    case = Experts("dense_experts")
    call = _experts_call(case, device)
    transposed = {name: call.tensors[name].mT.contiguous().mT for name in ("gate_up", "down")}
    check(call.replace(**transposed), partial(gradients.experts, case), noise=16)


@grid(
    "kind, learned",
    [
        *(("mxfp4_experts", name) for name in ("x", "weights", "down_bias")),
        ("dense_experts", "x"),
        ("dense_experts", "down"),
    ],
)
def test_experts_with_one_learned_tensor(kind, learned):
    call, leaves = learning(_experts_call(Experts(kind), "cpu"))
    want = gradients.gradients(call(), leaves)[learned]
    alone = call.replace(**{name: leaf.detach() for name, leaf in leaves.items() if name != learned})
    assert torch.equal(gradients.gradients(alone(), {learned: leaves[learned]})[learned], want)


def test_the_cpu_expands_less_than_two_experts_for_a_backward_pass():
    case = Experts(tokens=16, experts=16, hidden=256, width=256, pattern="uniform")
    call, leaves = learning(_experts_call(case, "cpu"))
    one_expert_in_fp32 = 3 * case.hidden * case.width * 4
    assert 0 < peak_cpu_bytes(lambda: gradients.gradients(call(), leaves)) <= 2 * one_expert_in_fp32


def _attention_call(case, device):
    return Call(case.op, case.build(device) | {"return_lse": True})


def check_attention(case, device):
    formula = gradients.sink_attention if isinstance(case, Dense) else gradients.packed_sink_attention
    check(_attention_call(case, device), formula, noise=16)


ATTENTION = [
    *(Dense(37, 37, sinks=sinks) for sinks in SINKS),
    Dense(300, 300, batch=1, window=70, kv_heads=1, group=3),  # several blocks of queries
    Dense(150, 200, scale=-0.2, group=1, layout="transformers"),
    Dense(40, 25, window=1, sinks="none"),  # The first queries have neither keys nor sinks.
    Dense(20, 60, batch=4, starts=[0, 50, 30, -5], ends=[99, 60, 20, 45], window=9),
    Dense(140, 30, starts=[0, 7], ends=[30, 21], causal=False),
    Dense(0, 5),
    Dense(5, 0),
    Dense(70, 70, window=33, layout="padded", batch_invariant=True),
    Dense(3, 700, batch=1, kv_heads=1, group=71),
    Dense(330, 330, batch=1, kv_heads=1, group=2),  # steps that need no mask
    Dense(400, 400, batch=1, kv_heads=1, group=8, window=128),  # GPT-OSS's shape
    Dense(24, 160, batch=6, kv_heads=1, group=8, ends=[79, 80, 81, 96, 97, 160]),  # the edges of steps
    Dense(193, 700, batch=1, kv_heads=1, group=1, window=500),  # a mask at either end, and a tile of one row
    Dense(24, 300, batch=4, kv_heads=1, group=8, starts=[0, 1, 2, 3], ends=[80, 97, 162, 195], causal=False),
    Dense(200, 400, batch=3, kv_heads=1, group=1, starts=[-(2**31), 2**31 - 1, 260], ends=[2**31 - 1] * 2 + [390]),
    Packed([111, 112, 113, 127, 128, 129, 191, 192, 193], kv_heads=1, group=1),  # the edges of tiles
    Packed([5, 0, 140, 1, 33]),
    Packed([5, 0, 140, 1, 33], window=16, sinks="none", margins=(3, 4), max_len=None),
    Packed([], margins=(0, 6)),
    Packed([70, 30], window=20, margins=(1, 0)),
    Packed([3, 0, 9] * 13, kv_heads=1, group=5),  # two rounds of the search for a document
    Packed([1, 0, 2] * 350, kv_heads=1, group=1),  # three
]


@pytest.mark.parametrize("case", ATTENTION)
@grid("dtype, dim", [*VARIANTS, (torch.float32, 64)])
def test_attention(device, case, dtype, dim):
    if device == "cuda" and dtype == torch.float32:
        pytest.skip("attention takes fp32 on the CPU only")
    check_attention(dataclasses.replace(case, dtype=dtype, dim=dim), device)


@grid("packed", [False, True])
def test_the_cpus_backward_pass_takes_memory_linear_in_the_length(packed):
    def peak(length):
        heads = {"kv_heads": 1, "group": 2}
        case = Packed([length], **heads) if packed else Dense(length, length, batch=1, **heads)
        call, leaves = learning(_attention_call(case, "cpu"))
        return peak_cpu_bytes(lambda: gradients.gradients(call(), leaves))

    assert 0 < peak(4096) <= 2.2 * peak(2048)


@st.composite
def attention_cases(draw):
    dtype, dim = draw(st.sampled_from(VARIANTS))
    heads = {"kv_heads": draw(st.integers(1, 2)), "group": draw(st.sampled_from(GROUPS[:7]))}
    options = {"dtype": dtype, "dim": dim, "sinks": draw(st.sampled_from(SINKS[:4])), **heads}
    options["window"] = draw(st.none() | st.sampled_from(WINDOWS[1:]))
    lengths = st.integers(0, 200)
    if draw(st.booleans()):
        margins = draw(st.tuples(st.integers(0, 140), st.integers(0, 3)))
        return Packed(draw(st.lists(lengths, max_size=4)), margins, **options)
    starts, ends = (draw(st.none() | st.lists(st.integers(-3, 210), min_size=2, max_size=2)) for _ in range(2))
    causal = options["window"] is not None or draw(st.booleans())
    layout = draw(st.sampled_from(DENSE_LAYOUTS))
    return Dense(draw(lengths), draw(lengths), starts=starts, ends=ends, layout=layout, causal=causal, **options)


def test_attention_on_seeded_examples(device):
    for_examples(attention_cases(), partial(check_attention, device=device), device, 60 if device == "cuda" else 10)


@pytest.mark.cuda
@pytest.mark.sanitizer
@grid("dtype, dim", [VARIANTS[0], VARIANTS[3]])
def test_small_cases_of_every_backward_kernel(dtype, dim):
    check_attention(Dense(70, 150, starts=[0, 9], ends=[150, 99], window=40, dtype=dtype, dim=dim), "cuda")
    check_attention(Dense(48, 500, batch=1, kv_heads=1, dtype=dtype, dim=dim), "cuda")  # more steps than stages
    check_attention(Packed([130, 0, 3], margins=(2, 1), dtype=dtype, dim=dim), "cuda")
    case = Experts(tokens=100, experts=2, hidden=352, width=160, dtype=dtype)
    check(_experts_call(case, "cuda"), partial(gradients.experts, case), noise=16)


@pytest.mark.cuda
@pytest.mark.sanitizer
def test_offsets_out_of_order_spare_the_document_before_them():
    q, k, v, offsets, sinks, *options = (arguments := Packed([40, 260]).build("cuda")).values()
    results = pyops.packed_sink_attention(**arguments, return_lse=True)
    want, got = (
        torch.ops.pyops.packed_sink_attention_backward(*results, *results, q, k, v, each, sinks, *options)[0]
        for each in (offsets, int32([0, 40, 300, 120, 2**31 - 1, 100], "cuda"))
    )
    assert torch.equal(got[:40], want[:40])


@grid("dtype, shift", [(torch.bfloat16, -100), (torch.bfloat16, 60), (torch.float16, -6), (torch.float16, 8)])
def test_mxfp4_experts_with_distant_scales(device, dtype, shift):
    case = Experts(dtype=dtype, bias_dtype=torch.float32)
    call = _experts_call(case, device)
    scales = (call.tensors["down_scales"].int() + shift).byte()
    weights = call.tensors["weights"] * 2.0**-shift  # which brings the gradients back into range
    check(call.replace(down_scales=scales, weights=weights), partial(gradients.experts, case), noise=16)
