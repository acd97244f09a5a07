"""`causal=False` and `tree_mask`, on each kernel."""

import dataclasses

import pytest
import torch

import pyops

from .attention_cases import TREES, VARIANTS, Dense, Paged, paged_cases_by_kernel
from .support import assert_same_bits, grid, int32

FP8_AND_INVARIANT = [(None, False), ("per_head", False), (None, True), ("per_head", True)]
# (q_lens, kv_lens). Some sequences have no older keys, and one has fewer keys than queries.
FORESTS = [
    (None, [1, 700, 0]),
    ([4, 1, 3], [200, 9, 3]),
    ([8, 0, 5, 2], [1300, 40, 5, 131]),
    ([64, 1, 33, 20], [64, 300, 420, 11]),
    ([1, 64, 16, 2, 40], [900, 2100, 1030, 2, 130]),
]


@grid("fp8, batch_invariant", FP8_AND_INVARIANT)
@grid("dtype, dim", [VARIANTS[0], VARIANTS[3]])
def test_paged_without_causality(device, dtype, dim, fp8, batch_invariant):
    for case in paged_cases_by_kernel(dtype=dtype, dim=dim, fp8=fp8, batch_invariant=batch_invariant, causal=False):
        case.check(device)


@grid("q_len, kv_len", [(1, 77), (3, 1500), (130, 7), (200, 333), (5, 0)])
@grid("group", [1, 8])
def test_dense_without_causality(device, q_len, kv_len, group):
    Dense(q_len, kv_len, batch=3, starts=[0, 5, 50], ends=[kv_len, kv_len - 1, 40], group=group, causal=False).check(
        device
    )


@grid("tree", TREES)
@grid("window", [None, 1, 5, 128])
@grid("group", [1, 8])
def test_trees(device, tree, window, group):
    for lengths in FORESTS:
        Paged(*lengths, tree=tree, window=window, group=group, spare_rows=2 if lengths[0] else 0).check(device)


@grid("fp8, batch_invariant", FP8_AND_INVARIANT)
@grid("dtype, dim", VARIANTS)
@grid("window", [None, 20])
def test_trees_in_each_type(device, dtype, dim, fp8, batch_invariant, window):
    options = {"dtype": dtype, "dim": dim, "fp8": fp8, "batch_invariant": batch_invariant, "window": window}
    for lengths in FORESTS:
        Paged(*lengths, tree="shuffled", group=5, max_q_len=None, **options).check(device)


@grid("window", [None, 3, 40])
def test_a_node_is_the_last_query_of_its_own_path(device, window):
    """Against the plain causal formula, on a cache of the older keys and then the node's ancestors."""
    case = Paged([12], [70], page_size=1, tree="bushy", window=window)
    arguments = case.build(device)
    out, lse = case.op(**arguments, return_lse=True)
    table = arguments["page_table"]
    for node, marks in enumerate(arguments.pop("tree_mask")):
        path = torch.cat([table[:, :58], table[:, 58:][:, marks]], 1)
        alone = {"q": arguments["q"][node, None], "page_table": path, "kv_lens": int32([path.shape[1]], device)}
        case.verify(arguments | alone | {"q_offsets": None}, out[node, None], lse[node, None])


@grid("kv_len", [3, 700])
def test_each_sequence_has_its_own_row_without_q_offsets(device, kv_len):
    case = Paged(None, [kv_len, 2, 3, 1])
    mask = torch.tensor([[False], [True], [False], [True]], device=device)
    case.check(device, case.build(device) | {"tree_mask": mask})


def test_tree_mask_takes_any_strides(device):
    case = Paged([7, 30], [90, 30], tree="deep")
    arguments = case.build(device)
    mask = arguments["tree_mask"]
    for strided in mask.T.contiguous().T, mask.repeat_interleave(2, 1)[:, ::2], mask.repeat(1, 2)[:, :31]:
        assert_same_bits(case.op(**arguments | {"tree_mask": strided}), case.op(**arguments))


@pytest.mark.cuda
@grid("fp8", [None, "per_head"])
def test_a_graph_follows_new_trees_and_lengths(fp8):
    case = Paged([16, 3, 9], [1400, 60, 800], tree="deep", fp8=fp8, min_pages=160, min_table_width=100)
    held = case.build("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = case.op(**held, return_lse=True)
    for q_lens, kv_lens in ([16, 3, 9], [1400, 60, 800]), ([1, 16, 11], [5, 1600, 11]):
        case = dataclasses.replace(case, q_lens=q_lens, kv_lens=kv_lens, seed=case.seed + 1)
        for name, value in case.build("cuda").items():
            if isinstance(value, torch.Tensor):
                held[name].copy_(value)
        graph.replay()
        case.verify(held, *results)


def test_bad_masks_are_refused(device):
    arguments = Paged([5, 2], [20, 9], tree="deep").build(device)
    mask = arguments["tree_mask"]
    for change, message in [
        ({"tree_mask": mask.int()}, "tree_mask must have dtype bool"),
        ({"tree_mask": mask[0]}, "tree_mask must"),
        ({"tree_mask": mask[1:]}, "tree_mask must have shape"),
        ({"tree_mask": mask[:, :0], "max_q_len": None}, "tree_mask must have 1 to 64 columns, got 0"),
        ({"tree_mask": mask.repeat(1, 13)}, "tree_mask must have 1 to 64 columns, got 65"),
        ({"max_q_len": 6}, "max_q_len must be at most the 5 columns of tree_mask"),
        ({"causal": False}, "tree_mask must be None with causal=False"),
        ({"causal": False, "tree_mask": None, "window": 8}, "window must be None with causal=False"),
    ]:
        with pytest.raises(ValueError, match=message):
            pyops.paged_sink_attention(**arguments | change)


def test_the_cpu_refuses_a_sequence_wider_than_its_tree():
    arguments = Paged([5, 2], [20, 9], tree="deep", max_q_len=None).build("cpu")
    with pytest.raises(ValueError, match="max_q_len must bound"):
        pyops.paged_sink_attention(**arguments | {"tree_mask": arguments["tree_mask"][:, :4]})
