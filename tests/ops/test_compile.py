"""torch.compile and torch.library.opcheck. Tracing is the same for every backend, so slow Inductor runs little."""

import math

import pytest
import torch
from torch.fx.experimental import _config as shape_config

import pyops

from .attention_cases import Dense, Paged
from .expert_cases import KINDS, Experts
from .gradients import gradients
from .rope_cases import Rope
from .support import Random, assert_same_bits, grid
from .workloads import FOR_INFERENCE, ONE_PER_OP, WITH_FP8, every_op, with_parameters, workload

WITH_OUT = ["rms_norm", "add_rms_norm", "dense_decode", "paged_mixed", "add_norm_route", "experts_function"]
WITH_OUT += ["merge_attention"]
# Inductor's cache would serve code made for another CPU's vector width, which gives wrong results.
INDUCTOR_OPTIONS = {"compile_threads": 1, "fx_graph_cache": False}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, **{"backend": "aot_eager"} | options)


@grid("name", [*ONE_PER_OP, *WITH_FP8])
def test_opcheck(device, name):
    """Checks the registered op on the very arguments that the public function passes to it."""
    call = workload(name, device)
    finite = call.replace(**{key: t.double().nan_to_num().to(t.dtype) for key, t in call.tensors.items()})
    *before, (op, args, kwargs) = finite.ops()
    assert len(before) == (name in KINDS)  # the sort, which has its own workload
    # torch's schema test needs allclose, which FP8 lacks.
    options = {"test_utils": ("test_autograd_registration", "test_faketensor")} if name in WITH_FP8 else {}
    assert set(torch.library.opcheck(op, args, kwargs, **options).values()) == {"SUCCESS"}


@grid("name", WITH_OUT)
def test_opcheck_of_out_variants(device, name):
    call = workload(name, device)
    finite = call.replace(**{key: t.double().nan_to_num().to(t.dtype) for key, t in call.tensors.items()})
    [(op, args, kwargs)] = finite.replace(out=torch.zeros_like(call()[0])).ops()
    assert op.name().endswith(".out")
    assert set(torch.library.opcheck(op, args, kwargs).values()) == {"SUCCESS"}


@every_op
@grid("parameters", [False, True])
def test_fullgraph(device, name, parameters):
    call = workload(name, device)
    want = call()
    if parameters:
        call = with_parameters(call)
    assert_same_bits(compiled(lambda: call())(), want)


@grid("name", [*WITH_FP8, "batch_invariant"])
def test_fullgraph_with_options(device, name):
    call = workload(name, device)
    assert_same_bits(compiled(lambda: call())(), call())
    if name in WITH_FP8:
        call = with_parameters(call).replace(k_scale=0.013, v_scale=0.029)
        assert_same_bits(compiled(lambda: call())(), call())


@grid("name", FOR_INFERENCE)
def test_compiled_backward_raises(device, name):
    call = with_parameters(workload(name, device))
    loss = compiled(lambda: call()[0].sum())() + torch.ones((), device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match="is for inference, and has no backward pass"):
        loss.backward()


def test_a_tensor_that_requires_grad_may_come_twice(device):
    def block(x, weight):
        doubled = x * 2
        return pyops.rms_norm(doubled, weight, 1e-5, out=doubled)

    x, weight = workload("rms_norm", device).tensors.values()
    want = block(x, weight)
    assert_same_bits(compiled(block)(x.requires_grad_(), weight), want)


@grid("name", WITH_OUT)
def test_out_argument(device, name):
    call = workload(name, device)
    want = call()
    out = torch.full_like(want[0], math.nan)
    call = call.replace(out=out)
    assert_same_bits(compiled(lambda: call())(), want)
    assert_same_bits(out, want[0])


def test_norms_in_place(device):
    def block(x, residual, weight):
        pyops.add_rms_norm(x, residual, weight, 1e-5, out=x)
        pyops.rms_norm(x, weight, 1e-5, round_first=True, out=x)

    want, got = (list(workload("add_rms_norm", device).tensors.values()) for _ in range(2))
    for function, (x, weight, residual) in (block, want), (compiled(block), got):
        function(x, residual, weight)
    assert_same_bits(got, want)


