"""Attention problems described by a few numbers, built with NaN or junk wherever a kernel must not look."""

import itertools
import math
from dataclasses import dataclass

import torch

import pyops

from . import formulas
from .caches import cache_scales, empty_caches
from .support import (
    FP8,
    Random,
    assert_gaps_untouched,
    assert_within,
    int32,
    laid_out,
    moved,
    nans,
    poisoned_allocations,
)

# Powers of two, odd sizes that straddle tiles, and groups larger than a decode tile and than either prefill tile.
GROUPS = [1, 2, 3, 5, 7, 8, 16, 24, 40, 71, 130]
# Around a decode step of 16 keys, a prefill tile of 64, the single-pass limit, and 32-bit overflow.
WINDOWS = [1, 2, 15, 16, 17, 64, 127, 128, 129, 200, 256, 257, 1000, 4096, 2**31 - 1, 2**40]
PAGE_SIZES = [1, 3, 16, 17, 64, 256]
VARIANTS = [(torch.bfloat16, 64), (torch.float16, 64), (torch.bfloat16, 128), (torch.float16, 128)]
SINKS = ["none", "bfloat16", "float16", "float32", "extreme"]
TREES = ["chain", "bushy", "deep", "shuffled"]
DENSE_LAYOUTS = ["contiguous", "transformers", "padded", "ragged"]


@dataclass(frozen=True, kw_only=True)
class _Case:
    dtype: torch.dtype = torch.bfloat16
    dim: int = 64
    kv_heads: int = 2
    group: int = 4
    window: int | None = None
    scale: float | None = None
    sinks: str = "float32"
    causal: bool = True
    batch_invariant: bool = False
    q_std: float = 1.5
    seed: int = 0

    def _queries(self, random, *lead):
        return random.normal((*lead, self.kv_heads * self.group, self.dim), self.dtype, self.q_std)

    def _keys(self, random, *lead):
        return random.normal((*lead, self.kv_heads, self.dim), self.dtype)

    def _softmax_arguments(self, random):
        heads = self.kv_heads * self.group
        if self.sinks == "none":
            sinks = None
        elif self.sinks == "extreme":
            values = itertools.cycle([-math.inf, 100.0, 0.0, -1e30, 1e30, 12.0, -100.0])
            sinks = torch.tensor(list(itertools.islice(values, heads)), device=random.device)
        else:
            sinks = random.normal((heads,), getattr(torch, self.sinks), 3.0)
        options = {"window": self.window, "scale": self.scale, "causal": self.causal}
        return {"sinks": sinks, **options, "batch_invariant": self.batch_invariant}

    def verify(self, arguments, out, lse):
        """Compares results with the formula, computed wherever `arguments` are."""
        assert (out.dtype, lse.dtype) == (self.dtype, torch.float32)
        want_out, want_lse = self.formula(**arguments)
        # The lse goes first: if it is right and the output is not, the fault is in the value product.
        assert_within(lse, want_lse, f"lse of {self}")
        assert_within(out, want_out, f"out of {self}")

    def check(self, device, arguments=None):
        """Runs the op on `device` into poisoned outputs, and verifies them."""
        arguments = arguments or self.build(device)
        out = moved(laid_out(torch.full_like(arguments["q"], math.nan), self.out_layout), device)
        on_device = {name: moved(value, device) for name, value in arguments.items()}
        with poisoned_allocations():
            returned, lse = self.op(**on_device, out=out, return_lse=True)
        assert returned is out
        self.verify(arguments, out, lse)
        assert_gaps_untouched(moved(out, arguments["q"].device.type), f"out of {self}")


@dataclass(frozen=True)
class Dense(_Case):
    q_len: int
    kv_len: int
    batch: int = 2
    starts: list[int] | None = None
    ends: list[int] | None = None
    layout: str = "contiguous"
    out_layout: str = "contiguous"

    op = staticmethod(pyops.sink_attention)
    formula = staticmethod(formulas.sink_attention)

    def check(self, device, arguments=None):
        """On few keys a GPU gives a small batch to the decode kernel. Batch invariance gives it to prefill."""
        arguments = arguments or self.build(device)
        super().check(device, arguments)
        if device == "cuda" and self.q_len * self.group > 32 and not self.batch_invariant:
            super().check(device, arguments | {"batch_invariant": True})

    def _arrange(self, tensor):
        if self.layout == "transformers":
            return tensor.transpose(1, 2).contiguous().transpose(1, 2)
        return laid_out(tensor, self.layout)

    def build(self, device):
        random = Random(device, self.seed)
        q = self._queries(random, self.batch, self.q_len)
        k, v = (self._keys(random, self.batch, self.kv_len) for _ in "kv")
        starts = torch.tensor(self.starts or [0] * self.batch).clamp(0, self.kv_len)
        ends = torch.tensor(self.ends or [self.kv_len] * self.batch).clamp(0, self.kv_len)
        firsts = torch.tensor([formulas.first_key_seen(self.q_len, end, self.window) for end in ends.tolist()])
        positions = torch.arange(self.kv_len)
        unseen = (positions < firsts.maximum(starts)[:, None]) | (positions >= ends[:, None])
        unseen = unseen[..., None, None].to(device)
        return {
            "q": self._arrange(q),
            "k": self._arrange(k.masked_fill(unseen, math.nan)),
            "v": self._arrange(v.masked_fill(unseen, math.nan)),
            "kv_starts": None if self.starts is None else int32(self.starts, device),
            "kv_ends": None if self.ends is None else int32(self.ends, device),
            **self._softmax_arguments(random),
        }


