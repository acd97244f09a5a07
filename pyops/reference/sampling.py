import math

import torch
from torch import Tensor

_MIN_TEMPERATURE, _MAX_TEMPERATURE = 1e-30, 1e30  # the kernel's, which has only fp32


def sample(
    logits: Tensor,
    uniforms: Tensor,
    temperature: float,
    temperatures: Tensor | None,
    top_k: int,
    top_ks: Tensor | None,
    top_p: float,
    top_ps: Tensor | None,
    min_p: float,
    min_ps: Tensor | None,
    tokens: Tensor,
) -> None:
    options = (temperature, temperatures), (top_k, top_ks), (top_p, top_ps), (min_p, min_ps)
    columns = [[number] * len(logits) if tensor is None else tensor.tolist() for number, tensor in options]
    for row, values in enumerate(zip(uniforms.tolist(), *columns, strict=True)):
        tokens[row] = _draw(logits[row].double(), *values)


def _draw(logits: Tensor, uniform: float, temperature: float, top_k: int, top_p: float, min_p: float) -> int:
    largest = float(logits.max())
    if not math.isfinite(largest) or any(map(math.isnan, (uniform, temperature, top_p, min_p))):
        return -1
    if temperature <= 0:
        return int(logits.argmax())

    masses = ((logits - largest) / min(max(temperature, _MIN_TEMPERATURE), _MAX_TEMPERATURE)).exp()
    if 0 < top_k < len(logits):
        masses[logits < logits.topk(top_k).values[-1]] = 0
    if top_p < 1:
        left = masses > 0
        descending, order = logits[left].sort(descending=True)
        running = masses[left][order].cumsum(0)
        masses[logits < descending[torch.searchsorted(running, top_p * running[-1])]] = 0
    masses[masses < min(min_p, 1)] = 0

    running = masses.cumsum(0)
    total = float(running[-1])
    return int(torch.searchsorted(running, min(max(uniform, 0) * total, math.nextafter(total, 0)), right=True))
