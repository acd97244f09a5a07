"""Promises that every op keeps on both devices: the same bits, untouched inputs, no gradient lost in silence."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from pyops.ops._registration import caller

from .attention_cases import Dense, Paged
from .support import assert_same_bits, grid, poisoned_allocations
from .workloads import FOR_INFERENCE, every_op, every_workload, with_parameters, workload


@every_workload
def test_same_bits_on_every_run(device, name):
    call, other = workload(name, device), workload(name, device, seed=1)
    with poisoned_allocations():
        want = call()
    for run in range(20 if device == "cuda" else 2):
        other()  # leaves its own values in any scratch memory
        assert_same_bits(call(), want, f"run {run}")


@every_workload
def test_inputs_are_left_alone(device, name):
    call = workload(name, device)
    before = [tensor.clone() for tensor in call.tensors.values()]
    call()
    assert_same_bits(call.tensors.values(), before)


@grid("name", ["dense_decode", "dense_prefill", "window_prefill", "paged_decode", "paged_mixed", "fp8_mixed"])
def test_attention_may_overwrite_q(device, name):
    call = workload(name, device)
    want = call()
    assert_same_bits(call.replace(out=call.tensors["q"])(), want)


@grid("name", ["dense_decode", "paged_mixed"])
def test_sinks_lengths_and_tables_may_be_strided(device, name):
    call = workload(name, device)
    small = {key: tensor for key, tensor in call.tensors.items() if tensor.dim() <= 2}
    strided = {key: torch.stack([tensor, torch.zeros_like(tensor)], -1)[..., 0] for key, tensor in small.items()}
    assert_same_bits(call.replace(**strided)(), call())


@every_op
@grid("mode", ["enable_grad", "no_grad", "inference_mode"])
def test_parameters_are_accepted(device, name, mode):
    call = workload(name, device)
    want, call = call(), with_parameters(call)
    with getattr(torch, mode)():
        assert_same_bits(call(), want)


@grid("name", FOR_INFERENCE)
def test_backward_raises(device, name):
    """The loss also reaches a parameter directly, so an op that merely detached its result would go unnoticed."""
    result = with_parameters(workload(name, device))()[0]
    loss = result.sum() + torch.ones((), device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match="is for inference, and has no backward pass"):
        loss.backward()


@grid(
    "name, learned, tracked",
    [
        ("add_norm_qkv", "x", ["residual"]),
        ("add_norm_qkv", "weight", []),
        ("rope_append_kv", "v", ["q"]),
        ("append_kv", "v", ["k_cache"]),
    ],
)
def test_backward_through_a_written_argument_raises(device, name, learned, tracked):
    call = workload(name, device)
    call = call.replace(**{each: call.arguments[each].clone() for each in [learned, *call.updated]})  # not views
    call.arguments[learned].requires_grad_()
    call.in_place()
    assert [each for each in call.updated if call.arguments[each].requires_grad] == tracked
    for each in tracked:
        with pytest.raises(RuntimeError, match="inference"):
            call.arguments[each].sum().backward()


def test_a_written_argument_may_be_optional():
    with torch.library._scoped_library("pyops", "FRAGMENT") as library:
        library.define("accumulate(Tensor x, Tensor(a!)? total=None, Tensor(b!)? cache=None) -> Tensor")
        library.impl("accumulate", lambda x, *_: x.clone(), "CPU")
        call = caller("accumulate")
        x, total, cache = torch.ones(2, requires_grad=True), torch.zeros(2), torch.zeros(2)
        for tracked in call((x,)), call((x, None, cache)), call((x, total, cache)), total:
            with pytest.raises(RuntimeError, match="inference"):
                tracked.sum().backward()
    assert not cache.requires_grad


def test_a_torch_function_sees_the_op(device):
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, *rest, **options):
            seen.append(function)
            return super().__torch_function__(function, *rest, **options)

    call = workload("rms_norm", device)
    x = call.tensors["x"]
    assert type(call.replace(x=x.as_subclass(Watched))()[0]) is Watched
    call.replace(out=torch.empty_like(x).as_subclass(Watched))()
    assert {torch.ops.pyops.rms_norm.default, torch.ops.pyops.rms_norm.out} <= set(seen)


@every_op
def test_autocast_changes_nothing(device, name):
    call = workload(name, device)
    want = call()
    with torch.autocast(device, torch.bfloat16):
        assert_same_bits(call(), want, name)


def _largest_allocation(case):
    arguments = case.build("cpu")
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as profiler:
        case.op(**arguments)
    return max(event.self_cpu_memory_usage for event in profiler.events())


@grid("paged", [False, True])
def test_cpu_memory_is_linear_in_length(paged):
    heads = {"kv_heads": 1, "group": 2}
    short, long = (
        _largest_allocation(Paged([n], [n], **heads) if paged else Dense(n, n, batch=1, **heads)) for n in (4096, 8192)
    )
    assert 0 < long <= 2.5 * short
