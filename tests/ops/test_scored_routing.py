"""Sigmoid, biased and grouped routing, against the float64 formula and against transformers' routers."""

import importlib
import itertools
import math
from dataclasses import dataclass, replace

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
    assert_same_bits,
    assert_sorted,
    assert_within,
    for_examples,
    grid,
    int32,
    laid_out,
    moved,
    poisoned_allocations,
)
from .test_topk_route import EXPERTS, INF, NAN, make_logits

MODES = list(itertools.product(["sigmoid", "softmax"], [True, False], [True, False]))


@dataclass(frozen=True)
class Scored:
    tokens: int = 67
    experts: int = 256
    top_k: int = 8
    scoring: str = "sigmoid"
    biased: bool = True
    renormalize: bool = True
    num_groups: int = 1
    top_groups: int = 1
    scale: float = 2.5
    dtype: torch.dtype = torch.bfloat16
    layout: str = "contiguous"
    hidden: int = 96
    seed: int = 0

    def in_every_mode(self):
        return [replace(self, scoring=s, biased=b, renormalize=r) for s, b, r in MODES]

    def options(self, device):
        std = 0.1 if self.scoring == "sigmoid" else 0.02
        bias = laid_out(Random(device, self.seed + 1).normal((self.experts,), torch.float32, std), self.layout)
        options = {key: getattr(self, key) for key in ("renormalize", "scoring", "num_groups", "top_groups", "scale")}
        return options | {"selection_bias": bias if self.biased else None}

    def verify(self, routing, logits, options, error=0.0):
        weights, ids, is_clear = formulas.scored_route(logits, self.top_k, **options, error=error)
        assert is_clear.sum() >= self.tokens // 2, f"{self} leaves too little to judge"
        got_weights, got_ids = (part.to(logits.device) for part in routing[:2])
        assert all(len(set(row) & set(range(self.experts))) == self.top_k for row in got_ids.tolist()), self
        assert_same_bits(got_ids[is_clear], ids[is_clear], f"ids of {self}")
        assert_within(got_weights[is_clear], [part[is_clear] for part in weights], f"weights of {self}")
        assert_sorted(routing._replace(ids=got_ids), self.experts, str(self))

    def check_topk(self, device, home=None):
        """The inputs are made, and the formula computed, on `home`."""
        home = home or device
        logits = laid_out(make_logits(self.tokens, self.experts, self.dtype, home, self.seed), self.layout)
        options = self.options(home)
        on_device = {key: moved(value, device) for key, value in options.items()}
        with poisoned_allocations():
            routing = pyops.topk_route(moved(logits, device), self.top_k, sort=True, **on_device)
        self.verify(routing, logits, options)

    def check_routers(self, device):
        random, options = Random(device, self.seed), self.options(device)
        x, residual = (laid_out(t, self.layout) for t in random.normal((2, self.tokens, self.hidden), self.dtype))
        weight = random.normal((self.experts, self.hidden), self.dtype, 1 / math.sqrt(self.hidden))
        bias, norm_weight = random.normal((self.experts,), self.dtype, 0.1), random.normal((self.hidden,), self.dtype)

        def verify(routing):
            logits, error = formulas.linear(x, weight, bias)
            self.verify(routing, logits, options, error.amax(-1, keepdim=True))

        with poisoned_allocations():
            verify(pyops.route(x, weight, bias, self.top_k, sort=True, **options))
            total = residual.clone()
            normed = pyops.add_rms_norm(x, total, norm_weight, 1e-5)
            router = weight, bias, self.top_k
            verify(pyops.add_norm_route(x, residual, norm_weight, 1e-5, *router, sort=True, out=x, **options)[1])
        assert_same_bits([x, residual], [normed, total], f"the norm of {self}")


@grid("experts", EXPERTS)
def test_expert_counts(device, experts):
    for index, top_k in enumerate(sorted({min(k, experts) for k in (1, 8, 16)})):
        for case in Scored(experts=experts, top_k=top_k, dtype=FLOAT_DTYPES[(index + experts) % 3]).in_every_mode():
            case.check_topk(device)


