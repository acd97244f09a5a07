"""One ready-made call for each op and kind of kernel, for the tests of promises that every op makes."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import pyops
from pyops import ops

from .attention_cases import Dense, Paged
from .expert_cases import KINDS, Experts
from .linear_cases import projection, qkv_arguments
from .packed_cases import Packed
from .rope_cases import Rope, without_rope
from .support import Random, grid


class _RecordOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "pyops":
            self.calls.append((op, args, kwargs or {}))
        return op(*args, **kwargs or {})


@dataclass(frozen=True)
class Call:
    op: Callable
    arguments: dict

    @property
    def tensors(self):
        return {name: value for name, value in self.arguments.items() if isinstance(value, torch.Tensor)}

    @property
    def updated(self):
        """The arguments that the op changes."""
        if self.op is pyops.rope_append_kv:
            return ["q", "k_cache", "v_cache"]
        if self.op is pyops.append_kv:
            return ["k_cache", "v_cache"]
        if self.op is ops.add_norm_qkv:
            return ["residual", "k_cache", "v_cache"]
        return ["residual"] if self.op in (pyops.add_rms_norm, pyops.add_norm_route) else []

    @property
    def takes_out(self):
        return "out" in inspect.signature(self.op).parameters

    def replace(self, **changes):
        return Call(self.op, self.arguments | changes)

    def __call__(self):
        """Returns every tensor that the op produced, and leaves the arguments as they were."""
        return self.replace(**{name: self.arguments[name].clone() for name in self.updated}).in_place()

    def in_place(self):
        return [*_flattened(self.op(**self.arguments)), *(self.arguments[name] for name in self.updated)]

    def ops(self):
        """Makes the call, and returns (op, args, kwargs) for each registered op that it reached."""
        with _RecordOps() as recorder:
            self()
        return recorder.calls


def _flattened(result):
    if isinstance(result, tuple):
        return [tensor for part in result for tensor in _flattened(part)]
    return [] if result is None else [result]


def _call_experts(x, weights, ids, experts, order=None, expert_offsets=None):
    return experts(x, pyops.Routing(weights, ids, order, expert_offsets))


def _call_mxfp4_experts(x, weights, ids, order, expert_offsets, out=None, **tensors):
    return pyops.mxfp4_experts(x, pyops.Routing(weights, ids, order, expert_offsets), **tensors, out=out)


def _attention(case, device):
    return Call(case.op, case.build(device) | {"return_lse": True})


def merge_arguments(random, shape, dtype):
    def side(name):
        return {f"out_{name}": random.normal(shape, dtype), f"lse_{name}": random.normal(shape[:-1], torch.float32, 3)}

    return side("a") | side("b")


def workload(name, device, seed=0):
    """Other seeds give other values in tensors of the same shapes."""
    random = Random(device, seed)
    match name:
        case "rms_norm" | "add_rms_norm" | "generic_rms_norm":
            width = 1001 if name == "generic_rms_norm" else 2880
            x, weight = random.normal((33, width), torch.bfloat16), random.normal((width,), torch.bfloat16)
            call = Call(pyops.rms_norm, {"x": x, "weight": weight, "eps": 1e-5})
            if name == "add_rms_norm":
                return Call(pyops.add_rms_norm, call.arguments | {"residual": random.normal(x.shape, x.dtype)})
            return call
        case "topk_route":
            return Call(pyops.topk_route, {"logits": random.normal((33, 32), torch.bfloat16), "top_k": 4})
        case "sorted_topk_route":
            return workload("topk_route", device, seed).replace(sort=True)
        case "sort_routing":
            _, weights, ids = Experts(tokens=33, experts=32).inputs(device, seed)
            return Call(pyops.sort_routing, {"weights": weights, "ids": ids, "num_experts": 32})
        case "plain_route":
            return workload("route", device, seed).replace(sort=False)
        case "route" | "add_norm_route" | "long_route" | "long_add_norm_route" | "generic_add_norm_route":
            tokens, hidden = 700 if name.startswith("long") else 33, 1001 if name.startswith("generic") else 2880
            x = random.normal((tokens, hidden), torch.bfloat16)
            weight, bias = random.normal((32, hidden), x.dtype, 0.03), random.normal((32,), x.dtype)
            router = {"x": x, "weight": weight, "bias": bias, "top_k": 4, "sort": True}
            if "norm" not in name:
                return Call(pyops.route, router)
            norm = {"residual": random.normal(x.shape, x.dtype), "norm_weight": random.normal((hidden,), x.dtype)}
            return Call(pyops.add_norm_route, router | norm | {"eps": 1e-5})
        case "grouped_topk_route" | "grouped_route" | "grouped_add_norm_route":  # as DeepSeek-V3 routes
            call = workload(name.removeprefix("grouped_"), device, seed)
            argument, shape = ("logits", (33, 256)) if "topk" in name else ("weight", (256, 2880))
            tensors = {argument: random.normal(shape, torch.bfloat16, 0.03)} | (
                {} if "topk" in name else {"bias": None}
            )
            options = {"top_k": 8, "sort": True, "scoring": "sigmoid", "num_groups": 8, "top_groups": 4, "scale": 2.5}
            return call.replace(**tensors, **options, selection_bias=random.normal((256,), torch.float32, 0.01))
        case "linear":
            x = random.normal((3, 272), torch.bfloat16)
            return Call(ops.linear, {"x": x, **projection(random, 301, 272, x.dtype), "batch_invariant": True})
        case "add_norm_qkv":
            arguments = qkv_arguments(Rope(2, seed=seed), 272, device)
            arguments["k_cache"].zero_(), arguments["v_cache"].zero_()
            return Call(ops.add_norm_qkv, arguments | {"batch_invariant": True})
        case "mxfp4_experts" | "dense_experts" | "few_token_experts" | "one_token_experts":
            case = Experts(name, tokens=33) if name in KINDS else Experts(tokens=5 if "few" in name else 1)
            x, weights, ids = case.inputs(device, seed)
            experts = case.module(case.tensors(device))  # it owns its weights, so they are the same for every seed
            return Call(_call_experts, {"x": x, "weights": weights, "ids": ids, "experts": experts})
        case "experts_function":
            case = Experts(tokens=33, seed=seed)
            x, weights, ids = case.inputs(device)
            routing = pyops.sort_routing(weights, ids, case.experts)
            return Call(_call_mxfp4_experts, {"x": x, **routing._asdict(), **case.tensors(device)})
        case "sample":  # a row for each way through the kernel
            options = {"temperature": [0, 1, 0.7, 1, 1.2], "top_k": [0, 0, 50, 0, 900], "top_p": [1, 1, 1, 0.9, 0.8]}
            tensors = {key: torch.tensor(values, device=device) for key, values in options.items()}
            uniforms, min_p = torch.rand((2, 5), device=device, generator=random.generator)
            logits, min_p = random.normal((5, 20_000), torch.bfloat16), (min_p - 0.9).relu()
            return Call(pyops.sample, {"logits": logits, "uniforms": uniforms, **tensors, "min_p": min_p})
        case "dense_decode":
            return _attention(Dense(1, 6000, starts=[0, 900], ends=[6000, 5000], seed=seed), device)
        case "dense_prefill":
            return _attention(Dense(150, 520, seed=seed), device)
        case "window_prefill":
            return _attention(Dense(550, 600, window=128, seed=seed), device)
        case "packed":
            return _attention(Packed([70, 0, 3, 130], window=128, seed=seed), device)
        case "paged_decode":
            return _attention(Paged(None, [9000, 40, 5000], seed=seed), device)
        case "paged_mixed" | "fp8_mixed" | "batch_invariant":
            options = {"fp8": "per_head" if name == "fp8_mixed" else None, "batch_invariant": name == "batch_invariant"}
            case = Paged([1, 70, 0, 3], [3000, 200, 0, 1500], kv_heads=3, group=8, spare_rows=2, seed=seed, **options)
            return _attention(case, device)
        case "merge_attention":
            return Call(pyops.merge_attention, merge_arguments(random, (33, 3, 64), torch.bfloat16))
        case "rope_append_kv" | "fp8_rope_append_kv":
            case = Rope(33, fp8="per_head" if name.startswith("fp8") else None, seed=seed)
            arguments = case.build(device)
            for cache in "k_cache", "v_cache":
                arguments[cache].zero_()  # the caches are results, and arithmetic may change the bits of a NaN
            return Call(pyops.rope_append_kv, arguments)
        case "append_kv" | "fp8_append_kv":
            arguments = workload(name.replace("append", "rope_append"), device, seed).arguments
            return Call(pyops.append_kv, without_rope(arguments))
    raise ValueError(f"unknown workload {name!r}")


def with_parameters(call):
    learned = {"weight", "norm_weight", "bias", "sinks", "logits", "weights", "out_a"} & call.tensors.keys()
    if call.op in (pyops.rope_append_kv, pyops.append_kv):
        learned = {"q", "k"} & call.tensors.keys()
    return call.replace(**{name: torch.nn.Parameter(call.tensors[name]) for name in learned})


ONE_PER_OP = ["rms_norm", "add_rms_norm", "topk_route", "dense_decode", "paged_mixed", "rope_append_kv"]
ONE_PER_OP += ["sorted_topk_route", "sort_routing", "plain_route", "route", "add_norm_route"]
ONE_PER_OP += ["mxfp4_experts", "dense_experts", "experts_function", "append_kv", "sample", "linear", "add_norm_qkv"]
ONE_PER_OP += ["packed", "merge_attention"]
ONE_PER_OP += ["grouped_topk_route", "grouped_route", "grouped_add_norm_route"]
DIFFERENTIABLE = ["rms_norm", "add_rms_norm", "dense_decode", "packed"]
DIFFERENTIABLE += ["mxfp4_experts", "dense_experts", "experts_function"]
DIFFERENTIABLE += ["topk_route", "sorted_topk_route", "plain_route", "route", "add_norm_route"]
DIFFERENTIABLE += ["grouped_topk_route", "grouped_route", "grouped_add_norm_route"]
FOR_INFERENCE = [name for name in ONE_PER_OP if name not in (*DIFFERENTIABLE, "sort_routing", "sample")]  # no floats
WITH_FP8 = ["fp8_mixed", "fp8_rope_append_kv", "fp8_append_kv"]
OTHER_KERNELS = ["generic_rms_norm", "dense_prefill", "window_prefill", "paged_decode", "batch_invariant"]
OTHER_KERNELS += ["long_route", "long_add_norm_route", "generic_add_norm_route", "few_token_experts"]
OTHER_KERNELS += ["one_token_experts"]
every_op = grid("name", ONE_PER_OP)
every_workload = grid("name", [*ONE_PER_OP, *WITH_FP8, *OTHER_KERNELS])
