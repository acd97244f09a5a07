"""From logits to tokens."""

import torch
from torch import Tensor

from pyops.ops._registration import register
from pyops.reference import sampling as reference

_sample = register("sample", reference.sample, lambda logits, *_: logits.new_empty(logits.shape[:1], dtype=torch.int64))


def sample(
    logits: Tensor,
    uniforms: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
) -> Tensor:
    """Draws a token from each row, and returns int64 `[rows]`: -1 where the largest logit is not finite.

    The options apply in the order below, as in transformers, and tokens with equal logits are kept or dropped together.
    Each is a number, or a tensor `[rows]`: int32 or int64 for `top_k`, and fp32 or fp64 for the others. A tensor's
    values are clamped to their range, and NaN gives -1.

    Args:
        logits: `[rows, vocab]` in bf16, fp16 or fp32, with any strides. A token at `-inf` is never drawn.
        uniforms: fp32 or fp64 `[rows]` in `[0, 1)`, the only source of chance. The result is the first kept token, in
            the order of ids, at which the cumulative probability passes this.
        temperature: divides the logits. 0 takes the lowest id among the largest.
        top_k: keeps this many of the likeliest tokens. 0 keeps all.
        top_p: keeps the fewest of the likeliest that hold this share of what is left.
        min_p: keeps those that are at least this share as likely as the likeliest.
    """
    options = *_split(temperature), *_split(top_k), *_split(top_p), *_split(min_p)
    tokens: Tensor = _sample((logits, uniforms, *options))
    return tokens


def _split(option: float | Tensor) -> tuple[float, Tensor | None]:
    return (0, option) if isinstance(option, Tensor) else (option, None)
