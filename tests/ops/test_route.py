"""route and add_norm_route against the float64 formulas."""

import math
from dataclasses import dataclass

import pytest
import torch
from hypothesis import strategies as st

import pyops

from . import formulas
from .support import (
    FLOAT_DTYPES,
    HALF_DTYPES,
    LAYOUTS,
    Random,
    assert_gaps_untouched,
    assert_same_bits,
    assert_sorted,
    assert_within,
    for_examples,
    grid,
    int32,
    laid_out,
    poisoned_allocations,
)
from .test_topk_route import EXPERTS, make_logits


@dataclass(frozen=True)
class Router:
    tokens: int = 9
    experts: int = 32
    top_k: int = 4
    hidden: int = 96
    dtype: torch.dtype = torch.bfloat16
    bias: str | None = "same"  # or "fp32"
    fp32_norm_weight: bool = False
    eps: float = 1e-5
    renormalize: bool = True
    sort: bool = True
    layout: str = "contiguous"
    weight_layout: str = "contiguous"
    out: str = "new"  # or "x", or a layout
    seed: int = 0

    def check(self, device):
        """Checks both ops."""
        random = Random(device, self.seed)

        def learned(shape, fp32=False, std=1.0):
            return laid_out(random.normal(shape, torch.float32 if fp32 else self.dtype, std), self.weight_layout)

        x, residual = (laid_out(t, self.layout) for t in random.normal((2, self.tokens, self.hidden), self.dtype))
        weight = learned((self.experts, self.hidden), std=2 / math.sqrt(self.hidden))
        bias = learned((self.experts,), self.bias == "fp32") if self.bias else None
        norm_weight = learned((self.hidden,), self.fp32_norm_weight)
        router, options = (weight, bias, self.top_k), {"renormalize": self.renormalize, "sort": self.sort}

        with poisoned_allocations():
            routing = pyops.route(x, *router, **options)
        self.verify(routing, x, weight, bias, f"route of {self}")

        label, before, total = f"add_norm_route of {self}", x.clone(), (x.double() + residual.double()).to(self.dtype)
        out = None if self.out == "new" else x if self.out == "x" else laid_out(torch.full_like(x, math.nan), self.out)
        with poisoned_allocations():
            normed, routing = pyops.add_norm_route(x, residual, norm_weight, self.eps, *router, **options, out=out)
        assert normed.dtype == self.dtype and (out is None or normed is out)
        assert_same_bits(residual, total, f"residual in {label}")
        assert_within(normed, formulas.rms_norm(total, norm_weight, self.eps), label)
        self.verify(routing, normed, weight, bias, label)
        for written in residual, normed:
            assert_gaps_untouched(written, label)
        if out is not x:
            assert_same_bits(x, before, f"x after {label}")

    def verify(self, routing, x, weight, bias, label):
        ids = routing.ids
        assert (routing.weights.dtype, ids.dtype, ids.shape) == (torch.float32, torch.int32, (self.tokens, self.top_k))
        assert all(len(set(row) & set(range(self.experts))) == self.top_k for row in ids.tolist()), label
        weights, gaps, allowed = formulas.route(x, weight, bias, ids, self.renormalize)
        assert_within(gaps, (0.0, allowed), f"ids in {label}")
        assert_within(routing.weights, weights, f"weights in {label}")
        if self.sort:
            assert_sorted(routing, self.experts, label)
        else:
            assert routing[2:] == (None, None)


@grid("experts", EXPERTS)
def test_expert_counts(device, experts):
    for top_k in sorted({min(k, experts) for k in (1, 4, 7, 16)}):
        Router(17, experts, top_k, renormalize=top_k != 7).check(device)


@grid("dtype", FLOAT_DTYPES)
@grid("hidden", [1, 7, 64, 1001, 2880, 8200])
def test_hidden_sizes(device, hidden, dtype):
    for bias in "same", "fp32", None:
        Router(hidden=hidden, dtype=dtype, bias=bias, fp32_norm_weight=bias is None).check(device)


@grid("tokens", [0, 1, 2, 63, 64, 65, 4097])
@grid("sort", [False, True])
def test_token_counts(device, tokens, sort):
    Router(tokens, sort=sort).check(device)


@pytest.mark.cuda
@grid("experts", [6, 32, 48, 100, 128, 160, 512])
@grid("hidden", [32, 1056, 2880, 3360, 4096, 5120, 6144, 7168, 12_320])
def test_every_shape_of_tile(hidden, experts):
    for index, tokens in enumerate([1, 7, 33, 64, 65, 300, 1500, 9000 if hidden <= 2880 else 700]):
        options = {"dtype": HALF_DTYPES[index % 2], "out": ["x", "x", "new"][index % 3], "fp32_norm_weight": index > 5}
        Router(tokens, experts, hidden=hidden, **options).check("cuda")


@pytest.mark.cuda
def test_more_tiles_than_counters():
    Router(66_000, 300, top_k=2, hidden=32, out="x").check("cuda")


@grid("dtype", FLOAT_DTYPES)
@grid("tokens, hidden", [(5, 2880), (100, 2880), (5, 1001), (5, 8192), (700, 2304), (700, 2880), (700, 7168)])
def test_the_norm_has_the_bits_of_add_rms_norm(device, tokens, hidden, dtype):
    random = Random(device)
    (x, residual), weight = random.normal((2, tokens, hidden), dtype), random.normal((9, hidden), dtype)
    want = pyops.add_rms_norm(x, residual.clone(), weight[0], 1e-5)
    assert_same_bits(pyops.add_norm_route(x, residual, weight[0], 1e-5, weight, None, 4)[0], want)


