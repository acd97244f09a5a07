"""What uneven inputs cost. `pyops` has them, and its peer is pyops on the nearest even ones."""

from copy import copy
from dataclasses import dataclass, replace
from functools import partial

import torch

from benchmarks import attention, experts
from benchmarks.attention import WINDOW, Attention, paged
from benchmarks.cases import DTYPE, Call, Contenders, Workload, error_from
from benchmarks.expert_weights import ExpertWeights
from benchmarks.experts import NUM_SETS, Experts, shared_weights


class Mix(Attention):
    """A batch whose last sequence is unlike the others, beside one call for them and one for it."""

    def contenders(self, inputs: attention.Inputs) -> Contenders:
        return {"apart": lambda: self._apart(inputs), "pyops": lambda: paged(inputs)}

    def _apart(self, inputs: attention.Inputs) -> Call:
        parts = [self._part(inputs, 0, inputs.batch - 1), self._part(inputs, inputs.batch - 1, inputs.batch)]
        return lambda i: [part(i) for part in parts]

    def _part(self, inputs: attention.Inputs, first: int, end: int) -> Call:
        part, rows = copy(inputs), slice(sum(self.q_lens[:first]), sum(self.q_lens[:end]))
        part.q, part.out = ([each[rows] for each in sets] for sets in (inputs.q, inputs.out))
        part.page_table, part.kv_lens = inputs.page_table[first:end], inputs.kv_lens[first:end]
        part.q_offsets, part.max_q_len = inputs.q_offsets[first : end + 1] - rows.start, max(self.q_lens[first:end])
        return paged(part)


def _workload(inputs: dict[str, experts.Inputs]) -> Workload:
    """Each contender has inputs of its own, and so a formula of its own."""
    calls = {name: each.mxfp4() for name, each in inputs.items()}
    errors = {calls[name]: error_from(each.formula()) for name, each in inputs.items()}
    return Workload(NUM_SETS, {name: partial(calls.get, name) for name in calls}, lambda call: errors[call](call))


class Crowded(Experts):
    """All tokens choose the same experts, which the host cannot know. Beside it is one token more."""

    op = "crowded experts"

    def workload(self, device: torch.device) -> Workload:
        layer = shared_weights(self.num_experts, self.hidden, self.width, device)
        cases = {"one more token": replace(self, num_tokens=self.num_tokens + 1), "pyops": self}
        return _workload({name: experts.Inputs(case, layer, device) for name, case in cases.items()})


@dataclass(frozen=True)
class OddScale(Experts):
    """One block of each expert has a scale byte far from the others'."""

    scale_byte: int = 20
    dtype: torch.dtype = DTYPE

    @property
    def name(self) -> str:
        return f"{super().name} scale {self.scale_byte}{' fp16' * (self.dtype == torch.float16)}"

    def workload(self, device: torch.device) -> Workload:
        sizes = self.num_experts, self.hidden, self.width, device
        layers = {"usual scales": shared_weights(*sizes), "pyops": ExpertWeights(*sizes, self.scale_byte)}
        return _workload({name: experts.Inputs(self, layer, device, self.dtype) for name, layer in layers.items()})


UNEVEN = [
    Mix("63 decodes and q16 on 32768", [1] * 63 + [16], [4096] * 63 + [32768]),
    Mix("63 decodes and q64 on 131072", [1] * 63 + [64], [4096] * 63 + [131072]),
    Mix("63 decodes and q512 on 32768", [1] * 63 + [512], [4096] * 63 + [32768]),
    Mix("4 short q16 and one on 131072", [16] * 5, [256] * 4 + [131072]),
    Mix("window 63 decodes and q16", [1] * 63 + [16], [4096] * 64, WINDOW),
    *(Crowded(32, num_tokens, "same") for num_tokens in (16, 112)),
    *(OddScale(32, num_tokens) for num_tokens in (1, 64, 1024)),
    # The largest scale byte in gpt-oss-20b.
    *(OddScale(32, num_tokens, scale_byte=136, dtype=torch.float16) for num_tokens in (1, 64, 1024)),
    Crowded(128, 448, "same"),
]
