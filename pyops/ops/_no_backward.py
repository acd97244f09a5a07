"""Makes a backward pass through an op raise, where it would otherwise lose the gradient in silence."""

from typing import Any

import torch
from torch import Tensor


def forbid_backward(name: str, outputs: tuple[Tensor | None, ...], inputs: tuple[object, ...]) -> None:
    """Call in grad mode, before an op writes its caller's tensors: autograd then refuses a bad write in time."""
    tracked = [each for each in (*inputs, *outputs) if isinstance(each, Tensor) and each.requires_grad]
    if not tracked:
        return
    for output in outputs:
        if not isinstance(output, Tensor) or not output.is_floating_point():
            continue
        if torch.compiler.is_compiling():  # It can trace neither mark_dirty nor a Function that gets one tensor twice.
            zero = sum(_TracedZero.apply(name, each) for each in tracked)
            output.copy_(output.float() - zero)  # FP8 has no arithmetic
        else:
            _Overwritten.apply(output, name, *(each for each in tracked if each is not output))


class _Overwritten(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, name: str, *inputs: Tensor) -> Tensor:
        ctx.op_name = name
        ctx.mark_dirty(output)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        _raise(gradients[0], ctx.op_name)


class _TracedZero(torch.autograd.Function):
    """torch.compile traces `backward` along with the forward pass, so the error has to wait inside an op."""

    @staticmethod
    def forward(ctx: Any, name: str, tracked: Tensor) -> Tensor:
        ctx.op_name, ctx.shape = name, tracked.shape
        return tracked.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, torch.ops.pyops.no_backward(gradients[0], ctx.op_name).expand(ctx.shape)


def _raise(gradient: Tensor, name: str) -> Tensor:
    purpose = "gives first derivatives only" if name.endswith("_backward") else "is for inference"
    raise RuntimeError(f"pyops: {name} {purpose}, and has no backward pass")


torch.library.define("pyops::no_backward", "(Tensor gradient, str name) -> Tensor")
torch.library.impl("pyops::no_backward", ("cpu", "cuda"), _raise)
torch.library.register_fake("pyops::no_backward", lambda gradient, name: torch.empty_like(gradient))
