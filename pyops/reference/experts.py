from collections.abc import Iterator

import torch
from torch import Tensor

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_NIBBLES = (*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES))
# A byte's two fp32 values, low nibble first, as one word: looking up words is several times faster than rows.
_PAIRS = torch.tensor([(low, high) for high in _NIBBLES for low in _NIBBLES], dtype=torch.float32, device="cpu")
_PAIR_WORDS = _PAIRS.view(torch.int64).flatten()

_MAX_FP32_SCALE = 127 + 64  # with larger scales, a sum could pass fp32's range on the way to a finite result
_MAX_EXPANDED_BYTES = 2**18  # of packed weights at a time, so that their expansion stays in the cache


def mxfp4_experts(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    order: Tensor,
    expert_offsets: Tensor,
    gate_up_blocks: Tensor,
    gate_up_scales: Tensor,
    gate_up_bias: Tensor,
    down_blocks: Tensor,
    down_scales: Tensor,
    down_bias: Tensor,
    alpha: float,
    limit: float,
    batch_invariant: bool,
    out: Tensor,
) -> None:
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert, tokens, choices in _groups(ids, len(down_bias), batch_invariant):
        gate_up = _project(x[tokens], gate_up_blocks[expert], gate_up_scales[expert]) + gate_up_bias[expert]
        activations = swiglu(gate_up, alpha, limit).to(x.dtype)
        results = _project(activations, down_blocks[expert], down_scales[expert]) + down_bias[expert]
        total.index_add_(0, tokens, (results * weights[tokens, choices, None]).float())
    out.copy_(total)


def _groups(ids: Tensor, num_experts: int, one_by_one: bool) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each expert's slots. Products and sigmoids give a row bits that depend on the rows beside it."""
    for expert in ids[(ids >= 0) & (ids < num_experts)].unique().tolist():
        slots = (ids == expert).nonzero()
        for group in slots.split(1 if one_by_one else len(slots)):
            yield expert, group[:, 0], group[:, 1]


def swiglu(gate_up: Tensor, alpha: float, limit: float) -> Tensor:
    # A gate that overflowed to -inf would give -inf * 0.
    largest = torch.finfo(gate_up.dtype).max
    limit = limit if limit <= largest else torch.inf
    gate, up = gate_up[:, 0::2].clamp(-largest, limit), gate_up[:, 1::2].clamp(-limit, limit)
    return gate * torch.sigmoid(alpha * gate) * (up + 1)


def _project(x: Tensor, blocks: Tensor, scales: Tensor) -> Tensor:
    """`x @ W.T` for one expert's MXFP4 matrix: in fp32, or float64 if a scale is huge."""
    x = x.to(torch.float64 if scales.max() > _MAX_FP32_SCALE else torch.float32)
    factors = scales.view(torch.float8_e8m0fnu).to(x.dtype)[..., None]
    num_rows = max(1, _MAX_EXPANDED_BYTES // blocks[0].numel())
    columns = []
    for packed, factor in zip(blocks.split(num_rows), factors.split(num_rows), strict=True):
        values = _PAIR_WORDS.index_select(0, packed.flatten().int()).view(torch.float32).view(len(packed), -1, 32)
        columns.append(x @ values.to(x.dtype).mul_(factor).flatten(1).T)
    return torch.cat(columns, dim=1)
