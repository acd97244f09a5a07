"""Attention over FP8 caches. The tolerances are those of a 16-bit cache: queries and sums keep their precision."""

import pytest
import torch

import pyops

from .attention_cases import SINKS, VARIANTS, Paged, paged_cases_by_kernel
from .caches import SCALES, every_fp8_code
from .support import FP8, assert_within, grid, int32


def check_every_kernel(device, **options):
    for case in paged_cases_by_kernel(**{"fp8": "per_head"} | options):
        case.check(device)


@grid("dtype, dim", VARIANTS)
@grid("window", [None, 17, 128, 1100])
def test_windows(device, window, dtype, dim):
    check_every_kernel(device, window=window, dtype=dtype, dim=dim)


@grid("layout, page_size", [("lightllm", 1), ("vllm", 16), ("vllm", 64), ("separate", 1), ("unlike", 3)])
@grid("dim", [64, 128])
def test_engine_cache_layouts(device, layout, page_size, dim):
    check_every_kernel(device, layout=layout, page_size=page_size, dim=dim, out_layout="padded")


@grid("form", SCALES)
def test_forms_of_scales(device, form):
    check_every_kernel(device, fp8=form)


@grid("sinks", [sinks for sinks in SINKS if sinks != "float32"])
def test_sinks(device, sinks):
    check_every_kernel(device, sinks=sinks)


@grid("group", [1, 5, 71])
def test_group_sizes(device, group):
    Paged(None, [1, 130, 1200], group=group, fp8="per_head").check(device)
    Paged([1, 1 + 200 // group], [90, 300], group=group, fp8="per_head").check(device)


@grid("q_len", [1, 4, 40])
def test_queries_beyond_the_range_of_float16(device, q_len):
    """A kernel that widened the keys to fp16, and took bf16 queries along, would overflow or flush them."""
    for q_std in 2.0**20, 2.0**-30:
        Paged([q_len], [200], q_std=q_std, scale=0.2 / q_std, fp8="float").check(device)


@grid("dtype, dim", VARIANTS)
@grid("q_len", [1, 2])
@grid("batch_invariant", [False, True])
def test_every_code(device, batch_invariant, q_len, dtype, dim):
    """A sequence has one key, of which head `h` picks column `h`: the lse shows the key, and the output the value."""
    codes = every_fp8_code(device).view(-1, 1, 1, dim)
    finite = codes.float().nan_to_num()
    cache, batch = finite.to(FP8), len(codes)
    q = torch.eye(dim, dtype=dtype, device=device).repeat(batch * q_len, 1, 1)
    sequences = int32([[b] for b in range(batch)], device), int32([1] * batch, device)
    options = {"q_offsets": int32([b * q_len for b in range(batch + 1)], device), "max_q_len": q_len, "scale": 1.0}
    options |= {"batch_invariant": batch_invariant, "return_lse": True}
    out, lse = (part[q_len - 1 :: q_len] for part in pyops.paged_sink_attention(q, cache, cache, *sequences, **options))
    assert_within(out, (finite[:, 0].expand_as(out), 0))
    assert_within(lse, (finite[:, 0, 0], 1e-5 + 1e-6 * finite[:, 0, 0].abs()))

    out, _ = pyops.paged_sink_attention(q, cache, codes, *sequences, **options)
    assert torch.equal(out[q_len - 1 :: q_len, 0].isnan(), codes.float().isnan()[:, 0, 0])


@grid("q_len, kv_len", [(1, 1), (1, 4096), (40, 40)])
@grid("as_tensor", [False, True])
def test_v_scale_is_not_ignored(device, as_tensor, q_len, kv_len):
    q = torch.zeros(q_len, 8, 64, dtype=torch.bfloat16, device=device)
    ones = torch.ones(1, kv_len, 1, 64, device=device).to(FP8)
    sequence = int32([[0]], device), int32([kv_len], device)
    v_scale = torch.tensor(2.0, device=device) if as_tensor else 2
    out = pyops.paged_sink_attention(q, ones, ones, *sequence, q_offsets=int32([0, q_len], device), v_scale=v_scale)
    assert_within(out, (2, 0))


@pytest.mark.cuda
@grid("q_lens, kv_lens", [(None, [b * 997 % 4099 for b in range(40)]), ([1, 700, 4], [30000, 5000, 4097])])
def test_model_sized_problems(q_lens, kv_lens):
    Paged(q_lens, kv_lens, kv_heads=8, group=8, layout="vllm", fp8="scalar", min_table_width=8192).check("cuda")