@grid(
    "experts, num_groups, top_groups, top_k",
    [
        (256, 8, 4, 8),  # DeepSeek-V3
        (160, 8, 3, 6),  # DeepSeek-V2
        (4, 2, 1, 2),  # every eligible expert is chosen
        (128, 2, 1, 8),
        (128, 64, 8, 16),
        (255, 5, 2, 7),  # rows that end within a batch of loads
        (384, 3, 3, 8),  # no group is left out
        (396, 9, 1, 16),
        (512, 32, 1, 8),  # the eligible experts lie in half of the lanes
        (990, 33, 5, 8),  # more groups than lanes
        (1024, 2, 1, 16),
        (1024, 512, 8, 16),  # the most shared memory
    ],
)
def test_groups(device, experts, num_groups, top_groups, top_k):
    for index, case in enumerate(Scored(67, experts, top_k).in_every_mode()):
        replace(case, num_groups=num_groups, top_groups=top_groups, dtype=FLOAT_DTYPES[index % 3]).check_topk(device)


def test_groups_of_one(device):
    for scoring in "sigmoid", "softmax":
        Scored(experts=40, scoring=scoring, biased=False, num_groups=40, top_groups=9).check_topk(device)


@grid("tokens", [0, 1, 4, 5, 64, 65, 4097])
def test_token_counts(device, tokens):
    case = Scored(tokens, num_groups=8, top_groups=4)
    case.check_topk(device)
    case.check_routers(device)


@grid("layout", LAYOUTS)
def test_strides(device, layout):
    case = Scored(9, 24, num_groups=3, top_groups=2, layout=layout)
    case.check_topk(device)
    case.check_routers(device)


@grid("dtype", FLOAT_DTYPES)
def test_routers_in_every_mode(device, dtype):
    for case in Scored(19, 1024, num_groups=16, top_groups=3, dtype=dtype).in_every_mode():
        case.check_routers(device)


@pytest.mark.cuda
@grid("experts, hidden", [(10, 32), (128, 4096), (100, 2880), (160, 5120), (256, 7168), (1024, 1056), (600, 12_320)])
def test_every_router_stores_its_logits(experts, hidden):
    for index, tokens in enumerate([1, 7, 33, 64, 65, 300, 5000 if hidden <= 4096 else 700]):
        Scored(tokens, experts, 4, hidden=hidden, dtype=HALF_DTYPES[index % 2]).check_routers("cuda")


@grid("num_groups, top_groups", [(1, 1), (8, 4)])
@grid("dtype", FLOAT_DTYPES)
def test_many_good_experts_in_a_few_lanes(device, dtype, num_groups, top_groups):
    """Every 32nd expert is favoured, so the best of each lane says little about the row's."""
    case = Scored(experts=1024, top_k=16, num_groups=num_groups, top_groups=top_groups)
    logits, options = Random(device).normal((case.tokens, 1024), dtype), case.options(device)
    options["selection_bias"].view(32, 32)[:, :3] += 1
    case.verify(pyops.topk_route(logits, 16, sort=True, **options), logits, options)


GROUPS = {"num_groups": 3, "top_groups": 1}


