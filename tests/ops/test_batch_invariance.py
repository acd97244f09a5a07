"""With batch_invariant=True, a query's bits depend only on the query and on the keys that it sees, and a token's on
nothing else in its batch.
"""

import itertools

import pytest
import torch

import pyops

from . import formulas
from .attention_cases import VARIANTS, Dense, Paged, paged_cases_by_kernel
from .expert_cases import KINDS, Experts
from .support import Random, assert_same_bits, assert_sorted, assert_within, grid, int32

PROMPT = 150


def attend_to_runs(arguments, runs, **changes):
    """Makes each run of the one sequence's queries a sequence of its own. Returns (their rows, out, lse)."""
    device, context = arguments["q"].device, int(arguments["kv_lens"]) - PROMPT
    rows = [row for run in runs for row in run]
    batch = {
        "q": arguments["q"][rows],
        "page_table": arguments["page_table"].expand(len(runs), -1),
        "kv_lens": int32([context + run.stop for run in runs], device),
        "q_offsets": int32([0, *itertools.accumulate(map(len, runs))], device),
        "max_q_len": max(map(len, runs)),
    }
    return rows, *pyops.paged_sink_attention(**arguments | batch | changes, return_lse=True)


@grid("fp8", [None, "per_head"])
@grid("window, context", [(None, 0), (None, 2500), (128, 0), (17, 333), (1100, 2500), (2100, 6100)])
@grid("dtype, dim, group, q_std", [(*VARIANTS[0], 8, 1.5), (*VARIANTS[1], 1, 8.0), (*VARIANTS[3], 3, 4.0)])
def test_prefill_chunks_and_decodes_agree(device, dtype, dim, group, q_std, window, context, fp8):
    """With large queries, some rows' maxima jump while their neighbours' stay."""
    options = {"q_std": q_std, "dtype": dtype, "dim": dim, "group": group, "window": window, "fp8": fp8}
    case = Paged([PROMPT], [context + PROMPT], batch_invariant=True, **options)
    arguments = case.build(device)
    want = case.op(**arguments, return_lse=True)
    case.verify(arguments, *want)

    last = [range(PROMPT - 1, PROMPT)]
    wide_table = torch.nn.functional.pad(arguments["page_table"], (0, 8192), value=-1)
    arrangements = {
        "one decode": (last, {"q_offsets": None}),
        "a wide table": (last, {"page_table": wide_table}),
        "hints": (last, {"max_q_len": None, "max_kv_len": 131072}),
        "many decodes": ([range(row, row + 1) for row in range(0, PROMPT, 3)], {"q_offsets": None}),
        "speculation": ([range(45, 49), range(97, 99)], {}),
        "a chunk": ([range(37, 131)], {}),
        "chunks among decodes": ([range(70, 150), range(0, 1), range(5, 5), range(1, 69), range(69, 70)], {}),
    }
    for label, (runs, changes) in arrangements.items():
        rows, *got = attend_to_runs(arguments, runs, **changes)
        assert_same_bits(got, [part[rows] for part in want], f"{label} of {case}")


@grid("window", [None, 100, 2100])
@grid("dtype, dim", [VARIANTS[0], VARIANTS[3]])
def test_dense_keys_give_the_same_bits_wherever_they_lie(device, dtype, dim, window):
    case = Dense(60, 4200, batch=1, dtype=dtype, dim=dim, window=window, q_std=4.0, batch_invariant=True)
    arguments = case.build(device)
    want = case.op(**arguments, return_lse=True)
    case.verify(arguments, *want)

    padded = {name: torch.nn.functional.pad(arguments[name], (0, 0, 0, 0, 37, 500)) for name in "kv"}
    for batch, first, last in (1, 59, 60), (3, 10, 45), (40, 20, 21):
        changes = {name: each.expand(batch, -1, -1, -1) for name, each in padded.items()}
        changes["q"] = arguments["q"][:, first:last].expand(batch, -1, -1, -1)
        changes |= {"kv_starts": int32([37] * batch, device), "kv_ends": int32([37 + 4140 + last] * batch, device)}
        got = case.op(**arguments | changes, return_lse=True)
        assert_same_bits([part[-1] for part in got], [part[0, first:last] for part in want], f"{batch} of {case}")


