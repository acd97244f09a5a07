"""The op behind `cu_seqlens_k`, on each of its kernels' paths."""

import math

import pytest
import torch

from pyops.integrations.flash_attn import flash_attn_varlen_func
from pyops.ops import varlen_sink_attention
from tests.ops import formulas
from tests.ops.support import assert_gaps_untouched, assert_same_bits, grid, int32, laid_out, moved, nans

from .flash_attn_batches import FP8, KV_HEADS, Q_HEADS, Batch, on

LENGTHS = {
    "prefill": ([130, 65, 200], [130, 65, 200]),
    "prefill_after_a_prefix": ([50, 97], [333, 98]),
    "decode": ([1] * 5, [1, 15, 17, 257, 600]),
    "speculative": ([2, 8, 5], [2, 700, 129]),
    "long_decode": ([1, 1, 1], [3, 9001, 40]),
    "long_mixed": ([1, 260, 2, *[1] * 9], [3000, 270, 1100, *[7] * 9]),  # enough tiles for a launch of each kernel
    "empty_sequences": ([0, 3, 0, 40, 2], [5, 0, 0, 21, 2]),  # some queries come before their sequence's first key
}
GAP = 3


def arguments(batch):
    """Sequences lie in reverse order in slices of a fused tensor, with NaN between them and outside their windows."""
    fused = nans((len(batch.k) + GAP * (len(batch.kv_lens) + 1), 2 * KV_HEADS, batch.dim), batch.k.dtype, "cpu")
    k, v = fused.split(KV_HEADS, dim=1)
    ranges, end = [], len(fused) - GAP
    for q_len, keys, values in zip(batch.q_lens, *(x.split(batch.kv_lens) for x in (batch.k, batch.v)), strict=True):
        start, first = end - len(keys), formulas.first_key_seen(q_len, len(keys), batch.window)
        k[start + first : end], v[start + first : end] = keys[first:], values[first:]
        ranges.append((start, end))
        end = start - GAP
    kv_starts, kv_ends = int32(ranges, "cpu").unbind(1)
    fp8 = batch.k.dtype == FP8
    return {
        "q": laid_out(batch.q, "padded"),
        "k": k,
        "v": v,
        "kv_starts": kv_starts,
        "kv_ends": kv_ends,
        "sinks": batch.sinks,
        "q_offsets": batch.cu_q,
        "max_q_len": max(batch.q_lens),
        "window": batch.window,
        "scale": batch.scale,
        "k_scale": torch.tensor([0.6, 1.7]) if fp8 else None,
        "v_scale": torch.tensor([2.1]) if fp8 else None,
        "causal": True,
        "batch_invariant": False,
        "return_lse": True,
        "out": laid_out(torch.full_like(batch.q, math.nan), "padded"),
    }


def attend(out, **arguments):
    return varlen_sink_attention(tuple(arguments.values()), out)


@grid("name", list(LENGTHS))
@grid("window", [None, 128])
@grid("fp8", [False, True])
@grid("dtype, dim", [(torch.bfloat16, 64), (torch.float16, 128)])
def test_against_the_formula(device, name, window, fp8, dtype, dim):
    batch = Batch(*LENGTHS[name], window=window, dtype=dtype, dim=dim, fp8=fp8)
    host = arguments(batch)
    call = on(device, host)
    out, lse = attend(**call)
    batch.verify(out, lse.T.contiguous(), k_descale=host["k_scale"], v_descale=host["v_scale"])
    assert_gaps_untouched(moved(out, "cpu"))


@grid("q_len", [1, 40])
def test_ranges_are_clamped_and_spare_rows_cleared(device, q_len):
    batch = Batch([q_len] * 2, [60, 50])
    q = torch.cat([batch.q, nans((4, Q_HEADS, 64), batch.dtype, "cpu")])
    changes = {"q": q, "cu_seqlens_k": int32([-5, 60, 2**31 - 1], "cpu"), "return_softmax_lse": True}
    out, lse = flash_attn_varlen_func(**on(device, batch.sglang_packed() | changes))
    batch.verify(out[:-4], lse[:, :-4].contiguous())
    assert (out[-4:] == 0).all()
    assert (lse[:, -4:] == -math.inf).all()


@grid("name", ["kv_starts", "q_offsets", "k", "v", "k_scale", "out"])
def test_bad_arguments_are_named(device, name):
    call = on(device, arguments(Batch([3, 2], [20, 9])))
    call[name] = torch.ones(1, device=device) if name == "k_scale" else call[name][0:1].squeeze(0)
    with pytest.raises(ValueError, match=rf"\b{name} (must|is for)"):
        attend(**call)


def test_opcheck(device):
    op = torch.ops.pyops.varlen_sink_attention.out
    call = on(device, arguments(Batch([1, 20], [30, 25], window=16)))
    args = tuple(value.nan_to_num() if isinstance(value, torch.Tensor) else value for value in call.values())
    assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@grid("fp8", [False, True])
def test_fullgraph_with_dynamic_shapes(device, fp8):
    torch.compiler.reset()
    compiled = torch.compile(flash_attn_varlen_func, fullgraph=True, backend="aot_eager")
    for lengths in ([1, 20], [30, 25]), ([4, 1, 33], [9, 70, 40]):
        batch = Batch(*lengths, window=16, fp8=fp8)
        call = batch.sglang_packed() | batch.expanded(q_descale=0.7, k_descale=1.3) | {"return_softmax_lse": True}
        call = on(device, call | ({"q": batch.q.to(FP8)} if fp8 else {}))
        assert_same_bits(compiled(**call), flash_attn_varlen_func(**call))
