"""Cases of `topk_route(sort=True)`, `route` and `add_norm_route`. Their peers are chains of separate kernels."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import pyops
from benchmarks import norm
from benchmarks.cases import DTYPE, Call, Contenders, Workload, count_sets, random_sets, row_error
from benchmarks.peers import flashinfer, triton_kernels, vllm
from pyops import Routing

_LOGIT_SLACK = 1e-3  # Two fp32 sums in different orders may rank logits this close either way.

# Launches a top-k and a sort, and returns a function that reads their result, so that reading is not timed.
_Sorter = Callable[[Tensor, int], Callable[[], Routing]]


def _torch_sorted_topk(logits: Tensor, top_k: int) -> Callable[[], Routing]:
    values, ids = logits.topk(top_k)
    ascending, order = ids.flatten().sort(stable=True)
    offsets = torch.searchsorted(ascending, torch.arange(logits.shape[1] + 1, device=logits.device))
    return partial(Routing, values.softmax(-1, dtype=torch.float32), ids, order, offsets)


_SORTERS: dict[str, _Sorter] = {
    "torch": _torch_sorted_topk,
    "vllm": vllm.sorted_topk,
    "triton_kernels": triton_kernels.sorted_topk,
}


@dataclass
class Outcome:
    """What a contender's call returns.

    Attributes:
        read: Gives its routing. A token's choices may be in any order.
        logits: What a chain chose from. They are rounded to bf16, so its choices may differ from the formula's.
        normed: What the router was given, in `add_norm_route`.
        stable: Whether it promises to keep each expert's slots in ascending order.
    """

    read: Callable[[], Routing]
    logits: Tensor | None = None
    normed: Tensor | None = None
    stable: bool = True


def _ours(routing: Routing, normed: Tensor | None = None) -> Outcome:
    return Outcome(lambda: routing, normed=normed)


def _is_sorted(routing: Routing, num_experts: int, stable: bool) -> bool:
    if routing.order is None or routing.expert_offsets is None:
        return False
    ids, order = routing.ids.flatten().long(), routing.order.long()
    ascending, stable_order = ids.sort(stable=True)
    if not torch.equal(order.sort().values, torch.arange(len(ids), device=ids.device)):
        return False
    offsets = F.pad(ids.bincount(minlength=num_experts).cumsum(0), (1, 0))
    grouped = torch.equal(order, stable_order) if stable else torch.equal(ids[order], ascending)
    return grouped and torch.equal(routing.expert_offsets.long(), offsets)


def _routing_error(outcome: Outcome, want_logits: Tensor, top_k: int) -> float:
    """Infinite for a wrong choice or sort; otherwise the distance of the weights, or of a chain's logits."""
    routing, num_experts = outcome.read(), want_logits.shape[1]
    logits = (want_logits if outcome.logits is None else outcome.logits).float()
    ids = routing.ids.long()
    if not (((ids >= 0) & (ids < num_experts)).all() and ids.sort().values.diff().all()):
        return math.inf
    chosen = logits.gather(1, ids)
    shortfall = logits.topk(top_k).values - chosen.sort(descending=True).values
    if not (shortfall.max() <= _LOGIT_SLACK and _is_sorted(routing, num_experts, outcome.stable)):
        return math.inf
    distance = max(row_error(routing.weights, chosen.softmax(-1)), row_error(logits, want_logits))
    for part in routing:
        if part is not None:
            part.fill_(-1)  # The allocator will hand this memory to the next contender.
    return distance


@dataclass(frozen=True)
class SortedTopk:
    """Every contender allocates its results."""

    num_experts: int
    num_tokens: int
    top_k: int = 4
    op = "topk sort"

    @property
    def name(self) -> str:
        return f"{self.op} E{self.num_experts} {self.num_tokens}"

    @property
    def nbytes(self) -> int:
        """The inputs, and four bytes for each weight, id, sorted slot and offset."""
        return self._num_values * DTYPE.itemsize + 4 * (3 * self.num_tokens * self.top_k + self.num_experts + 1)

    @property
    def flops(self) -> int:
        return 0

    @property
    def _num_values(self) -> int:
        """The bf16 values that are read or written."""
        return self.num_tokens * self.num_experts

    def _chains(self, logits_of: Callable[[str, int], tuple[Tensor, Tensor | None]]) -> Contenders:
        """Each peer's sorter, after `logits_of(peer, set)`, which gives the logits and any normalised input."""

        def chain(peer: str) -> Call:
            def call(i: int) -> Outcome:
                logits, normed = logits_of(peer, i)
                return Outcome(_SORTERS[peer](logits, self.top_k), logits, normed, stable=peer != "vllm")

            return call

        return {peer: partial(chain, peer) for peer in _SORTERS}

    def workload(self, device: torch.device) -> Workload:
        logits = random_sets(count_sets(self.nbytes), self.num_tokens, self.num_experts, device=device)
        contenders = self._chains(lambda _, i: (logits[i], None))
        contenders["pyops"] = lambda: lambda i: _ours(pyops.topk_route(logits[i], self.top_k, sort=True))
        return Workload(len(logits), contenders, lambda call: _routing_error(call(0), logits[0], self.top_k))


