"""Quantising to FP8 and MXFP4, against a search of every value that each format holds."""

import math

import pytest
import torch

from pyops.gpt_oss import _formats
from pyops.gpt_oss._formats import convert, from_fp8, from_mxfp4, to_fp8, to_mxfp4
from tests.ops.support import FLOAT_DTYPES, FP8, Random, assert_same_bits, grid

from .checkpoints import as_dense

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
E4M3 = torch.arange(127, dtype=torch.uint8).view(FP8).double()


def nearest(values, sizes):
    """A tie goes to the even code."""
    evens_first = torch.cat([sizes[0::2], sizes[1::2]])
    return evens_first[(values.abs()[..., None] - evens_first).abs().argmin(-1)].copysign(values)


def widened(blocks, scales):
    return as_dense({"matrix_blocks": blocks.cpu(), "matrix_scales": scales.cpu()})["matrix"]


@grid("dtype", [*FLOAT_DTYPES, torch.float64])
def test_fp8_takes_the_nearest_value_under_the_least_power_of_two(device, dtype):
    sizes = torch.logspace(-4, 3, 50, device=device)[:, None]
    matrix = (Random(device).normal((50, 96), torch.float32) * sizes).to(dtype)
    matrix[:3, 0] = torch.tensor([448, 450, 224])
    values, scales = to_fp8(matrix)
    exact = matrix.double().cpu()
    expected = 2 ** (exact.abs().amax(1) / 448).log2().ceil()
    assert expected[:3].tolist() == [1, 2, 0.5]
    assert_same_bits(scales.cpu(), expected.float())
    assert torch.equal(values.cpu().double(), nearest(exact / expected[:, None], E4M3))
    [wide] = from_fp8(values, scales)
    assert torch.equal(wide.to(dtype).float(), wide)


def test_fp8_rows_of_zeros_extremes_and_nan(device):
    rows = [[0, 0], [2.0**-133, 0], [2.0**127, -(2.0**126)], [math.inf, 1], [1, math.nan]]
    matrix = torch.tensor(rows, device=device)
    [wide] = from_fp8(*to_fp8(matrix))
    assert torch.equal(wide[:3], matrix[:3])
    assert wide[3:].isnan().all()


def test_fp8_columns_quantised_apart_differ_only_in_the_tiniest_weights():
    matrix = Random("cpu").normal((64, 512), torch.float32) ** 3
    [whole], apart = from_fp8(*to_fp8(matrix)), torch.cat([from_fp8(*to_fp8(x))[0] for x in matrix.chunk(4, 1)], 1)
    assert 0 < (matrix.abs() / matrix.abs().amax(1, keepdim=True))[whole != apart].max() < 1e-4


def test_mxfp4_follows_ocps_rule(device):
    matrices = Random(device).normal((3, 64, 40), torch.float32) * torch.logspace(-6, 6, 40, device=device)
    matrices[0, :32, 0] = torch.arange(32) / 4  # every tie, and what saturates
    blocks = matrices.double().cpu().unflatten(1, (-1, 32))
    scales = 2 ** (blocks.abs().amax(2, keepdim=True).log2().floor() - 2)
    assert torch.equal(widened(*to_mxfp4(matrices)).double(), (nearest(blocks / scales, E2M1) * scales).flatten(1, 2))


@grid("largest_code", range(8))
def test_a_matrix_that_came_from_mxfp4_goes_back_exactly(device, largest_code):
    random = Random(device)
    nibbles = random.integers((2, 1, 253, 1, 16), largest_code + 1) + 8 * random.integers((2, 1, 253, 1, 16), 2)
    blocks, scales = (nibbles[0] + 16 * nibbles[1]).byte(), torch.arange(253, device=device).byte().view(1, -1, 1)
    [matrices] = from_mxfp4(blocks, scales)
    assert_same_bits(matrices.cpu(), widened(blocks, scales).float())
    assert_same_bits(from_mxfp4(*to_mxfp4(matrices.bfloat16()))[0], matrices)


@grid("value", [math.nan, math.inf])
def test_an_mxfp4_block_that_is_not_finite_becomes_nan(device, value):
    matrices = torch.ones(1, 64, 1, device=device)
    matrices[0, 40] = value
    [wide] = from_mxfp4(*to_mxfp4(matrices))
    assert (wide[0, :32] == 1).all()
    assert wide[0, 32:].isnan().all()


def test_a_block_of_zeros_has_a_scale_that_the_fast_kernels_take():
    assert 109 <= to_mxfp4(torch.zeros(1, 32, 1))[1].item() <= 133


@pytest.mark.parametrize("part_size", [1, 300])
def test_converting_in_parts_changes_nothing(monkeypatch, device, part_size):
    monkeypatch.setattr(_formats, "_PART_SIZE", part_size)
    matrix = Random("cpu").normal((10, 96), torch.bfloat16)
    expected = [each.to(device) for each in to_fp8(matrix)]
    convert(to_fp8, [matrix], targets := [torch.zeros_like(each) for each in expected])
    assert_same_bits(targets, expected)
