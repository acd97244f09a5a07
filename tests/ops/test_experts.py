"""Mxfp4Experts and DenseExperts against the float64 formula, and as modules."""

import copy
import dataclasses
import math
import pickle

import pytest
import torch
from hypothesis import strategies as st

import pyops

from . import formulas
from .expert_cases import KINDS, PATTERNS, Experts, absent_ids
from .support import (
    FLOAT_DTYPES,
    HALF_DTYPES,
    LAYOUTS,
    Random,
    assert_same_bits,
    assert_within,
    for_examples,
    grid,
    int32,
    laid_out,
    peak_cpu_bytes,
)

VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]  # by nibble
ONE = VALUES.index(1)


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


def routed_to(ids, weight=1.0):
    """One expert for each token."""
    return pyops.Routing(torch.full((len(ids), 1), weight, device=ids.device), ids[:, None].int())


@grid("dtype", FLOAT_DTYPES)
@grid("hidden, width", [(32, 32), (64, 160), (96, 32), (128, 128), (288, 96), (1056, 544)])
def test_sizes(device, kind, hidden, width, dtype):
    Experts(kind, experts=2, hidden=hidden, width=width, dtype=dtype).check(device)


def test_gpt_oss_size(device, kind):
    Experts(kind, tokens=3, experts=1, top_k=2, hidden=2880, width=2880, pattern="uniform").check(device)


@pytest.mark.cuda
@grid("dtype", HALF_DTYPES)
@grid("hidden, width", [(32, 32), (224, 416), (2880, 1440), (3104, 64), (64, 7168), (10112, 32), (12320, 32)])
def test_sizes_on_each_kernel(hidden, width, dtype):
    """The longer rows outgrow a block's registers, then its shared memory."""
    for tokens, pattern in (2, "uniform"), (14, "skewed"), (14, "one_expert"), (20, "uniform"), (300, "skewed"):
        Experts(tokens=tokens, experts=5, hidden=hidden, width=width, dtype=dtype, pattern=pattern).check("cuda")


@pytest.mark.cuda
@grid("dtype", HALF_DTYPES)
@grid("hidden, width", [(32, 32), (3072, 32), (32, 3072), (1056, 2080), (2880, 2880)])
def test_a_few_slots(hidden, width, dtype):
    """With rows of one step to three, and blocks that have none of the first projection's."""
    sizes = {"experts": 3, "hidden": hidden, "width": width, "dtype": dtype}
    for top_k, pattern in *zip((1, 2, 3, 4, 4), PATTERNS, strict=True), (5, "uniform"):
        Experts(tokens=1, top_k=top_k, pattern=pattern, **sizes).check("cuda")
    for (tokens, top_k), pattern in zip([(1, 4), (4, 4), (1, 16), (16, 1), (2, 3)], PATTERNS, strict=True):
        for each in pattern, "uniform":
            Experts(tokens=tokens, top_k=top_k, pattern=each, **sizes).check("cuda")


@pytest.mark.cuda
@grid("dtype", HALF_DTYPES)
def test_every_size_of_group(dtype):
    for tokens in *range(1, 29), *range(29, 400, 7):
        Experts(tokens=tokens, experts=2, top_k=1, dtype=dtype, pattern="one_expert").check("cuda")


@grid("dtype", HALF_DTYPES)
@grid("tokens", [1, 2, 9, 100])
@grid("scale, byte", [(0, 0), (0, 0x88), (0, 0x11), (200, 0), (31, 0x77), (111, 0x77), (137, 0x11), (144, 0)])
def test_one_odd_block_in_each_row(device, tokens, scale, byte, dtype):
    """Padding, and scales just past what the tensor cores' types hold."""
    case = Experts(tokens=tokens, dtype=dtype)
    tensors = case.tensors(device)
    for name in "gate_up", "down":
        tensors[f"{name}_scales"][::2, :, -1], tensors[f"{name}_blocks"][::2, :, -1] = scale, byte
    tensors["down_scales"][::2].clamp_(max=128 if byte else 255)  # or fp16's results would overflow
    case.check(device, tensors)


