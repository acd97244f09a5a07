import torch.nn.functional as F
from torch import Tensor


def row_sum(x: Tensor) -> Tensor:
    """Sums the last dimension by halves. `Tensor.sum` chooses its order by the batch's shape; this does not."""
    while (width := x.shape[-1]) > 1:
        low, high = (F.pad(x, (0, 1)) if width % 2 else x).chunk(2, dim=-1)
        x = low + high
    return x
