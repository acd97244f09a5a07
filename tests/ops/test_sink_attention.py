"""sink_attention against the float64 formula. A sequence has queries x group rows; few rows take the decode kernel."""

import pytest
import torch
from hypothesis import strategies as st

import pyops

from .attention_cases import DENSE_LAYOUTS, GROUPS, SINKS, VARIANTS, WINDOWS, Dense
from .support import HALF_DTYPES, assert_same_bits, assert_within, for_examples, grid

DECODE_AND_PREFILL = [1, 70]


@grid("dtype, dim", VARIANTS)
@grid("length", [1, 15, 16, 17, 63, 64, 65, 127, 128, 129, 333])
def test_prompt_lengths_around_tile_edges(device, length, dtype, dim):
    Dense(length, length, dtype=dtype, dim=dim, group=2).check(device)


@grid("dtype, dim", VARIANTS)
def test_row_counts_around_kernel_boundaries(device, dtype, dim):
    for rows in 1, 7, 8, 9, 16, 17, 31, 32, 33, 63, 64, 65, 128, 129:
        Dense(rows, 211, dtype=dtype, dim=dim, group=1).check(device)


@grid("dim", [64, 128])
@grid("group", GROUPS)
def test_group_sizes(device, group, dim):
    for q_len in 1, 3, 1 + 300 // group:
        Dense(q_len, q_len + 150, batch=1, group=group, dim=dim).check(device)


@grid("dtype, dim", [VARIANTS[0], VARIANTS[3]])
@grid("window", WINDOWS)
def test_windows(device, window, dtype, dim):
    context = min(window, 4096) + 77
    for q_len, kv_len, group in (1, context, 8), (4, context, 8), (37, context, 8), (300, 300, 1):
        Dense(q_len, kv_len, batch=1, window=window, group=group, dtype=dtype, dim=dim).check(device)


@grid("window", [None, 20])
@grid("q_len", [1, 5, 70])
@grid("sinks", SINKS)
def test_sinks_with_and_without_keys(device, sinks, q_len, window):
    Dense(q_len, 1100, batch=3, ends=[1100, 3, 0], sinks=sinks, window=window).check(device)


@grid("window", [None, 50, 300])
@grid("q_len", [1, 6, 150])
@grid(
    "starts, ends",
    [
        ([0, 1, 77, 399], None),  # left padding
        (None, [400, 399, 130, 1]),  # a static cache longer than its contents
        ([3, 64, 129, 200], [333, 128, 140, 201]),
        ([0, 50, 400, 300], [0, 50, 400, 20]),  # empty or backwards
        ([-5, -(2**31), 2**31 - 1, 10], [401, 2**31 - 1, 2**31 - 1, -(2**31)]),  # clamped to 0..kv_len
    ],
)
def test_key_ranges(device, starts, ends, q_len, window):
    Dense(q_len, 400, 4, starts, ends, window=window, layout="transformers").check(device)


@grid("window", [None, 3])
@grid("q_len, kv_len", [(2, 1), (7, 3), (200, 1), (200, 70), (1, 0), (70, 0)])
def test_more_queries_than_keys(device, q_len, kv_len, window):
    Dense(q_len, kv_len, window=window).check(device)


@grid("q_len", DECODE_AND_PREFILL)
@grid("layout", DENSE_LAYOUTS)
def test_layouts(device, layout, q_len):
    for out_layout in "padded", "ragged":
        Dense(q_len, 100, layout=layout, out_layout=out_layout).check(device)


@grid("q_len", DECODE_AND_PREFILL)
def test_keys_shared_between_sequences_and_heads(device, q_len):
    case = Dense(q_len, 100, batch=3)
    arguments = case.build(device)
    arguments["k"] = arguments["k"][:1].expand(3, -1, -1, -1)
    arguments["v"] = arguments["v"][:, :, :1].expand(-1, -1, 2, -1)
    case.check(device, arguments)


@grid("dtype", HALF_DTYPES)
@grid("scale, q_std", [(0.0, 1), (-0.125, 1.5), (1.0, 1), (1e-6, 1), (None, 50), (-1.0, 300)])
def test_scales_and_large_logits(device, scale, q_std, dtype):
    for q_len, window in (1, None), (5, 100), (70, None), (70, 100):
        Dense(q_len, 1100, batch=1, scale=scale, q_std=q_std, dtype=dtype, window=window).check(device)


@grid("q_len", DECODE_AND_PREFILL)
def test_logits_that_are_all_very_negative(device, q_len):
    """A running maximum that starts at 0, or a finite mask value, would swamp these."""
    case = Dense(q_len, 300, sinks="none")
    arguments = case.build(device)
    arguments["q"][..., 0], arguments["k"][..., 0] = -512, 256
    case.check(device, arguments)


