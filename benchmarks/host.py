"""What an eager call of each op costs the host."""

import time
from collections.abc import Callable
from functools import partial

import torch

import pyops
from benchmarks.cases import DTYPE

# A launch blocks once about a thousand are waiting. A burst starts on an idle GPU and stays far below that.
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
    return calls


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
