"""Cases of `paged_sink_attention` and `sink_attention`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any, ClassVar

import torch
from torch import Tensor

import pyops
from benchmarks.cases import DTYPE, Call, Contenders, Workload, count_sets, random_sets, row_error
from benchmarks.peers import flashinfer, vllm

WINDOW = 128
_MAX_CONTEXT = 131072
_MAX_DECODE_Q_LEN = 8


@dataclass(frozen=True)
class Attention:
    """A batch, by default with GPT-OSS's heads. Without a `page_size` it is dense, and its sequences are alike."""

    name: str
    q_lens: Sequence[int]
    kv_lens: Sequence[int]
    window: int | None = None
    page_size: int | None = 16
    num_q_heads: int = 64
    num_kv_heads: int = 8
    head_dim: int = 64
    with_triton: bool = True
    cache_dtype: ClassVar[torch.dtype] = DTYPE

    @property
    def nbytes(self) -> int:
        """Q and O, and K and V of the keys that some query sees."""
        lens = zip(self.q_lens, self.kv_lens, strict=True)
        num_keys = sum(min(kv_len, (self.window or kv_len) + q_len - 1) for q_len, kv_len in lens)
        kv_bytes = num_keys * self.num_kv_heads * self.cache_dtype.itemsize
        q_bytes = sum(self.q_lens) * self.num_q_heads * DTYPE.itemsize
        return 2 * self.head_dim * (kv_bytes + q_bytes)

    @property
    def flops(self) -> int:
        """Two products, over the pairs of a query and a key that it sees."""
        num_pairs = sum(
            min(position + 1, self.window or kv_len)
            for q_len, kv_len in zip(self.q_lens, self.kv_lens, strict=True)
            for position in range(kv_len - q_len, kv_len)
        )
        return 4 * num_pairs * self.num_q_heads * self.head_dim

    def contenders(self, inputs: "Inputs") -> Contenders:
        contenders: Contenders = {"fa3": partial(_fa3, inputs, num_splits=0)}
        if inputs.max_q_len <= _MAX_DECODE_Q_LEN:
            contenders["fa3 unsplit"] = partial(_fa3, inputs, num_splits=1)
            contenders["fa3 32 splits"] = partial(_fa3, inputs, num_splits=32)
            if self.with_triton and self.window and self.page_size == 16:
                contenders["triton"] = partial(_triton, inputs)
        if inputs.max_q_len == 1 and self.page_size == flashinfer.XQA_PAGE_SIZE:
            contenders["xqa"] = partial(_xqa, inputs)
        contenders["pyops"] = partial(paged if self.page_size else _dense, inputs)
        return contenders

    def workload(self, device: torch.device) -> Workload:
        inputs = Inputs(self, device)
        want = _formula(inputs)

        def error(call: Call) -> float:
            inputs.out[0].fill_(torch.nan)
            call(0)
            return row_error(inputs.out[0], want)

        return Workload(len(inputs.q), self.contenders(inputs), error)