@grid("dtype", HALF_DTYPES)
@grid("tokens", [1, 3, 12, 250])
@grid("name", ["gate_up", "down"])
def test_odd_blocks_count_wherever_they_lie(device, name, tokens, dtype):
    """One block in twenty is too large for the tensor cores, and its neighbours still show in the result."""
    case = Experts(tokens=tokens, experts=3, hidden=1120, width=1056, dtype=dtype, pattern="skewed")
    tensors, (x, weights, ids) = case.tensors(device), case.inputs(device)
    scales, most = tensors[f"{name}_scales"], 136 if dtype == torch.float16 else 143
    is_odd = Random(device).integers(scales.shape, 20) == 0
    scales.copy_(torch.where(is_odd, most + 1, most - scales % 3))
    if name == "gate_up":
        x = x * 2.0 ** (122 - most)
    else:
        weights = weights * 2.0 ** (110 - most)
    out = case.module(tensors)(x, pyops.Routing(weights, ids))
    assert_within(out, formulas.experts(x, weights, ids, tensors, case.alpha, case.limit))


@grid("experts, top_k", [(1, 1), (1, 16), (3, 2), (32, 4), (33, 7), (128, 4), (512, 16)])
def test_expert_counts(device, kind, experts, top_k):
    Experts(kind, 40, experts, top_k, hidden=32, width=32).check(device)


@grid("tokens", [0, 1, 2, 17, 64, 65, 1000])
def test_token_counts(device, kind, tokens):
    for pattern in PATTERNS:
        Experts(kind, tokens, pattern=pattern).check(device)


@grid("dtype", FLOAT_DTYPES)
def test_biases_have_their_own_dtype(device, kind, dtype):
    for bias_dtype in FLOAT_DTYPES:
        Experts(kind, dtype=dtype, bias_dtype=bias_dtype).check(device)


@grid("layout", LAYOUTS)
def test_strided_x(device, kind, layout):
    Experts(kind, layout=layout).check(device)


def test_strided_and_broadcast_arguments(device, kind):
    case = Experts(kind)
    experts, (x, weights, ids) = case.module(case.tensors(device)), case.inputs(device)
    routing = pyops.sort_routing(weights, ids, case.experts)
    want = experts(x, routing)
    strided = pyops.Routing(*(torch.stack([part, torch.zeros_like(part)], -1)[..., 0] for part in routing))
    for other in strided, pyops.Routing(*strided[:2]), pyops.Routing(weights.T.contiguous().T, ids.T.contiguous().T):
        assert_same_bits(experts(x, other), want)
    x, weights, ids = (tensor[1:2].expand_as(tensor) for tensor in (x, weights, ids))
    assert_within(experts(x, pyops.Routing(weights, ids)), formulas.experts(x, weights, ids, case.tensors(device)))


def test_mxfp4_tensors_may_be_slices(device):
    """As when ranks divide each expert's width on block boundaries."""
    whole = Experts(width=160).tensors(device)
    part = {name: tensor[:, 64:192] if name.startswith("gate_up") else tensor for name, tensor in whole.items()}
    part |= {name: whole[name][:, :, 1:3] for name in ("down_blocks", "down_scales")}
    Experts(width=64).check(device, part)


@grid("layout", [layout for layout in LAYOUTS if layout != "contiguous"])
def test_awkward_tensors_are_copied_once(device, layout):
    case = Experts()
    tensors = case.tensors(device)
    awkward = {name: laid_out(tensor, layout) for name, tensor in tensors.items()}
    assigned = case.module(tensors)
    assigned.load_state_dict(awkward, assign=True)
    for experts in case.module(awkward), assigned:
        for tensor in experts.buffers():
            assert tensor.is_contiguous()
            assert device == "cpu" or tensor.data_ptr() % 16 == 0
        case.check(device, tensors, experts)


