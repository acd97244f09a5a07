"""The ranks' shares of the experts add up to the whole."""

from types import SimpleNamespace

import pytest

import pyops
from pyops.integrations.sglang import _experts
from tests.ops.expert_cases import Experts


def share(monkeypatch, case, rank, num_ranks, ep_size, **activation):
    tp_size = num_ranks // ep_size
    ranks = {"moe_ep_rank": rank // tp_size, "moe_tp_rank": rank % tp_size}
    parallel = SimpleNamespace(moe_ep_size=ep_size, moe_tp_size=tp_size, **ranks)
    monkeypatch.setattr(_experts, "get_parallel", lambda: parallel)
    sizes = {"num_local_experts": case.experts, "hidden_size": case.hidden, "intermediate_size": case.width}
    return _experts.Experts(SimpleNamespace(**activation, **sizes))


@pytest.mark.parametrize("num_ranks, ep_size", [(1, 1), (4, 1), (4, 4), (8, 2)])
def test_shares_add_up(monkeypatch, device, num_ranks, ep_size):
    """One device plays each rank in turn. GPT-OSS's 90 blocks do not divide by 4, and nor do ten experts."""
    case = Experts(tokens=20, experts=10, hidden=64, width=2880, pattern="uniform")
    tensors, (x, *choices) = case.tensors(device), case.inputs(device)
    routing, terms = pyops.sort_routing(*choices, case.experts), []
    for rank in range(num_ranks):
        experts = share(monkeypatch, case, rank, num_ranks, ep_size, swiglu_alpha=1.0, swiglu_limit=5.0).to(device)
        for parameter, whole in zip(experts.parameters(), tensors.values(), strict=True):
            parameter.weight_loader(parameter, whole)
        terms.append(experts(x, routing).float())

    want = pyops.mxfp4_experts(x, routing, **tensors, alpha=1.0, limit=5.0).float()
    rounding = (want.abs() + sum(term.abs() for term in terms)) * 2**-8 + 0.02  # of each term, and of an activation
    assert ((sum(terms) - want).abs() <= rounding).all()


def test_a_config_may_leave_out_the_activation(monkeypatch):
    experts = share(monkeypatch, Experts(tokens=1, experts=4, hidden=64, width=64, pattern="uniform"), 0, 1, 1)
    assert (experts.alpha, experts.limit) == (1.702, 7.0)
