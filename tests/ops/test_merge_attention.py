"""`merge_attention` against its formula, and against one call of attention over all the keys."""

import math

import pytest
import torch

import pyops

from . import formulas
from .support import (
    FLOAT_DTYPES,
    LAYOUTS,
    Random,
    assert_same_bits,
    assert_within,
    grid,
    laid_out,
    moved,
    poisoned_allocations,
)
from .workloads import merge_arguments


def check(arguments, device):
    want = formulas.merge_attention(**arguments)
    with poisoned_allocations():
        got = pyops.merge_attention(**{name: moved(value, device) for name, value in arguments.items()})
    assert (got[0].dtype, got[1].dtype) == (arguments["out_a"].dtype, torch.float32)
    for name, *pair in zip(["out", "lse"], got, want, strict=True):
        assert_within(*pair, name)


@grid("dtype", FLOAT_DTYPES)
@grid("shape", [(8,), (1, 1, 64), (33, 5, 128), (2, 3, 7, 72), (17, 576), (3, 4096), (0, 8, 64), (4, 0, 64)])
def test_formula(device, shape, dtype):
    check(merge_arguments(Random(device), shape, dtype), device)


@grid("offset", [-1e6, -90, 90, 1e6])
def test_only_the_gap_between_the_lses_weighs_the_sides(device, offset):
    arguments = merge_arguments(Random(device), (50, 64), torch.float32)
    arguments["lse_a"] += offset
    arguments["lse_b"] += offset
    arguments["lse_b"][:4] += torch.tensor([-1e30, -200, 200, 1e30], device=device)
    check(arguments, device)


@grid("dtype", FLOAT_DTYPES)
def test_an_empty_side_adds_nothing_whatever_it_holds(device, dtype):
    out_a, lse_a, out_b, lse_b = merge_arguments(Random(device), (3, 4, 64), dtype).values()
    lse_a[[0, 2]], lse_b[[1, 2]] = -math.inf, -math.inf
    out_a[[0, 2]], out_b[[1, 2]] = math.nan, math.inf
    out, lse = pyops.merge_attention(out_a, lse_a, out_b, lse_b)
    assert_same_bits(out, torch.stack([out_b[0], out_a[1], torch.zeros_like(out[2])]))
    assert_same_bits(lse, torch.stack([lse_b[0], lse_a[1], lse_a[2]]))


def test_an_infinite_sink_takes_everything_and_nan_stays_in_its_row(device):
    out_a, lse_a, out_b, lse_b = merge_arguments(Random(device), (5, 64), torch.bfloat16).values()
    lse_a[:4] = lse_a.new_tensor([math.inf, 0, math.nan, -math.inf])
    lse_b[:4] = lse_a.new_tensor([0, math.inf, 0, math.nan])
    out, lse = pyops.merge_attention(out_a, lse_a, out_b, lse_b)
    assert_same_bits(out[:2], torch.stack([out_a[0], out_b[1]]))
    assert lse[:2].tolist() == [math.inf] * 2
    assert out[2:4].isnan().all() and lse[2:4].isnan().all()
    assert out[4].isfinite().all() and lse[4].isfinite()


@grid("layout", LAYOUTS)
def test_inputs_may_have_any_layout(device, layout):
    arguments = merge_arguments(Random(device), (5, 3, 64), torch.bfloat16)
    want = pyops.merge_attention(**arguments)
    assert_same_bits(pyops.merge_attention(*(laid_out(each, layout) for each in arguments.values())), want)


@grid("side", ["out_a", "out_b"])
def test_out_may_be_either_side(device, side):
    arguments = merge_arguments(Random(device), (300, 8, 128), torch.bfloat16)
    want = pyops.merge_attention(**arguments)
    got = pyops.merge_attention(**arguments, out=arguments[side])
    assert got[0] is arguments[side]
    assert_same_bits(got, want)


def test_out_may_not_overlap_a_side(device):
    arguments = merge_arguments(Random(device), (4, 64), torch.float32)
    both = torch.zeros(5, 64, device=device)
    for name, tensor in {"out_a": both[1:], "out_b": both[1:], "lse_b": both[1, :4]}.items():
        with pytest.raises(ValueError, match=f"out must not share memory with {name}"):
            pyops.merge_attention(**arguments | {name: tensor}, out=both[:4])


@grid("shape", [(), (2, 0), (2, 60), (2, 4104)])
def test_other_widths_are_refused(device, shape):
    out, lse = torch.zeros(shape, device=device), torch.zeros(shape[:-1], device=device)
    with pytest.raises(ValueError, match="out_a must have shape"):
        pyops.merge_attention(out, lse, out, lse)


@grid("split", [0, 100, 299])
def test_parts_of_the_keys_join_as_if_they_were_one_call(device, split):
    random = Random(device)
    q, (k, v) = random.normal((2, 1, 8, 64), torch.float16), random.normal((2, 2, 300, 2, 64), torch.float16)
    sinks, border = random.normal((8,), torch.float32) + 4, torch.full((2,), split, dtype=torch.int32, device=device)
    older = pyops.sink_attention(q, k, v, kv_ends=border, return_lse=True)
    newer = pyops.sink_attention(q, k, v, sinks, kv_starts=border, return_lse=True)
    for got, (want, tolerance) in zip(
        pyops.merge_attention(*older, *newer), formulas.sink_attention(q, k, v, sinks), strict=True
    ):
        assert_within(got, (want, 2 * tolerance))


@pytest.mark.cuda
def test_offsets_past_32_bits():
    arguments = merge_arguments(Random("cuda"), (1, 4096), torch.bfloat16)
    want, rows = pyops.merge_attention(**arguments), 2**19 + 1
    out_a, lse_a, out_b, lse_b = (each.repeat_interleave(rows, 0) for each in arguments.values())
    out, lse = pyops.merge_attention(out_a, lse_a, out_b, lse_b, out=out_a)
    assert_same_bits([out[:1], lse[:1], out[-1:], lse[-1:]], want * 2)
