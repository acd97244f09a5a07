"""What the FlashAttention calls cannot compute is refused by name, and tuning hints change nothing."""

import pytest
import torch

from pyops.integrations.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from tests.ops.support import assert_same_bits, grid

from .flash_attn_batches import FP8, Batch

LENGTHS = [3, 2], [20, 9]
TENSOR = torch.zeros(8)
NEEDS_TENSOR = ["alibi_slopes", "qv", "q_v", "seqused_q", "dynamic_causal", "output_scale", "gather_kv_indices"]
UNSUPPORTED = dict.fromkeys(NEEDS_TENSOR, TENSOR) | {
    "softcap": 30.0,
    "dropout_p": 0.1,
    "attention_chunk": 8192,
    "only_qv": True,
    "return_attn_probs": True,
    "cp_world_size": 2,
    "score_mod": abs,
    "mask_mod": abs,
    "aux_tensors": [TENSOR],
    "window_size": 128,
}


@pytest.fixture(params=["sglang", "vllm"])
def call(request):
    function = flash_attn_with_kvcache if request.param == "sglang" else flash_attn_varlen_func
    return lambda fp8=False, **changes: function(**getattr(Batch(*LENGTHS, fp8=fp8), request.param)() | changes)


@grid("name", list(UNSUPPORTED))
def test_unsupported_options(call, name):
    with pytest.raises(ValueError, match=rf"^{name}\b"):
        call(**{name: UNSUPPORTED[name]})


@grid("window_size", [(127, 127), (127, -1), (-1, 5)])
def test_a_window_that_reaches_later_keys(call, window_size):
    with pytest.raises(ValueError, match=r"^window_size.*causal=False"):
        call(causal=False, window_size=window_size)


@grid("name", ["k", "v", "rotary_cos", "rotary_sin", "cache_batch_idx", "cache_leftpad"])
def test_unsupported_cache_options(name):
    with pytest.raises(ValueError, match=f"^{name} must be None"):
        flash_attn_with_kvcache(**Batch(*LENGTHS).sglang() | {name: TENSOR})


def test_hints_and_options_that_are_off_change_nothing(call):
    hints = {"num_splits": 16, "pack_gqa": True, "sm_margin": 8, "scheduler_metadata": TENSOR, "max_seqlen_k": 1}
    off = {"dropout_p": 0.0, "attention_chunk": 0, "only_qv": False, "cp_world_size": 1, "cp_rank": 0, "softcap": None}
    assert_same_bits(call(**hints, **off, ver=3, fa_version=2, deterministic=True), call())


def test_unknown_and_doubled_keywords(call):
    with pytest.raises(TypeError, match="rel_bias"):
        call(rel_bias=TENSOR)
    with pytest.raises(TypeError, match="sinks and s_aux"):
        call(sinks=TENSOR, s_aux=TENSOR)
    with pytest.raises(TypeError, match="_table are the same argument"):
        call(page_table=TENSOR, block_table=TENSOR)


@grid("descale", [torch.ones(2), torch.ones(2, 8), torch.ones(3, 2), torch.ones(2, 2).half()])
def test_bad_descales(call, descale):
    with pytest.raises(ValueError, match=r"v_descale must be float32 \[2, 2\]"):
        call(fp8=True, v_descale=descale)


def test_descales_per_sequence_are_not_batch_invariant(call):
    with pytest.raises(ValueError, match="num_splits=1, k_descale"):
        call(fp8=True, k_descale=torch.ones(2, 2), num_splits=1)


def test_fp8_queries_need_an_fp8_cache(call):
    with pytest.raises(ValueError, match="q must have dtype"):
        call(q=Batch(*LENGTHS).q.to(FP8))


@grid("changes", [{"seqused_k": None}, {"block_table": None}])
def test_keys_are_packed_or_paged(changes):
    with pytest.raises(ValueError, match=next(iter(changes))):
        flash_attn_varlen_func(**Batch(*LENGTHS).vllm() | changes)


def test_vllms_positional_order():
    batch = Batch(*LENGTHS)
    with pytest.raises(TypeError, match="by keyword"):
        flash_attn_varlen_func(batch.q, batch.k, batch.v, 3, batch.cu_q, 20, batch.cu_k)


def test_packed_queries_need_offsets():
    with pytest.raises(ValueError, match="when cu_seqlens_q is None"):
        flash_attn_with_kvcache(**Batch(*LENGTHS).sglang() | {"cu_seqlens_q": None})