@grid("dtype", FLOAT_DTYPES)
@grid(
    "row, bias, options, ids, weights",
    [
        ([0, 0, INF, -INF], None, {}, [2, 0], [2 / 3, 1 / 3]),
        ([0, 0, INF, -INF], None, {"renormalize": False, "scale": 4}, [2, 0], [4, 2]),
        ([0, 0, INF, -INF], [0, 0.75, 0, 0], {}, [1, 2], [1 / 3, 2 / 3]),  # the bias chooses, but does not weigh
        ([0, 0, INF, -INF], [0.5, 0, 0, 1], {}, [0, 2], [1 / 3, 2 / 3]),  # three tie
        ([20, 30, 40], None, {}, [2, 1], [0.5, 0.5]),  # with no bias, scores that round alike rank as their logits
        ([INF, 0, 0], [-INF, NAN, 0], {}, [2, 0], [1 / 3, 2 / 3]),
        ([NAN, 0, NAN], [9, -9, 9], {}, [1, 0], [1, 0]),
        ([NAN] * 3, [1, 2, 3], {}, [0, 1], [0, 0]),
        ([-INF] * 3, [1, 2, 3], {}, [2, 1], [0, 0]),
        ([-88] * 3, None, {}, [0, 1], [0, 0]),  # a subnormal score counts as 0
        ([-87, -87.5], None, {}, [0, 1], [1, 0]),
        ([0, 0, INF, -INF, 0, 0], None, GROUPS, [2, 3], [1, 0]),  # by the best score
        ([0, 0, INF, -INF, 0, 0], [0, 0, 0, 0, 0, 0.1], GROUPS, [5, 4], [0.5, 0.5]),  # by the best two
        ([0, 0, INF, -INF, 0, 0], [0] * 6, GROUPS, [0, 1], [0.5, 0.5]),  # groups tie
        ([0] * 6, [-9, -9, -8, -7, -9, -9], GROUPS, [3, 2], [0.5, 0.5]),  # no score is so low that a group gets back in
        ([-1, -1, NAN, 0, -1, -1], None, GROUPS, [3, 2], [1, 0]),  # not even NaN
        ([INF, NAN, 0, 0, -1, -1], [0] * 6, GROUPS, [2, 3], [0.5, 0.5]),  # a sum with NaN in it ranks last
        ([0, 0, -INF], [0, 0.1, 0.55], {"scoring": "softmax"}, [1, 2], [1, 0]),
        ([0, 0, 0, 0], [0, 0, 0.1, 0.2], {"scoring": "softmax", "renormalize": False}, [3, 2], [0.25, 0.25]),
        ([500, 0, 0], [-2, 0, 0], {"scoring": "softmax"}, [1, 2], [0.5, 0.5]),  # their scores underflow
    ],
)
def test_rows_by_hand(device, row, bias, options, ids, weights, dtype):
    bias = bias and torch.tensor(bias, dtype=torch.float32, device=device)
    logits = torch.tensor([row], dtype=dtype, device=device)
    routing = pyops.topk_route(logits, 2, selection_bias=bias, **{"scoring": "sigmoid"} | options)
    assert_same_bits(routing.ids, int32([ids], device))
    assert_within(routing.weights, ([weights], 1e-6))
    assert routing[2:] == (None, None)


@grid("biased", [True, False])
def test_a_nan_of_all_ones_can_be_chosen(device, biased):
    nans = int32([[-1] * 4], device).view(torch.float32)
    options = {"scoring": "sigmoid", "selection_bias": nans[0] if biased else None, "num_groups": 2}
    assert pyops.topk_route(nans, 2, **options).ids.tolist() == [[0, 1]]


@grid("tokens", [1, 33, 700])
def test_scale_alone_multiplies_the_weights(device, tokens):
    random = Random(device)
    x, weight = random.normal((tokens, 2880), torch.bfloat16), random.normal((32, 2880), torch.bfloat16, 0.03)
    for op in [
        lambda **options: pyops.topk_route(x[:, :40], 4, **options),
        lambda **options: pyops.route(x, weight, None, 4, **options),
    ]:
        plain, scaled = op(), op(scale=-2.5)
        assert_same_bits(scaled.ids, plain.ids)
        assert_within(scaled.weights, (-2.5 * plain.weights, 8 * formulas.FP32_SLACK * plain.weights))


@grid("experts, num_groups, top_groups", [(40, 1, 1), (256, 8, 4), (1000, 10, 3)])
def test_a_row_has_the_same_bits_in_any_batch(device, experts, num_groups, top_groups):
    logits = make_logits(1024, experts, torch.bfloat16, device)
    for case in Scored(experts=experts, num_groups=num_groups, top_groups=top_groups).in_every_mode():
        options = case.options(device)
        whole = pyops.topk_route(logits, 8, **options)[:2]
        for rows, size in (1024, 255), (12, 1):
            pieces = [pyops.topk_route(piece, 8, sort=True, **options)[:2] for piece in logits[:rows].split(size)]
            assert_same_bits(map(torch.cat, zip(*pieces, strict=True)), [part[:rows] for part in whole], str(case))


def test_batch_invariant_routers(device):
    """On a GPU there are more tiles than counters, so the logits come from several launches."""
    random, options = Random(device), Scored(num_groups=8, top_groups=4).options(device) | {"batch_invariant": True}
    tokens = 8300 if device == "cuda" else 130
    x, weight = random.normal((tokens, 1056), torch.bfloat16), random.normal((256, 1056), torch.bfloat16, 0.03)
    for op in [
        lambda x: pyops.route(x, weight, None, 8, **options),
        lambda x: pyops.add_norm_route(x, x.clone(), 30 * weight[0], 1e-5, weight, None, 8, **options)[1],
    ]:
        whole = op(x)[:2]
        for count in 1, 9, 64, 120:
            assert_same_bits(op(x[-count:])[:2], [part[-count:] for part in whole], f"the last {count}")


