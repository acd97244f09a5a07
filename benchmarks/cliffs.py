"""Attention at shapes near the main cases', which shows whether the kernels were tuned to those alone."""

from dataclasses import replace

from benchmarks.attention import WINDOW, Attention

_KINDS = {"window": WINDOW, "full": None}
_OTHER_WINDOWS = 64, 512, 1024, 4096


def _prefill(kind: str, window: int | None, batch: int, length: int) -> Attention:
    return Attention(f"{kind} prefill {batch}x{length}", [length] * batch, [length] * batch, window)


def _decode(kind: str, window: int | None, batch: int, kv_len: int) -> Attention:
    # Triton compiles anew for each window, count of heads and remainder of the batch, at seconds a time.
    return Attention(f"{kind} decode {batch}x{kv_len}", [1] * batch, [kv_len] * batch, window, with_triton=False)


_NEIGHBOURS = [
    *(_prefill(*kind, *size) for kind in _KINDS.items() for size in [(1, 1000), (1, 5000), (13, 700)]),
    _decode("window", WINDOW, 17, 1000),
    _decode("window", WINDOW, 70, 1000),
    _decode("full", None, 17, 3000),
    _decode("full", None, 70, 4096),
]

_WINDOWS = [
    *(_prefill(f"window {window}", window, 1, 8192) for window in _OTHER_WINDOWS),
    *(_decode(f"window {window}", window, 64, window + 1000) for window in _OTHER_WINDOWS),
]

_USUAL = [
    *(_prefill(*kind, 1, 8192) for kind in _KINDS.items()),
    _decode("window", WINDOW, 64, 1000),
    _decode("full", None, 64, 4096),
]
_PAGES_OF_64 = [replace(case, name=f"{case.name} page 64", page_size=64) for case in _USUAL]

# One GPU's share of an 8-way split.
_ONE_KV_HEAD = [
    replace(case, name=f"{case.name} 8 on 1", num_q_heads=8, num_kv_heads=1)
    for case in [*_USUAL, _decode("full", None, 1, 32768)]
]

_SPECULATIVE = [
    *(Attention(f"window decode 32 q{q_len}", [q_len] * 32, [1000] * 32, WINDOW) for q_len in (2, 8)),
    *(Attention(f"full decode 32x4096 q{q_len}", [q_len] * 32, [4096] * 32) for q_len in (2, 8)),
    *(Attention(f"full decode 1x32768 q{q_len}", [q_len], [32768]) for q_len in (2, 4, 8)),
]

CLIFFS = _NEIGHBOURS + _WINDOWS + _PAGES_OF_64 + _ONE_KV_HEAD + _SPECULATIVE