@dataclass(frozen=True, repr=False)
class Paged(_Case):
    q_lens: list[int] | None  # None: one query per sequence, and no q_offsets
    kv_lens: list[int]
    page_size: int = 16
    layout: str = "separate"
    out_layout: str = "contiguous"
    spare_rows: int = 0  # of q, past q_offsets[-1]
    max_q_len: int | str | None = "tight"
    max_kv_len: int | None = None
    min_pages: int = 0
    min_table_width: int = 1
    fp8: str | None = None  # the form of the scales
    tree: str | None = None  # one of TREES

    op = staticmethod(pyops.paged_sink_attention)
    formula = staticmethod(formulas.paged_sink_attention)

    def __repr__(self):
        fields = (f"{name}={value!r:.240}" for name, value in vars(self).items())
        return f"Paged({', '.join(fields)})"

    def check(self, device, arguments=None):
        """On few keys a GPU gives a small batch to the decode kernel, so this also adds 300 idle sequences."""
        arguments = arguments or self.build(device)
        super().check(device, arguments)
        if device == "cuda" and self.q_lens and max(self.q_lens) * self.group > 32:
            names = "page_table", "kv_lens", "q_offsets"
            idle = {name: torch.cat([arguments[name], *[arguments[name][-1:]] * 300]) for name in names}
            super().check(device, arguments | idle)

    def _allocate(self, q_lens):
        """Gives shuffled pages to the keys that some query sees. Returns (pages, page table, those keys' slots)."""
        size = self.page_size
        firsts = [formulas.first_key_seen(*lens, self.window) for lens in zip(q_lens, self.kv_lens, strict=True)]
        width = max(self.min_table_width, math.ceil(max(self.kv_lens) / size))
        positions = torch.arange(width * size)
        seen = (positions >= torch.tensor(firsts)[:, None]) & (positions < torch.tensor(self.kv_lens)[:, None])
        used = seen.view(-1, width, size).any(-1)
        count = int(used.sum())
        pages = max(self.min_pages, count + 2)  # the first and the last stay NaN: clamped ids land there

        generator = torch.Generator().manual_seed(self.seed)
        junk = torch.tensor([-1, 0, pages - 1, pages, 2**31 - 1, -(2**31)])
        table = junk[torch.randint(len(junk), used.shape, generator=generator)]
        table[used] = 1 + torch.randperm(pages - 2, generator=generator)[:count]
        rows, positions = seen.nonzero(as_tuple=True)
        return pages, table.int(), (table[rows, positions // size], positions % size)

    def _tree_mask(self, q_lens):
        """True wherever it has no meaning. In a shuffled tree a parent may come after its child."""
        generator = torch.Generator().manual_seed(self.seed)
        mask = torch.ones(sum(q_lens) + self.spare_rows, max(1, *q_lens), dtype=torch.bool)
        for rows, count in zip(mask[: sum(q_lens)].split(q_lens), q_lens, strict=True):
            tree = torch.eye(count, dtype=torch.bool)
            for node in range(1, count):
                reach = {"chain": 1, "bushy": node}.get(self.tree, min(node, 3))
                tree[node] |= tree[node - 1 - int(torch.randint(reach, (), generator=generator))]
            order = torch.randperm(count, generator=generator) if self.tree == "shuffled" else slice(None)
            rows[:, :count] = tree[order][:, order]
        return mask

    def build(self, device):
        random = Random(device, self.seed)
        q_lens = self.q_lens or [1] * len(self.kv_lens)
        pages, table, slots = self._allocate(q_lens)
        slots = tuple(index.to(device) for index in slots)
        shape = pages, self.page_size, self.kv_heads, self.dim
        k_cache, v_cache = empty_caches(self.layout, *shape, FP8 if self.fp8 else self.dtype, device)
        scales = cache_scales(self.fp8, self.kv_heads, Random(device, self.seed + 1)) if self.fp8 else {}
        for cache, scale in (k_cache, scales.get("k_scale")), (v_cache, scales.get("v_scale")):
            keys = self._keys(random, len(slots[0]))
            if self.fp8:
                keys = (keys / formulas.head_scale(scale, device)).clamp(-448, 448).float().to(FP8)
            cache[slots] = keys

        tokens, heads = sum(q_lens), self.kv_heads * self.group
        fused_heads = heads + (2 * self.kv_heads if self.layout == "vllm" else 0)
        q = nans((tokens + self.spare_rows, fused_heads, self.dim), self.dtype, device)[:, :heads]
        q[:tokens] = self._queries(random, tokens)
        return {
            "q": q,
            "k_cache": k_cache,
            "v_cache": v_cache,
            "page_table": table.to(device),
            "kv_lens": int32(self.kv_lens, device),
            "q_offsets": None if self.q_lens is None else int32([0, *itertools.accumulate(q_lens)], device),
            "max_q_len": max(1, *q_lens) if self.max_q_len == "tight" else self.max_q_len,
            "max_kv_len": self.max_kv_len,
            **({"tree_mask": self._tree_mask(q_lens).to(device)} if self.tree else {}),
            **scales,
            **self._softmax_arguments(random),
        }


def paged_cases_by_kernel(**options):
    """One case for each way in which a GPU serves a call, given no window."""
    shapes = [
        (None, [1, 17, 0, 255]),  # decode, a block to a sequence
        (None, [1700, 3, 0, 600]),  # decode, with keys split among blocks
        ([4, 7, 1], [300, 7, 90]),  # decode of more than one tile of rows
        ([4, 2, 1], [1300, 7, 90]),  # decode of several queries, with keys split
        ([50, 1, 0, 20], [600, 70, 0, 9]),  # prefill
        ([1, 50, 4, 5], [1500, 200, 700, 3]),  # prefill with splits; in FP8 or without Hopper, after a decode launch
    ]
    return [Paged(q_lens, kv_lens, kv_heads=3, group=8, **options) for q_lens, kv_lens in shapes]
