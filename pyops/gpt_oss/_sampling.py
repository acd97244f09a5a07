"""From logits to tokens, on the logits' device."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

NO_TOKEN = -1

# Probabilities become whole multiples of the likeliest token's over this. Unlike a running sum of floats, theirs is
# exact, so that a seed gives the same token whatever order a device adds them in.
_RESOLUTION = 2**40
_MIN_TEMPERATURE, _MAX_TEMPERATURE = 1e-30, 1e30  # in fp32, neither 0 nor infinite


@dataclass(frozen=True)
class Sampler:
    temperature: float
    top_p: float

    def __call__(self, logits: Tensor, draws: Tensor) -> Tensor:
        """One id for each row, given a float64 in `[0, 1)`; `NO_TOKEN` if its largest logit is not finite."""
        largest, ids = logits.max(dim=1)
        if self.temperature > 0:
            temperature = min(max(self.temperature, _MIN_TEMPERATURE), _MAX_TEMPERATURE)
            exponents = (logits.float() - largest[:, None]) / temperature
            ids = self._draw(exponents.exp_().nan_to_num_(1.0, 1.0).mul_(_RESOLUTION).long(), draws[:, None])[:, 0]
        return torch.where(largest.isfinite(), ids, NO_TOKEN)

    def _draw(self, masses: Tensor, draws: Tensor) -> Tensor:
        if self.top_p == 1:
            running = masses.cumsum(dim=1)
            return _invert(running, running[:, -1:], draws)
        descending, order = masses.sort(dim=1, descending=True, stable=True)
        running = descending.cumsum(dim=1)
        total = running[:, -1:]
        last_kept = torch.searchsorted(running, (total.double() * self.top_p).ceil().long().minimum(total))
        return order.gather(1, _invert(running, running.gather(1, last_kept), draws))


def _invert(running: Tensor, total: Tensor, draws: Tensor) -> Tensor:
    """The first index at which the running sum passes that fraction of the total."""
    return torch.searchsorted(running, (draws * total).long().minimum(total - 1), right=True)


def draw_uniform(seed: int, num_sequences: int, num_steps: int) -> Tensor:
    """float64 `[sequences, steps]`. A number depends only on the seed and its two indices."""
    rows = [
        np.random.default_rng(child).random(num_steps) for child in np.random.SeedSequence(seed).spawn(num_sequences)
    ]
    return torch.from_numpy(np.stack(rows))