@grid("layout", LAYOUTS)
def test_strides(device, layout):
    for out in "new", "x", layout:
        Router(layout=layout, out=out).check(device)
    Router(weight_layout=layout).check(device)


def test_broadcast_inputs(device):
    random = Random(device)
    x, weight = random.normal((1, 96), torch.bfloat16).expand(9, 96), random.normal((32, 96), torch.bfloat16, 0.2)
    bias = weight[0, 0].expand(32)
    Router().verify(pyops.route(x, weight, bias, 4, sort=True), x, weight, bias, "route")
    normed, routing = pyops.add_norm_route(x, x.new_zeros(9, 96), weight[1], 1e-5, weight, bias, 4, sort=True)
    assert_within(normed, formulas.rms_norm(x, weight[1], 1e-5))
    Router().verify(routing, normed, weight, bias, "add_norm_route")


def _norm_ones_and_route(x, *router, **options):
    """The norm of a row of ones is `norm_weight`, here the one row of `x`."""
    ones = torch.ones_like(x)
    return pyops.add_norm_route(ones, torch.zeros_like(x), x[0], 0.0, *router, **options)[1]


@pytest.fixture(params=[pyops.route, _norm_ones_and_route], ids=["route", "add_norm_route"])
def route_row(request):
    """Either op, with route's signature, for one token."""
    return request.param


@grid("dtype", HALF_DTYPES)
def test_selection_is_on_fp32_logits(device, route_row, dtype):
    """Rounded to the dtype, the logits 1 + e / 2**16 would all tie."""
    x, weight = torch.zeros(1, 64, dtype=dtype, device=device), torch.ones(8, 64, dtype=dtype, device=device)
    x[0, 0], x[0, 40] = 1, 2**-8
    steps = torch.arange(8, device=device)
    assert route_row(x, weight, None, 4).ids.tolist() == [[0, 1, 2, 3]]
    assert route_row(x, weight, 1 + steps / 2**16, 4).ids.tolist() == [[7, 6, 5, 4]]
    weight[:, 40] = steps / 2**8
    assert route_row(x, weight, None, 4).ids.tolist() == [[7, 6, 5, 4]]


def test_logits_may_exceed_the_range_of_fp16(device, route_row):
    x = torch.full((1, 64), 256.0, dtype=torch.float16, device=device)
    routing = route_row(x, x * torch.arange(8, device=device)[:, None], None, 2)
    assert (routing.ids.tolist(), routing.weights.tolist()) == ([[7, 6]], [[1, 0]])


@grid("renormalize", [True, False])
def test_ties_nan_and_infinities_rank_as_in_topk_route(device, route_row, renormalize):
    """The logits are the bias."""
    x, weight = torch.ones(1, 64, device=device), torch.zeros(40, 64, device=device)
    for logits in make_logits(24, 40, torch.float32, device):
        routing = route_row(x, weight, logits, 7, renormalize=renormalize)
        weights, ids = formulas.topk_route(logits[None], 7, renormalize)
        assert_same_bits(routing.ids, ids)
        assert_within(routing.weights, weights)


def test_a_nan_token_gets_valid_ids_and_spoils_no_other(device):
    random = Random(device)
    x, weight = random.normal((5, 96), torch.bfloat16), random.normal((32, 96), torch.bfloat16)

    def both():
        _, fused = pyops.add_norm_route(x, torch.zeros_like(x), weight[0], 1e-5, weight, None, 4, sort=True)
        return pyops.route(x, weight, None, 4, sort=True), fused

    wants = both()
    x[2, 50] = math.nan
    for got, want in zip(both(), wants, strict=True):
        want.weights[2], want.ids[2] = 0.25, int32([0, 1, 2, 3], device)
        assert_same_bits(got[:2], want[:2])
        assert_sorted(got, 32)


@grid("dtype", HALF_DTYPES)
def test_the_router_sees_the_rounded_output(device, dtype):
    """Each logit is one normalised value. They rise with the id until they are rounded, and then tie."""
    x, weight = torch.ones(3, 64, dtype=dtype, device=device), torch.eye(8, 64, dtype=dtype, device=device)
    norm_weight = 1 + torch.arange(64, device=device) / 2**18
    normed, routing = pyops.add_norm_route(x, torch.zeros_like(x), norm_weight, 0.0, weight, None, 4)
    assert_same_bits(normed, x)
    assert (routing.ids.tolist(), routing.weights.tolist()) == ([[0, 1, 2, 3]] * 3, [[0.25] * 4] * 3)


def test_the_norm_rounds_once(device):
    x = torch.tensor([[3, 4] * 1440], dtype=torch.bfloat16, device=device)
    normed, _ = pyops.add_norm_route(x, torch.zeros_like(x), torch.full_like(x[0], 3), 1e-5, x.clone(), None, 1)
    assert normed.tolist() == [[2.546875, 3.390625] * 1440]


def test_random_problems(device):
    layouts = st.sampled_from(LAYOUTS)
    cases = st.integers(1, 1024).flatmap(
        lambda experts: st.builds(
            Router,
            tokens=st.integers(1, 100),
            experts=st.just(experts),
            top_k=st.integers(1, min(16, experts)),
            hidden=st.integers(1, 300),
            dtype=st.sampled_from(FLOAT_DTYPES),
            bias=st.sampled_from(["same", "fp32", None]),
            fp32_norm_weight=st.booleans(),
            eps=st.sampled_from([1e-5, 0.5]),
            renormalize=st.booleans(),
            sort=st.booleans(),
            layout=layouts,
            weight_layout=layouts,
            out=st.sampled_from(["new", "x", *LAYOUTS]),
            seed=st.integers(0, 999),
        )
    )
    for_examples(cases, lambda case: case.check(device), device, 100)
