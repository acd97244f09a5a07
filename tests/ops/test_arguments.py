"""A bad argument raises ValueError or TypeError that names it, on both devices."""

import inspect
import math
from functools import partial

import pytest
import torch

import pyops

from .attention_cases import Dense, Paged
from .expert_cases import KINDS, Experts
from .rope_cases import Rope
from .support import FP8, assert_same_bits, grid, int32, laid_out
from .workloads import Call, workload

# Ways to spoil an argument.
FAULTS = {
    "float64": lambda t: t.double(),
    "float32": lambda t: t.float(),
    "float16": lambda t: t.half(),
    "int64": lambda t: t.long(),
    "int16": lambda t: t.short(),
    "e4m3": lambda t: t.to(FP8),
    "e5m2": lambda t: t.view(torch.float8_e5m2),
    "uint8": lambda t: t.view(torch.uint8),
    "bfloat16": lambda t: t.bfloat16(),
    "extra_dim": lambda t: t[None],
    "missing_dim": lambda t: t[0],
    "short_first": lambda t: t[:-1],
    "short_second": lambda t: t[:, :-1],
    "short_third": lambda t: t[:, :, :-1],
    "half_last": lambda t: t[..., : t.shape[-1] // 2],
    "every_other": lambda t: laid_out(t, "every_other"),
    "odd_rows": lambda t: laid_out(t, "odd_rows"),
    "misaligned": lambda t: laid_out(t, "misaligned"),
    "padded_by_8": lambda t: laid_out(t, "padded"),
    "overlapping": lambda t: t[:1].expand_as(t),
}
UNALIGNED = "every_other odd_rows misaligned"
BAD_ROUTER = {
    "x": "float64 int64 extra_dim missing_dim",
    "weight": "float32 float16 extra_dim missing_dim half_last",
    "bias": "float64 float16 int64 extra_dim missing_dim short_first",
}
BAD_SELECTION_BIAS = {"selection_bias": "float64 bfloat16 int64 extra_dim missing_dim short_first"}
BAD_EXPERTS_CALL = {
    "x": "float64 int64 extra_dim missing_dim half_last",
    "weights": "float64 bfloat16 extra_dim missing_dim short_first short_second",
    "ids": "int64 float32 extra_dim missing_dim short_first",
}
BAD_TENSORS = {
    "rms_norm": {
        "x": "float64 int64",
        "weight": "float64 float16 int64 extra_dim missing_dim short_first",
        "out": "float32 extra_dim short_first half_last overlapping",
    },
    "add_rms_norm": {
        "x": "float64 int64",
        "residual": "float32 float16 extra_dim missing_dim short_first half_last overlapping",
        "weight": "float64 float16 extra_dim short_first",
        "out": "float32 short_first overlapping",
    },
    "topk_route": {"logits": "float64 int64 extra_dim missing_dim"},
    "sorted_topk_route": {"logits": "float64 int64 extra_dim missing_dim"},
    "grouped_topk_route": BAD_SELECTION_BIAS,
    "grouped_route": BAD_SELECTION_BIAS,
    "grouped_add_norm_route": BAD_SELECTION_BIAS,
    "sort_routing": {
        "weights": "float64 bfloat16 extra_dim missing_dim short_first short_second",
        "ids": "int64 float32 extra_dim missing_dim",
    },
    "sample": {
        "logits": "float64 int64 extra_dim missing_dim",
        "top_k": "float32 int16 extra_dim missing_dim short_first",
        **dict.fromkeys(
            ["uniforms", "temperature", "top_p", "min_p"], "bfloat16 int64 extra_dim missing_dim short_first"
        ),
    },
    "plain_route": BAD_ROUTER,
    "route": BAD_ROUTER,
    "add_norm_route": {
        **BAD_ROUTER,
        "residual": "float32 extra_dim missing_dim short_first half_last overlapping",
        "norm_weight": "float64 float16 extra_dim missing_dim short_first",
        "out": "float32 extra_dim short_first half_last overlapping",
    },
    "mxfp4_experts": BAD_EXPERTS_CALL,
    "dense_experts": BAD_EXPERTS_CALL | {"x": BAD_EXPERTS_CALL["x"] + " float16 float32"},
    "dense_decode": {
        "q": f"float64 int64 extra_dim missing_dim half_last short_third {UNALIGNED}",
        "k": f"float16 missing_dim short_first half_last {UNALIGNED}",
        "v": f"float16 missing_dim short_first short_second short_third half_last {UNALIGNED}",
        "sinks": "float64 int64 extra_dim missing_dim short_first",
        "kv_starts": "int64 float32 extra_dim short_first",
        "kv_ends": "int64 float32 missing_dim short_first",
        "out": f"float16 missing_dim short_first half_last overlapping {UNALIGNED}",
    },
    "packed": {
        "q": f"float64 int64 extra_dim missing_dim half_last short_second {UNALIGNED}",
        "k": f"float16 missing_dim short_first half_last {UNALIGNED}",
        "v": f"float16 missing_dim short_first short_second half_last {UNALIGNED}",
        "offsets": "int64 float32 extra_dim missing_dim",
        "sinks": "float64 int64 extra_dim missing_dim short_first",
    },
    "paged_mixed": {
        "q": f"float64 extra_dim missing_dim half_last short_second {UNALIGNED}",
        "k_cache": f"float16 float32 missing_dim half_last {UNALIGNED}",
        "v_cache": f"float16 missing_dim short_first short_second short_third half_last {UNALIGNED}",
        "page_table": "int64 extra_dim missing_dim short_first",
        "kv_lens": "int64 float32 extra_dim short_first",
        "q_offsets": "int64 extra_dim short_first",
        "sinks": "float64 int64 extra_dim short_first",
        "out": f"float16 extra_dim short_first half_last overlapping {UNALIGNED}",
    },
    "fp8_mixed": {
        "q": "e4m3",
        "k_cache": f"e5m2 uint8 padded_by_8 {UNALIGNED}",
        "v_cache": f"e5m2 bfloat16 padded_by_8 {UNALIGNED}",
        "k_scale": "float64 bfloat16 extra_dim short_first",
        "v_scale": "float64 int64 extra_dim short_first",
    },
    "merge_attention": {
        "out_a": "float64 int64 extra_dim missing_dim short_first half_last",
        "out_b": "float16 float32 extra_dim missing_dim short_second half_last",
        **dict.fromkeys(["lse_a", "lse_b"], "float64 bfloat16 extra_dim missing_dim short_first short_second"),
        "out": f"float16 extra_dim short_first half_last overlapping {UNALIGNED}",
    },
    "rope_append_kv": {
        "q": f"float64 e4m3 extra_dim missing_dim half_last overlapping {UNALIGNED}",
        "k": f"float16 e4m3 missing_dim short_first short_second half_last {UNALIGNED}",
        "v": f"float16 missing_dim short_first short_second half_last {UNALIGNED}",
        "positions": "float32 int16 extra_dim missing_dim short_first",
        "cos_sin": f"float64 bfloat16 extra_dim missing_dim half_last {UNALIGNED}",
        "k_cache": f"float16 missing_dim half_last overlapping {UNALIGNED}",
        "v_cache": f"float16 e4m3 short_first short_second short_third half_last overlapping {UNALIGNED}",
        "slots": "float32 int16 extra_dim missing_dim short_first",
    },
    "fp8_rope_append_kv": {"k_scale": "float64 extra_dim", "v_scale": "bfloat16 extra_dim"},
    "append_kv": {
        "k": f"float64 e4m3 extra_dim missing_dim short_second half_last {UNALIGNED}",
        "v": f"float16 missing_dim short_first short_second half_last {UNALIGNED}",
        "k_cache": f"float16 missing_dim half_last overlapping {UNALIGNED}",
        "v_cache": f"float16 e4m3 short_first short_third half_last overlapping {UNALIGNED}",
        "slots": "float32 extra_dim missing_dim short_first",
    },
}
BAD_SCALES = [0.0, -1.0, math.nan, math.inf, 1e-60, 1e60, "1"]
BAD_TOP_K = [0, -1, 17, 2**32 + 4, 4.5, "4", None]
BAD_SCORING = {
    "scoring": ["tanh", "Sigmoid", None, 1],
    "selection_bias": [[1.0], 1.0],
    "num_groups": [0, -1, 7, 512, 2**32 + 8, 8.5, "8", None],
    "top_groups": [0, -1, 9, 2**32 + 4, 4.5, None],
    "scale": [math.nan, math.inf, 1e60, "1", None],
}
BAD_SCALARS = {
    "rms_norm": {"eps": [-1e-5, math.nan]},
    "add_rms_norm": {"eps": [-1e-5, math.nan]},
    "topk_route": {"top_k": [0, -1, 17, 2**32 + 4]},
    "sorted_topk_route": {"top_k": BAD_TOP_K},
    **{f"grouped_{name}": BAD_SCORING for name in ("topk_route", "route", "add_norm_route")},
    "sort_routing": {"num_experts": [0, -1, 1025, 2**32 + 4, 32.5, "32", None]},
    "sample": {
        "uniforms": [0.5, None],
        "temperature": [-0.1, math.nan, math.inf, "1", None],
        "top_k": [-1, 4.5, "4", None],
        **{name: [-0.1, 1.1, math.nan, [0.5], None] for name in ("top_p", "min_p")},
    },
    "plain_route": {"top_k": BAD_TOP_K},
    "route": {"top_k": BAD_TOP_K, "bias": [[1.0], 1.0]},
    "add_norm_route": {"top_k": BAD_TOP_K, "eps": [-1e-5, math.nan, None], "bias": [[1.0]], "out": [[1.0]]},
    "dense_decode": {"window": [0, -1], "scale": [math.nan, math.inf]},
    "packed": {"window": [0, -1], "scale": [math.nan], "max_len": [-1, 1.5]},
    "paged_mixed": {"window": [0, -1], "scale": [math.nan], "max_q_len": [-1], "max_kv_len": [-1, 1.5, "a"]},
    "fp8_mixed": {"k_scale": BAD_SCALES, "v_scale": BAD_SCALES},
    "fp8_rope_append_kv": {"k_scale": BAD_SCALES, "v_scale": BAD_SCALES},
    "fp8_append_kv": {"k_scale": BAD_SCALES, "v_scale": BAD_SCALES},
    "experts_function": {"alpha": [math.nan, math.inf, "1"], "limit": [0.0, -1.0, math.nan, None]},
}
BAD_BIAS = "float64 int64 extra_dim missing_dim short_first short_second"
BAD_SCALE_BYTES = "float32 e5m2 extra_dim missing_dim short_first short_second short_third"
BAD_WEIGHTS = {
    "mxfp4_experts": {
        "gate_up_blocks": "int16 e5m2 extra_dim missing_dim short_second half_last",
        "gate_up_scales": BAD_SCALE_BYTES,
        "gate_up_bias": BAD_BIAS,
        "down_blocks": "int16 extra_dim missing_dim short_first short_second short_third half_last",
        "down_scales": BAD_SCALE_BYTES,
        "down_bias": BAD_BIAS,
    },
    "dense_experts": {
        "gate_up": "float64 e4m3 extra_dim missing_dim short_second short_third every_other odd_rows",
        "gate_up_bias": BAD_BIAS,
        "down": "float16 extra_dim missing_dim short_first short_second short_third every_other odd_rows",
        "down_bias": BAD_BIAS,
    },
}


def assert_refused(call, argument, *details):
    with pytest.raises((ValueError, TypeError), match=rf"\b{argument}\b") as error:
        call()
    message = str(error.value).lower()
    assert all(detail in message for detail in details), f"{message!r} should mention {details}"


def with_out(call):
    first = next(iter(call.tensors.values()))
    return call.replace(out=torch.zeros_like(first)) if call.takes_out else call


@grid("name, argument", [(name, argument) for name, faults in BAD_TENSORS.items() for argument in faults])
def test_bad_tensors(device, name, argument):
    call = workload(name, device)
    good = with_out(call).tensors[argument]
    for fault in BAD_TENSORS[name][argument].split():
        print("fault:", fault)
        assert_refused(partial(call.op, **call.arguments | {argument: FAULTS[fault](good)}), argument)


@grid("name, argument", [(name, argument) for name, values in BAD_SCALARS.items() for argument in values])
def test_bad_scalars(device, name, argument):
    call = workload(name, device)
    for value in BAD_SCALARS[name][argument]:
        print("value:", value)
        assert_refused(call.replace(**{argument: value}), argument)


@grid("name", list(BAD_TENSORS))
@grid("value", [None, [1.0]])
@grid("allocates", [False, True])
def test_required_tensors_that_are_not_tensors(device, name, value, allocates):
    call = workload(name, device)
    call = call if allocates else with_out(call)
    parameters = inspect.signature(call.op).parameters
    for argument in call.tensors:
        if parameters[argument].default is inspect.Parameter.empty and argument != "bias":  # which may be None
            with pytest.raises(TypeError, match=rf"\b{argument} must be a tensor, got {type(value).__name__}"):
                call.op(**call.arguments | {argument: value})


@grid("argument", [*BAD_WEIGHTS["mxfp4_experts"], "out"])
def test_the_experts_function_checks_its_tensors(device, argument):
    call = with_out(workload("experts_function", device))
    for fault in "float64", "extra_dim", "missing_dim":
        assert_refused(call.replace(**{argument: FAULTS[fault](call.tensors[argument])}), argument)
    assert_refused(call.replace(**{argument: [1.0]}), argument)


def test_the_experts_may_not_overwrite_their_weights(device):
    case = Experts(tokens=6, experts=6)
    (x, *routing), tensors = case.inputs(device), case.tensors(device)
    call = partial(pyops.mxfp4_experts, x, pyops.Routing(*routing), **tensors, out=tensors["down_bias"])
    assert_refused(call, "out", "share memory with down_bias")


def test_outputs_that_partly_overlap_an_input(device):
    rows = torch.ones(5, 64, device=device)
    weight = torch.ones(64, device=device)
    assert_refused(lambda: pyops.rms_norm(rows[:4], weight, 1e-5, out=rows[1:]), "out", "share memory with x")
    assert_refused(lambda: pyops.rms_norm(rows.clone(), rows[2], 1e-5, out=rows), "out", "share memory with weight")
    assert_refused(lambda: pyops.add_rms_norm(rows[:4], rows[1:], weight, 1e-5), "residual", "share memory with x")
    assert (rows == 1).all()
    left, right = rows.split(32, dim=1)  # interleaved, but apart
    assert (pyops.rms_norm(left, 2 * weight[:32], 0.0, out=right) - 2).abs().max() < 1e-6


@grid("name, argument", [("dense_decode", "k"), ("dense_decode", "v"), ("paged_decode", "v_cache")])
@grid("offset", [0, 64])
def test_attention_refuses_to_overwrite_its_keys(device, name, argument, offset):
    call = workload(name, device)
    q, keys = call.tensors["q"], call.tensors[argument].contiguous()
    out = keys.flatten()[offset : offset + q.numel()].view(q.shape)
    assert_refused(call.replace(**{argument: keys}, out=out), "out", f"share memory with {argument}")


def test_messages_say_what_was_expected_and_what_came(device):
    norm, paged = workload("rms_norm", device), workload("paged_decode", device)
    assert_refused(norm.replace(weight=norm.tensors["weight"][:77]), "weight", "2880", "77")
    assert_refused(paged.replace(kv_lens=paged.tensors["kv_lens"].long()), "kv_lens", "int32", "int64")
    assert_refused(workload("topk_route", device).replace(top_k=19), "top_k", "16", "19")


@grid("experts, top_k, argument", [(3, 4, "top_k"), (1025, 4, "logits"), (0, 1, "(logits|top_k)")])
def test_expert_count_limits(device, experts, top_k, argument):
    logits = torch.zeros(2, experts, device=device)
    assert_refused(workload("topk_route", device).replace(logits=logits, top_k=top_k), argument)


@grid("name", ["route", "add_norm_route"])
@grid("experts, argument", [(3, "top_k"), (1025, "weight"), (0, "weight")])
def test_router_expert_count_limits(device, name, experts, argument):
    call = workload(name, device)
    assert_refused(call.replace(weight=call.tensors["weight"].new_zeros(experts, 2880), bias=None), argument)


def test_a_biased_group_needs_two_experts(device):
    assert_refused(workload("grouped_topk_route", device).replace(num_groups=256, top_groups=8), "num_groups", "two")


def test_the_experts_take_fewer_than_the_routers(device):
    case = Experts(tokens=2, experts=513, hidden=32, width=32)
    x, weights, ids = case.inputs(device)
    call = partial(pyops.mxfp4_experts, x, pyops.sort_routing(weights, ids, 513), **case.tensors(device))
    assert_refused(call, "down_blocks", "1 to 512 experts", "513")


def test_the_best_groups_must_hold_top_k_experts(device):
    assert_refused(workload("grouped_topk_route", device).replace(num_groups=128, top_groups=3), "top_k", "6", "8")


@grid("argument", ["residual", "out"])
def test_add_norm_route_may_not_overwrite_its_selection_bias(device, argument):
    call = with_out(workload("grouped_add_norm_route", device))
    bias = call.tensors[argument][0].view(torch.float32)[:256]
    assert_refused(
        partial(call.op, **call.arguments | {"selection_bias": bias}), argument, "share memory with selection_bias"
    )


@grid("name", ["sort_routing", *KINDS])
@grid("top_k", [0, 17])
def test_ids_per_token_limits(device, name, top_k):
    call = workload(name, device)
    spoiled = {key: call.tensors[key].new_zeros(33, top_k) for key in ("weights", "ids")}
    assert_refused(call.replace(**spoiled), "ids", "16", str(top_k))


def test_refused_add_norm_route_writes_nothing(device):
    call = with_out(workload("add_norm_route", device))
    tensors, before = call.tensors, [tensor.clone() for tensor in call.tensors.values()]
    faults = [(key, value) for key, values in BAD_SCALARS["add_norm_route"].items() for value in values]
    for key, names in BAD_TENSORS["add_norm_route"].items():
        faults += [(key, FAULTS[fault](tensors[key])) for fault in names.split()]
    faults += [("out", tensors["residual"]), ("renormalize", "yes")]
    for written in tensors["residual"], tensors["out"]:
        faults += [("weight", written[:32]), ("bias", written[0, :32]), ("norm_weight", written[0])]
    for key, value in faults:
        assert_refused(call.replace(**{key: value}).in_place, key)
        assert_same_bits(tensors.values(), before, key)


@grid("kind, argument", [(kind, argument) for kind, faults in BAD_WEIGHTS.items() for argument in faults])
def test_bad_expert_weights(device, kind, argument):
    case = Experts(kind)
    tensors = case.tensors(device)
    spoiled = [FAULTS[fault](tensors[argument]) for fault in BAD_WEIGHTS[kind][argument].split()]
    for value in *spoiled, tensors[argument].to("meta"), None, [1.0]:
        assert_refused(partial(case.module, tensors | {argument: value}), argument)


@grid("kind", KINDS)
@grid("sizes", [{"experts": 0}, {"experts": 513}, {"hidden": 0}, {"width": 0}])
def test_expert_size_limits(device, kind, sizes):
    case = Experts(kind, **{"hidden": 32, "width": 32} | sizes)
    assert_refused(
        partial(case.module, case.tensors(device)), "gate_up(_blocks)?", "512" if "experts" in sizes else "32"
    )


@grid("size", ["hidden", "width"])
def test_dense_sizes_are_multiples_of_32(device, size):
    case = Experts("dense_experts", **{size: 48})
    assert_refused(partial(case.module, case.tensors(device)), "gate_up", "32", "48")


@grid("kind", KINDS)
@grid("argument, values", [("alpha", [math.nan, math.inf, "1", None]), ("limit", [0, -7.0, math.nan, "7", None])])
def test_bad_activation_constants(device, kind, argument, values):
    tensors = Experts(kind).tensors(device)
    for value in values:
        assert_refused(partial(Experts(kind, **{argument: value}).module, tensors), argument, repr(value).lower())


@grid("kind", KINDS)
def test_bad_routings(device, kind):
    x, weights, ids, experts = workload(kind, device).arguments.values()
    routing = pyops.sort_routing(weights, ids, experts.num_experts)
    for value in None, ids, tuple(routing):
        assert_refused(partial(experts, x, value), "routing", type(value).__name__.lower())
    for field, good in routing._asdict().items():
        for value in None, good.long(), good[None], good[:-1], good.to("meta"):
            assert_refused(partial(experts, x, routing._replace(**{field: value})), f"routing.{field}")
    assert_refused(partial(experts, x.to("meta"), routing), "x", "meta", device)


@grid("dim", [32, 96, 256])
def test_unsupported_head_dim(device, dim):
    for case in Dense(1, 5, dim=dim), Paged(None, [5], dim=dim), Rope(3, dim=dim):
        assert_refused(lambda case=case: case.check(device), "q", "64", "128", str(dim))


def test_no_kv_heads(device):
    call = workload("dense_decode", device)
    assert_refused(call.replace(**{name: call.tensors[name][:, :, :0] for name in "kv"}), "k")


def test_pages_of_no_slots(device):
    call = workload("paged_decode", device)
    assert_refused(call.replace(**{name: call.tensors[name][:, :0] for name in ("k_cache", "v_cache")}), "k_cache")


def test_one_query_per_sequence_without_q_offsets(device):
    assert_refused(workload("paged_mixed", device).replace(q_offsets=None), "(q|q_offsets)")


@grid("max_q_len, q_offsets", [(69, [0, 1, 71, 71, 74]), (70, [0, 9, 3, 71, 74]), (70, [0, 1, 71, 71, 77])])
def test_the_cpu_reports_inconsistent_q_offsets(max_q_len, q_offsets):
    call = workload("paged_mixed", "cpu").replace(max_q_len=max_q_len, q_offsets=int32(q_offsets, "cpu"))
    assert_refused(call, "max_q_len" if max_q_len == 69 else "q_offsets")


def test_scalar_x(device):
    call = workload("rms_norm", device)
    assert_refused(call.replace(x=call.tensors["x"][0, 0]), "x")


def test_refused_call_writes_nothing(device):
    call = workload("add_rms_norm", device)
    x, residual = call.tensors["x"], call.tensors["residual"]
    before = residual.clone()
    assert_refused(lambda: call.op(**call.arguments, out=x[1:]), "out")
    assert_same_bits(residual, before)


def test_out_may_not_be_the_residual(device):
    call = workload("add_rms_norm", device)
    assert_refused(lambda: call.op(**call.arguments, out=call.tensors["residual"]), "out", "residual")


@grid("other", ["k", "v"])
def test_out_may_not_be_the_keys_or_values(device, other):
    call = Call(Dense.op, Dense(5, 5, group=1).build(device))
    assert_refused(call.replace(out=call.tensors[other]), "out")


@grid("name", ["paged_mixed", "rope_append_kv", "append_kv"])
@grid("argument", ["k_scale", "v_scale"])
def test_scales_need_an_fp8_cache(device, name, argument):
    for scale in 2.0, torch.ones(1, device=device):
        assert_refused(workload(name, device).replace(**{argument: scale}), argument, "float8_e4m3fn")


@grid("argument, other", [("k", "q"), ("v", "q"), ("v_cache", "k_cache")])
def test_rope_refuses_to_overwrite_what_it_needs(device, argument, other):
    arguments = Rope(3, q_heads=2).build(device)
    call = Call(pyops.rope_append_kv, arguments | {argument: arguments[other]})
    assert_refused(call.in_place, argument, other, "share memory")


@pytest.mark.cuda
@grid("name", [name for name in BAD_TENSORS if name != "rope_append_kv"])
def test_one_tensor_on_the_wrong_device(name):
    for home, elsewhere in ("cuda", "cpu"), ("cpu", "cuda"):
        call = with_out(workload(name, home))
        for argument, tensor in list(call.tensors.items())[1:]:
            assert_refused(call.replace(**{argument: tensor.to(elsewhere)}), argument, "cpu", "cuda")


@pytest.mark.cuda
def test_float32_attention_is_refused_on_the_gpu():
    for case in Dense(1, 5, dtype=torch.float32), Paged(None, [5], dtype=torch.float32), Rope(3, torch.float32):
        assert_refused(lambda case=case: case.check("cuda"), "q", "float32")


@pytest.mark.cuda
@grid("kind", KINDS)
def test_float32_experts_are_refused_on_the_gpu(kind):
    call = workload(kind, "cuda")
    call = call.replace(x=call.tensors["x"].float(), experts=call.arguments["experts"].float())
    assert_refused(call, "x", "float32", "bfloat16")