@dataclass(frozen=True)
class Route(SortedTopk):
    """The router's weights rotate with the tokens, as they do from layer to layer."""

    width: int = 2880
    op = "route"

    @property
    def flops(self) -> int:
        return 2 * self.num_tokens * self.num_experts * self.width

    @property
    def _num_values(self) -> int:
        return (self.num_tokens + self.num_experts) * self.width + self.num_experts

    def _inputs(self, device: torch.device) -> tuple[list[Tensor], list[Tensor], Tensor]:
        """Sets of tokens and of weights, and the bias."""
        num_sets = count_sets((self.num_tokens + self.num_experts) * self.width * DTYPE.itemsize)
        x = random_sets(num_sets, self.num_tokens, self.width, device=device)
        weight = random_sets(num_sets, self.num_experts, self.width, device=device)
        bias = torch.randn(self.num_experts, dtype=DTYPE, device=device)
        return x, [each.mul_(self.width**-0.5) for each in weight], bias

    def workload(self, device: torch.device) -> Workload:
        x, weight, bias = self._inputs(device)
        want = F.linear(x[0].float(), weight[0].float(), bias.float())
        contenders = self._chains(lambda _, i: (F.linear(x[i], weight[i], bias), None))
        contenders["pyops"] = lambda: lambda i: _ours(pyops.route(x[i], weight[i], bias, self.top_k, sort=True))
        return Workload(len(x), contenders, lambda call: _routing_error(call(0), want, self.top_k))


@dataclass(frozen=True)
class AddNormRoute(Route):
    """Every contender updates `residual` in place. All but torch also write the norm's output over `x`."""

    op = "add_norm_route"

    @property
    def _num_values(self) -> int:
        return super()._num_values + (3 * self.num_tokens + 1) * self.width

    def workload(self, device: torch.device) -> Workload:
        x, weight, bias = self._inputs(device)
        residual = random_sets(len(x), self.num_tokens, self.width, device=device)
        gain = 1 + torch.randn(self.width, dtype=DTYPE, device=device) / 4
        first_x, first_residual = x[0].clone(), residual[0].clone()
        want_residual = first_x + first_residual
        want_normed = norm.formula(want_residual, gain)

        def logits_of(peer: str, i: int) -> tuple[Tensor, Tensor]:
            if peer == "torch":
                normed = torch.rms_norm(residual[i].add_(x[i]), (self.width,), gain, norm.EPS)
            else:
                flashinfer.norm("add_rms_norm")(x[i], residual[i], gain, self.num_tokens, self.width)
                normed = x[i]
            return F.linear(normed, weight[i], bias), normed

        def with_pyops(i: int) -> Outcome:
            normed, routing = pyops.add_norm_route(
                x[i], residual[i], gain, norm.EPS, weight[i], bias, self.top_k, sort=True, out=x[i]
            )
            return _ours(routing, normed)

        def error(call: Call) -> float:
            x[0].copy_(first_x)
            residual[0].copy_(first_residual)
            outcome = call(0)
            want_logits = F.linear(outcome.normed.float(), weight[0].float(), bias.float())
            return max(
                row_error(residual[0], want_residual),
                row_error(outcome.normed, want_normed),
                _routing_error(outcome, want_logits, self.top_k),
            )

        return Workload(len(x), self._chains(logits_of) | {"pyops": lambda: with_pyops}, error)


def _cases(*token_counts: int) -> list[SortedTopk]:
    ops = SortedTopk, Route, AddNormRoute
    return [op(num_experts, num_tokens) for op in ops for num_experts in (32, 128) for num_tokens in token_counts]


ROUTER = _cases(1, 64, 8192)
ROUTER_CLIFFS = _cases(16, 65, 256, 1024)
