"""The ranks' shares of the experts add up to the whole. One device plays each rank in turn."""

from types import SimpleNamespace

import pytest
import torch

import pyops
from pyops.integrations.vllm import _experts
from tests.ops.expert_cases import Experts


def share(monkeypatch, case, rank, num_ranks, by_expert):
    monkeypatch.setattr(_experts, "get_tensor_model_parallel_rank", lambda: rank)
    monkeypatch.setattr(_experts, "get_tensor_model_parallel_world_size", lambda: num_ranks)
    monkeypatch.setattr(_experts, "tensor_model_parallel_all_reduce", lambda term: term)
    sizes = SimpleNamespace(num_local_experts=case.experts, hidden_size=case.hidden, intermediate_size=case.width)
    parallel = SimpleNamespace(enable_expert_parallel=by_expert)
    return _experts.Experts(SimpleNamespace(model_config=SimpleNamespace(hf_config=sizes), parallel_config=parallel))


@pytest.mark.parametrize("by_expert", [False, True])
@pytest.mark.parametrize("num_ranks", [1, 2, 4, 8])
@pytest.mark.parametrize("tokens", [3, 40])
def test_shares_add_up(monkeypatch, device, tokens, num_ranks, by_expert):
    """GPT-OSS's 90 blocks do not divide by 4 or 8, and nor do ten experts."""
    case = Experts(tokens=tokens, experts=10, hidden=64, width=2880, pattern="uniform")
    tensors, (x, *choices) = case.tensors(device), case.inputs(device)
    routing, terms, packed_bytes = pyops.sort_routing(*choices, case.experts), [], 0
    for rank in range(num_ranks):
        experts = share(monkeypatch, case, rank, num_ranks, by_expert).to(device)
        for parameter, whole in zip(experts.parameters(), tensors.values(), strict=True):
            parameter.weight_loader(parameter, whole)
        terms.append(experts(x, routing).float())
        packed_bytes += sum(each.nbytes for each in experts.parameters() if each.dtype == torch.uint8)

    assert packed_bytes == sum(each.nbytes for each in tensors.values() if each.dtype == torch.uint8)
    want = pyops.mxfp4_experts(x, routing, **tensors).float()
    rounding = (want.abs() + sum(term.abs() for term in terms)) * 2**-8 + 0.02  # of each term, and of an activation
    assert ((sum(terms) - want).abs() <= rounding).all()
