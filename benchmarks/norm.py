"""Cases of `rms_norm` and `add_rms_norm`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import pyops
from benchmarks.cases import DTYPE, Call, Workload, compiled, count_sets, error_from, random_sets, row_error
from benchmarks.peers import flashinfer

EPS = 1e-5  # flashinfer_norm.cu has the same.


def formula(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS) * weight


@dataclass(frozen=True)
class RmsNorm:
    """Every contender allocates its output."""

    num_tokens: int
    width: int = 2880
    flops = 0

    @property
    def name(self) -> str:
        return f"rms_norm {self.num_tokens}"

    @property
    def nbytes(self) -> int:
        return (2 * self.num_tokens + 1) * self.width * DTYPE.itemsize

    def workload(self, device: torch.device) -> Workload:
        x = random_sets(count_sets(self.nbytes), self.num_tokens, self.width, device=device)
        weight = torch.randn(self.width, dtype=DTYPE, device=device)
        want = formula(x[0], weight)

        def with_compile() -> Call:
            norm = compiled(lambda x, weight: formula(x, weight).to(DTYPE))
            return lambda i: norm(x[i], weight)

        def with_flashinfer() -> Call:
            norm = flashinfer.norm("rms_norm")

            def call(i: int) -> Tensor:
                out = torch.empty_like(x[i])
                norm(x[i], weight, out, self.num_tokens, self.width)
                return out

            return call

        contenders: dict[str, Callable[[], Call]] = {
            "torch": lambda: lambda i: torch.rms_norm(x[i], (self.width,), weight, EPS),
            "compile": with_compile,
            "flashinfer": with_flashinfer,
            "pyops": lambda: lambda i: pyops.rms_norm(x[i], weight, EPS),
        }
        return Workload(len(x), contenders, error_from(want))


@dataclass(frozen=True)
class AddRmsNorm:
    """Every contender updates `residual` in place. Those that can also write their output over `x`."""

    num_tokens: int
    width: int = 2880
    flops = 0

    @property
    def name(self) -> str:
        return f"add_rms_norm {self.num_tokens}"

    @property
    def nbytes(self) -> int:
        return (4 * self.num_tokens + 1) * self.width * DTYPE.itemsize

    def workload(self, device: torch.device) -> Workload:
        num_sets = count_sets(self.nbytes // 2)  # Reads and writes share their memory.
        x, residual = (random_sets(num_sets, self.num_tokens, self.width, device=device) for _ in range(2))
        weight = torch.randn(self.width, dtype=DTYPE, device=device)
        first_x, first_residual = x[0].clone(), residual[0].clone()
        want_residual = first_x + first_residual
        want = formula(want_residual, weight)

        def with_compile() -> Call:
            norm = compiled(lambda x, residual, weight: x.copy_(formula(residual.add_(x), weight)))
            return lambda i: norm(x[i], residual[i], weight)

        def with_flashinfer() -> Call:
            norm = flashinfer.norm("add_rms_norm")

            def call(i: int) -> Tensor:
                norm(x[i], residual[i], weight, self.num_tokens, self.width)
                return x[i]

            return call

        def error(call: Call) -> float:
            x[0].copy_(first_x)
            residual[0].copy_(first_residual)
            return max(row_error(call(0), want), row_error(residual[0], want_residual))

        contenders: dict[str, Callable[[], Call]] = {
            "torch": lambda: lambda i: torch.rms_norm(residual[i].add_(x[i]), (self.width,), weight, EPS),
            "compile": with_compile,
            "flashinfer": with_flashinfer,
            "pyops": lambda: lambda i: pyops.add_rms_norm(x[i], residual[i], weight, EPS, out=x[i]),
        }
        return Workload(num_sets, contenders, error)


NORM = [op(num_tokens) for op in (RmsNorm, AddRmsNorm) for num_tokens in (1, 64, 1024, 8192)]
