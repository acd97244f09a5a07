"""Options on their way to `pyops.sample`, and the streams of random numbers."""

import numpy as np
import torch

from pyops._runtime.sampling import Sampling, draw_uniform, fingerprint, pack, sample
from tests.ops.support import grid

PROBABILITIES = torch.tensor([0.0, 0.15, 0.4, 0.0, 0.05, 0.3, 0.1, 0.0])
NUM_DRAWS = 50


@grid(
    ("options", "kept"),
    [
        *(({"temperature": each}, {2}) for each in (0.0, 5e-324, 1e-40)),
        *(({"temperature": each}, {1, 2, 4, 5, 6}) for each in (1.0, 1e39, 1e308)),
        ({"top_p": 1e-300}, {2}),
        ({"top_p": 0.8}, {1, 2, 5}),
        ({"min_p": 0.2}, {1, 2, 5, 6}),
        ({"top_k": 2}, {2, 5}),
    ],
)
def test_each_option_arrives_even_if_fp32_cannot_hold_it(device, options, kept):
    packed = torch.from_numpy(pack([Sampling(1.0, 1.0, 0.0, 0)._replace(**options)] * NUM_DRAWS)).to(device)
    draws = torch.arange(NUM_DRAWS, dtype=torch.float64, device=device) / NUM_DRAWS
    tokens = torch.empty(NUM_DRAWS, dtype=torch.int64, device=device)
    sample(PROBABILITIES.log().repeat(NUM_DRAWS, 1).to(device), draws, packed, tokens)
    assert set(tokens.tolist()) == kept


def test_draws_are_uniform_and_depend_only_on_their_place():
    streams = [(0,), (1,), (0, fingerprint([1, 2])), (0, fingerprint([2, 1])), (1, fingerprint([1, 2]))]
    draws = np.stack([draw_uniform(seed, stream, 1000) for seed in (7, 8) for stream in streams])
    assert np.array_equal(draw_uniform(7, (1,), 5), draws[1, :5])
    assert len(np.unique(draws)) == draws.size
    assert abs(np.histogram(draws, 10, (0, 1))[0] - 1000).max() < 120
