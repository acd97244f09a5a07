"""Offsets past 32 bits. The gaps are allocated but never touched, so the CPU needs no real memory for them."""

import math

import pytest
import torch

import pyops

from .attention_cases import Paged
from .expert_cases import Experts
from .gradients import gradients, learning
from .support import assert_same_bits, grid
from .workloads import workload


@pytest.fixture(autouse=True)
def _release_gpu_memory(device):
    yield
    if device == "cuda":
        torch.cuda.empty_cache()


def _spread(tensors, dim):
    """Copies of `tensors`, interleaved in one buffer, whose last index along `dim` lies past 32 bits."""
    reach = (
        2**32 if tensors[0].is_cuda else 2**32 // max(2, tensors[0].itemsize)
    )  # elements; a host may refuse more than 4 GiB
    slabs = [tensor.movedim(dim, 0) for tensor in tensors]
    count, sizes = len(slabs[0]), [slab[0].numel() for slab in slabs]
    stride = (reach // (count - 1) // 64 + 1) * 64
    buffer = slabs[0].new_empty((count - 1) * stride + sum(sizes))
    rows = buffer.as_strided((count, sum(sizes)), (stride, 1)).split(sizes, dim=1)
    return [row.view(slab.shape).copy_(slab).movedim(0, dim) for row, slab in zip(rows, slabs, strict=True)]


@grid(
    "name, arguments, dim",
    [
        ("rms_norm", "x out", 0),
        ("generic_rms_norm", "x out", 0),
        ("generic_rms_norm", "x out", 1),
        ("topk_route", "logits", 0),
        ("topk_route", "logits", 1),
        ("grouped_topk_route", "logits", 0),
        ("sample", "logits", 0),
        ("route", "x", 0),
        ("route", "weight", 0),
        ("long_route", "x", 0),
        ("long_route", "weight", 0),
        ("add_norm_route", "x out", 0),
        ("long_add_norm_route", "x out", 0),
        ("long_add_norm_route", "weight", 0),
        ("generic_add_norm_route", "x weight out", 1),
        ("dense_decode", "q k v out", 0),
        ("dense_decode", "k v", 1),
        ("dense_decode", "k v", 2),
        ("dense_decode", "q out", 2),
        ("dense_prefill", "q k v out", 0),
        ("dense_prefill", "q out", 1),
        ("dense_prefill", "k v", 1),
        ("window_prefill", "k v", 1),
        ("paged_mixed", "q out", 0),
        ("paged_mixed", "q out", 1),
        ("paged_mixed", "k_cache v_cache", 0),
        ("paged_mixed", "k_cache v_cache", 1),
        ("paged_mixed", "k_cache v_cache", 2),
        ("fp8_mixed", "k_cache v_cache", 0),
        ("rope_append_kv", "q k v", 0),
        ("rope_append_kv", "q", 1),
        ("rope_append_kv", "cos_sin", 0),
        ("rope_append_kv", "k_cache v_cache", 0),
        ("rope_append_kv", "k_cache v_cache", 1),
        ("fp8_rope_append_kv", "k_cache v_cache", 2),
    ],
)
def test_huge_strides(device, name, arguments, dim):
    call, names = workload(name, device), arguments.split()
    want = call()
    tensors = call.tensors | ({"out": torch.full_like(want[0], math.nan)} if "out" in names else {})
    spread = _spread([tensors[name] for name in names], dim)
    assert_same_bits(call.replace(**dict(zip(names, spread, strict=True))).in_place(), want)


@grid("arguments, dim", [("q k v", 0), ("q", 1), ("q", 2), ("k v", 1)])
def test_gradients_through_huge_strides(device, arguments, dim):
    (call, leaves), names = learning(workload("dense_prefill", device)), arguments.split()
    want = gradients(call(), leaves)
    spread = _spread([leaves[name].detach() for name in names], dim)
    call, leaves = learning(call.replace(**dict(zip(names, spread, strict=True))))
    assert_same_bits(gradients(call(), leaves).values(), want.values())


def test_huge_residual_stride(device):
    call = workload("add_rms_norm", device)
    x, residual = _spread([call.tensors["x"], call.tensors["residual"]], 0)
    assert_same_bits([pyops.add_rms_norm(x, residual, call.tensors["weight"], 1e-5), residual], call())


@grid("q_len", [1, 16])
def test_page_262145(device, q_len):
    case = Paged([q_len], [16], kv_heads=8 if device == "cuda" else 4, group=8)
    arguments = case.build(device)
    want = case.op(**arguments)
    buffer = arguments["q"].new_empty(262_146, 16, 2 * case.kv_heads, 64)
    for name, cache in zip(["k_cache", "v_cache"], buffer.chunk(2, dim=2), strict=True):
        cache[262_145] = arguments[name][1]
        arguments[name] = cache
    arguments["page_table"].fill_(262_145)
    assert_same_bits(case.op(**arguments), want)


@pytest.mark.cuda
@grid("tokens", [1, 2000])
def test_the_last_of_512_large_experts(tokens):
    """It lies 4 GiB into the weights."""
    case = Experts(tokens=tokens, experts=1, hidden=2880, width=3072, pattern="one_expert")
    one, (x, weights, ids) = case.tensors("cuda"), case.inputs("cuda")
    many = {name: tensor.new_empty(512, *tensor.shape[1:]) for name, tensor in one.items()}
    for name, tensor in many.items():
        tensor[-1] = one[name][0]
    want = case.module(one)(x.requires_grad_(), pyops.Routing(weights, ids))
    got = case.module(many)(x, pyops.Routing(weights, ids + 511))
    assert_same_bits([got, *gradients([got], {"x": x}).values()], [want, *gradients([want], {"x": x}).values()])


@pytest.mark.cuda
def test_experts_with_more_than_4_gib_of_scratch():
    case = Experts(tokens=1000, experts=2, top_k=16, hidden=2880, width=32)
    experts, inputs = case.module(case.tensors("cuda")), case.inputs("cuda")
    x, weights, ids = (tensor.repeat(50, 1) for tensor in inputs)
    assert_same_bits(experts(x, pyops.Routing(weights, ids))[-1000:], experts(inputs[0], pyops.Routing(*inputs[1:])))
