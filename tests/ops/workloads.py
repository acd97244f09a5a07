"""One ready-made call for each op and kind of kernel, for the tests of promises that every op makes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

import pyops

from .attention_cases import Dense, Paged
from .rope_cases import Rope
from .support import Random, grid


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
        return ["residual"] if self.op is pyops.add_rms_norm else []

    @property
    def takes_out(self):
        return self.op is not pyops.topk_route and self.op is not pyops.rope_append_kv

    def replace(self, **changes):
        return Call(self.op, self.arguments | changes)

    def __call__(self):
        """Returns every tensor that the op produced, and leaves the arguments as they were."""
        return self.replace(**{name: self.arguments[name].clone() for name in self.updated}).in_place()

    def in_place(self):
        result = self.op(**self.arguments)
        returned = result if isinstance(result, tuple) else [result]
        return [*(part for part in returned if part is not None), *(self.arguments[name] for name in self.updated)]


def _attention(case, device):
    return Call(case.op, case.build(device) | {"return_lse": True})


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
        case "dense_decode":
            return _attention(Dense(1, 6000, starts=[0, 900], ends=[6000, 5000], seed=seed), device)
        case "dense_prefill":
            return _attention(Dense(150, 200, seed=seed), device)
        case "window_prefill":
            return _attention(Dense(150, 200, window=128, seed=seed), device)
        case "paged_decode":
            return _attention(Paged(None, [9000, 40, 5000], seed=seed), device)
        case "paged_mixed" | "fp8_mixed" | "batch_invariant":  # with enough tiles for a decode and a prefill launch
            options = {"fp8": "per_head" if name == "fp8_mixed" else None, "batch_invariant": name == "batch_invariant"}
            case = Paged([1, 70, 0, 3], [3000, 200, 0, 1500], kv_heads=3, group=8, spare_rows=2, seed=seed, **options)
            return _attention(case, device)
        case "rope_append_kv" | "fp8_rope_append_kv":
            case = Rope(33, fp8="per_head" if name.startswith("fp8") else None, seed=seed)
            arguments = case.build(device)
            for cache in "k_cache", "v_cache":
                arguments[cache].zero_()  # the caches are results, and arithmetic may change the bits of a NaN
            return Call(pyops.rope_append_kv, arguments)
    raise ValueError(f"unknown workload {name!r}")


def with_parameters(call):
    learned = {"q", "k"} if call.op is pyops.rope_append_kv else {"weight", "sinks", "logits"} & call.tensors.keys()
    return call.replace(**{name: torch.nn.Parameter(call.tensors[name]) for name in learned})


ONE_PER_OP = ["rms_norm", "add_rms_norm", "topk_route", "dense_decode", "paged_mixed", "rope_append_kv"]
WITH_FP8 = ["fp8_mixed", "fp8_rope_append_kv"]
OTHER_KERNELS = ["generic_rms_norm", "dense_prefill", "window_prefill", "paged_decode", "batch_invariant"]
every_op = grid("name", ONE_PER_OP)
every_kernel = grid("name", [*ONE_PER_OP, *WITH_FP8, *OTHER_KERNELS])
