"""FlashAttention's FP8 conventions, for ops that take 16-bit queries and one scale per KV head.

A descale is `[batch, kv_heads]`. Engines nearly always expand one row to that shape, which shows in its strides, and
that row goes to the kernel. Rows that may differ are multiplied into the queries or the output instead.
"""

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
Descales = tuple[Tensor | None, Tensor | None, Tensor | None]  # of q, k and v


def dequantize(
    q: Tensor, k: Tensor, descales: Descales, q_offsets: Tensor | None, out: Tensor | None, batch_invariant: bool
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Prepares a call, which changes nothing unless `k` is FP8. `q` is left as it was.

    Returns:
        The queries in the output's dtype, the op's `k_scale` and `v_scale`, and a `[tokens, kv_heads]` scale that is
        still to be applied to the output.
    """
    if k.dtype != FP8:
        return q, None, None, None
    batch = len(q) if q_offsets is None else len(q_offsets) - 1
    shared: dict[str, Tensor] = {}
    per_sequence: dict[str, Tensor] = {}
    for name, descale in zip("qkv", descales, strict=True):
        if descale is None or (name == "q" and q.dtype != FP8):
            continue
        _check(f"{name}_descale", descale, (batch, k.shape[-2]), q.device)
        if batch == 0:
            continue
        if batch == 1 or descale.stride(0) == 0:
            shared[name] = descale[0]
        elif batch_invariant:  # alone in a batch, a sequence would take the other branch and round differently
            raise ValueError(f"with num_splits=1, {name}_descale must be one row expanded over the batch")
        else:
            per_sequence[name] = descale

    if q.dtype == FP8:
        q = q.to(torch.bfloat16 if out is None else out.dtype)  # exact
    q_scale, out_scale = _product(per_sequence.get("q"), per_sequence.get("k")), per_sequence.get("v")
    if per_sequence and q_offsets is not None:
        tokens = torch.arange(len(q), dtype=q_offsets.dtype, device=q.device)
        sequences = torch.bucketize(tokens, q_offsets[1:-1].contiguous(), right=True)
        q_scale, out_scale = (None if scale is None else scale[sequences] for scale in (q_scale, out_scale))
    if q_scale is not None:
        q = scale_heads_(q.clone(), q_scale)
    # The logits see only the product of the two descales, so the kernel can apply both, in fp32.
    return q, _product(shared.get("q"), shared.get("k")), shared.get("v"), out_scale


def scale_heads_(x: Tensor, scale: Tensor) -> Tensor:
    """Multiplies `x`, `[tokens, q_heads, dim]`, by `scale`, `[tokens, kv_heads]`, in place."""
    kv_heads = scale.shape[1]
    if x.shape[1] % kv_heads:
        raise ValueError(f"q must have a whole number of heads per KV head, got {x.shape[1]} on {kv_heads}")
    x.unflatten(1, (kv_heads, x.shape[1] // kv_heads)).mul_(scale[:, :, None, None])
    return x


def _product(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    if a is None or b is None:
        return b if a is None else a
    return a * b


def _check(name: str, descale: Tensor, shape: tuple[int, int], device: torch.device) -> None:
    if not isinstance(descale, Tensor):
        raise TypeError(f"{name} must be a tensor or None, got {type(descale).__name__}")
    if descale.shape != shape or descale.dtype != torch.float32 or descale.device != device:
        raise ValueError(
            f"{name} must be float32 {list(shape)} (batch, kv_heads) on {device}, "
            f"got {descale.dtype} {list(descale.shape)} on {descale.device}"
        )
