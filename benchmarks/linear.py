"""Cases of the dense projections of a decode step."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from benchmarks.cases import DTYPE, Contenders, Workload, count_sets, error_from, random_sets
from pyops import ops


@dataclass(frozen=True)
class Linear:
    """With FP8 weights, torch multiplies by the same values in bf16."""

    label: str
    num_rows: int
    num_columns: int
    num_tokens: int
    is_fp8: bool = False

    @property
    def name(self) -> str:
        return f"linear {self.label}{' fp8' * self.is_fp8} {self.num_tokens}"

    @property
    def nbytes(self) -> int:
        return self.num_rows * self.num_columns * (1 if self.is_fp8 else DTYPE.itemsize)

    @property
    def flops(self) -> int:
        return 2 * self.num_rows * self.num_columns * self.num_tokens

    def workload(self, device: torch.device) -> Workload:
        [x] = random_sets(1, self.num_tokens, self.num_columns, device=device)
        weights = stored = random_sets(count_sets(self.nbytes), self.num_rows, self.num_columns, device=device)
        scales = torch.ones(self.num_rows, device=device) if self.is_fp8 else None
        if self.is_fp8:
            stored = [weight.to(torch.float8_e4m3fn) for weight in weights]
            weights = [weight.to(DTYPE) for weight in stored]
        want = F.linear(x.float(), weights[0].float())

        contenders: Contenders = {
            "torch": lambda: lambda i: F.linear(x, weights[i]),
            "pyops": lambda: lambda i: ops.linear(x, stored[i], weight_scale=scales),
        }
        return Workload(len(weights), contenders, error_from(want))


LINEAR = [
    Linear(*projection, num_tokens, is_fp8)
    for projection in (("qkv", 5120, 2880), ("out", 2880, 4096), ("vocabulary", 201_088, 2880))
    for is_fp8 in (False, True)
    for num_tokens in (1, 16)
]
