"""What holds for the gradients of every op that has them: with torch.compile, autocast, checkpointing and writes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import pyops
from pyops.reference import experts as reference

from .expert_cases import Experts
from .gradients import gradients, learning
from .support import Random, assert_same_bits, grid
from .test_arguments import BAD_TENSORS, FAULTS, assert_refused
from .test_compile import INDUCTOR_OPTIONS, _fresh_compiler, compiled  # noqa: F401
from .test_streams_and_graphs import capture
from .workloads import DIFFERENTIABLE, Call, workload

BY_KERNELS = ["dense_decode", "packed", "mxfp4_experts", "experts_function"]
every_op = grid("name", DIFFERENTIABLE)


def learner(name, device):
    if name == "dense_decode":  # with fewer keys
        name = "window_prefill"
    return learning(workload(name, device))


@every_op
def test_same_bits_with_and_without_a_gradient_and_on_every_run(device, name):
    call, leaves = learner(name, device)
    with torch.no_grad():
        want = call()
    assert_same_bits(call(), want)
    assert_same_bits(gradients(call(), leaves).values(), gradients(call(), leaves).values())


@every_op
def test_a_call_that_needs_no_gradient_passes_no_autograd_kernel(name):
    call, _ = learner(name, "cpu")
    assert call.ops()[-1][0].name().endswith(".differentiable")
    with torch.no_grad():
        op = call.ops()[-1][0]
    assert not op.has_kernel_for_dispatch_key(torch.DispatchKey.Autograd)


@every_op
def test_autocast_changes_no_gradient(device, name):
    call, leaves = learner(name, device)
    want = gradients(call(), leaves)
    with torch.autocast(device, torch.float16):
        assert_same_bits(gradients(call(), leaves).values(), want.values())


@every_op
def test_checkpointing(device, name):
    call, leaves = learner(name, device)
    got = gradients(checkpoint(call, use_reentrant=False), leaves)
    assert_same_bits(got.values(), gradients(call(), leaves).values())


@every_op
@grid("checkpoints", [False, True])
def test_compiled(device, name, checkpoints):
    call, leaves = learner(name, device)
    with torch.autocast(device, torch.bfloat16):
        results = compiled(lambda: checkpoint(lambda: call(), use_reentrant=False) if checkpoints else call())()
    assert_same_bits(results, call())
    torch.testing.assert_close(gradients(results, leaves), gradients(call(), leaves))


def test_inductor_with_dynamic_shapes():
    def layer(x, residual, norm_weight, weight, bias, sinks, experts):
        heads = pyops.rms_norm(x, norm_weight, 1e-5).unflatten(1, (-1, 64))
        attended = pyops.sink_attention(*heads[None].split([2, 1, 1], 2), sinks, window=5).flatten(2)[0].repeat(1, 2)
        residual = residual.clone()
        normed, routing = pyops.add_norm_route(attended, residual, norm_weight, 1e-5, weight, bias, 2, out=attended)
        return [experts(normed, routing), residual]

    case = Experts(hidden=256, dtype=torch.float32)
    experts, fast = (
        case.module(case.tensors("cpu")),
        compiled(layer, backend="inductor", options=INDUCTOR_OPTIONS, dynamic=True),
    )
    for n, stance in (11, "default"), (19, "fail_on_recompile"):
        shapes = (n, 256), (n, 256), (256,), (case.experts, 256), (case.experts,), (2,)
        leaves = {
            index: Random("cpu", index).normal(shape, case.dtype, 0.3).requires_grad_()
            for index, shape in enumerate(shapes)
        }
        with torch.compiler.set_stance(stance):
            got = gradients(fast(*leaves.values(), experts), leaves)
        torch.testing.assert_close(got, gradients(layer(*leaves.values(), experts), leaves), rtol=1e-4, atol=1e-3)


@every_op
def test_opcheck(name):
    """Of the differentiable overload, and of any op that its backward pass calls."""
    call = learner(name, "cpu")[0]
    call, leaves = learning(call.replace(**{key: tensor.nan_to_num() for key, tensor in call.tensors.items()}))
    reached = Call(lambda: tuple(gradients(call(), leaves).values()), {}).ops()
    reached = [each for each in reached if each[0].name().endswith((".differentiable", "_backward"))]
    assert len(reached) == 1 + (name in (*BY_KERNELS, "dense_experts"))
    for op, args, _ in reached:
        learns = op.name().endswith(".differentiable")
        args = [
            each.detach().requires_grad_(learns and each.requires_grad) if isinstance(each, torch.Tensor) else each
            for each in args
        ]
        tests = "test_schema", "test_autograd_registration", "test_faketensor"
        assert set(torch.library.opcheck(op, args, test_utils=tests).values()) == {"SUCCESS"}


@grid("name", ["rms_norm", "add_rms_norm", "add_norm_route", "dense_decode", "experts_function"])
@grid("compiles", [False, True])
def test_out_may_be_the_input(device, name, compiles):
    call, leaves = learner(name, device)
    first = next(iter(leaves))

    def in_place():
        x = leaves[first] * 1
        copies = {key: leaves[key].clone() for key in call.updated}
        return [x, *call.replace(**{first: x}, **copies, out=x).in_place()[1:]]

    results = (compiled(in_place) if compiles else in_place)()
    assert_same_bits(results, call())
    torch.testing.assert_close(gradients(results, leaves), gradients(call(), leaves))


def test_threads_keep_their_own_autocast(monkeypatch):
    """A thread without autocast makes a call while this one is in the middle of its own."""
    call = workload("dense_experts", "cpu")

    def interrupted(*arguments):
        monkeypatch.undo()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(call).result()
        return reference.swiglu(*arguments)

    monkeypatch.setattr(reference, "swiglu", interrupted)
    with torch.autocast("cpu"):
        call()
        assert torch.is_autocast_enabled("cpu")
    assert reference.swiglu is not interrupted


def test_one_residual_passes_through_several_norms(device):
    _, leaves = learning(workload("add_rms_norm", device))
    x, weight, residual = leaves.values()

    def in_place(x, residual):
        return pyops.add_rms_norm(x, residual, weight, 1e-5), residual

    def copying(x, residual):
        return in_place(x, residual.clone())

    got, want = (gradients(step(*step(*step(x, residual * 1))), leaves) for step in (in_place, copying))
    assert_same_bits(got.values(), want.values())


@grid("leaf", ["residual", "out"])
def test_a_refused_write_changes_nothing(device, leaf):
    call = workload("add_rms_norm", device)
    call = call.replace(out=torch.zeros_like(call.tensors["x"]))
    before = [tensor.clone() for tensor in call.tensors.values()]
    call.tensors[leaf].requires_grad_()
    with pytest.raises(RuntimeError, match="leaf"):
        call.in_place()
    assert_same_bits(call.tensors.values(), before)


@grid("name", ["add_rms_norm", "add_norm_route", "dense_decode", "packed"])
def test_bad_arguments_are_refused_by_name(device, name):
    call, _ = learning(workload(name, device))
    call = call.replace(**{key: call.tensors[key].detach() for key in call.updated})
    for argument, faults in BAD_TENSORS[name].items():
        good = next(iter(call.tensors.values())).detach() if argument == "out" else call.tensors[argument]
        for fault in {"float64", "float32", "extra_dim", "half_last"} & set(faults.split()):
            assert_refused(call.replace(**{argument: FAULTS[fault](good)}).in_place, argument)
    for argument in call.updated:
        assert_refused(call.replace(out=call.tensors[argument]).in_place, "out", argument)
        assert_refused(call.replace(**{argument: None}).in_place, argument)
    if call.takes_out:
        assert_refused(call.replace(**{next(iter(call.tensors)): None}, out=good).in_place, next(iter(call.tensors)))


@grid("name", ["dense_decode", "packed", "experts_function", "dense_experts"])
def test_a_second_derivative_raises(name):
    call, leaves = learner(name, "cpu")
    first = next(iter(leaves.values()))
    (gradient,) = torch.autograd.grad(call()[0].sum(), first, create_graph=True)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        gradient.sum().backward()


@pytest.mark.cuda
@grid("name", BY_KERNELS)
def test_a_graph_holds_both_passes(name):
    call, leaves = learner(name, "cuda")
    incoming = torch.ones_like(next(iter(leaves.values())))

    def both():
        return torch.autograd.grad(call()[0], list(leaves.values()), incoming)

    graph, got = capture(both)
    for _ in range(3):
        incoming.normal_()
        graph.replay()
        assert_same_bits(got, both())
