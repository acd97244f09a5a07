"""Joins results of attention over parts of the keys."""

import torch
from torch import Tensor

from pyops.ops._registration import register
from pyops.reference import merge as reference


def _fake(out_a: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return out_a.new_empty(out_a.shape), out_a.new_empty(out_a.shape[:-1], dtype=torch.float32)


_merge_attention = register("merge_attention", reference.merge_attention, _fake)


def merge_attention(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, *, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The `(out, lse)` of attention over both of two disjoint sets of keys, from each set's.

    Give the sinks to only one of the two calls. A side whose lse is `-inf` adds nothing, whatever its output holds;
    two give zeros and `-inf`. An input that is not contiguous is copied first.

    Args:
        out_a: `[..., dim]` in bf16, fp16 or fp32, with `dim` a multiple of 8 up to 4096.
        lse_a: fp32 `[...]`, a natural log, as `return_lse=True` gives it.
        out_b: like `out_a`, as `lse_b` is like `lse_a`.
        out: where to write the result: contiguous, and aligned to 16 bytes. It may be `out_a` or `out_b`.
    """
    merged: tuple[Tensor, Tensor] = _merge_attention((out_a, lse_a, out_b, lse_b), out)
    return merged
