"""Converting weights to and from FP8 and MXFP4. Both have scales that are powers of two, so widening is exact.

A conversion takes tensors and gives a tuple of them, and treats each index of their first dimension alone.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn

Conversion = Callable[..., tuple[Tensor, ...]]

_PART_SIZE = 1 << 23  # values converted at a time, which bounds the fp32 temporaries


def convert(conversion: Conversion, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    """Writes the results into `targets`, and does the work on their device."""
    step = max(1, _PART_SIZE * len(sources[0]) // sources[0].numel())
    with torch.inference_mode():  # Only here can a model that was made in this mode be written.
        for start in range(0, len(sources[0]), step):
            results = conversion(*(source[start : start + step].to(targets[0].device) for source in sources))
            for target, result in zip(targets, results, strict=True):
                target[start : start + step] = result


def unchanged(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tensors


def to_fp8(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """e4m3 values, and for each row the least scale that brings it within 448. A row that is not finite becomes NaN.

    Such a scale moves only exponents. So a rank that scales its own columns rounds them as the whole row would be
    rounded, except those under 1e-4 of the row's largest, which it may keep more finely.
    """
    matrix = matrix.float()
    largest = matrix.abs().amax(1)
    mantissa, exponent = largest.frexp()  # 448 is 0.875 * 2 ** 9
    scales = _e8m0(exponent - 9 + (mantissa > 0.875), largest).float()
    return (matrix / scales[:, None]).to(FP8), scales


def from_fp8(values: Tensor, scales: Tensor) -> tuple[Tensor]:
    return (values.float() * scales[:, None],)


def to_mxfp4(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """The blocks and scales of transformers' `[experts, inputs, outputs]`, by the rule of OCP's MX specification.

    A block's scale brings its largest value into [4, 8). Values round to the nearest, ties to even, and saturate at 6.
    """
    blocks = matrices.mT.float().unflatten(-1, (-1, 32))
    largest = blocks.abs().amax(-1)
    scales = _e8m0(largest.frexp().exponent - 3, largest)
    sizes = (blocks.abs() / scales.float()[..., None]).nan_to_num_()
    # e2m1 counts in halves up to 2, in ones up to 4, and then in twos.
    codes = (sizes * 2).round_().minimum(sizes.round() + 2).minimum((sizes / 2).round_() + 4).clamp_(max=7)
    nibbles = codes.byte() | blocks.signbit().byte() << 3
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4, scales.view(torch.uint8)


def from_mxfp4(blocks: Tensor, scales: Tensor) -> tuple[Tensor]:
    nibbles = torch.stack([blocks & 15, blocks >> 4], dim=-1).flatten(-2)
    codes = (nibbles & 7).float()
    sizes = (codes / 2).maximum(codes - 2).maximum(codes * 2 - 8) * scales.view(torch.float8_e8m0fnu).float()[..., None]
    return (sizes.where(nibbles < 8, -sizes).flatten(-2).mT,)


def _e8m0(exponent: Tensor, largest: Tensor) -> Tensor:
    """`2 ** exponent`, or NaN where `largest` is not finite."""
    return (exponent + 127).clamp(0, 254).masked_fill(~largest.isfinite(), 255).byte().view(torch.float8_e8m0fnu)
