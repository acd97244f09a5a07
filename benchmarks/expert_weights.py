"""One layer's seeded experts, in each contender's form, and their formula."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

import pyops
from benchmarks.cases import DTYPE
from benchmarks.peers import installed, triton_kernels

if TYPE_CHECKING:
    from benchmarks.peers import humming

_ALPHA, _LIMIT = 1.702, 7.0
_SCALE_BYTES = 118, 122  # Like a trained layer's: few activations reach the clamp.


class ExpertWeights:
    """The same values for every contender. Each form is made when it is first asked for."""

    def __init__(
        self, num_experts: int, hidden: int, width: int, device: torch.device, odd_scale: int | None = None
    ) -> None:
        """One block in each expert's first projection has the scale byte `odd_scale`."""
        options: dict[str, Any] = {"device": device, "generator": torch.Generator(device).manual_seed(0)}

        def projection(num_rows: int, num_columns: int) -> tuple[Tensor, Tensor, Tensor]:
            shape = num_experts, num_rows, num_columns // 32
            blocks = torch.randint(0, 256, (*shape, 16), dtype=torch.uint8, **options)
            scales = torch.randint(*_SCALE_BYTES, shape, dtype=torch.uint8, **options)
            return blocks, scales, torch.randn(shape[:2], dtype=DTYPE, **options) / 2

        self._gate_up, self._down = projection(2 * width, hidden), projection(hidden, width)
        if odd_scale is not None:
            self._gate_up[1][:, 2, 1] = odd_scale
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=device)
        self._nibbles = torch.cat([magnitudes, -magnitudes])

    @cached_property
    def mxfp4(self) -> pyops.Mxfp4Experts:
        # It gets copies because the tensors become its own, and the formula still needs them.
        tensors = [tensor.clone() for tensor in (*self._gate_up, *self._down)]
        return pyops.Mxfp4Experts(*tensors, alpha=_ALPHA, limit=_LIMIT)

    @cached_property
    def dense(self) -> pyops.DenseExperts:
        """Laid out as transformers' are. bf16 holds the values exactly."""
        tensors = []
        for blocks, scales, bias in self._gate_up, self._down:
            matrices = [self._expand(*expert).to(DTYPE).T.contiguous() for expert in zip(blocks, scales, strict=True)]
            tensors += [torch.stack(matrices), bias]
        return pyops.DenseExperts(*tensors, alpha=_ALPHA, limit=_LIMIT)

    @cached_property
    def triton(self) -> triton_kernels.Experts:
        return triton_kernels.Experts([*self._gate_up, *self._down], _ALPHA, _LIMIT)

    @cached_property
    def humming(self) -> "humming.Experts":
        installed("humming-kernels")
        from benchmarks.peers import humming

        return humming.Experts([*self._gate_up, *self._down], _ALPHA, _LIMIT)

    def formula(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        """In fp32, one expert at a time."""
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in ids.unique().tolist():
            tokens, choices = (ids == expert).nonzero(as_tuple=True)
            both = self._project(x[tokens].float(), self._gate_up, expert)
            gate, up = both[:, 0::2].clamp(max=_LIMIT), both[:, 1::2].clamp(-_LIMIT, _LIMIT)
            outputs = self._project((up + 1) * gate * torch.sigmoid(_ALPHA * gate), self._down, expert)
            total.index_add_(0, tokens, weights[tokens, choices, None] * outputs)
        return total

    def _project(self, x: Tensor, projection: tuple[Tensor, Tensor, Tensor], expert: int) -> Tensor:
        blocks, scales, bias = (tensor[expert] for tensor in projection)
        return x @ self._expand(blocks, scales).T + bias

    def _expand(self, blocks: Tensor, scales: Tensor) -> Tensor:
        codes = torch.stack([blocks % 16, blocks // 16], dim=-1).flatten(2).int()
        return (self._nibbles[codes] * torch.exp2(scales.float() - 127)[..., None]).flatten(1)
