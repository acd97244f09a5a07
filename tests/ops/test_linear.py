"""The dense projections against the float64 formula, and the fused QKV projection against its parts."""

import math
from functools import partial

import pytest
import torch

import pyops
from pyops import ops

from . import formulas
from .linear_cases import projection, qkv_arguments
from .rope_cases import Rope
from .support import (
    FP8,
    HALF_DTYPES,
    LAYOUTS,
    Random,
    assert_same_bits,
    assert_within,
    grid,
    laid_out,
    poisoned_allocations,
)
from .test_streams_and_graphs import capture


@pytest.fixture(autouse=True)
def fp32_sums():
    """By default torch lets cuBLAS round its partial sums."""
    matmul = torch.backends.cuda.matmul
    matmul.allow_bf16_reduced_precision_reduction = matmul.allow_fp16_reduced_precision_reduction = False
    yield
    matmul.allow_bf16_reduced_precision_reduction = matmul.allow_fp16_reduced_precision_reduction = True


def check(x, weight, bias, weight_scale=None, **options):
    with poisoned_allocations():
        got = ops.linear(x, weight, bias, weight_scale=weight_scale, **options)
    exact = weight if weight_scale is None else weight.double() * weight_scale[:, None]
    value, tolerance = formulas.linear(x, exact, bias, x.dtype)
    relative, absolute = formulas.rounding(x.dtype)
    assert got.dtype == x.dtype
    assert_within(got, (value, tolerance + relative * value.abs() + absolute), f"{x.shape} by {weight.shape}")
    return got


@grid("fp8", [False, True])
@grid("dtype", HALF_DTYPES)
@grid("rows, columns", [(1, 16), (15, 48), (17, 2880), (2113, 272), (301, 4096), (40, 16384)])
def test_sizes(device, rows, columns, dtype, fp8):
    """Odd rows, rows that end within a step, several tiles to a block, and tokens that outgrow shared memory."""
    random = Random(device)
    arguments = projection(random, rows, columns, dtype, fp8)
    for tokens in 0, 1, 2, 8, 9, 16, 17, 321:
        x = random.normal((tokens, columns), dtype)
        check(x, **arguments)
        check(x, **arguments | {"bias": None}, batch_invariant=True)


@pytest.mark.cuda
@grid("fp8", [False, True])
@grid("rows, columns", [(5120, 2880), (2880, 4096), (40_001, 2880)])
def test_gpt_oss_sizes(rows, columns, fp8):
    random = Random("cuda")
    arguments = projection(random, rows, columns, torch.bfloat16, fp8)
    for tokens in 1, 16, 200, 330:
        check(random.normal((tokens, columns), torch.bfloat16), **arguments)


@grid("columns", [8, 1001, 16400])
def test_other_widths_take_torchs_product(device, columns):
    random = Random(device)
    x, arguments = random.normal((2, columns), torch.bfloat16), projection(random, 5, columns, torch.bfloat16)
    check(x, **arguments)
    with pytest.raises(ValueError, match="x must have a multiple of 16 columns, up to 16384"):
        ops.linear(x, **arguments, batch_invariant=True)


@grid("dtype", HALF_DTYPES)
def test_every_fp8_value_is_exact(device, dtype):
    weight = torch.arange(256, dtype=torch.uint8, device=device).view(FP8)[:, None].repeat(1, 16)
    x = torch.eye(16, dtype=dtype, device=device)
    scales = torch.where(weight[:, 0].float().isnan(), math.nan, 0.25)
    got = ops.linear(x, weight, weight_scale=scales, batch_invariant=True)
    torch.testing.assert_close(got, (weight.to(dtype) / 4).T, rtol=0, atol=0, equal_nan=True)


@grid("layout", LAYOUTS)
def test_any_strides(device, layout):
    random = Random(device)
    arguments = {"x": random.normal((3, 64), torch.bfloat16), **projection(random, 21, 64, torch.bfloat16)}
    strided = {name: laid_out(tensor, layout) for name, tensor in arguments.items()}
    assert_same_bits(ops.linear(**strided, batch_invariant=True), ops.linear(**arguments, batch_invariant=True))


@grid("fp8", [False, True])
def test_a_tokens_bits_do_not_depend_on_its_batch(device, fp8):
    random = Random(device)
    x, arguments = random.normal((150, 2880), torch.bfloat16), projection(random, 333, 2880, torch.bfloat16, fp8)
    want = check(x, **arguments, batch_invariant=True)
    x[0] = math.nan
    for rows in slice(5, 6), slice(0, 7), slice(3, 19), slice(100, 133):
        got = ops.linear(x[rows], **arguments, batch_invariant=True)
        assert_same_bits(got[rows.start == 0 :], want[rows][rows.start == 0 :], str(rows))


def test_meta_tensors_give_the_shape():
    assert ops.linear(*torch.empty(2, 3, 16, device="meta")).shape == (3, 3)


def test_autocast_changes_nothing(device):
    random = Random(device)
    x, arguments = random.normal((40, 64), torch.float16), projection(random, 21, 64, torch.float16)
    with torch.autocast(device, torch.bfloat16):
        got = ops.linear(x, **arguments)
    assert_same_bits(got, ops.linear(x, **arguments))


