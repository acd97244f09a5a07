"""Cases of `merge_attention`."""

from dataclasses import dataclass

import torch
from torch import Tensor

import pyops
from benchmarks.cases import DTYPE, Call, Contenders, Workload, compiled, count_sets, error_from, random_sets

_HEADS, _HEAD_DIM = 64, 64


def _formula(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    share_of_b = torch.sigmoid(lse_b - lse_a)[..., None]
    return out_a.float().lerp(out_b.float(), share_of_b).to(DTYPE), torch.logaddexp(lse_a, lse_b)


@dataclass(frozen=True)
class MergeAttention:
    """Every contender allocates its results."""

    num_tokens: int
    flops = 0

    @property
    def name(self) -> str:
        return f"merge_attention {self.num_tokens}"

    @property
    def nbytes(self) -> int:
        return 3 * self.num_tokens * _HEADS * (_HEAD_DIM * DTYPE.itemsize + 4)

    def workload(self, device: torch.device) -> Workload:
        num_sets, rows = count_sets(self.nbytes), (self.num_tokens, _HEADS)
        outs = [random_sets(num_sets, *rows, _HEAD_DIM, device=device) for _ in range(2)]
        lses = torch.randn(2, num_sets, *rows, device=device)
        sets = list(zip(outs[0], lses[0], outs[1], lses[1], strict=True))

        def with_compile() -> Call:
            merge = compiled(_formula)
            return lambda i: merge(*sets[i])[0]

        contenders: Contenders = {
            "compile": with_compile,
            "pyops": lambda: lambda i: pyops.merge_attention(*sets[i])[0],
        }
        return Workload(num_sets, contenders, error_from(_formula(*sets[0])[0]))


MERGE = [MergeAttention(num_tokens) for num_tokens in (64, 8192)]
