"""The axes that are swept. In a name, N is the size that varies."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from benchmarks.attention import WINDOW
from benchmarks.linear import LINEAR
from benchmarks.options import Fp8
from benchmarks.sweep.inputs import Job, attention, experts, linear, norm, route, sigmoid_topk, topk


class Axis(NamedTuple):
    name: str
    sizes: range
    job: Callable[[int], Job]


def _up_to(last: int, step: int = 1) -> range:
    return range(step, last + 1, step)


def _attention(name: str, **options: Any) -> list[Axis]:
    """The axes that every kind of attention has."""
    job = partial(attention, **options)
    return [
        Axis(f"{name} decode Nx2048", _up_to(256), lambda n: job([1] * n, [2048] * n)),
        Axis(f"{name} decode 1xN", _up_to(131072, 32), lambda n: job([1], [n])),
        Axis(f"{name} 1x32768 qN", _up_to(512), lambda n: job([n], [32768])),
        Axis(f"{name} 32x2048 qN", _up_to(128), lambda n: job([n] * 32, [2048] * 32)),
        Axis(f"{name} prefill 1xN", _up_to(4096), lambda n: job([n], [n])),
    ]


def _beside(num_decodes: int, kv_len: int, q_len: int, long_len: int, window: int | None = None) -> Job:
    return attention([1] * num_decodes + [q_len], [kv_len] * num_decodes + [long_len], window)


_ATTENTION = [
    *_attention("full"),
    *_attention("window", window=WINDOW),
    *_attention("fp8", kind=Fp8),
    *_attention("invariant", batch_invariant=True),
    *_attention("head128", head_dim=128),
    Axis("narrow table decode 16xN", _up_to(8192, 16), lambda n: attention([1] * 16, [n] * 16, is_table_wide=False)),
    Axis("non-causal 1x16384 qN", _up_to(512), lambda n: attention([n], [16384], causal=False)),
    Axis("tree 16x4096 qN", _up_to(64), lambda n: attention([n] * 16, [4096] * 16, is_tree=True)),
    Axis("full Nx4096 q4", _up_to(128), lambda n: attention([4] * n, [4096] * n)),
    Axis("full Nx4096 q16", _up_to(64), lambda n: attention([16] * n, [4096] * n)),
    Axis("full prefill Nx512", _up_to(32), lambda n: attention([512] * n, [512] * n)),
    Axis("window N decode 64x4096", _up_to(4096, 16), lambda n: attention([1] * 64, [4096] * 64, n)),
    Axis("window N prefill 1x4096", _up_to(4096, 16), lambda n: attention([4096], [4096], n)),
    Axis("63 decodes on 1024 and one on N", _up_to(131072, 1024), lambda n: _beside(63, 1024, 1, n)),
    Axis("63 decodes on 1024 and q16 on N", _up_to(131072, 1024), lambda n: _beside(63, 1024, 16, n)),
    Axis("63 decodes on 4096 and qN on 32768", _up_to(512), lambda n: _beside(63, 4096, n, 32768)),
    Axis("window 63 decodes and qN", _up_to(2048), lambda n: _beside(63, 4096, n, 4096, WINDOW)),
    Axis("N decodes on 2048 and q512 on 2048", _up_to(256), lambda n: _beside(n, 2048, 512, 2048)),
    Axis("N q16 on 256 and one on 65536", _up_to(64), lambda n: attention([16] * (n + 1), [256] * n + [65536])),
]


def _experts(count: int) -> list[Axis]:
    tokens = 8 * count
    return [
        Axis(f"experts E{count} N", _up_to(4096), partial(experts, count)),
        Axis(f"experts E{count} N same", _up_to(2048), lambda n: experts(count, n, n)),
        Axis(f"experts E{count} {tokens}, N the same", _up_to(tokens), partial(experts, count, tokens)),
    ]


def _routing(name: str, job: Callable[[int, int], Job]) -> list[Axis]:
    return [
        *(Axis(f"{name} E{count} N", _up_to(16384), partial(job, count)) for count in (32, 128)),
        *(Axis(f"{name} EN {tokens}", _up_to(1024, 8), partial(job, num_tokens=tokens)) for tokens in (16, 2048)),
    ]


_NORM = [
    Axis("rms_norm N", _up_to(16384), norm),
    Axis("add_rms_norm N", _up_to(16384), partial(norm, with_residual=True)),
    *(Axis(f"rms_norm {tokens} of width N", _up_to(32768, 256), partial(norm, tokens)) for tokens in (16, 2048)),
]

FAMILIES = {
    "attention": _ATTENTION,
    "experts": [*_experts(32), *_experts(128)],
    "routing": [
        *_routing("topk", topk),
        *_routing("topk sort", partial(topk, sort=True)),
        Axis("topk grouped E256 N", _up_to(16384), partial(sigmoid_topk, 256, num_groups=8, top_groups=4)),
        Axis("topk sigmoid EN 64", _up_to(1024, 8), partial(sigmoid_topk, num_tokens=64)),
        *_routing("route", route),
        *_routing("add_norm_route", partial(route, with_norm=True)),
    ],
    "norm": _NORM,
    "linear": [
        Axis(case.name.removesuffix("1") + "N", _up_to(1024), partial(linear, case))
        for case in LINEAR
        if case.num_tokens == 1
    ],
}
