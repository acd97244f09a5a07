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


def mxfp4_experts_backward(
    grad_out: Tensor,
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
    grad_x: Tensor,
    grad_weights: Tensor,
    grad_gate_up_bias: Tensor | None,
    grad_down_bias: Tensor | None,
) -> None:
    total = torch.zeros_like(x, dtype=torch.float32)
    for each in grad_weights, grad_gate_up_bias, grad_down_bias:
        if each is not None:
            each.zero_()
    for expert, tokens, choices in _groups(ids, len(down_bias), False):
        first, second = (gate_up_blocks[expert], gate_up_scales[expert]), (down_blocks[expert], down_scales[expert])
        grad, shares = grad_out[tokens].float(), weights[tokens, choices, None]
        gate_up = _project(x[tokens], *first) + gate_up_bias[expert]
        unweighted = _project_back(grad, *second)
        activations = swiglu(gate_up, alpha, limit).to(x.dtype)
        grad_weights[tokens, choices] = weights_backward(grad, unweighted, activations, down_bias[expert])
        grad_gate_up = swiglu_backward(unweighted * shares, gate_up, alpha, limit)
        total.index_add_(0, tokens, _project_back(grad_gate_up, *first).float())
        if grad_gate_up_bias is not None and grad_down_bias is not None:
            grad_gate_up_bias[expert], grad_down_bias[expert] = grad_gate_up.sum(0), (grad * shares).sum(0)
    grad_x.copy_(total)


def weights_backward(grad: Tensor, unweighted: Tensor, activations: Tensor, down_bias: Tensor) -> Tensor:
    """Each slot's output dotted with `grad`. `unweighted` is `grad @ down`, so the output itself is not needed."""
    return ((unweighted * activations).sum(-1) + (grad * down_bias).sum(-1)).float()


def _groups(ids: Tensor, num_experts: int, one_by_one: bool) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each expert's slots. Products and sigmoids give a row bits that depend on the rows beside it."""
    for expert in ids[(ids >= 0) & (ids < num_experts)].unique().tolist():
        slots = (ids == expert).nonzero()
        for group in slots.split(1 if one_by_one else len(slots)):
            yield expert, group[:, 0], group[:, 1]


def swiglu(gate_up: Tensor, alpha: float, limit: float) -> Tensor:
    gate, up = _clamped(gate_up, limit)
    return gate * torch.sigmoid(alpha * gate) * (up + 1)


def swiglu_backward(grad: Tensor, gate_up: Tensor, alpha: float, limit: float) -> Tensor:
    gate, up = _clamped(gate_up, limit)
    sigmoid = torch.sigmoid(alpha * gate)
    glu = gate * sigmoid
    grad_gate = (grad * (up + 1) * (sigmoid + alpha * glu * (1 - sigmoid))).masked_fill(gate_up[:, 0::2] > gate, 0)
    grad_up = (grad * glu).masked_fill(gate_up[:, 1::2].abs() > up.abs(), 0)
    return torch.stack([grad_gate, grad_up], -1).flatten(1)


def _clamped(gate_up: Tensor, limit: float) -> tuple[Tensor, Tensor]:
    # A gate that overflowed to -inf would give -inf * 0.
    largest = torch.finfo(gate_up.dtype).max
    limit = limit if limit <= largest else torch.inf
    return gate_up[:, 0::2].clamp(-largest, limit), gate_up[:, 1::2].clamp(-limit, limit)


def _project(x: Tensor, blocks: Tensor, scales: Tensor) -> Tensor:
    """`x @ W.T` for one expert's MXFP4 matrix."""
    x = _widened(x, scales)
    return torch.cat([x @ values.T for _, values in _expanded(blocks, scales, x.dtype)], dim=1)


def _project_back(grad: Tensor, blocks: Tensor, scales: Tensor) -> Tensor:
    """`grad @ W`."""
    grad = _widened(grad, scales)
    total = grad.new_zeros(len(grad), 32 * scales.shape[1])
    for rows, values in _expanded(blocks, scales, grad.dtype):
        total.addmm_(grad[:, rows], values)
    return total


def _widened(x: Tensor, scales: Tensor) -> Tensor:
    return x.to(torch.float64 if scales.max() > _MAX_FP32_SCALE else torch.float32)


def _expanded(blocks: Tensor, scales: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """A few rows of the matrix at a time, with their values."""
    factors = scales.view(torch.float8_e8m0fnu).to(dtype)[..., None]
    num_rows = max(1, _MAX_EXPANDED_BYTES // blocks[0].numel())
    for rows in (slice(first, first + num_rows) for first in range(0, len(blocks), num_rows)):
        values = _PAIR_WORDS.index_select(0, blocks[rows].flatten().int()).view(torch.float32)
        yield rows, values.view(-1, scales.shape[1], 32).to(dtype).mul_(factors[rows]).flatten(1)
