"""What an eager call of each op costs the host."""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import pyops
from benchmarks.cases import DTYPE
from benchmarks.expert_weights import ExpertWeights

# A launch blocks once about a thousand are waiting. A burst starts on an idle GPU, which keeps it below that.
_BURST = 100
_ROUNDS = 31


def eager_calls(device: torch.device) -> dict[str, Callable[[], object]]:
    """One decode step of one GPT-OSS sequence."""
    randn = partial(torch.randn, dtype=DTYPE, device=device)
    x, residual, weight = randn(1, 2880), randn(1, 2880), randn(2880)
    q, k, v, sinks = randn(1, 1, 64, 64), randn(1, 1024, 8, 64), randn(1, 1024, 8, 64), randn(64)
    k_cache, v_cache = k.view(64, 16, 8, 64), v.view(64, 16, 8, 64)
    page_table = torch.arange(64, dtype=torch.int32, device=device)[None]
    kv_lens = torch.tensor([1024], dtype=torch.int32, device=device)
    dense = partial(pyops.sink_attention, q, k, v, sinks)
    paged = partial(pyops.paged_sink_attention, q[0], k_cache, v_cache, page_table, kv_lens, sinks)

    calls: dict[str, Callable[[], object]] = {}
    for name, call, result in [
        ("rms_norm", partial(pyops.rms_norm, x, weight, 1e-5), x),
        ("add_rms_norm", partial(pyops.add_rms_norm, x, residual, weight, 1e-5), x),
        ("sink_attention window", partial(dense, window=128), q),
        ("sink_attention full", dense, q),
        ("paged_sink_attention window", partial(paged, window=128), q[0]),
        ("paged_sink_attention full", paged, q[0]),
    ]:
        calls[name] = call
        calls[f"{name} with out="] = partial(call, out=torch.empty_like(result))
    calls["topk_route"] = partial(pyops.topk_route, randn(1, 32), 4)
    qkv, cos_sin, place = randn(1, 80, 64).split([64, 8, 8], dim=1), torch.zeros(1024, 64, device=device), kv_lens - 1
    calls["rope_append_kv"] = partial(pyops.rope_append_kv, *qkv, place, cos_sin, k_cache, v_cache, place)
    calls["sample"] = partial(pyops.sample, randn(1, 201_088), torch.rand(1, device=device))
    return calls | _moe_calls(x, residual, weight)


def _moe_calls(x: Tensor, residual: Tensor, norm_weight: Tensor) -> dict[str, Callable[[], object]]:
    randn = partial(torch.randn, dtype=DTYPE, device=x.device)
    logits, router = randn(1, 32), (randn(32, 2880), randn(32), 4)
    fused = partial(pyops.add_norm_route, x, residual, norm_weight, 1e-5, *router, sort=True)
    routing = pyops.topk_route(logits, 4, sort=True)
    # Narrow experts cost the host what wide ones do, and the GPU keeps up with them.
    layer, narrow_x = ExpertWeights(32, 256, 256, x.device), randn(1, 256)
    return {
        "topk_route sorted": partial(pyops.topk_route, logits, 4, sort=True),
        "sort_routing": partial(pyops.sort_routing, routing.weights, routing.ids, 32),
        "route": partial(pyops.route, x, *router),
        "route sorted": partial(pyops.route, x, *router, sort=True),
        "add_norm_route sorted": fused,
        "add_norm_route sorted with out=": partial(fused, out=torch.empty_like(x)),
        "Mxfp4Experts": partial(layer.mxfp4, narrow_x, routing),
        "DenseExperts": partial(layer.dense, narrow_x, routing),
    }


def yardstick(device: torch.device) -> Callable[[], object]:
    """One of torch's own ops, to show how fast this host is."""
    x = torch.ones(1, 2880, dtype=DTYPE, device=device)
    return partial(torch.add, x, x)


def host_samples_us(call: Callable[[], object]) -> list[float]:
    def burst() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_BURST):
            call()
        return round((time.perf_counter() - start) * 1e6 / _BURST, 3)

    burst()
    samples = [burst() for _ in range(_ROUNDS)]
    torch.cuda.synchronize()
    return samples
