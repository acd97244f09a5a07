"""What a section hands to the runner, and the helpers that sections build it with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

DTYPE = torch.bfloat16

# A contender, ready to run on the input set with the given index.
Call = Callable[[int], Any]
Contenders = dict[str, Callable[[], Call]]


@dataclass
class Workload:
    """A case's inputs on a device, with everyone who can compute it.

    Attributes:
        num_sets: How many sets of inputs the calls rotate through.
        contenders: For each name, a function that prepares its call, or raises `Unavailable`.
        error: Runs a call on set 0 and gives its result's distance from the formula's.
    """

    num_sets: int
    contenders: Contenders
    error: Callable[[Call], float]


class Case(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def nbytes(self) -> int:
        """The least memory traffic that computes it."""

    @property
    def flops(self) -> int:
        """The least tensor-core arithmetic that computes it."""

    def workload(self, device: torch.device) -> Workload: ...


def count_sets(nbytes: int) -> int:
    """Enough input sets to pass 300 MB, several times an L2 cache, between two uses of one; at most 48."""
    return min(max(300_000_000 // nbytes + 1, 2), 48)


def random_sets(num_sets: int, *shape: int, device: torch.device) -> list[Tensor]:
    return [torch.randn(shape, dtype=DTYPE, device=device) for _ in range(num_sets)]


def row_error(got: Tensor, want: Tensor) -> float:
    """The largest relative distance of any last-dimension row; infinite if one is not finite."""
    if got.shape != want.shape:
        raise ValueError(f"expected a result of shape {tuple(want.shape)}, got {tuple(got.shape)}")
    distances = (got.float() - want.float()).norm(dim=-1) / want.float().norm(dim=-1)
    return float(distances.nan_to_num(torch.inf, torch.inf).max())


def error_from(want: Tensor) -> Callable[[Call], float]:
    """A `Workload`'s `error`, for calls that return one new tensor."""

    def error(call: Call) -> float:
        out = call(0)
        distance = row_error(out, want)
        out.fill_(torch.nan)  # The allocator will hand this memory to the next contender.
        return distance

    return error


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile`, specialised afresh for one case's shapes."""
    torch.compiler.reset()
    # Starting a pool of compile workers takes longer than these small kernels do, and it loads the host meanwhile.
    return torch.compile(function, fullgraph=True, dynamic=False, options={"compile_threads": 1})
