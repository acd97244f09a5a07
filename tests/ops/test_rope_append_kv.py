"""rope_append_kv against the float64 formula."""

import itertools
import math

import pytest
import torch

import pyops

from .attention_cases import VARIANTS
from .caches import CACHE_LAYOUTS, SCALES, every_fp8_code
from .rope_cases import Rope, without_rope
from .support import (
    FP8,
    HALF_DTYPES,
    assert_gaps_untouched,
    assert_same_bits,
    assert_within,
    grid,
    laid_out,
    whole_storage,
)

both_caches = grid("fp8", [None, "per_head"])


@both_caches
@grid("dtype, dim", VARIANTS)
def test_token_and_head_counts(device, dtype, dim, fp8):
    """A block takes 16 or 32 heads, wherever tokens begin."""
    for tokens, q_heads, kv_heads in (1, 1, 1), (1, 64, 8), (2, 14, 1), (11, 1, 1), (37, 15, 3), (0, 8, 2):
        Rope(tokens, dtype, dim, q_heads, kv_heads, fp8=fp8).check(device)


@both_caches
@grid("layout", CACHE_LAYOUTS)
def test_cache_layouts(device, layout, fp8):
    for page_size in 1, 3, 16, 256:
        Rope(37, layout=layout, page_size=page_size, fp8=fp8).check(device)


@grid("fp8", [None, *SCALES])
@grid("dtype, dim", VARIANTS)
def test_append_kv_is_a_rotation_by_nothing(device, dtype, dim, fp8):
    for tokens, layout in zip([37, 1, 0, 70], itertools.cycle(CACHE_LAYOUTS)):
        case = Rope(tokens, dtype, dim, kv_heads=3, page_size=3, layout=layout, fp8=fp8)
        want, got = case.build(device), case.build(device)
        want["cos_sin"][:, : dim // 2], want["cos_sin"][:, dim // 2 :] = 1, 0
        for arguments in want, got:
            arguments["slots"][5:6], arguments["slots"][9:10] = -1, case.pages * case.page_size
        pyops.rope_append_kv(**want)
        pyops.append_kv(**without_rope(got))
        for name in "k_cache", "v_cache":
            assert_same_bits(whole_storage(got[name]), whole_storage(want[name]), f"{name} of {case}")


@grid("qkv_layout", ["contiguous", "padded", "ragged"])
def test_separate_q_k_and_v(device, qkv_layout):
    case = Rope(37, qkv_layout=qkv_layout)
    arguments = case.build(device)
    case.check(device, arguments)
    assert_gaps_untouched(arguments["q"])


@grid("positions_dtype", [torch.int32, torch.int64])
@grid("slots_dtype", [torch.int32, torch.int64])
def test_strided_indices_and_table(device, positions_dtype, slots_dtype):
    arguments = Rope(37).build(device)
    for name, dtype in ("positions", positions_dtype), ("slots", slots_dtype):
        arguments[name] = torch.stack([arguments[name], -arguments[name]], -1).to(dtype)[:, 0]
    Rope(37).check(device, arguments | {"cos_sin": laid_out(arguments["cos_sin"], "padded")})


@both_caches
@grid("index_dtype", [torch.int32, torch.int64])
@grid("name", ["positions", "slots"])
def test_tokens_out_of_range_change_nothing(device, name, index_dtype, fp8):
    case = Rope(12, index_dtype=index_dtype, fp8=fp8)
    arguments = case.build(device)
    count, limits = case.num_positions if name == "positions" else case.pages * case.page_size, torch.iinfo(index_dtype)
    wrapping = [2**32 + 1, 2 - 2**32] if index_dtype == torch.int64 else [count + 1, -count]  # valid if cut, or wrapped
    values = [-1, -1, count, limits.max, limits.min, *wrapping, 0, count - 1, 5, 6, 7]
    arguments[name] = torch.tensor(values, dtype=index_dtype, device=device)
    before = arguments["q"].clone()
    case.check(device, arguments)
    assert (arguments["q"] != before).flatten(1).any(1).tolist() == [False] * 7 + [True] * 5


@grid("empty", ["cos_sin", "k_cache v_cache"])
def test_empty_table_or_cache_leaves_every_token_out_of_range(device, empty):
    arguments = Rope(5).build(device)
    want = arguments["q"].clone()
    pyops.rope_append_kv(**arguments | {name: arguments[name][:0] for name in empty.split()})
    assert_same_bits(arguments["q"], want)
    assert arguments["k_cache"].isnan().all()


def test_a_quarter_turn_pairs_the_two_halves(device):
    arguments = Rope(1, q_heads=1, kv_heads=1).build(device)
    head = torch.arange(1, 65, device=device).bfloat16()
    for name in "qkv":
        arguments[name][:] = head
    arguments["cos_sin"][:, :32], arguments["cos_sin"][:, 32:], arguments["slots"][0] = 0, 1, 19
    pyops.rope_append_kv(**arguments)
    turned = torch.cat([-head[32:], head[:32]])
    got = arguments["q"][0, 0], arguments["k_cache"][1, 3, 0], arguments["v_cache"][1, 3, 0]
    assert_same_bits(got, [turned, turned, head])


@grid("form", SCALES)
def test_forms_of_scales(device, form):
    Rope(37, kv_heads=3, fp8=form).check(device)


@grid("dtype", HALF_DTYPES)
def test_fp8_saturates(device, dtype):
    case = Rope(8, dtype, fp8="float")
    arguments = case.build(device) | {"k_scale": 1e-3, "v_scale": 0.5}
    values = [224, 232, 233, 6e4, math.inf, -233, -6e4, -math.inf]  # 233 / 0.5 would round to NaN's code
    arguments["v"][:] = torch.tensor(values, device=device)[:, None, None]
    pyops.rope_append_kv(**arguments)
    k, v = (arguments[name].float().flatten(0, 1)[arguments["slots"]] for name in ("k_cache", "v_cache"))
    assert_within(v, (448 * arguments["v"].sign(), 0))
    assert (k.min(), k.max()) == (-448, 448)


@grid("dtype", HALF_DTYPES)
def test_fp8_values_round_to_the_nearest_even_code(device, dtype):
    """Every code, NaN included, and every tie between two neighbours."""
    codes = every_fp8_code("cpu").float()
    values = torch.cat([codes, (codes + codes.roll(1)) / 2])
    arguments = Rope(4, dtype, fp8="unscaled").build(device)
    arguments["v"].copy_(values.view(4, 2, 64))
    pyops.rope_append_kv(**arguments)
    got = arguments["v_cache"].float().flatten(0, 1)[arguments["slots"]].flatten()
    assert_same_bits(got.nan_to_num(999), values.to(FP8).float().nan_to_num(999))


@pytest.mark.cuda
@both_caches
def test_model_sized_prompt(fp8):
    Rope(4099, q_heads=64, kv_heads=8, num_positions=131072, layout="vllm", fp8=fp8).check("cuda")


def test_float32_on_the_cpu():
    Rope(37, torch.float32).check("cpu")