@grid("dtype", FLOAT_DTYPES)
@grid("names", ["gate_up", "down", "gate_up down"])
def test_dense_matrices_may_be_transposed_or_misaligned(device, names, dtype):
    for experts in 1, 6:
        case = Experts("dense_experts", experts=experts, dtype=dtype)
        tensors = case.tensors(device)
        case.check(device, tensors | {name: tensors[name].mT.contiguous().mT for name in names.split()})
        case.check(device, tensors | {name: laid_out(tensors[name], "misaligned") for name in names.split()})


@grid("alpha, limit", [(1.702, 7.0), (1, 3), (0.0, 0.5), (-1.0, 7.0), (40.0, 7.0), (1.702, 1e60), (1.0, math.inf)])
def test_alpha_and_limit(device, kind, alpha, limit):
    Experts(kind, alpha=alpha, limit=limit).check(device)


def test_the_random_cases_reach_every_clamp(device, kind):
    case = Experts(kind)
    tensors, (x, _, _) = case.tensors(device), case.inputs(device)
    if kind == "dense_experts":
        matrix = tensors["gate_up"][0].T
    else:
        matrix = formulas.mxfp4(tensors["gate_up_blocks"][0], tensors["gate_up_scales"][0])
    projected = formulas.linear(x, matrix, tensors["gate_up_bias"][0]).value
    for beyond in projected > case.limit, projected < -case.limit:
        assert all(0.03 < half.double().mean() < 0.3 for half in (beyond[:, 0::2], beyond[:, 1::2]))


def packed(codes):
    """Nibbles [..., 32] as one block of each row."""
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).byte()[..., None, :]


def identities(kind, experts, device, dtype=torch.bfloat16):
    """Experts of size 32 without biases, whose gate is `x`, whose `up` is 0, and whose result is the activation."""
    tensors = Experts(kind, experts=experts, hidden=32, width=32, dtype=dtype).tensors(device)
    for name, tensor in tensors.items():
        tensor.fill_(127 if name.endswith("scales") else 0)
    eye = torch.eye(32, dtype=torch.int64, device=device)
    if kind == "dense_experts":
        tensors["gate_up"][:, :, 0::2], tensors["down"][:] = eye, eye
    else:
        tensors["gate_up_blocks"][:, 0::2], tensors["down_blocks"][:] = packed(ONE * eye), packed(ONE * eye)
    return tensors


def test_activations_by_hand(device, kind):
    """With the default constants. The gate is capped from above only."""
    rows = [(1, 0, 0.845796), (9, 0, 6.99995), (2, 9, 15.4853), (2, -9, -11.6140), (-8, 7, -7.81318e-5), (3, -1, 0)]
    gate, up, want = torch.tensor([*rows, *[(0, 0, 0)] * 26], device=device).T
    tensors = identities(kind, 1, device)
    tensors["gate_up_bias"][0, 1::2] = up
    experts = (pyops.DenseExperts if kind == "dense_experts" else pyops.Mxfp4Experts)(*tensors.values())
    assert_within(experts(gate[None].bfloat16(), routed_to(int32([0], device)))[0], (want, want.abs() / 256))


