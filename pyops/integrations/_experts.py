"""A rank's share of a layer's experts, under the checkpoint's names and in its layout."""

from typing import Any

import torch
from torch import Tensor, nn

from pyops import ops
from pyops._runtime.parallel import part_of

_NAMES = [f"{matrix}_proj_{kind}" for matrix in ("gate_up", "down") for kind in ("blocks", "scales", "bias")]


class ShardedExperts(nn.Module):
    """Each parameter has the `weight_loader` that vLLM and SGLang call with a whole tensor.

    Args:
        by_expert: `(rank, num_ranks)` among those that divide the experts.
        by_width: likewise, among those that divide each expert's width. Either division may be uneven.
    """

    def __init__(self, config: Any, by_expert: tuple[int, int], by_width: tuple[int, int]) -> None:
        super().__init__()
        count, hidden, width = config.num_local_experts, config.hidden_size, config.intermediate_size
        parts = (part_of(size, ranks, rank) for size, (rank, ranks) in ((count, by_expert), (width // 32, by_width)))
        experts, blocks = (slice(part.start, part.stop) for part in parts)
        rows, columns = (experts, slice(64 * blocks.start, 64 * blocks.stop)), (experts, slice(None), blocks)
        self.first, self.has_all = experts.start, by_expert[1] == 1

        self._add("gate_up_proj_blocks", (count, 2 * width, hidden // 32, 16), rows)
        self._add("gate_up_proj_scales", (count, 2 * width, hidden // 32), rows)
        self._add("gate_up_proj_bias", (count, 2 * width), rows)
        self._add("down_proj_blocks", (count, hidden, width // 32, 16), columns)
        self._add("down_proj_scales", (count, hidden, width // 32), columns)
        # The ranks' terms are summed, so one rank adds an expert's bias.
        self._add("down_proj_bias", (count, hidden), (experts,), stays_zero=by_width[0] > 0)

    def term(self, x: Tensor, routing: ops.Routing, **activation: Any) -> Tensor:
        """This rank's term of the sum."""
        if not self.has_all:  # The other ranks' experts fall out of range, and add nothing.
            routing = ops.Routing(routing.weights, routing.ids - self.first)
        return ops.mxfp4_experts(x, routing, *(getattr(self, name) for name in _NAMES), **activation)

    def _add(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...], stays_zero: bool = False) -> None:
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
