"""With batch_invariant=True, a query's bits depend only on the query and on the keys that it sees."""

import itertools

import torch

import pyops

from .attention_cases import VARIANTS, Paged, paged_cases_by_kernel
from .support import assert_same_bits, grid, int32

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
@grid("window, context", [(None, 0), (None, 2500), (128, 0), (17, 333), (1100, 2500)])
@grid("dtype, dim, group", [(*VARIANTS[0], 8), (*VARIANTS[3], 3)])
def test_prefill_chunks_and_decodes_agree(device, dtype, dim, group, window, context, fp8):
    options = {"dtype": dtype, "dim": dim, "group": group, "window": window, "fp8": fp8}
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
