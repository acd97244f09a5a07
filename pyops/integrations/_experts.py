"""A layer's experts under the checkpoint's names and in its layout, and a rank's share of them."""

from typing import Any

import torch
from torch import Tensor, nn

from pyops import ops
from pyops._runtime.parallel import part_of
from pyops.layers import expert_shapes


def stored_shapes(config: Any) -> dict[str, tuple[int, ...]]:
    """By the checkpoint's names, in which `down_bias` is `down_proj_bias`, and in the order that the op takes."""
    shapes = expert_shapes(config.num_local_experts, config.hidden_size, config.intermediate_size, mxfp4=True)
    return {"_proj_".join(name.rsplit("_", 1)): shape for name, shape in shapes.items()}


class ShardedExperts(nn.Module):
    """Each parameter has the `weight_loader` that vLLM and SGLang call with a whole tensor.

    Args:
        by_expert: `(rank, num_ranks)` among those that divide the experts.
        by_width: likewise, among those that divide each expert's width. Either division may be uneven.
    """

    def __init__(self, config: Any, by_expert: tuple[int, int], by_width: tuple[int, int]) -> None:
        super().__init__()
        count, width = config.num_local_experts, config.intermediate_size
        parts = (part_of(size, ranks, rank) for size, (rank, ranks) in ((count, by_expert), (width // 32, by_width)))
        experts, blocks = (slice(part.start, part.stop) for part in parts)
        rows, columns = (experts, slice(64 * blocks.start, 64 * blocks.stop)), (experts, slice(None), blocks)
        self.first, self.has_all = experts.start, by_expert[1] == 1

        shapes = stored_shapes(config)
        self._names = tuple(shapes)
        for name, part in zip(shapes, (rows, rows, rows, columns, columns, (experts,)), strict=True):
            # The ranks' terms are summed, so one rank adds an expert's bias.
            self._add(name, shapes[name], part, stays_zero=name == "down_proj_bias" and by_width[0] > 0)

    def term(self, x: Tensor, routing: ops.Routing, **activation: Any) -> Tensor:
        """This rank's term of the sum."""
        if not self.has_all:  # The other ranks' experts fall out of range, and add nothing.
            routing = ops.Routing(routing.weights, routing.ids - self.first)
        return ops.mxfp4_experts(x, routing, *(getattr(self, name) for name in self._names), **activation)

    def _add(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...], stays_zero: bool) -> None:
        whole = torch.empty(shape, dtype=None if name.endswith("bias") else torch.uint8, device="meta")

        def load(param: Tensor, loaded_weight: Tensor) -> None:
            if loaded_weight.shape != whole.shape or loaded_weight.is_floating_point() != whole.is_floating_point():
                raise ValueError(
                    f"config.json makes the experts' {name} {whole.dtype} {list(whole.shape)}, "
                    f"but the checkpoint's is {loaded_weight.dtype} {list(loaded_weight.shape)}"
                )
            param.data.copy_(torch.zeros_like(param) if stays_zero else loaded_weight[part])

        parameter: Any = nn.Parameter(torch.zeros(whole[part].shape, dtype=whole.dtype), requires_grad=False)
        parameter.weight_loader = load
        self.register_parameter(name, parameter)
