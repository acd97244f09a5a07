"""From logits to tokens, on the logits' device."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

NO_TOKEN = -1

# Probabilities become whole multiples of the likeliest token's over this. Unlike a running sum of floats, theirs is
# exact, so that a seed gives the same token whatever order a device adds them in.
_RESOLUTION = 2**40
_MIN_TEMPERATURE, _MAX_TEMPERATURE = 1e-30, 1e30  # in fp32, neither 0 nor infinite


@dataclass(frozen=True)
class Sampler:
    """It runs in every decode step, so it takes few kernels, and only those that spread one row over a whole GPU."""

    temperature: float
    top_p: float

    def __call__(self, logits: Tensor, draws: Tensor) -> Tensor:
        """One id for each row, given a float64 in `[0, 1)`; `NO_TOKEN` if its largest logit is not finite."""
        if self.temperature == 0:
            largest, ids = logits.max(dim=1, keepdim=True)
        else:
            largest = logits.amax(dim=1, keepdim=True).float()
            ids = self._draw(logits, largest, draws[:, None])
        return ids.masked_fill_((largest - largest).isnan(), NO_TOKEN)[:, 0]  # `isfinite` is four kernels

    def _draw(self, logits: Tensor, largest: Tensor, draws: Tensor) -> Tensor:
        """The id of a row that is not finite may be anything."""
        if self.top_p == 1:
            running = self._running_masses(logits, largest)
            return _invert(running, running[:, -1:], draws)
        descending, order = logits.sort(dim=1, descending=True, stable=True)
        running, last = self._running_masses(descending, largest), logits.shape[1] - 1
        total = running[:, -1:]
        last_kept = torch.searchsorted(running, (total.double() * self.top_p).ceil().long().minimum(total))
        return order.gather(1, _invert(running, running.gather(1, last_kept.clamp_(max=last)), draws).clamp_(max=last))

    def _running_masses(self, logits: Tensor, largest: Tensor) -> Tensor:
        exponents = logits - largest
        if self.temperature != 1:
            exponents /= min(max(self.temperature, _MIN_TEMPERATURE), _MAX_TEMPERATURE)
        masses = exponents.exp_().mul_(_RESOLUTION).long()
        # torch scans one vector with all of a GPU, but each row of a matrix with one block. So the rows are scanned as
        # one, each starting by cancelling the last. That is exact whatever the last holds, since overflow wraps.
        if len(masses) > 1:
            masses[1:, 0].sub_(masses[:-1].sum(dim=1))
        return masses.flatten().cumsum(dim=0).view_as(masses)


def _invert(running: Tensor, total: Tensor, draws: Tensor) -> Tensor:
    """The first index at which the running sum passes that fraction of the total. The product rounds to below it."""
    return torch.searchsorted(running, (draws * total).long(), right=True)


def draw_uniform(seed: int, num_sequences: int, num_steps: int) -> NDArray[np.float64]:
    """`[steps, sequences]`. A number depends only on the seed and its two indices."""
    children = np.random.SeedSequence(seed).spawn(num_sequences)
    return np.stack([np.random.default_rng(child).random(num_steps) for child in children], axis=1)
