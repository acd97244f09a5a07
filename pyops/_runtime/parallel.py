"""How a model is divided among the ranks of a process group, and how their results are combined."""

from typing import TypeAlias

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from pyops._runtime.config import ModelConfig

Group: TypeAlias = "dist.ProcessGroup | None"


class ParallelState:
    """What one rank holds. Sizes need not divide evenly."""

    def __init__(self, config: ModelConfig, group: Group) -> None:
        if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise TypeError(f"group must be a torch.distributed group that this process is in, or None, got {group!r}")
        rank, num_ranks = (0, 1) if group is None else (group.rank(), group.size())
        for name in "num_attention_heads", "num_local_experts", "vocab_size":
            if num_ranks > getattr(config, name):
                raise ValueError(f"group has {num_ranks} ranks, more than the model's {name}, {getattr(config, name)}")
        self.group, self.rank, self.num_ranks = group, rank, num_ranks
        self.q_heads, self.kv_heads = _heads(config, num_ranks, rank)
        self.experts = part_of(config.num_local_experts, num_ranks, rank)
        self.vocabulary = part_of(config.vocab_size, num_ranks, rank)

    def sum(self, partial: Tensor, batch_invariant: bool = False) -> Tensor:
        """Adds up the ranks' tensors in place.

        An all-reduce's order depends on the message's size and a value's place in it. The invariant sum is in the
        order of the ranks.
        """
        if self.num_ranks == 1:
            return partial
        if batch_invariant:
            first, *others = self._gather(partial)
            return partial.copy_(sum(others, first.float()))
        dist.all_reduce(partial, group=self.group)
        return partial

    def join(self, columns: Tensor, total: int) -> Tensor:
        """Puts the ranks' columns side by side, `total` in all."""
        if self.num_ranks == 1:
            return columns
        widths = [len(part_of(total, self.num_ranks, rank)) for rank in range(self.num_ranks)]
        gathered = self._gather(F.pad(columns, (0, max(widths) - columns.shape[1])))
        return torch.cat([part[:, :width] for part, width in zip(gathered, widths, strict=True)], dim=1)

    def least(self, value: int, device: torch.device) -> int:
        """The smallest of the ranks' values, so that all decide alike."""
        if self.num_ranks == 1:
            return value
        tensor = torch.tensor(value, device=device)
        dist.all_reduce(tensor, dist.ReduceOp.MIN, group=self.group)
        return int(tensor)

    def _gather(self, own: Tensor) -> list[Tensor]:
        gathered = [torch.empty_like(own) for _ in range(self.num_ranks)]
        dist.all_gather(gathered, own, group=self.group)
        return gathered


def part_of(size: int, num_parts: int, index: int) -> range:
    return range(size * index // num_parts, size * (index + 1) // num_parts)


def _heads(config: ModelConfig, num_ranks: int, rank: int) -> tuple[range, range]:
    """A rank takes whole KV heads with all their queries. With more ranks than that, several divide one's queries."""
    num_kv_heads = config.num_key_value_heads
    per_kv_head = config.num_attention_heads // num_kv_heads
    if num_ranks <= num_kv_heads:
        kv_heads = part_of(num_kv_heads, num_ranks, rank)
        return range(kv_heads.start * per_kv_head, kv_heads.stop * per_kv_head), kv_heads
    head = next(head for head in range(num_kv_heads) if rank in part_of(num_ranks, num_kv_heads, head))
    holders = part_of(num_ranks, num_kv_heads, head)
    queries = part_of(per_kv_head, len(holders), rank - holders.start)
    return range(head * per_kv_head + queries.start, head * per_kv_head + queries.stop), range(head, head + 1)
