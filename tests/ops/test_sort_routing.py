"""sort_routing and topk_route(sort=True), against a sort into lists."""

import torch
from hypothesis import strategies as st

import pyops

from .expert_cases import PATTERNS, absent_ids, make_ids
from .support import (
    Random,
    assert_same_bits,
    assert_sorted,
    for_examples,
    grid,
    int32,
    nans,
    poisoned_allocations,
)
from .test_topk_route import EXPERTS, make_logits


def check_sort(ids, num_experts):
    weights = nans(ids.shape, torch.float32, ids.device)
    with poisoned_allocations():
        routing = pyops.sort_routing(weights, ids, num_experts)
    assert routing.weights is weights and routing.ids is ids
    assert_sorted(routing, num_experts, f"{tuple(ids.shape)} strides {ids.stride()}, {num_experts=}")
    return routing


def test_by_hand(device):
    routing = check_sort(int32([[3, 0], [-1, 3], [4, 0], [1, 1]], device), 4)
    assert routing.order.tolist() == [1, 5, 6, 7, 0, 3, 2, 4]
    assert routing.expert_offsets.tolist() == [0, 2, 4, 4, 6]


@grid("experts", [1, 32, 512, 1024])
def test_absent_ids_sort_last_in_the_order_of_their_slots(device, experts):
    absent = absent_ids(experts)
    routing = check_sort(int32([[*absent, experts - 1, 0]], device), experts)
    assert routing.order[2:].tolist() == list(range(len(absent)))
    assert routing.expert_offsets[-1] == 2


@grid("experts", EXPERTS)
def test_expert_counts(device, experts):
    for pattern in PATTERNS:
        for top_k in 1, 4, 7, 16:
            check_sort(make_ids(Random(device), (131, top_k), experts, pattern), experts)


@grid("tokens", [0, 1, 2, 63, 64, 65, 4097, 70_001])
@grid("pattern", ["one_expert", "some_absent"])
def test_token_counts(device, tokens, pattern):
    check_sort(make_ids(Random(device), (tokens, 4), 32, pattern), 32)


def test_strides(device):
    """Slots are numbered by row, wherever they are in memory."""
    ids = make_ids(Random(device), (37, 12), 8, "some_absent")
    for view in ids[:, 1:5], ids[::2, ::3], ids[:4].T, ids[:1].expand(9, 12), ids[:, :1].expand(37, 4):
        check_sort(view, 8)


@grid(
    "tokens, experts, top_k",
    [(0, 8, 2), (1, 1, 1), (64, 32, 4), (65, 24, 7), (1000, 128, 4), (131, 512, 16), (64, 1024, 16), (300, 1024, 8)],
)
@grid("renormalize", [True, False])
def test_topk_route_sorts_what_it_chose(device, tokens, experts, top_k, renormalize):
    logits = make_logits(tokens, experts, torch.bfloat16, device)
    with poisoned_allocations():
        routing = pyops.topk_route(logits, top_k, renormalize=renormalize, sort=True)
    assert_same_bits(routing[:2], pyops.topk_route(logits, top_k, renormalize=renormalize)[:2])
    assert_sorted(routing, experts)


def test_random_problems(device):
    def check(example):
        tokens, experts, top_k, pattern, seed = example
        check_sort(make_ids(Random(device, seed), (tokens, top_k), experts, pattern), experts)

    sizes = st.integers(0, 300), st.integers(1, 1024), st.integers(1, 16)
    for_examples(st.tuples(*sizes, st.sampled_from(PATTERNS), st.integers(0, 999)), check, device, 150)
