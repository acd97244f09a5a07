"""The routers' gradients against their float64 formulas."""

import math
from functools import partial

import torch

import pyops

from . import gradients
from .gradients import check, learning
from .support import FLOAT_DTYPES, Random, grid
from .workloads import Call

CHOICES = [
    {},
    {"renormalize": False, "scale": 2.5},
    {"scoring": "sigmoid"},
    {"scoring": "sigmoid", "renormalize": False, "scale": 0.5, "selection_bias": ...},
    {"scoring": "sigmoid", "scale": 2.5, "selection_bias": ..., "num_groups": 3, "top_groups": 2},
    {"selection_bias": ..., "num_groups": 2},
]


def _choice(random, options):
    return {"top_k": 3, **options} | (
        {"selection_bias": random.normal((12,), torch.float32)} if "selection_bias" in options else {}
    )


@grid("dtype", FLOAT_DTYPES)
@grid("options", CHOICES)
def test_topk_route(device, dtype, options):
    random = Random(device)
    logits = random.normal((9, 12), dtype, 2.0)
    logits[::2, 5] = -math.inf
    call = Call(pyops.topk_route, {"logits": logits, **_choice(random, options)})
    check(call, partial(gradients.topk_route, call()[1]))


@grid("options", [each for each in CHOICES if "selection_bias" not in each])  # which could choose -inf, but not NaN
def test_a_nan_logit_gets_no_gradient_and_spoils_none(device, options):
    random = Random(device)
    logits, choice = random.normal((9, 12), torch.float32), _choice(random, options)

    def gradient(filler):
        call, leaves = learning(
            Call(pyops.topk_route, {"logits": logits.index_fill(1, torch.tensor([5], device=device), filler), **choice})
        )
        return gradients.gradients(call(), leaves)["logits"]

    assert not gradient(math.nan)[:, 5].any()
    torch.testing.assert_close(gradient(math.nan), gradient(-math.inf))


@grid(
    "dtype, tokens, has_bias",
    [(torch.bfloat16, 70, True), (torch.float16, 9, False), (torch.float32, 9, True), (torch.float32, 0, True)],
)
@grid("options", CHOICES)
@grid("norms", [False, True])
def test_routers(device, dtype, tokens, has_bias, options, norms):
    random = Random(device)
    x, weight = random.normal((tokens, 96), dtype), random.normal((12, 96), dtype, 0.2)
    router = {"x": x, "weight": weight, "bias": random.normal((12,), dtype) if has_bias else None, "sort": has_bias}
    call = Call(pyops.route, router | _choice(random, options))
    if not norms:
        check(call, partial(gradients.route, call()[1]))
        return
    norm = {"residual": random.normal(x.shape, dtype), "norm_weight": random.normal((96,), dtype), "eps": 0.1}
    call = Call(pyops.add_norm_route, call.arguments | norm)
    check(call, partial(gradients.add_norm_route, dtype, call()[2]), noise=8)  # as with round_first
