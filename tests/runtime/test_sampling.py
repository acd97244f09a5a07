"""The sampler, on draws that cover [0, 1) evenly, so that its distribution is known without noise."""

import math

import pytest
import torch

from pyops._runtime.sampling import NO_TOKEN, Sampler, draw_uniform
from tests.ops.support import FLOAT_DTYPES, grid

NUM_DRAWS = 4000
PROBABILITIES = torch.tensor([0.0, 0.15, 0.4, 0.0, 0.05, 0.3, 0.1, 0.0])
LOGITS = PROBABILITIES.log() + 5


def assert_distribution(sampler, logits, weights):
    draws = torch.linspace(0, math.nextafter(1, 0), NUM_DRAWS, dtype=torch.float64)
    shares = sampler(logits.expand(NUM_DRAWS, -1), draws).bincount(minlength=len(logits)) / NUM_DRAWS
    torch.testing.assert_close(shares, weights / weights.sum(), rtol=0, atol=1.5 / NUM_DRAWS)
    assert torch.equal(shares > 0, weights > 0)


@grid("dtype", FLOAT_DTYPES)
@grid("temperature", [0.5, 1.0, 3.0])
def test_the_distribution_is_the_softmax(temperature, dtype):
    logits = LOGITS.to(dtype)
    assert_distribution(Sampler(temperature, 1.0), logits, (logits.float() / temperature).softmax(0))


@grid(("top_p", "least"), [(1e-300, 0.4), (0.3999, 0.4), (0.4001, 0.3), (0.8499, 0.15), (0.8501, 0.1), (1 - 1e-16, 0)])
def test_top_p_keeps_the_fewest_tokens_that_reach_it(top_p, least):
    assert_distribution(Sampler(1.0, top_p), LOGITS, PROBABILITIES.where(PROBABILITIES.ge(least), 0))


@grid(("top_p", "num_kept"), [(0.25, 1), (0.5, 2), (math.nextafter(0.5, 1), 3), (0.75, 3)])
def test_top_p_exactly_on_a_boundary_and_ties(top_p, num_kept):
    assert_distribution(Sampler(1.0, top_p), torch.zeros(4), (torch.arange(4) < num_kept).float())


def test_top_p_applies_after_the_temperature():
    assert_distribution(Sampler(0.5, 0.55), LOGITS, (PROBABILITIES == 0.4).float())


@grid("top_p", [1.0, 0.99])
@grid("temperature", [0.0, 5e-324, 1e-40, 1e-6, 1e6, 1e39, 1e308])
def test_extreme_temperatures_are_greedy_or_uniform(temperature, top_p):
    expected = PROBABILITIES == 0.4 if temperature < 1 else PROBABILITIES > 0
    assert_distribution(Sampler(temperature, top_p), LOGITS, expected.float())


def test_the_whole_vocabulary_at_equal_odds_does_not_overflow(device):
    draws = torch.tensor([0, 0.5, math.nextafter(1, 0)] * 22, dtype=torch.float64, device=device)
    logits = torch.zeros(66, 201_088, dtype=torch.bfloat16, device=device)
    assert Sampler(1.0, 1.0)(logits, draws).tolist() == [0, 100_544, 201_087] * 22


@grid("sampler", [Sampler(0.0, 1.0), Sampler(1.0, 1.0), Sampler(1.0, 0.5)])
def test_only_rows_without_a_finite_largest_logit_get_no_token(sampler, device):
    logits = torch.tensor([[0, math.nan], [math.inf, 0], [-math.inf, -math.inf], [-math.inf, 0], [-3e38, 3e38]])
    draws = torch.full([5], 0.3, dtype=torch.float64, device=device)
    assert sampler(logits.to(device), draws).tolist() == [NO_TOKEN] * 3 + [1, 1]


@pytest.mark.cuda
@grid("num_rows", [1, 5])
@grid("sampler", [Sampler(0.0, 1.0), Sampler(1.0, 1.0), Sampler(0.5, 0.9)])
def test_a_graph_samples_the_whole_vocabulary_as_the_cpu_does(sampler, num_rows):
    generator = torch.Generator().manual_seed(0)
    logits = (4 * torch.randn(num_rows, 201_088, generator=generator)).bfloat16()
    draws = torch.rand(num_rows, dtype=torch.float64, generator=generator)
    arguments, graph = (logits.cuda(), draws.cuda()), torch.cuda.CUDAGraph()
    eager = sampler(*arguments)
    with torch.cuda.graph(graph):
        replayed = sampler(*arguments)
    graph.replay()
    assert replayed.tolist() == eager.tolist() == sampler(logits, draws).tolist()


def test_draws_are_uniform_and_depend_only_on_their_place():
    draws, fewer, others = (torch.from_numpy(draw_uniform(*each)) for each in [(7, 50, 200), (7, 3, 5), (8, 50, 200)])
    assert torch.equal(fewer, draws[:5, :3])
    assert len(torch.cat([draws, others]).unique()) == 2 * draws.numel()
    assert (draws.histc(10, 0, 1) - 1000).abs().max() < 120
