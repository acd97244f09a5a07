"""Humming's MXFP4 experts. Unlike the other peers it is imported, so import this only once it is known to be there."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from humming.layer import HummingLayer
from humming.ops import process_input
from humming.tune import get_heuristics_config
from torch import Tensor

from pyops import Routing

_SUM_COLUMNS = 1024


@triton.jit
def _weighted_sum(
    rows: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    hidden: tl.constexpr,
    top_k: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Humming leaves this step to its caller."""
    token, columns = tl.program_id(0), tl.program_id(1) * block + tl.arange(0, block)
    total = tl.zeros([block], tl.float32)
    for choice in tl.static_range(top_k):
        slot = token * top_k + choice
        row = tl.load(rows + tl.load(places + slot) * hidden + columns, columns < hidden)
        total += tl.load(weights + slot) * row.to(tl.float32)
    tl.store(out + token * hidden + columns, total, columns < hidden)


def _layer(blocks: Tensor, scales: Tensor, bias: Tensor) -> HummingLayer:
    num_experts, num_rows, num_blocks = scales.shape
    with blocks.device:
        layer = HummingLayer(
            shape_n=num_rows,
            shape_k=32 * num_blocks,
            weight_config={"quant_method": "gpt_oss_mxfp4"},
            pad_n_to_multiple=256,  # as vLLM pads them
            pad_k_to_multiple=128,
            num_experts=num_experts,
            has_bias=True,
            torch_dtype=bias.dtype,
        )
    layer.load_from_tensors({"weight": blocks.flatten(2), "weight_scale": scales, "bias": bias})
    layer.transform()
    return layer


def _tiles(routing: Routing, tile_rows: int) -> dict[str, Tensor]:
    """The sorted slots, with each expert's padded to whole tiles by an index that is out of range."""
    order, offsets, num_slots = routing.order, routing.expert_offsets, routing.ids.numel()
    counts = (offsets.diff() + tile_rows - 1) // tile_rows
    padding_before = (counts.cumsum(0) - counts) * tile_rows - offsets[:-1]
    expert_ids = torch.repeat_interleave(counts).int()
    slots = order.new_full([len(expert_ids) * tile_rows], num_slots)
    slots[torch.arange(num_slots, device=order.device) + padding_before[routing.ids.flatten()[order]]] = order
    return {"sorted_ids": slots, "expert_ids": expert_ids, "num_tokens_padded": order.new_tensor([len(slots)])}


def _projection(layer: HummingLayer, routing: Routing, is_grouped: bool, **arguments: Any) -> Callable[..., Tensor]:
    """With the kernel that its own rules choose for this many slots, and dependent launch turned on."""
    compute = {"gemm_type": "grouped_contiguous" if is_grouped else "indexed"}
    tuning = get_heuristics_config(layer.humming_config, routing.ids.numel(), **compute) | {"use_pdl": True}
    layout = {"expert_layout": routing.expert_offsets} if is_grouped else _tiles(routing, tuning["block_shape"][0])
    return partial(layer, compute_config=compute, tuning_config=tuning, **layout, **arguments)


class Experts:
    """Takes the tensors of `pyops.Mxfp4Experts`."""

    def __init__(self, tensors: Sequence[Tensor], alpha: float, limit: float) -> None:
        self._gate_up, self._down = _layer(*tensors[:3]), _layer(*tensors[3:])
        gate, up = f"fminf(a, {limit}f)", f"fminf(fmaxf(b, -{limit}f), {limit}f)"
        self._swiglu = f"({up} + 1.0f) * {gate} / (1.0f + __expf(-{alpha}f * {gate}))"

    def bind(self, x: Tensor, routing: Routing, is_grouped: bool) -> Callable[[], Tensor]:
        """A call whose indices are made here, ahead of it.

        Its "indexed" kernels gather rows as they load them. For the "grouped" ones the call first copies the tokens
        into the experts' order.
        """
        (num_tokens, hidden), top_k = x.shape, routing.ids.shape[1]
        gate_up = _projection(self._gate_up, routing, is_grouped, top_k=1 if is_grouped else top_k)
        down = _projection(self._down, routing, is_grouped)
        places = routing.order.argsort() if is_grouped else torch.arange(routing.ids.numel(), device=x.device)
        places = places.view(num_tokens, top_k)
        process = partial(process_input, use_pdl=True)

        def call() -> Tensor:
            rows = process(x, layout="scatter", scatter_idx=places)[0] if is_grouped else x
            rows = process(gate_up(rows), activation_type="binary_interleaved", activation_impl=self._swiglu)[0]
            out, grid = torch.empty_like(x), (num_tokens, triton.cdiv(hidden, _SUM_COLUMNS))
            _weighted_sum[grid](down(rows), places, routing.weights, out, hidden, top_k, _SUM_COLUMNS)
            return out

        return call