@grid("dtype, dim", VARIANTS)
@grid("jump", [5, 20, 200])
def test_logits_that_jump_for_a_few_rows(device, jump, dtype, dim):
    """Prefill exponentiates against its old maximum, and must go back: in either half of a step, and warp by warp."""
    case = Dense(150, 900, batch=1, kv_heads=1, group=8, scale=0.125, dtype=dtype, dim=dim)
    arguments = case.build(device)
    q, k = arguments["q"], arguments["k"]
    q[..., :3], k[..., :3] = 0, 0
    for column, (token, key) in enumerate([(3, 200), (40, 270), (149, 639)]):
        q[0, token, column, column], k[0, key, 0, column] = 8, jump
    case.check(device, arguments)


@grid("batch", [33, 129, 1025])
def test_large_batches(device, batch):
    ends = [b * 37 % 41 for b in range(batch)]
    for q_len in 1, 18:
        Dense(q_len, 40, batch, ends=ends, kv_heads=1).check(device)


@pytest.mark.cuda
@grid("q_len, dim", [(1, 64), (9, 128)])
def test_more_sequences_than_a_grid_has_rows(q_len, dim):
    case = Dense(q_len, 9, batch=5, kv_heads=1, group=8 if q_len > 1 else 1, dim=dim)
    arguments = case.build("cuda")
    arguments |= {name: arguments[name].repeat(13108, 1, 1, 1) for name in "qkv"}
    out, lse = pyops.sink_attention(**arguments, return_lse=True)
    case.verify(case.build("cuda"), out[-5:], lse[-5:])
    assert_same_bits(lse, lse[-5:].repeat(13108, 1, 1))


@pytest.mark.cuda
@grid("dtype, dim", [VARIANTS[0], VARIANTS[3]])
@grid("window", [None, 128, 1000])
@grid("q_len, kv_len, kv_heads", [(2049, 2049, 8), (1, 131072, 2), (4, 131071, 1), (130, 131072, 1), (1, 8191, 8)])
def test_model_sized_problems(q_len, kv_len, kv_heads, window, dtype, dim):
    Dense(q_len, kv_len, batch=1, kv_heads=kv_heads, group=8, window=window, dtype=dtype, dim=dim).check("cuda")


@grid("window", [None, 40])
@grid("q_len", [1, 300])
def test_float32_on_the_cpu(q_len, window):
    Dense(q_len, 2500, dtype=torch.float32, window=window, starts=[0, 2300]).check("cpu")


@grid("q_len", DECODE_AND_PREFILL)
def test_defaults_return_only_the_output(device, q_len):
    case = Dense(q_len, 90, sinks="none")
    arguments = case.build(device)
    out = pyops.sink_attention(arguments["q"], arguments["k"], arguments["v"])
    assert_within(out, case.formula(**arguments)[0])


@grid("batch, q_len", [(0, 3), (2, 0), (0, 0)])
def test_empty_inputs(device, batch, q_len):
    q = torch.zeros(batch, q_len, 4, 64, dtype=torch.bfloat16, device=device)
    k = q.new_zeros(batch, 5, 2, 64)
    out, lse = pyops.sink_attention(q, k, k, return_lse=True)
    assert (out.shape, out.dtype, lse.shape, lse.dtype) == (q.shape, q.dtype, q.shape[:-1], torch.float32)


@st.composite
def dense_cases(draw):
    batch, group, kv_len = draw(st.integers(1, 3)), draw(st.sampled_from(GROUPS)), draw(st.integers(0, 700))
    bounds = st.none() | st.lists(st.integers(-3, kv_len + 3), min_size=batch, max_size=batch)
    dtype, dim = draw(st.sampled_from(VARIANTS))
    return Dense(
        q_len=draw(st.integers(1, 4) | st.integers(1, 2 + 400 // group)),
        kv_len=kv_len,
        batch=batch,
        starts=draw(bounds),
        ends=draw(bounds),
        layout=draw(st.sampled_from(DENSE_LAYOUTS)),
        out_layout=draw(st.sampled_from(["contiguous", "padded", "ragged"])),
        dtype=dtype,
        dim=dim,
        kv_heads=draw(st.integers(1, 3)),
        group=group,
        window=draw(st.none() | st.sampled_from(WINDOWS) | st.integers(1, 300)),
        sinks=draw(st.sampled_from(SINKS)),
        seed=draw(st.integers(0, 999)),
    )


def test_random_problems(device):
    for_examples(dense_cases(), lambda case: case.check(device), device, 120)


@pytest.mark.cuda
@grid("group", [7, 8, 16])
@grid("window", [1, 64, 66, 67, 70, 105, 106, 128, 130, 131, 134, 137, 256])
def test_windows_around_one_prefill_step(group, window):
    ranges = {"starts": [0, 3, 250, 0], "ends": [400, 399, 400, 100]}
    Dense(301, 400, batch=4, group=group, window=window, **ranges).check("cuda")
