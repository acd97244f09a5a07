"""rms_norm and add_rms_norm against the float64 formula."""

import math
from dataclasses import dataclass

import pytest
import torch
from hypothesis import strategies as st

import pyops

from . import formulas
from .support import (
    FLOAT_DTYPES,
    HALF_DTYPES,
    LAYOUTS,
    Random,
    assert_gaps_untouched,
    assert_same_bits,
    assert_within,
    for_examples,
    grid,
    laid_out,
    moved,
)

# Less than a vector, odd, real models' widths, around each power of two that fits registers, and far beyond.
WIDTHS = [1, 2, 7, 8, 64, 100, 128, 256, 264, 576, 1024, 1032, 2048, 2879, 2880, 4096, 4104, 8192, 8200]
WIDTHS += [16376, 16384, 16392, 32768, 100_003]


@dataclass(frozen=True)
class Norm:
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16
    fp32_weight: bool = False
    round_first: bool = False
    eps: float = 1e-5
    std: float = 1.0
    x_layout: str = "contiguous"
    residual_layout: str = "contiguous"
    weight_layout: str = "contiguous"
    out_layout: str | None = "contiguous"  # None: in place
    seed: int = 0

    def check(self, device, home=None):
        """Checks both ops on `device`. Inputs are made, and formulas computed, on `home`."""
        home = home or device
        random = Random(home, self.seed)
        x, residual = random.normal((2, *self.shape), self.dtype, self.std)
        weight = random.normal(self.shape[-1:], torch.float32 if self.fp32_weight else self.dtype)

        def place(tensor, layout):
            return moved(laid_out(tensor, layout), device)

        for op in pyops.rms_norm, pyops.add_rms_norm:
            label = f"{op.__name__} of {self}"
            x_in, residual_in = place(x, self.x_layout), place(residual, self.residual_layout)
            out = place(torch.full_like(x, math.nan), self.out_layout) if self.out_layout else x_in
            inputs = [x_in] if op is pyops.rms_norm else [x_in, residual_in]
            assert (
                op(*inputs, place(weight, self.weight_layout), self.eps, round_first=self.round_first, out=out) is out
            )

            total = x if op is pyops.rms_norm else (x.double() + residual.double()).to(self.dtype)
            if op is pyops.add_rms_norm:
                assert_same_bits(residual_in, total, f"residual in {label}")
                assert_gaps_untouched(moved(residual_in, home), f"residual in {label}")
            assert_within(out, formulas.rms_norm(total, weight, self.eps, self.round_first), label)
            assert_gaps_untouched(moved(out, home), label)
            if out is not x_in:
                assert_same_bits(x_in, x, f"x after {label}")


def _add_zero_and_norm(x, *args, **kwargs):
    return pyops.add_rms_norm(x, torch.zeros_like(x), *args, **kwargs)


@pytest.fixture(params=[pyops.rms_norm, _add_zero_and_norm], ids=["rms_norm", "add_rms_norm"])
def norm(request):
    """Either op, with rms_norm's signature."""
    return request.param


@grid("dtype", FLOAT_DTYPES)
@grid("width", WIDTHS)
def test_widths(device, width, dtype):
    for fp32_weight in False, True:
        Norm((5, width), dtype, fp32_weight, round_first=fp32_weight == (width % 16 == 0)).check(device)


@grid("shape", [(64,), (1, 2880), (4099, 64), (70_001, 8), (300, 2880), (2, 3, 5, 128), (1, 1, 1, 40)])
def test_shapes(device, shape):
    Norm(shape).check(device)


@grid("layout", LAYOUTS[1:])
@grid("argument", ["x", "residual", "weight", "out"])
def test_strides(device, argument, layout):
    for shape in (6, 2880), (3, 4, 64), (2, 3, 2, 2, 3, 2, 2, 24):
        Norm(shape, **{f"{argument}_layout": layout}).check(device)


@grid("layout", LAYOUTS)
def test_in_place(device, layout):
    for width in 77, 2880, 20_000:
        Norm((3, 2, width), x_layout=layout, out_layout=None).check(device)


@grid("dtype, std, eps", [(torch.float16, 5e3, 1e-5), (torch.float16, 1e-6, 1e-5), (torch.bfloat16, 1e15, 1e-5)])
def test_sums_are_in_fp32(device, dtype, std, eps):
    Norm((4, 2880), dtype, std=std, eps=eps).check(device)