@grid("dtype, dim", VARIANTS)
def test_other_sequences_change_nothing(device, dtype, dim):
    for case in paged_cases_by_kernel(dtype=dtype, dim=dim, batch_invariant=True):
        arguments = case.build(device)
        together = case.op(**arguments, return_lse=True)
        case.verify(arguments, *together)
        offsets = [0, *itertools.accumulate(case.q_lens or [1] * len(case.kv_lens))]
        for b, (begin, end) in enumerate(itertools.pairwise(offsets)):
            alone = {name: arguments[name][b : b + 1] for name in ("page_table", "kv_lens")}
            alone |= {"q": arguments["q"][begin:end], "q_offsets": int32([0, end - begin], device), "max_q_len": None}
            got = case.op(**arguments | alone, return_lse=True)
            assert_same_bits(got, [part[begin:end] for part in together], f"sequence {b} of {case}")


def assert_same_in_any_batch(run, num_tokens):
    """`run(rows)` gives some tensors for those tokens."""
    want = run(slice(None))
    for first, count in (0, 1), (7, 1), (3, 2), (5, 4), (1, 16), (9, 17), (2, 64), (4, 65), (num_tokens - 300, 300):
        rows = slice(max(first, 0), first + count)
        assert_same_bits(run(rows), [part[rows] for part in want], str(rows))


@grid("experts, hidden", [(32, 2880), (128, 2880), (7, 96), (32, 1001)])
def test_routers(device, experts, hidden):
    """On a GPU, with more tiles of tokens than there are counters."""
    random, tokens = Random(device), 9000 if device == "cuda" else 80
    x, residual = random.normal((2, tokens, hidden), torch.bfloat16)
    norm = random.normal((hidden,), x.dtype), 1e-5
    router = random.normal((experts, hidden), x.dtype, 0.03), random.normal((experts,), x.dtype), 4

    def fused(rows):
        out, routing = pyops.add_norm_route(x[rows], residual[rows].clone(), *norm, *router, batch_invariant=True)
        return out, *routing[:2]

    assert_same_in_any_batch(fused, tokens)
    assert_same_in_any_batch(lambda rows: pyops.route(x[rows], *router, batch_invariant=True)[:2], tokens)
    routing = pyops.route(x, *router, sort=True, batch_invariant=True)
    assert_sorted(routing, experts)
    assert_within(routing.weights, formulas.route(x, *router[:2], routing.ids)[0])


@grid("kind", KINDS)
@grid("hidden, width", [(96, 64), (2880, 1440), (3104, 64)])
def test_experts(device, kind, hidden, width):
    if device == "cpu" and hidden > 96:
        pytest.skip("the CPU has one path for every size")
    case = Experts(kind, tokens=700 if device == "cuda" else 70, hidden=hidden, width=width)
    tensors, (x, weights, ids) = case.tensors(device), case.inputs(device)
    if kind == "mxfp4_experts":
        tensors["gate_up_scales"][1, 70, 0] = tensors["down_scales"][2, 20, 1] = 20  # for the slow path
    experts = case.module(tensors)
    if device == "cuda" and kind == "dense_experts" and experts._waits_for_gpu():
        pytest.skip("it is refused on this GPU")

    def run(rows):
        return [experts(x[rows], pyops.Routing(weights[rows], ids[rows]), batch_invariant=True)]

    assert_same_in_any_batch(run, case.tokens)
    assert_within(*run(slice(None)), formulas.experts(x, weights, ids, tensors))


@pytest.mark.cuda
def test_dense_experts_in_fp16_are_refused():
    case = Experts("dense_experts", dtype=torch.float16)
    x, *routing = case.inputs("cuda")
    with pytest.raises(ValueError, match="batch_invariant works with DenseExperts only in bfloat16"):
        case.module(case.tensors("cuda"))(x, pyops.Routing(*routing), batch_invariant=True)
