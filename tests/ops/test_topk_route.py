"""topk_route against the float64 formula: exact ids, and weights to fp32's precision."""

import math

import torch
from hypothesis import strategies as st

import pyops

from . import formulas
from .support import (
    FLOAT_DTYPES,
    LAYOUTS,
    Random,
    assert_same_bits,
    assert_within,
    for_examples,
    grid,
    int32,
    laid_out,
    moved,
    poisoned_allocations,
)

NAN, INF = math.nan, math.inf
# Around every multiple of a warp at which a lane holds more logits, and real models' counts.
EXPERTS = [1, 2, 3, 8, 16, 17, 24, 31, 32, 33, 40, 64, 65, 128, 129, 160, 256, 257, 384, 511, 512, 513, 1023, 1024]


def make_logits(tokens, experts, dtype, device, seed=0):
    """Rows cycle through ordinary values, wide ones, many ties, some special values, and nothing finite."""
    random = Random(device, seed)
    shape = tokens, experts
    ordinary = random.normal(shape, torch.float32, 2.0)
    special = torch.tensor([NAN, -NAN, -INF, INF, 0.0, -0.0], device=device)
    kinds = [
        ordinary,
        ordinary * 30,
        ordinary.round().clamp(max=0),
        torch.where(random.integers(shape, 8) == 0, special[random.integers(shape, 6)], ordinary),
        torch.where(random.integers(shape, experts) < 3, ordinary, special[random.integers(shape, 3)]),
        special[random.integers(shape, 3)],
    ]
    rows = torch.arange(tokens, device=device)
    return torch.stack(kinds)[(rows + seed) % len(kinds), rows].to(dtype)


def check_route(logits, top_k, renormalize, device):
    """Runs the op on `device`; the formula is computed wherever `logits` are."""
    label = f"{logits.dtype} {tuple(logits.shape)} strides {logits.stride()}, {top_k=}, {renormalize=}"
    on_device = moved(logits, device)
    with poisoned_allocations():
        routing = pyops.topk_route(on_device, top_k, renormalize=renormalize)
    weights, ids = formulas.topk_route(logits, top_k, renormalize)
    assert routing.weights.dtype == torch.float32
    assert_same_bits(routing.ids, ids, f"ids of {label}")
    assert_within(routing.weights, weights, f"weights of {label}")


@grid("dtype", FLOAT_DTYPES)
@grid("experts", EXPERTS)
def test_expert_counts(device, experts, dtype):
    logits = make_logits(131, experts, dtype, device)
    for top_k in sorted({min(k, experts) for k in (1, 4, 7, 16)}):
        for renormalize in True, False:
            check_route(logits, top_k, renormalize, device)


@grid("tokens", [0, 1, 2, 31, 33, 4097, 70_001])
def test_token_counts(device, tokens):
    check_route(make_logits(tokens, 32, torch.bfloat16, device), 4, True, device)


@grid("layout", LAYOUTS)
def test_strides(device, layout):
    for experts in 24, 128:
        check_route(laid_out(make_logits(37, experts, torch.bfloat16, device), layout), 4, False, device)


@grid("shape", [(1, 32), (9, 1)])
def test_broadcast_logits(device, shape):
    check_route(Random(device).normal(shape, torch.float32).expand(9, 32), 4, True, device)


@grid("dtype", FLOAT_DTYPES)
@grid(
    "row, ids, weights",
    [
        ([1.5] * 8, [0, 1, 2, 3], [0.25] * 4),
        (range(24), [23, 22, 21, 20], [0.6439, 0.2369, 0.0871, 0.0321]),
        ([-0.0, 0.0, -0.0, 0.0, 0.0], [0, 1, 2, 3], [0.25] * 4),
        ([NAN] * 8, [0, 1, 2, 3], [0.25] * 4),
        ([-INF] * 8, [0, 1, 2, 3], [0.25] * 4),
        ([NAN, -INF, 2, NAN, 2], [2, 4, 1, 0], [0.5, 0.5, 0, 0]),
        ([NAN, -INF, NAN, -INF, NAN], [1, 3, 0, 2], [0.5, 0.5, 0, 0]),
        ([3, INF, NAN, INF, 9], [1, 3, 4, 0], [0.5, 0.5, 0, 0]),
    ],
)
def test_rows_by_hand(device, row, ids, weights, dtype):
    routing = pyops.topk_route(torch.tensor([list(row)], dtype=dtype, device=device), 4)
    assert_same_bits(routing.ids, int32([ids], device))
    assert_within(routing.weights, ([weights], 5e-5))


@grid("dtype", FLOAT_DTYPES)
def test_extreme_finite_logits(device, dtype):
    info = torch.finfo(dtype)
    least = info.smallest_normal * info.eps
    rows = [
        [info.min, info.max, -INF, info.max, 0],
        [-INF, NAN, info.min, -INF, info.min],
        [-least, 0, least, 2 * least, -0.0],
        [1, 1 + info.eps, 1 - info.eps / 2, 1, 1 + 2 * info.eps],
    ]
    for renormalize in True, False:
        check_route(torch.tensor(rows, dtype=dtype, device=device), 4, renormalize, device)


def test_result_is_an_unsorted_routing(device):
    routing = pyops.topk_route(torch.zeros(3, 8, device=device), 2)
    assert isinstance(routing, pyops.Routing)
    assert routing._fields == ("weights", "ids", "order", "expert_offsets")
    assert (routing.order, routing.expert_offsets) == (None, None)


@grid("renormalize", [True, False])
@grid("experts, top_k", [(32, 4), (40, 7), (128, 4), (512, 16), (1000, 8)])
def test_a_row_has_the_same_bits_in_any_batch(device, experts, top_k, renormalize):
    def route(logits):
        return pyops.topk_route(logits, top_k, renormalize=renormalize)[:2]

    logits = make_logits(4096, experts, torch.bfloat16, device)
    whole = route(logits)
    for rows, size in (4096, 255), (24, 1):
        pieces = zip(*map(route, logits[:rows].split(size)), strict=True)
        assert_same_bits(map(torch.cat, pieces), [part[:rows] for part in whole], f"{size} at a time")
    assert_same_bits(route(laid_out(logits, "reversed_dims")), whole, "transposed")


def test_random_problems(device):
    def check(example):
        tokens, experts, top_k, dtype, layout, renormalize, seed = example
        logits = laid_out(make_logits(tokens, experts, dtype, device, seed), layout)
        check_route(logits, min(top_k, experts), renormalize, device)

    sizes = st.integers(1, 100), st.integers(1, 1024), st.integers(1, 16)
    options = st.sampled_from(FLOAT_DTYPES), st.sampled_from(LAYOUTS), st.booleans(), st.integers(0, 999)
    for_examples(st.tuples(*sizes, *options), check, device, 200)