def _every_value_and_scale(device, mixed):
    """Returns nibbles [32, 32], with each value in each column; scales [256, 32]; and [256, column, row] decoded."""
    rows = torch.arange(32, device=device)
    codes = (rows[:, None] + 3 * rows + rows // 16) % 16
    scales = (torch.arange(256, device=device)[:, None] + mixed * 8 * rows) % 256
    values = torch.tensor(VALUES, dtype=torch.float64, device=device)[codes]
    factors = values.new_tensor([math.ldexp(1, scale - 127) for scale in range(255)] + [math.nan])
    return codes, scales, values.T * factors[scales][:, None]


def _on_every_column(experts, sizes, weight=1.0):
    """[256, column, :] is what that expert makes of an `x` that holds the expert's entry of `sizes` in that column."""
    x = (sizes[:, None, None] * torch.eye(32, dtype=sizes.dtype, device=sizes.device)).flatten(0, 1)
    ids = torch.arange(256, device=x.device).repeat_interleave(32)
    out = experts(x, routed_to(ids, weight))
    if x.is_cuda:  # and through the kernels for a few tokens, and for one
        assert_decoded(experts(x, routed_to(ids, weight), batch_invariant=True), out)
        alone = [experts(x[i, None], routed_to(ids[i, None], weight)) for i in range(0, len(x), 31)]
        assert_decoded(torch.cat(alone), out[::31])
    return out.view(256, 32, 32)


def assert_decoded(got, want):
    assert torch.equal(got.isnan(), want.isnan())
    assert_within(got.masked_fill(got.isnan(), 0), (want.masked_fill(want.isnan(), 0).to(got.dtype), 0.0))


@grid("dtype", FLOAT_DTYPES)
@grid("mixed, activation, weight", [(False, 1, 1.0), (True, 1, 1.0), (False, 1 / 8, 1.0), (False, 1, 1 / 8)])
def test_down_decodes_every_value_at_every_scale(device, mixed, activation, weight, dtype):
    """An expert has one scale, or a mix. An eighth of 6 * 2**127 is finite, though that value itself is not in fp32."""
    tensors = identities("mxfp4_experts", 256, device, dtype)
    codes, scales, want = _every_value_and_scale(device, mixed)
    tensors["down_blocks"][:], tensors["down_scales"][..., 0] = packed(codes), scales
    experts = pyops.Mxfp4Experts(**tensors, alpha=1000.0)  # the sigmoid of a positive gate is 1
    got = _on_every_column(experts, torch.full((256,), activation, dtype=dtype, device=device), weight)
    assert_decoded(got, want * activation * weight)


@grid("dtype", [torch.bfloat16, torch.float32])
def test_gate_up_decodes_every_value_at_every_scale(device, dtype):
    """`x` undoes half of each scale's exponent. The activation is `gate * sigmoid(0) * (1 + 1)`."""
    tensors = identities("mxfp4_experts", 256, device, dtype)
    codes, scales, want = _every_value_and_scale(device, False)
    tensors["gate_up_blocks"][:, 0::2], tensors["gate_up_scales"][:, 0::2, 0] = packed(codes), scales
    tensors["gate_up_bias"][:, 1::2] = 1
    sizes = want.new_tensor([2.0 ** ((127 - scale) // 2) for scale in range(256)])
    got = _on_every_column(pyops.Mxfp4Experts(**tensors, alpha=0.0, limit=math.inf), sizes.to(dtype))
    assert_decoded(got, want * sizes[:, None, None])


def test_the_formula_decodes_a_block_by_hand():
    blocks, scales = torch.tensor([[0x72, 0x1F] * 8]).byte(), torch.tensor([128]).byte()
    assert formulas.mxfp4(blocks, scales).tolist() == [2, 12, -12, 1] * 8


@grid("scale", [230, 250, 252, 253, 254])
@grid("dtype", FLOAT_DTYPES)
def test_huge_first_projections_are_clamped(device, scale, dtype):
    """Sums pass fp32's range in both directions, and the activations are nonetheless small."""
    for case in Experts(tokens=1, dtype=dtype), Experts(dtype=dtype), Experts(tokens=100, dtype=dtype):
        tensors = case.tensors(device)
        tensors["gate_up_scales"][:, ::3] = scale
        case.check(device, tensors)


def test_gates_may_exceed_the_range_of_fp16(device, kind):
    tensors = identities(kind, 1, device, torch.float16)
    if kind == "dense_experts":
        tensors["gate_up"] *= 4
    else:
        tensors["gate_up_scales"] += 2
    x = torch.tensor([[60_000, -60_000] * 16], dtype=torch.float16, device=device)
    assert Experts(kind).module(tensors)(x, routed_to(int32([0], device))).tolist() == [[7, 0] * 16]


@grid("dtype", HALF_DTYPES)
def test_the_sum_over_experts_rounds_once(device, kind, dtype):
    """Each of the small terms would be lost if it were added to 1 in the dtype."""
    tensors, eps = identities(kind, 9, device, dtype), torch.finfo(dtype).eps
    tensors["down_bias"][0], tensors["down_bias"][1:] = 1, eps / 4
    routing = pyops.Routing(torch.ones(1, 9, device=device), int32([list(range(9))], device))
    out = Experts(kind).module(tensors)(torch.zeros(1, 32, dtype=dtype, device=device), routing)
    assert out.tolist() == [[1 + 2 * eps] * 32]


def test_absent_experts_add_nothing(device, kind):
    case = Experts(kind, tokens=7)
    experts, (x, weights, _) = case.module(case.tensors(device)), case.inputs(device)
    ids = int32([[3, absent, absent, absent] for absent in absent_ids(case.experts)], device)
    weights[:, 1:] = 0
    want = experts(x, pyops.Routing(weights, ids))
    assert_within(want, formulas.experts(x, weights[:, :1], ids[:, :1], case.tensors(device)))
    weights[:, 1:] = weights.new_tensor([math.nan, math.inf, 1])
    assert_same_bits(experts(x, pyops.Routing(weights, ids)), want)
    assert not experts(x * math.nan, pyops.Routing(weights[:, 1:], ids[:, 1:])).any()


@grid("tokens", [9, 100])
def test_nan_stays_with_its_token_and_its_expert(device, kind, tokens):
    case = Experts(kind, tokens, experts=3)
    tensors, (x, _, _) = case.tensors(device), case.inputs(device)
    routing = routed_to(int32([0, 1, 2, 0, 1, -1, 0, 0, 3] + [0] * (tokens - 9), device))
    want = formulas.experts(x, *routing[:2], tensors)
    x[3, 50] = math.nan
    for tensor in tensors.values():
        tensor[2] = math.nan if tensor.is_floating_point() else 255
    got, clean = case.module(tensors)(x, routing), [0, 1, *range(4, tokens)]
    assert got[2:4].isnan().all()
    assert_within(got[clean], [part[clean] for part in want])


@grid("tokens", [0, 1, 64, 300])
def test_sorted_and_unsorted_routings_give_the_same_bits(device, kind, tokens):
    for pattern in PATTERNS:
        case = Experts(kind, tokens, pattern=pattern)
        experts, (x, weights, ids) = case.module(case.tensors(device)), case.inputs(device)
        got = experts(x, pyops.sort_routing(weights, ids, case.experts))
        assert_same_bits(got, experts(x, pyops.Routing(weights, ids)), pattern)


def test_random_problems(device, kind):
    sizes = st.integers(1, 6).map(lambda blocks: 32 * blocks)
    cases = st.builds(
        Experts,
        kind=st.just(kind),
        tokens=st.integers(1, 80),
        experts=st.integers(1, 12),
        top_k=st.integers(1, 16),
        hidden=sizes,
        width=sizes,
        dtype=st.sampled_from(FLOAT_DTYPES if device == "cpu" else HALF_DTYPES),
        bias_dtype=st.sampled_from(FLOAT_DTYPES),
        pattern=st.sampled_from(PATTERNS),
        alpha=st.floats(0.5, 3),
        limit=st.floats(0.5, 12),
        layout=st.sampled_from(LAYOUTS),
        seed=st.integers(0, 999),
    )
    for_examples(cases, lambda case: case.check(device), device, 60)


def test_state_dict_is_the_checkpoint_before_and_after_a_call(device, kind):
    case = Experts(kind)
    experts, want = case.module(case.tensors(device)), case.tensors(device)
    for _ in range(2):
        state = experts.state_dict()
        assert state.keys() == want.keys()
        assert_same_bits([state[name] for name in want], list(want.values()))
        case.check(device, want, experts)


@grid("assign", [False, True])
def test_load_state_dict_replaces_the_weights(device, kind, assign):
    case = Experts(kind)
    experts, others = case.module(case.tensors(device)), Experts(kind, seed=1).tensors(device)
    case.check(device, module=experts)
    experts.load_state_dict(case.module(others).state_dict(), assign=assign)
    case.check(device, others, experts)


def test_built_on_the_meta_device_and_loaded_later(device, kind):
    case = Experts(kind)
    tensors = case.tensors(device)
    experts = case.module({name: tensor.to("meta") for name, tensor in tensors.items()}).to_empty(device=device)
    experts.load_state_dict(tensors)
    case.check(device, module=experts)


def test_one_copy_of_the_weights(device, kind):
    case = Experts(kind)
    tensors = case.tensors(device)
    experts = case.module(tensors)
    case.check(device, module=experts)
    held = [*experts.parameters(), *experts.buffers(), *filter(torch.is_tensor, vars(experts).values())]
    size = sum(tensor.nbytes for tensor in tensors.values())
    assert size <= sum(tensor.untyped_storage().nbytes() for tensor in held) <= 1.05 * size


@grid("dtype", [torch.float16, torch.float32])
def test_to_converts_only_the_floats(device, kind, dtype):
    case = Experts(kind)
    experts = case.module(case.tensors("cpu")).to(device, dtype)
    want = {name: t.to(device, dtype if t.is_floating_point() else None) for name, t in case.tensors("cpu").items()}
    assert_same_bits([experts.state_dict()[name] for name in want], list(want.values()))
    if device == "cpu" or dtype != torch.float32:
        dataclasses.replace(case, dtype=dtype).check(device, want, experts)


@grid("how", ["deepcopy", "pickle"])
def test_copies_are_equal_and_independent(device, kind, how):
    case = Experts(kind, alpha=1.0, limit=3.0)
    experts = case.module(case.tensors(device))
    want = case.check(device, module=experts)
    other = copy.deepcopy(experts) if how == "deepcopy" else pickle.loads(pickle.dumps(experts))
    experts.load_state_dict(Experts(kind, seed=1).tensors(device))
    assert_same_bits(case.check(device, module=other), want)


@grid("learned", ["x", "gate_up_bias", "down_bias"])
def test_a_module_takes_parameters(device, kind, learned):
    case = Experts(kind)
    tensors, (x, weights, ids) = case.tensors(device), case.inputs(device)
    want = case.module(tensors)(x, pyops.Routing(weights, ids))
    experts = case.module({name: torch.nn.Parameter(tensor, name == learned) for name, tensor in tensors.items()})
    assert dict(experts.named_parameters()).keys() == tensors.keys()
    got = experts(x.requires_grad_(learned == "x"), pyops.Routing(weights, ids))
    assert_same_bits(got, want)
    assert got.requires_grad


def test_the_cpu_expands_one_expert_at_a_time():
    case = Experts(tokens=16, experts=16, hidden=256, width=256)
    experts, (x, _, _) = case.module(case.tensors("cpu")), case.inputs("cpu")
    peak = peak_cpu_bytes(lambda: experts(x, routed_to(torch.arange(16))))
    one_expert_in_fp32 = 3 * case.hidden * case.width * 4
    assert 0 < peak <= 2 * one_expert_in_fp32


@grid("tokens", [3, 200])
def test_the_function_gives_the_modules_bits_even_in_place(device, tokens):
    case = Experts(tokens=tokens, alpha=1.1, limit=5.0)
    tensors, (x, *routing) = case.tensors(device), case.inputs(device)
    want = case.check(device, tensors)
    out = pyops.mxfp4_experts(x, pyops.Routing(*routing), **tensors, alpha=case.alpha, limit=case.limit, out=x)
    assert out is x
    assert_same_bits(out, want)


@pytest.mark.cuda
def test_no_memory_for_scratch():
    case = Experts(tokens=100_000, hidden=1024, width=32, top_k=16)  # 6.6 GB of terms
    module, (x, *routing) = case.module(case.tensors("cuda")), case.inputs("cuda")
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + 2**30
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError, match="scratch"):
            module(x, pyops.Routing(*routing))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    Experts().check("cuda")
