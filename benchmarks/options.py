"""What `paged_sink_attention`'s options cost or save. `pyops` has the option, and its peers are pyops without it."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from benchmarks.attention import WINDOW, Attention, Inputs, paged
from benchmarks.cases import Contenders


class WideTable(Attention):
    """A page table as wide as the whole context, as engines have, beside one no wider than the batch needs."""

    def contenders(self, inputs: Inputs) -> Contenders:
        return {"narrow table": partial(paged, inputs, page_table=inputs.page_table), "pyops": partial(paged, inputs)}


class Fp8(Attention):
    """Both caches hold the same values, so one formula checks both."""

    cache_dtype = torch.float8_e4m3fn

    def contenders(self, inputs: Inputs) -> Contenders:
        scale = 0.25  # A power of two rounds nothing.
        caches = [[(cache / scale).to(self.cache_dtype) for cache in sets] for sets in (inputs.k, inputs.v)]
        scales = dict.fromkeys(("k_scale", "v_scale"), torch.tensor([scale], device=inputs.device))
        return {"bf16": partial(paged, inputs), "pyops": partial(paged, inputs, caches, **scales)}


class BatchInvariant(Attention):
    def contenders(self, inputs: Inputs) -> Contenders:
        return {"default": partial(paged, inputs), "pyops": partial(paged, inputs, batch_invariant=True)}


def chains(q_lens: Sequence[int], device: torch.device) -> Tensor:
    """The mask of trees without branches, which is causal."""
    depths = torch.cat([torch.arange(q_len) for q_len in q_lens])
    return (torch.arange(max(q_lens)) <= depths[:, None]).to(device)


class Tree(Attention):
    def contenders(self, inputs: Inputs) -> Contenders:
        tree_mask = chains(self.q_lens, inputs.device)
        return {"causal": partial(paged, inputs), "pyops": partial(paged, inputs, tree_mask=tree_mask)}


def _decodes(option: type[Attention], prefix: str, *sizes: tuple[int, int]) -> list[Attention]:
    return [option(f"{prefix} full decode {batch}x{n}", [1] * batch, [n] * batch) for batch, n in sizes]


OPTIONS = [
    *_decodes(WideTable, "wide table", (64, 400)),
    *_decodes(Fp8, "fp8", (1, 131072), (16, 4096), (64, 4096)),
    Fp8("fp8 full prefill 1x8192", [8192], [8192]),
    BatchInvariant("invariant window decode 64", [1] * 64, [1000] * 64, WINDOW),
    *_decodes(BatchInvariant, "invariant", (1, 32768), (64, 4096)),
    BatchInvariant("invariant window prefill 1x8192", [8192], [8192], WINDOW),
    BatchInvariant("invariant full prefill 1x8192", [8192], [8192]),
    *(Tree(f"tree full 16x4096 q{q_len}", [q_len] * 16, [4096] * 16) for q_len in (8, 64)),
    Tree("tree window 16 q16", [16] * 16, [1000] * 16, WINDOW),
]
