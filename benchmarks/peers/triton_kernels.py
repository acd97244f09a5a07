"""OpenAI's routing and MXFP4 experts, from the copy of `triton_kernels` that vLLM ships."""

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib import util
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.peers import Unavailable, installed_path, once
from pyops import Routing

_PACKAGE = "triton_kernels"
_ALIGNMENT = 128  # Its matrix product reads scales for this many columns at a time, with no mask.


@once
def _load_package() -> None:
    """Under its own name, by which its files import each other."""
    folder = installed_path("vllm", f"vllm/third_party/{_PACKAGE}")
    if util.find_spec("triton") is None:
        raise Unavailable("triton is not installed")
    spec = util.spec_from_file_location(_PACKAGE, folder / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules[_PACKAGE] = util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[_PACKAGE])


def _module(name: str) -> Any:
    _load_package()
    return importlib.import_module(f"{_PACKAGE}.{name}")


def sorted_topk(logits: Tensor, top_k: int) -> Callable[[], Routing]:
    """Launches its `routing`, and returns a function that reads the result."""
    plan, gather, scatter = _module("routing").routing(logits, top_k)

    def read() -> Routing:
        offsets, places = plan.expt_data.token_offs_raw, scatter.src_indx.view(-1, top_k)
        ids = torch.searchsorted(offsets[1:], places, right=True)
        return Routing(plan.gate_scal[places], ids, gather.src_indx, offsets)

    return read


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _projection(blocks: Tensor, scales: Tensor, bias: Tensor, num_rows: int, num_columns: int) -> dict[str, Any]:
    """`matmul_ogs`'s arguments for a checkpoint's matrices, padded with zeros to this size and swizzled."""
    tensor, layout = _module("tensor"), _module("tensor_details.layout")
    more_rows, more_blocks = num_rows - scales.shape[1], num_columns // 32 - scales.shape[2]
    values = F.pad(blocks, (0, 0, 0, more_blocks, 0, more_rows)).flatten(2)
    scales = F.pad(scales, (0, more_blocks, 0, more_rows))
    swizzled_values = tensor.convert_layout(
        tensor.wrap_torch_tensor(values.mT, tensor.FP4), layout.HopperMXValueLayout, mx_axis=1
    )
    swizzled_scales = tensor.convert_layout(
        tensor.wrap_torch_tensor(scales.mT), layout.HopperMXScaleLayout, mx_axis=1, num_warps=8
    )
    return {
        "w": swizzled_values,
        "bias": F.pad(bias.float(), (0, more_rows)),
        "precision_config": _module("matmul_ogs").PrecisionConfig(weight_scale=swizzled_scales),
    }


class Experts:
    """Takes the tensors of `pyops.Mxfp4Experts`, and is set up as vLLM sets it up on Hopper."""

    def __init__(self, tensors: Sequence[Tensor], alpha: float, limit: float) -> None:
        ogs = _module("matmul_ogs")
        if torch.cuda.get_device_capability()[0] != 9:
            raise Unavailable("its experts are set up only for Hopper GPUs")
        ogs.update_opt_flags_constraints({"split_k": 1})
        gate_up_blocks, gate_up_scales, gate_up_bias, down_blocks, down_scales, down_bias = tensors
        hidden, width = _padded(down_bias.shape[1]), _padded(gate_up_bias.shape[1] // 2)
        swiglu = ogs.FnSpecs("swiglu", _module("swiglu").swiglu_fn, ("alpha", "limit"))
        self._matmul = ogs.matmul_ogs
        self._activation = ogs.FusedActivation(swiglu, (alpha, limit), reduction_n=2)
        self._gate_up = _projection(gate_up_blocks, gate_up_scales, gate_up_bias, 2 * width, hidden)
        self._down = _projection(down_blocks, down_scales, down_bias, hidden, width)

    def bind(self, x: Tensor, logits: Tensor, ids: Tensor) -> Callable[[], Tensor]:
        """A call on these tokens and experts. Padding and sorting are done here, ahead of it."""
        hidden = x.shape[1]
        padded = F.pad(x, (0, _padded(hidden) - hidden))
        # This gives what `routing` does, without compiling kernels for each count of tokens.
        plan, gather, scatter = _module("routing").routing_torch(logits, ids.shape[1], expt_indx=ids)

        def call() -> Tensor:
            activations = self._matmul(
                padded, routing_data=plan, gather_indx=gather, fused_activation=self._activation, **self._gate_up
            )
            out: Tensor = self._matmul(
                activations, routing_data=plan, scatter_indx=scatter, gammas=plan.gate_scal, **self._down
            )
            return out[:, :hidden]

        return call