def check_qkv(case, arguments, **options):
    """Against the three ops, which have tests of their own."""
    written = [name for name in ("residual", "k_cache", "v_cache") if arguments[name] is not None]
    parts = arguments | {name: arguments[name].clone() for name in written}
    with poisoned_allocations():
        got = ops.add_norm_qkv(**arguments, **options)

    x, residual, *norm = (parts.pop(name) for name in ("x", "residual", "norm_weight", "eps"))
    normed = pyops.rms_norm(x, *norm) if residual is None else pyops.add_rms_norm(x, residual, *norm)
    weights = {name: parts.pop(name, None) for name in ("weight", "bias", "weight_scale")}
    heads = ops.linear(normed, **weights, **options).unflatten(1, (-1, case.dim))
    q, k, v = heads.split([case.q_heads, case.kv_heads, case.kv_heads], dim=1)
    pyops.rope_append_kv(q, k, v, **parts)
    want = [q, *({"residual": residual, **parts}[name] for name in written)]
    assert_same_bits([got, *(arguments[name] for name in written)], want, f"{case} {options}")


@grid("fp8", [False, True])
@grid("dtype, dim, cache", [(torch.bfloat16, 64, None), (torch.float16, 128, None), (torch.bfloat16, 64, "per_head")])
@grid("hidden", [48, 2064, 2880, 6176])
def test_qkv_has_the_bits_of_its_parts(device, hidden, dtype, dim, cache, fp8):
    """A row's norm takes one warp, three, four, and more than a block has."""
    for tokens in (0, 1, 2, 3, 4, 5, 16, 17, 322) if device == "cuda" else (0, 3):
        case = Rope(tokens, dtype, dim, q_heads=3, fp8=cache, seed=tokens)
        for batch_invariant in False, True:
            check_qkv(case, qkv_arguments(case, hidden, device, fp8), batch_invariant=batch_invariant)


@pytest.mark.cuda
@grid("tokens", [1, 4, 16])
def test_qkv_at_gpt_oss_size(tokens):
    case = Rope(tokens, q_heads=64, kv_heads=8)
    check_qkv(case, qkv_arguments(case, 2880, "cuda"))


@grid("tokens", [2, 9])
def test_qkv_options(device, tokens):
    case = Rope(tokens, index_dtype=torch.int32, page_size=3)
    arguments = qkv_arguments(case, 96, device)
    changes = [{"residual": None}, {"bias": None}, {"norm_weight": arguments["norm_weight"].float()}]
    changes += [{name: laid_out(arguments[name], layout) for name in ("x", "residual")} for layout in LAYOUTS]
    for name, values in ("positions", (-1, case.num_positions)), ("slots", (-1, case.pages * case.page_size)):
        changes += [{name: torch.cat([arguments[name].new_tensor(values), arguments[name][2:]])}]
    for change in changes:
        check_qkv(case, qkv_arguments(case, 96, device) | change, batch_invariant=True)


@pytest.mark.parametrize(
    "name, change, message",
    [
        ("weight", lambda weight: weight[:-2], "weight must have the rows of some query heads"),
        ("weight", lambda weight: weight[:256], "weight must have the rows of some query heads"),
        ("weight", lambda weight: weight[:, :80], "weight must have shape"),
        ("weight", lambda weight: weight.to(FP8), "weight must have dtype bfloat16"),
        ("weight_scale", lambda _: torch.ones(768), "weight must have dtype float8_e4m3fn"),
        ("residual", lambda residual: residual[:1], "residual must have the shape of x"),
        ("slots", lambda slots: slots[:1], "slots must have shape"),
    ],
)
def test_qkv_refuses_before_it_writes(device, name, change, message):
    arguments = qkv_arguments(Rope(2), 96, device) | {"bias": None}
    residual = arguments["residual"].clone()
    with pytest.raises(ValueError, match=message):
        ops.add_norm_qkv(**arguments | {name: change(arguments.get(name))}, batch_invariant=True)
    assert_same_bits(arguments["residual"], residual)


@pytest.mark.cuda
def test_weights_may_be_written_just_before_an_eager_call_or_a_replay():
    """By a copy, and by a kernel that lets the next one start before it has written anything."""
    random = Random("cuda")
    x, versions = random.normal((1, 4096), torch.bfloat16), random.normal((2, 2880, 4096), torch.bfloat16)
    weight, gains = torch.empty_like(versions[0]), torch.ones_like(x[0])
    writes = [partial(weight.copy_, each) for each in versions]
    writes += [partial(pyops.rms_norm, each, gains, 0.0, out=weight) for each in versions]
    want = [ops.linear(x, write().clone()) for write in writes]
    graph, replayed = capture(lambda: ops.linear(x, weight))

    def replay():
        graph.replay()
        return replayed.clone()

    for call in partial(ops.linear, x, weight), replay:
        got = [(write(), call())[1] for write in writes * 50]
        assert_same_bits(got, want * 50)


@pytest.mark.cuda
def test_a_graph_waits_for_its_own_copy_of_strided_weights():
    random = Random("cuda")
    x, weight = random.normal((1, 4096), torch.bfloat16), random.normal((4096, 2880), torch.bfloat16).T
    graph, replayed = capture(lambda: ops.linear(x, weight))
    for _ in range(20):
        weight.neg_(), graph.replay()
        assert_same_bits(replayed, ops.linear(x, weight))