DEEPSEEK_V3 = {"n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4}
DEEPSEEK_V3 |= {"routed_scaling_factor": 2.5, "norm_topk_prob": True}
NO_GROUPS = DEEPSEEK_V3 | {"n_group": 1, "topk_group": 1}
DEEPSEEK_V2 = {"n_routed_experts": 160, "num_experts_per_tok": 6, "n_group": 8, "topk_group": 3}
DEEPSEEK_V2 |= {"routed_scaling_factor": 16.0, "norm_topk_prob": False, "topk_method": "group_limited_greedy"}


@pytest.mark.parametrize(
    "family, prefix, settings",
    [
        pytest.param("deepseek_v3", "DeepseekV3", DEEPSEEK_V3, id="deepseek_v3"),
        pytest.param("deepseek_v3", "DeepseekV3", DEEPSEEK_V3 | {"norm_topk_prob": False}, id="unnormalized"),
        pytest.param("deepseek_v3", "DeepseekV3", NO_GROUPS | {"n_routed_experts": 384}, id="kimi_k2"),
        pytest.param("deepseek_v3", "DeepseekV3", DEEPSEEK_V3 | {"n_routed_experts": 1024}, id="1024"),
        pytest.param("glm4_moe", "Glm4Moe", NO_GROUPS | {"n_routed_experts": 160}, id="glm_4.5"),
        pytest.param("glm4_moe", "Glm4Moe", NO_GROUPS | {"n_routed_experts": 128}, id="glm_4.5_air"),
        pytest.param("deepseek_v2", "DeepseekV2", DEEPSEEK_V2, id="deepseek_v2"),
    ],
)
@torch.no_grad()
def test_against_transformers(device, family, prefix, settings):
    """Its choices come in no order, and either way in a tie, which fp32 logits leave to few rows."""
    pytest.importorskip("transformers")
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    config = getattr(module, f"{prefix}Config")(hidden_size=256, **settings)
    router, random = getattr(module, f"{prefix}TopkRouter")(config).to(device), Random(device)
    x, weight = random.normal((500, 256), torch.bfloat16), random.normal(router.weight.shape, torch.bfloat16, 1 / 16)
    router.weight.copy_(weight)
    bias = getattr(router, "e_score_correction_bias", None)
    if bias is not None:
        bias.copy_(random.normal(bias.shape, torch.float32, 0.1))
    options = {
        "scoring": "softmax" if bias is None else "sigmoid",
        "selection_bias": bias,
        "num_groups": config.n_group,
        "top_groups": config.topk_group,
        "renormalize": config.norm_topk_prob,
        "scale": config.routed_scaling_factor,
    }

    def by_expert(weights, ids):
        return torch.zeros(len(x), len(weight), device=device).scatter(1, ids.long(), weights)

    logits, *theirs = router(x)
    top_k = config.num_experts_per_tok
    is_clear = formulas.scored_route(logits, top_k, **options, error=1e-5)[2]
    assert is_clear.sum() > 0.8 * len(x)
    want = by_expert(*theirs)[is_clear]
    for routing in pyops.topk_route(logits, top_k, **options), pyops.route(x, weight, None, top_k, **options):
        assert_within(by_expert(*routing[:2])[is_clear], (want, 2e-5 * want))


def test_random_problems(device):
    @st.composite
    def cases(draw):
        num_groups = draw(st.integers(1, 40))
        size, top_groups = draw(st.integers(2, 1024 // num_groups)), draw(st.integers(1, num_groups))
        top_k = draw(st.integers(1, min(16, size * top_groups)))
        case = Scored(draw(st.integers(24, 100)), num_groups * size, top_k, *draw(st.sampled_from(MODES)))
        inputs = {"dtype": draw(st.sampled_from(FLOAT_DTYPES)), "layout": draw(st.sampled_from(LAYOUTS))}
        return replace(case, num_groups=num_groups, top_groups=top_groups, seed=draw(st.integers(0, 999)), **inputs)

    for_examples(cases(), lambda case: case.check_topk(device), device, 150)