class Inputs:
    """Packed queries and paged keys. A dense batch is one page for each sequence, in order."""

    def __init__(self, case: Attention, device: torch.device) -> None:
        self.case, self.device = case, device
        self.batch, self.max_q_len, self.max_kv_len = len(case.q_lens), max(case.q_lens), max(case.kv_lens)
        self.page_size = case.page_size or self.max_kv_len
        self.scale = case.head_dim**-0.5
        self.flash_window = (case.window - 1, 0) if case.window else (-1, -1)

        page_counts = [-(-kv_len // self.page_size) for kv_len in case.kv_lens]
        num_pages = sum(page_counts)
        page_ids = (torch.randperm if case.page_size else torch.arange)(num_pages, dtype=torch.int32)
        self.page_table = torch.nn.utils.rnn.pad_sequence(list(page_ids.split(page_counts)), batch_first=True).to(
            device
        )
        self.kv_lens = torch.tensor(case.kv_lens, dtype=torch.int32, device=device)
        self.q_offsets = torch.tensor([0, *accumulate(case.q_lens)], dtype=torch.int32, device=device)
        # Large enough to take a good share of a window's softmax, so that the check notices them.
        self.sinks = torch.randn(case.num_q_heads, dtype=DTYPE, device=device) + 4

        sets = partial(random_sets, count_sets(case.nbytes), device=device)
        self.q, self.out = (sets(sum(case.q_lens), case.num_q_heads, case.head_dim) for _ in range(2))
        self.k, self.v = (sets(num_pages, self.page_size, case.num_kv_heads, case.head_dim) for _ in range(2))
        if case.cache_dtype != DTYPE:
            for cache in self.k + self.v:
                cache.copy_(cache.to(case.cache_dtype))


def _formula(inputs: Inputs) -> Tensor:
    """The output for set 0, in fp32."""
    case, blocks = inputs.case, []
    for q, kv_len, pages in zip(inputs.q[0].split(list(case.q_lens)), case.kv_lens, inputs.page_table, strict=True):
        window = case.window or kv_len
        start = kv_len - len(q)
        for block in q.split(max(1, 2**27 // (case.num_q_heads * kv_len))):  # 512 MiB of scores at most
            end = start + len(block)
            keys = torch.arange(max(0, start - window + 1), end, device=q.device)
            where = pages[keys // inputs.page_size].long(), keys % inputs.page_size
            k, v = inputs.k[0][where].float(), inputs.v[0][where].float()
            scores = torch.einsum("qhgd,khd->hgqk", block.float().unflatten(1, (case.num_kv_heads, -1)), k)
            age = torch.arange(start, end, device=q.device)[:, None] - keys
            scores = scores.mul_(inputs.scale).masked_fill_((age < 0) | (age >= window), -torch.inf)
            sinks = inputs.sinks.float().view(case.num_kv_heads, -1, 1, 1)
            weights = scores.sub_(scores.logsumexp(-1, keepdim=True).logaddexp(sinks)).exp_()
            blocks.append(torch.einsum("hgqk,khd->qhgd", weights, v).flatten(1, 2))
            start = end
    return torch.cat(blocks)


def paged(inputs: Inputs, caches: Sequence[Sequence[Tensor]] | None = None, **changes: Any) -> Call:
    """The call as an engine makes it, unless `caches` replaces the sets of K and V, or `changes` other arguments."""
    k, v = caches or (inputs.k, inputs.v)
    spare_pages = _MAX_CONTEXT // inputs.page_size - inputs.page_table.shape[1]
    arguments = {
        "page_table": torch.nn.functional.pad(inputs.page_table, (0, spare_pages)),  # Spans the whole context.
        "kv_lens": inputs.kv_lens,
        "sinks": inputs.sinks,
        "q_offsets": inputs.q_offsets,
        "max_q_len": inputs.max_q_len,
        "window": inputs.case.window,
        **changes,
    }
    return lambda i: pyops.paged_sink_attention(inputs.q[i], k[i], v[i], out=inputs.out[i], **arguments)


def _dense(inputs: Inputs) -> Call:
    q, out = ([packed.unflatten(0, (inputs.batch, -1)) for packed in sets] for sets in (inputs.q, inputs.out))
    k, v = inputs.k, inputs.v
    return lambda i: pyops.sink_attention(q[i], k[i], v[i], inputs.sinks, window=inputs.case.window, out=out[i])


def _fa3(inputs: Inputs, num_splits: int) -> Call:
    """With `num_splits=0` it chooses. Its schedule is made ahead and not timed, as an engine makes one a step."""
    get_scheduler_metadata, forward = vllm.flash_attention_3()
    case = inputs.case
    shared = {
        "cu_seqlens_q": inputs.q_offsets,
        "seqused_k": inputs.kv_lens,
        "max_seqlen_q": inputs.max_q_len,
        "max_seqlen_k": inputs.max_kv_len,
        "is_causal": True,
        "window_size_left": inputs.flash_window[0],
        "window_size_right": inputs.flash_window[1],
        "num_splits": num_splits,
        "sm_margin": 0,
    }
    schedule = get_scheduler_metadata(
        batch_size=inputs.batch,
        num_heads=case.num_q_heads,
        num_heads_k=case.num_kv_heads,
        headdim=case.head_dim,
        headdim_v=case.head_dim,
        qkv_dtype=DTYPE,
        page_size=case.page_size,
        max_seqlen_k_new=0,
        has_softcap=False,
        **shared,
    )
    return lambda i: forward(
        q=inputs.q[i],
        k=inputs.k[i],
        v=inputs.v[i],
        out=inputs.out[i],
        page_table=inputs.page_table if case.page_size else None,
        s_aux=inputs.sinks,
        softmax_scale=inputs.scale,
        scheduler_metadata=schedule,
        softcap=0.0,
        is_rotary_interleaved=True,
        cp_world_size=1,
        cp_rank=0,
        **shared,
    )


def _triton(inputs: Inputs) -> Call:
    unified_attention, case = vllm.unified_attention(), inputs.case
    max_split_rows, num_segments = 64, 16
    partial_max = torch.empty(max_split_rows, case.num_q_heads, num_segments, device=inputs.device)
    partial_sum = torch.empty_like(partial_max)
    partial_out = partial_max.new_empty(*partial_max.shape, case.head_dim)
    return lambda i: unified_attention(
        q=inputs.q[i],
        k=inputs.k[i],
        v=inputs.v[i],
        out=inputs.out[i],
        cu_seqlens_q=inputs.q_offsets,
        max_seqlen_q=inputs.max_q_len,
        seqused_k=inputs.kv_lens,
        max_seqlen_k=inputs.max_kv_len,
        softmax_scale=inputs.scale,
        causal=True,
        window_size=inputs.flash_window,
        block_table=inputs.page_table,
        softcap=0,
        q_descale=None,
        k_descale=None,
        v_descale=None,
        seq_threshold_3D=128 // case.num_kv_heads,  # It splits keys until it has 128 blocks without.
        num_par_softmax_segments=num_segments,
        softmax_segm_output=partial_out,
        softmax_segm_max=partial_max,
        softmax_segm_expsum=partial_sum,
        sinks=inputs.sinks,
    )


def _xqa(inputs: Inputs) -> Call:
    case = inputs.case
    decode = flashinfer.xqa_decode(case.head_dim, case.num_q_heads // case.num_kv_heads, case.window is not None)
    shared = inputs.page_table, inputs.kv_lens, inputs.sinks.float()
    semaphores, scratch = (torch.zeros(mib << 20, dtype=torch.uint8, device=inputs.device) for mib in (8, 256))
    num_sms = torch.cuda.get_device_properties(inputs.device).multi_processor_count
    sizes = *inputs.page_table.shape, case.num_kv_heads, case.window or 0, num_sms
    return lambda i: decode(inputs.q[i], inputs.k[i], inputs.v[i], *shared, inputs.out[i], semaphores, scratch, *sizes)


def _prefills(kind: str, window: int | None) -> list[Attention]:
    return [
        Attention(f"{kind} prefill 1x1024", [1024], [1024], window),
        Attention(f"{kind} prefill 1x8192", [8192], [8192], window),
        Attention(f"{kind} prefill 1x8192 page 1", [8192], [8192], window, page_size=1),
        Attention(f"{kind} prefill 16x512", [512] * 16, [512] * 16, window),
        Attention(f"{kind} prefill chunk", [2048], [32768], window),
        Attention(f"{kind} prefill mixed", [2048] + [1] * 63, [4096] * 64, window),
    ]


PREFILL = _prefills("window", WINDOW) + _prefills("full", None)

DECODE = [
    *(Attention(f"window decode {batch}", [1] * batch, [1000] * batch, WINDOW) for batch in (1, 16, 64, 256)),
    Attention("window decode 64 page 1", [1] * 64, [1000] * 64, WINDOW, page_size=1),
    Attention("window decode 32 q4", [4] * 32, [1000] * 32, WINDOW),
    *(
        Attention(f"full decode {batch}x{kv_len}", [1] * batch, [kv_len] * batch)
        for batch, kv_len in [(1, 4096), (1, 32768), (1, 131072), (16, 4096), (64, 4096)]
    ),
    Attention("full decode 64x4096 page 1", [1] * 64, [4096] * 64, page_size=1),
    Attention("full decode 32x4096 q4", [4] * 32, [4096] * 32),
    Attention("full decode skewed", [1] * 64, [65536] + [1024] * 63),
]

_BY_NAME = {case.name: case for case in PREFILL + DECODE}

DENSE = [
    replace(_BY_NAME[name], name=f"dense {name}", page_size=None)
    for name in ("window prefill 1x8192", "full prefill 1x8192", "window decode 16", "full decode 16x4096")
]

# The heads of Llama 3 8B.
HEAD_128 = [
    replace(_BY_NAME[name], name=f"head128 {name}", num_q_heads=32, head_dim=128)
    for name in ("window prefill 1x8192", "full prefill 1x8192", "full decode 1x32768", "full decode 16x4096")
]
