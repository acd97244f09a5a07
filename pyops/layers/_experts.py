"""Modules that own a layer's experts, with MXFP4 or dense weights."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from pyops._utils.checks import expect, expect_device
from pyops._utils.limits import FLOAT_DTYPES, GPU_DTYPES, MAX_EXPERTS, MAX_TOP_K
from pyops.ops import Routing, dense_experts, mxfp4_experts

_BLOCK_VALUES = 32


def expert_shapes(num_experts: int, hidden: int, width: int, *, mxfp4: bool) -> dict[str, tuple[int, ...]]:
    """Of the tensors that `Mxfp4Experts` or `DenseExperts` takes, by name and in order."""
    shapes: dict[str, tuple[int, ...]] = {}
    for name, inputs, outputs in ("gate_up", hidden, 2 * width), ("down", width, hidden):
        if mxfp4:
            scales = num_experts, outputs, inputs // _BLOCK_VALUES
            shapes |= {f"{name}_blocks": (*scales, 16), f"{name}_scales": scales}
        else:
            shapes[name] = num_experts, inputs, outputs
        shapes[f"{name}_bias"] = num_experts, outputs
    return shapes


class _Experts(nn.Module):
    """What both kinds of experts share: their tensors, the checks, and `forward`."""

    def __init__(self, tensors: dict[str, Tensor], sizes: tuple[int, int, int], alpha: float, limit: float) -> None:
        super().__init__()
        if not isinstance(alpha, (float, Real)) or not math.isfinite(alpha):
            raise ValueError(f"pyops: alpha must be a finite number, got {alpha!r}")
        if not isinstance(limit, (float, Real)) or not limit > 0:
            raise ValueError(f"pyops: limit must be a positive number, got {limit!r}")
        self.num_experts, self.hidden_size, self.width = sizes
        self.alpha, self.limit = float(alpha), float(limit)
        self._names = tuple(tensors)
        for name, tensor in tensors.items():
            expect_device(name, tensor, self._names[0], tensors[self._names[0]])
            if isinstance(tensor, nn.Parameter):
                self.register_parameter(name, tensor)
            else:
                self.register_buffer(name, tensor)
        self._copy_awkward_tensors()

    def forward(self, x: Tensor, routing: Routing, *, batch_invariant: bool = False) -> Tensor:
        """The sum of each token's experts' outputs, weighted by its routing.

        Args:
            x: `[tokens, hidden]` in bf16 or fp16, or fp32 on the CPU. The result has its shape and dtype.
            routing: sorted or not. An id outside `0..experts - 1` adds nothing, whatever its weight. Nothing checks
                that `order` and `expert_offsets` are the sort of `ids`, so drop them if you change the ids.
            batch_invariant: a token's bits do not depend on the others.
        """
        tensors = [getattr(self, name) for name in self._names]
        try:
            return self._run(x, routing, tensors, batch_invariant)
        except (RuntimeError, TypeError, ValueError):
            self._check_call(x, routing, tensors[0])  # too slow for every call, but it knows the caller's names
            raise

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, width={self.width}"

    def _run(self, x: Tensor, routing: Routing, tensors: list[Tensor], batch_invariant: bool) -> Tensor:
        raise NotImplementedError

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        super()._load_from_state_dict(*arguments, **options)
        self._copy_awkward_tensors()

    def _copy_awkward_tensors(self) -> None:
        """Here once, or the op would copy them at every call."""
        for name in self._names:
            tensor = getattr(self, name)
            has_address = tensor.is_cuda and type(tensor.data) is Tensor  # A fake tensor has none.
            if self._is_dense(tensor) and not (has_address and tensor.data_ptr() % 16):
                continue
            copy = tensor.detach().clone(memory_format=torch.contiguous_format)
            if isinstance(tensor, nn.Parameter):
                tensor.data = copy
            else:
                setattr(self, name, copy)

    def _is_dense(self, tensor: Tensor) -> bool:
        return tensor.is_contiguous()

    def _check_call(self, x: Tensor, routing: Routing, own: Tensor) -> None:
        expect("x", x, GPU_DTYPES if own.is_cuda else FLOAT_DTYPES, ("tokens", self.hidden_size))
        expect_device("x", x, "the experts", own)
        if not isinstance(routing, Routing):
            raise TypeError(f"pyops: routing must be a pyops.Routing, got {type(routing).__name__}")
        _, top_k = expect("routing.ids", routing.ids, (torch.int32,), (x.shape[0], "top_k"))
        if not 1 <= top_k <= MAX_TOP_K:
            raise ValueError(f"pyops: routing.ids must have 1 to {MAX_TOP_K} ids for each token, got {top_k}")
        expect("routing.weights", routing.weights, (torch.float32,), routing.ids.shape)
        if routing.order is not None or routing.expert_offsets is not None:
            expect("routing.order", routing.order, (torch.int32,), (routing.ids.numel(),))
            expect("routing.expert_offsets", routing.expert_offsets, (torch.int32,), (self.num_experts + 1,))
        for name, part in zip(Routing._fields, routing, strict=True):
            if part is not None:
                expect_device(f"routing.{name}", part, "x", x)


class Mxfp4Experts(_Experts):
    """A layer's experts, whose weights stay in MXFP4. Call it with `(x, routing)`.

    An expert computes `(g * sigmoid(alpha * g) * (u + 1)) @ down.T + down_bias`. `g` and `u` are the even and odd
    columns of `x @ gate_up.T + gate_up_bias`, with `g` capped at `limit` and `u` clamped to `[-limit, limit]`.

    The tensors are laid out as in GPT-OSS's checkpoints, and the kernels read them so. Only one that is not contiguous,
    or on a GPU does not start on 16 bytes, is copied. Read and replace them through `state_dict`, whose keys are the
    names below, and `load_state_dict`.

    Every scale gives the right result. On a GPU, a block with one outside 32 to 143 (112 to 136 with fp16 inputs) is
    added in float64, which is slow, unless it is all zeros.

    Args:
        gate_up_blocks: uint8 `[experts, 2 * width, hidden / 32, 16]`. A byte's low nibble is the even element.
        gate_up_scales: uint8 `[experts, 2 * width, hidden / 32]`. A byte `s` means `2 ** (s - 127)`, and 255 NaN.
        gate_up_bias: `[experts, 2 * width]` in bf16, fp16 or fp32.
        down_blocks: uint8 `[experts, hidden, width / 32, 16]`.
        down_scales: uint8 `[experts, hidden, width / 32]`.
        down_bias: `[experts, hidden]` in bf16, fp16 or fp32.
    """

    def __init__(
        self,
        gate_up_blocks: Tensor,
        gate_up_scales: Tensor,
        gate_up_bias: Tensor,
        down_blocks: Tensor,
        down_scales: Tensor,
        down_bias: Tensor,
        *,
        alpha: float = 1.702,
        limit: float = 7.0,
    ) -> None:
        layout = ("experts", "2 * width", "hidden / 32", 16)
        num_experts, rows, blocks, _ = expect("gate_up_blocks", gate_up_blocks, (torch.uint8,), layout)
        sizes = _check_sizes("gate_up_blocks", num_experts, blocks * _BLOCK_VALUES, rows)
        given = gate_up_blocks, gate_up_scales, gate_up_bias, down_blocks, down_scales, down_bias
        tensors = _check_tensors(given, expert_shapes(*sizes, mxfp4=True))
        super().__init__(tensors, sizes, alpha, limit)

    def _run(self, x: Tensor, routing: Routing, tensors: list[Tensor], batch_invariant: bool) -> Tensor:
        return mxfp4_experts(x, routing, *tensors, alpha=self.alpha, limit=self.limit, batch_invariant=batch_invariant)


class DenseExperts(_Experts):
    """`Mxfp4Experts` for weights that are not quantised, built on torch's grouped matrix product.

    That rounds each projection to the dtype of `x`, so in fp16 an expert's output can overflow before it is weighted.

    Args:
        gate_up: `[experts, hidden, 2 * width]` in the dtype of `x`: bf16, fp16 or fp32.
        gate_up_bias: `[experts, 2 * width]` in any of the three.
        down: `[experts, width, hidden]`, in the dtype of `gate_up`. Both are contiguous or transposes of contiguous
            matrices.
        down_bias: `[experts, hidden]` in any of the three.
    """

    def __init__(
        self,
        gate_up: Tensor,
        gate_up_bias: Tensor,
        down: Tensor,
        down_bias: Tensor,
        *,
        alpha: float = 1.702,
        limit: float = 7.0,
    ) -> None:
        shape = expect("gate_up", gate_up, FLOAT_DTYPES, ("experts", "hidden", "2 * width"))
        sizes = _check_sizes("gate_up", *shape)
        tensors = _check_tensors((gate_up, gate_up_bias, down, down_bias), expert_shapes(*sizes, mxfp4=False))
        for name, matrices in ("gate_up", gate_up), ("down", down):
            if not self._is_dense(matrices):
                raise ValueError(f"pyops: {name} or its transpose must be contiguous, got strides {matrices.stride()}")
        super().__init__(tensors, sizes, alpha, limit)

    def _is_dense(self, tensor: Tensor) -> bool:
        return tensor.is_contiguous() or tensor.mT.is_contiguous()

    def _waits_for_gpu(self) -> bool:
        """Whether a call synchronises with the host, which no CUDA graph can hold."""
        matrix = getattr(self, self._names[0])
        return bool(matrix.is_cuda) and not (
            matrix.dtype == torch.bfloat16 and torch.cuda.get_device_capability(matrix.device)[0] in (9, 10)
        )

    def _run(self, x: Tensor, routing: Routing, tensors: list[Tensor], batch_invariant: bool) -> Tensor:
        self._check_call(x, routing, tensors[0])
        expect("x", x, (tensors[0].dtype,), x.shape)
        if (
            not torch.compiler.is_compiling()
            and self._waits_for_gpu()
            and (batch_invariant or torch.cuda.is_current_stream_capturing())
        ):
            raise ValueError(
                f"pyops: {'batch_invariant works with' if batch_invariant else 'a CUDA graph can hold'} DenseExperts "
                f"only in bfloat16 on sm_90 or sm_100, got {x.dtype} on {torch.cuda.get_device_name(x.device)}: "
                "elsewhere torch's grouped product waits for the GPU, and multiplies expert by expert"
            )
        return dense_experts(x, routing, *tensors, alpha=self.alpha, limit=self.limit, batch_invariant=batch_invariant)


def _check_sizes(name: str, num_experts: int, hidden: int, columns: int) -> tuple[int, int, int]:
    """Takes the sizes of the first projection, and returns the experts, the hidden size and the width."""
    if not 1 <= num_experts <= MAX_EXPERTS:
        raise ValueError(f"pyops: {name} must hold 1 to {MAX_EXPERTS} experts, got {num_experts}")
    if not hidden or not columns or hidden % _BLOCK_VALUES or columns % (2 * _BLOCK_VALUES):
        raise ValueError(
            f"pyops: {name} must have a hidden size and a width that are positive multiples of {_BLOCK_VALUES}, "
            f"got {hidden} and {columns / 2:g}"
        )
    return num_experts, hidden, columns // 2


def _check_tensors(given: tuple[Tensor, ...], shapes: dict[str, tuple[int, ...]]) -> dict[str, Tensor]:
    """Returns them by name. All but the biases have the dtype of the first."""
    tensors = dict(zip(shapes, given, strict=True))
    for name, tensor in tensors.items():
        expect(name, tensor, FLOAT_DTYPES if name.endswith("_bias") else (given[0].dtype,), shapes[name])
    return tensors
