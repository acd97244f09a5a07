"""Makes a backward pass through an op raise, where it would otherwise lose the gradient in silence."""

from typing import Any

import torch
from torch import Tensor

_MESSAGE = "pyops is for inference only: its ops have no backward pass"


def forbid_backward(outputs: tuple[Tensor | None, ...], inputs: tuple[object, ...]) -> None:
    """Call in grad mode, before an op writes its caller's tensors: autograd then refuses a bad write in time."""
    tracked = [each for each in (*inputs, *outputs) if isinstance(each, Tensor) and each.requires_grad]
    if not tracked:
        return
    for output in outputs:
        if not isinstance(output, Tensor) or not output.is_floating_point():
            continue
        if torch.compiler.is_compiling():  # It can trace neither mark_dirty nor a Function that gets one tensor twice.
            output.copy_(output.float() - sum(_TracedZero.apply(each) for each in tracked))  # FP8 has no arithmetic
        else:
            _Overwritten.apply(output, *(each for each in tracked if each is not output))


class _Overwritten(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, *inputs: Tensor) -> Tensor:
        ctx.mark_dirty(output)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError(_MESSAGE)


class _TracedZero(torch.autograd.Function):
    """torch.compile traces `backward` along with the forward pass, so the error has to wait inside an op."""

    @staticmethod
    def forward(ctx: Any, tracked: Tensor) -> Tensor:
        ctx.shape = tracked.shape
        return tracked.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return torch.ops.pyops.no_backward(gradients[0]).expand(ctx.shape)


def _raise(gradient: Tensor) -> Tensor:
    raise RuntimeError(_MESSAGE)


torch.library.define("pyops::no_backward", "(Tensor gradient) -> Tensor")
torch.library.impl("pyops::no_backward", ("cpu", "cuda"), _raise)
torch.library.register_fake("pyops::no_backward", lambda gradient: torch.empty_like(gradient))