def _layer(x, residual, weight, dense, paged, rope):
    """Every op, with ordinary torch ops before and after, none of which rounds."""
    normed = pyops.add_rms_norm(x * 2, residual, weight, 1e-5)
    routing = pyops.topk_route(pyops.rms_norm(normed, weight, 1e-5)[:, :32], 4)
    dense_out, lse = pyops.sink_attention(**dense, return_lse=True)
    qkv = (normed * 2).view(len(x), -1, 64)
    pyops.rope_append_kv(*qkv.split([2, 1, 1], dim=1), **rope)
    results = (
        normed * 2,
        residual,
        routing.weights,
        routing.ids + 1,
        dense_out * 2,
        lse,
        pyops.paged_sink_attention(**paged),
    )
    return *results, qkv * 2, rope["k_cache"], rope["v_cache"]


def _layer_inputs(device, n):
    random = Random(device, n)
    x, residual = (random.normal((n, 256), torch.bfloat16) for _ in range(2))
    dense = Dense(n + 2, 9 * n, batch=3, window=20, layout="transformers").build(device)
    paged = Paged([1] * n + [n + 30], [50] * n + [23 * n], layout="vllm", max_q_len=None).build(device)
    rope = {name: value for name, value in Rope(n, kv_heads=1).build(device).items() if name not in ("q", "k", "v")}
    return x, residual, random.normal((256,), torch.bfloat16), dense, paged, rope


@shape_config.patch(use_duck_shape=False)  # or sizes that are equal by chance would be tied
def test_dynamic_shapes_compile_once(device):
    layer = compiled(_layer, dynamic=True)
    for n, stance in (11, "default"), (19, "fail_on_recompile"), (40, "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            assert_same_bits(layer(*_layer_inputs(device, n)), _layer(*_layer_inputs(device, n)), f"{n=}")


def test_inductor(device):
    layer = compiled(_layer, backend="inductor", options=INDUCTOR_OPTIONS)
    assert_same_bits(layer(*_layer_inputs(device, 11)), _layer(*_layer_inputs(device, 11)))


def _moe_layer(x, residual, norm_weight, weight, bias, experts):
    """Every way to a routing, each of them into the experts."""
    normed, fused = pyops.add_norm_route(x, residual, norm_weight, 1e-5, weight, bias, 4, sort=True, out=x)
    unsorted = pyops.route(normed, weight, None, 2, renormalize=False)
    resorted = pyops.sort_routing(unsorted.weights, unsorted.ids - 1, len(weight))
    from_logits = pyops.topk_route(normed[:, : len(weight)], 3, sort=True)
    return x, residual, *fused, *(experts(normed, routing) for routing in (fused, unsorted, resorted, from_logits))


@grid("kind, backend", [("mxfp4_experts", "inductor"), ("dense_experts", "aot_eager")])
@shape_config.patch(use_duck_shape=False)
def test_moe_layer_compiles_once(device, kind, backend):
    case, options = Experts(kind), INDUCTOR_OPTIONS if backend == "inductor" else None
    experts = case.module(case.tensors(device))

    def inputs(n):
        random = Random(device, n)
        shapes = (n, case.hidden), (n, case.hidden), (case.hidden,), (case.experts, case.hidden), (case.experts,)
        return *(random.normal(shape, case.dtype) for shape in shapes), experts

    layer = compiled(_moe_layer, dynamic=True, backend=backend, options=options)
    for n, stance in (11, "default"), (2, "fail_on_recompile"), (70, "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            assert_same_bits(layer(*inputs(n)), _moe_layer(*inputs(n)), f"{n=}")


@grid("kind", KINDS)
def test_experts_with_parameters(device, kind):
    call = workload(kind, device)
    want, experts = call(), call.arguments["experts"]
    learned = {name: torch.nn.Parameter(t, t.is_floating_point()) for name, t in experts.state_dict().items()}
    call = call.replace(experts=type(experts)(**learned))
    got = compiled(lambda: call())()
    assert_same_bits(got, want)
    leaves = {name: each for name, each in learned.items() if each.requires_grad}
    assert_same_bits(gradients(got, leaves).values(), gradients(call(), leaves).values())
