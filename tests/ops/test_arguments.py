"""A bad argument raises ValueError or TypeError that names it, on both devices."""

import math
from functools import partial

import pytest
import torch

from .attention_cases import Dense, Paged
from .support import assert_same_bits, grid, int32, laid_out
from .workloads import Call, workload

# Ways to spoil an argument.
FAULTS = {
    "float64": lambda t: t.double(),
    "float32": lambda t: t.float(),
    "float16": lambda t: t.half(),
    "int64": lambda t: t.long(),
    "extra_dim": lambda t: t[None],
    "missing_dim": lambda t: t[0],
    "short_first": lambda t: t[:-1],
    "short_second": lambda t: t[:, :-1],
    "short_third": lambda t: t[:, :, :-1],
    "half_last": lambda t: t[..., : t.shape[-1] // 2],
    "every_other": lambda t: laid_out(t, "every_other"),
    "odd_rows": lambda t: laid_out(t, "odd_rows"),
    "misaligned": lambda t: laid_out(t, "misaligned"),
    "overlapping": lambda t: t[:1].expand_as(t),
}
UNALIGNED = "every_other odd_rows misaligned"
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
    "dense_decode": {
        "q": f"float64 int64 extra_dim missing_dim half_last short_third {UNALIGNED}",
        "k": f"float16 missing_dim short_first half_last {UNALIGNED}",
        "v": f"float16 missing_dim short_first short_second short_third half_last {UNALIGNED}",
        "sinks": "float64 int64 extra_dim missing_dim short_first",
        "kv_starts": "int64 float32 extra_dim short_first",
        "kv_ends": "int64 float32 missing_dim short_first",
        "out": f"float16 missing_dim short_first half_last overlapping {UNALIGNED}",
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
}
BAD_SCALARS = {
    "rms_norm": {"eps": [-1e-5, math.nan]},
    "add_rms_norm": {"eps": [-1e-5, math.nan]},
    "topk_route": {"top_k": [0, -1, 17, 2**32 + 4]},
    "dense_decode": {"window": [0, -1], "scale": [math.nan, math.inf]},
    "paged_mixed": {"window": [0, -1], "scale": [math.nan], "max_q_len": [-1], "max_kv_len": [-1]},
}


def assert_refused(call, argument, *details):
    with pytest.raises((ValueError, TypeError), match=rf"\b{argument}\b") as error:
        call()
    message = str(error.value).lower()
    assert all(detail in message for detail in details), f"{message!r} should mention {details}"


def with_out(call):
    first = next(iter(call.tensors.values()))
    return call if "logits" in call.tensors else call.replace(out=torch.zeros_like(first))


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


def test_messages_say_what_was_expected_and_what_came(device):
    norm, paged = workload("rms_norm", device), workload("paged_decode", device)
    assert_refused(norm.replace(weight=norm.tensors["weight"][:77]), "weight", "2880", "77")
    assert_refused(paged.replace(kv_lens=paged.tensors["kv_lens"].long()), "kv_lens", "int32", "int64")
    assert_refused(workload("topk_route", device).replace(top_k=19), "top_k", "16", "19")


@grid("experts, top_k, argument", [(3, 4, "top_k"), (513, 4, "logits"), (0, 1, "(logits|top_k)")])
def test_expert_count_limits(device, experts, top_k, argument):
    logits = torch.zeros(2, experts, device=device)
    assert_refused(workload("topk_route", device).replace(logits=logits, top_k=top_k), argument)


@grid("dim", [32, 96, 256])
def test_unsupported_head_dim(device, dim):
    for case in Dense(1, 5, dim=dim), Paged(None, [5], dim=dim):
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


@pytest.mark.cuda
@grid("name", ["rms_norm", "add_rms_norm", "dense_decode", "paged_mixed"])
def test_one_tensor_on_the_wrong_device(name):
    for home, elsewhere in ("cuda", "cpu"), ("cpu", "cuda"):
        call = with_out(workload(name, home))
        for argument, tensor in list(call.tensors.items())[1:]:
            assert_refused(call.replace(**{argument: tensor.to(elsewhere)}), argument, "cpu", "cuda")


@pytest.mark.cuda
def test_float32_attention_is_refused_on_the_gpu():
    for case in Dense(1, 5, dtype=torch.float32), Paged(None, [5], dtype=torch.float32):
        assert_refused(lambda case=case: case.check("cuda"), "q", "float32")