@grid("std, eps", [(0.0, 1e-5), (1e-3, 1e-5), (1.0, 0.0), (1.0, 10.0)])
def test_eps(device, std, eps):
    Norm((4, 576), torch.float32, std=std, eps=eps).check(device)


def test_broadcast_input(device, norm):
    random = Random(device)
    weight = random.normal((256,), torch.bfloat16)
    for shape in (1, 3, 256), (4, 1, 256), (4, 3, 1):
        x = random.normal(shape, torch.bfloat16).expand(4, 3, 256)
        assert_within(norm(x, weight, 1e-5), formulas.rms_norm(x, weight, 1e-5), f"expanded from {shape}")


@grid("round_first, want", [(False, [2.546875, 3.390625]), (True, [2.546875, 3.40625])])
def test_rounding_order_by_hand(device, norm, round_first, want):
    x = torch.tensor([3, 4] * 1440, dtype=torch.bfloat16, device=device)
    assert_same_bits(norm(x, torch.full_like(x, 3), 1e-5, round_first=round_first), x.new_tensor(want * 1440))


@grid("dtype", HALF_DTYPES)
@grid("width", [2880, 2881])
@grid("round_first", [False, True])
def test_rounding_order(device, norm, round_first, width, dtype):
    """The two orders differ in a quarter of all elements; fp32's own error moves only those next to a tie."""
    random = Random(device)
    x, weight = random.normal((32, width), dtype), random.normal((width,), dtype)
    unit = formulas.normalized(x, 1e-5)
    want = ((unit.to(dtype).double() if round_first else unit) * weight.double()).to(dtype)
    assert (norm(x, weight, 1e-5, round_first=round_first) != want).float().mean() < 0.005


@grid("dtype", [torch.bfloat16, torch.float32])
@grid("width", [64, 1001, 2880])
def test_a_row_has_the_same_bits_in_any_batch(device, norm, width, dtype):
    random = Random(device)
    x, weight = random.normal((4096, width), dtype), random.normal((width,), dtype)
    whole = norm(x, weight, 1e-5)
    assert_same_bits(torch.cat([norm(rows, weight, 1e-5) for rows in x.split(255)]), whole, "255 at a time")
    assert_same_bits(torch.stack([norm(row, weight, 1e-5) for row in x[:16]]), whole[:16], "one at a time")


@grid("dtype", FLOAT_DTYPES)
@grid("width", [64, 1001, 2880, 16384, 70_000])
def test_a_row_has_the_same_bits_in_any_layout(device, norm, width, dtype):
    random = Random(device)
    x, weight = random.normal((3, 8, width), dtype), random.normal((width,), dtype)
    want = norm(x, weight, 1e-5)
    assert_same_bits(norm(x[1, 1], weight, 1e-5), want[1, 1], "alone")
    for layout in LAYOUTS:
        assert_same_bits(norm(laid_out(x, layout), laid_out(weight, layout), 1e-5), want, layout)


@grid("width", [8, 77, 2880])
def test_nan_stays_in_its_row(device, norm, width):
    random = Random(device)
    x, weight = random.normal((9, width), torch.bfloat16), random.normal((width,), torch.bfloat16)
    want = norm(x, weight, 1e-5)
    x[1::2, -1] = math.nan
    out = norm(x, weight, 1e-5)
    assert_same_bits(out[::2], want[::2])
    assert out[1::2].isnan().all()


@grid("shape", [(0, 64), (3, 0, 64), (3, 0), (0,)])
def test_empty_inputs(device, norm, shape):
    x = torch.zeros(shape, dtype=torch.bfloat16, device=device)
    out = norm(x, x.new_ones(shape[-1]), 1e-5)
    assert (out.shape, out.dtype, out.device) == (x.shape, x.dtype, x.device)


def test_random_problems(device):
    layouts = st.just("contiguous") | st.sampled_from(LAYOUTS)
    widths = st.integers(1, 300) | st.integers(1, 2100).map(lambda vectors: 8 * vectors)
    cases = st.builds(
        Norm,
        shape=st.builds(lambda lead, width: (*lead, width), st.lists(st.integers(1, 3), max_size=4), widths),
        dtype=st.sampled_from(FLOAT_DTYPES),
        fp32_weight=st.booleans(),
        round_first=st.booleans(),
        x_layout=layouts,
        residual_layout=layouts,
        weight_layout=layouts,
        out_layout=st.none() | layouts,
        seed=st.integers(0, 999),
    )
    for_examples(cases, lambda case: case.check(device), device, 150)
