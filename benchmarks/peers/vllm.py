"""vLLM's build of FlashAttention-3, its Triton attention and its routing."""

import enum
import importlib
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.peers import Unavailable, installed_path, once
from pyops import Routing

_SORT_BLOCK = 16  # Its sort pads each expert's slots to a multiple of this.


def _by_keyword(op: Any) -> Callable[..., Any]:
    """The op, with None for every argument that a call does not name. These schemas have no defaults."""
    unset = dict.fromkeys(argument.name for argument in op.default._schema.arguments)
    return lambda **given: op.default(**(unset | given))


@once
def flash_attention_3() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Its `get_scheduler_metadata` and `fwd`."""
    library = installed_path("vllm", "vllm/vllm_flash_attn/_vllm_fa3_C.abi3.so")
    if torch.cuda.get_device_capability()[0] != 9:
        raise Unavailable("FlashAttention-3 has sinks only on Hopper GPUs")
    torch.ops.load_library(str(library))
    return _by_keyword(torch.ops._vllm_fa3_C.get_scheduler_metadata), _by_keyword(torch.ops._vllm_fa3_C.fwd)


@once
def _moe_op(name: str) -> Callable[..., Any]:
    torch.ops.load_library(str(installed_path("vllm", "vllm/_moe_C_stable_libtorch.abi3.so")))
    return _by_keyword(getattr(torch.ops._moe_C, name))


def topk(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """Renormalised weights and ids, from `topk_softmax`."""
    weights = logits.new_empty(len(logits), top_k, dtype=torch.float32)
    ids, source_rows = (torch.empty_like(weights, dtype=torch.int32) for _ in range(2))
    _moe_op("topk_softmax")(
        gating_output=logits, renormalize=True, topk_weights=weights, topk_indices=ids, token_expert_indices=source_rows
    )
    return weights, ids


def grouped_topk(
    logits: Tensor, top_k: int, selection_bias: Tensor, num_groups: int, top_groups: int, scale: float
) -> tuple[Tensor, Tensor]:
    """Renormalised sigmoid weights and ids, from its fused `grouped_topk`."""
    return _moe_op("grouped_topk")(
        scores=logits,
        n_group=num_groups,
        topk_group=top_groups,
        topk=top_k,
        renormalize=True,
        routed_scaling_factor=scale,
        bias=selection_bias,
        scoring_func=1,  # the sigmoid
    )


def sorted_topk(logits: Tensor, top_k: int) -> Callable[[], Routing]:
    """Launches `topk_softmax` and `moe_align_block_size`, and returns a function that reads the result."""
    weights, ids = topk(logits, top_k)
    num_slots, num_experts = ids.numel(), logits.shape[1]
    capacity = num_slots + min(num_slots, num_experts) * (_SORT_BLOCK - 1)
    slots, block_experts, length = (ids.new_empty(size) for size in (capacity, -(-capacity // _SORT_BLOCK), 1))
    _moe_op("moe_align_block_size")(
        topk_ids=ids,
        num_experts=num_experts,
        block_size=_SORT_BLOCK,
        sorted_token_ids=slots,
        experts_ids=block_experts,
        num_tokens_post_pad=length,
    )

    def read() -> Routing:
        places = (slots[: int(length)] < num_slots).nonzero().flatten()  # The padding is `num_slots`.
        experts = block_experts[places // _SORT_BLOCK].long()
        offsets = torch.searchsorted(experts, torch.arange(num_experts + 1, device=ids.device))
        return Routing(weights, ids, slots[places], offsets)

    return read


def _stand_in(name: str, **members: object) -> None:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update({"__path__": [], **members})
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)


@once
def unified_attention() -> Callable[..., None]:
    """The Triton kernel's launcher. Stand-ins answer the few questions that its file asks the rest of vLLM."""
    source = installed_path("vllm", "vllm/v1/attention/ops/triton_unified_attention.py")
    try:
        import triton
        import triton.language
    except ImportError:
        raise Unavailable("triton is not installed") from None

    platform = SimpleNamespace(
        fp8_dtype=lambda: torch.float8_e4m3fn,
        is_rocm=lambda: False,
        is_xpu=lambda: False,
        is_device_capability_family=lambda family: torch.cuda.get_device_capability()[0] == family // 10,
    )
    modes = ["NONE", "FP8_PER_TENSOR", "INT8_PER_TOKEN_HEAD", "FP8_PER_TOKEN_HEAD", "INT4_PER_TOKEN_HEAD"]
    for package in "vllm", "vllm.v1", "vllm.v1.attention":
        _stand_in(package)
    _stand_in("vllm.envs", VLLM_BATCH_INVARIANT=False)
    _stand_in("vllm.logger", init_logger=lambda _: mock.Mock())
    _stand_in("vllm.platforms", current_platform=platform)
    _stand_in("vllm.triton_utils", triton=triton, tl=triton.language)
    _stand_in("vllm.v1.kv_cache_interface", KVQuantMode=enum.IntEnum("KVQuantMode", modes, start=0))
    _stand_in("vllm.v1.attention.ops", __path__=[str(source.parent)])
    return importlib.import_module(f"vllm.v1.attention.ops.{source.stem}").unified_attention
