import torch
from torch import Tensor


def merge_attention(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, out: Tensor, lse: Tensor) -> None:
    lses, origin = torch.stack([lse_a, lse_b]), torch.maximum(lse_a, lse_b)
    weights = (lses - origin).masked_fill(lses == origin, 0).softmax(0)  # Infinities have no difference.
    terms = torch.stack([out_a, out_b]) * weights[..., None]
    out.copy_(terms.masked_fill(lses[..., None] == -torch.inf, 0).sum(0))
    torch.logaddexp(lse_a, lse_b, out=lse)
