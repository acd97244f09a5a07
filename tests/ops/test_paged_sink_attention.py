"""paged_sink_attention against the float64 formula, with NaN in unseen slots and junk in unseen table entries."""

import pytest
import torch
from hypothesis import strategies as st

import pyops

from .attention_cases import GROUPS, PAGE_SIZES, SINKS, VARIANTS, WINDOWS, Paged
from .caches import CACHE_LAYOUTS, SCALES
from .support import assert_within, for_examples, grid, int32

# Decode, a prompt, a padding sequence, speculative decode, a chunk of a prompt, a query with no keys, q_len > kv_len.
MIXED = [1, 70, 0, 3, 33, 1, 20, 1], [300, 70, 0, 131, 417, 0, 6, 1]


@grid("dtype, dim", VARIANTS)
@grid("page_size", PAGE_SIZES)
def test_page_sizes(device, page_size, dtype, dim):
    options = {"page_size": page_size, "dtype": dtype, "dim": dim}
    for window in None, 100:
        Paged(None, [1, 15, 16, 17, 63, 64, 65, 255, 256, 257, 1500], window=window, **options).check(device)
        Paged(*MIXED, window=window, **options).check(device)


@grid("dtype, dim", VARIANTS)
def test_row_counts_around_kernel_boundaries(device, dtype, dim):
    counts = [1, 8, 9, 16, 17, 31, 32, 33, 63, 64, 65, 128, 129]
    for n in range(1, len(counts) + 1):  # the longest sequence chooses the kernels that serve the others
        Paged(counts[:n], [140 + 7 * i for i in range(n)], kv_heads=1, group=1, dtype=dtype, dim=dim).check(device)


@grid("dim", [64, 128])
@grid("group", GROUPS)
def test_group_sizes(device, group, dim):
    Paged(None, [1, 130, 1200], group=group, dim=dim).check(device)
    q_lens = [1, 2, 32 // group, 32 // group + 1, 64 // group, 64 // group + 1, 1 + 200 // group]
    for window in None, 33:
        Paged(q_lens, [n + 90 for n in q_lens], group=group, dim=dim, window=window).check(device)


@grid("dtype, dim, page_size", [(torch.bfloat16, 64, 16), (torch.float16, 128, 3)])
@grid("window", WINDOWS)
def test_windows(device, window, dtype, dim, page_size):
    n = min(window, 4096)
    options = {"window": window, "dtype": dtype, "dim": dim, "page_size": page_size, "kv_heads": 1, "group": 8}
    Paged(None, [n - 1, n, n + 1, n + 15, 2 * n + 5], **options).check(device)
    Paged([1, 4, 21, 150], [n + 30, n + 2, n + 99, 150], **options).check(device)


@grid("window", [None, 128])
@grid(
    "engine, layout, page_size",
    [
        ("LightLLM", "lightllm", 1),
        ("vLLM", "vllm", 16),
        ("vLLM", "vllm", 64),
        ("SGLang", "separate", 1),
        ("other", "unlike", 16),
    ],
)
def test_engine_cache_layouts(device, engine, layout, page_size, window):
    options = {"layout": layout, "page_size": page_size, "window": window, "min_table_width": 8192 // page_size}
    Paged(None, [300, 1, 0, 1029], group=8, **options).check(device)
    Paged(*MIXED, group=8, spare_rows=3, out_layout="padded", **options).check(device)


@grid("sinks", SINKS)
def test_sinks(device, sinks):
    Paged(None, [0, 1, 5000], sinks=sinks).check(device)
    Paged(*MIXED, sinks=sinks, spare_rows=2).check(device)


@grid("scale", [0.0, -0.125, 2.0])
def test_scales(device, scale):
    Paged(*MIXED, scale=scale).check(device)


@grid("window", [None, 128, 1000])
@grid("max_kv_len", [1, 100, 5000, 131072, 2**31 - 1])
def test_max_kv_len_is_only_a_hint(device, max_kv_len, window):
    for q_lens in None, [1, 2, 20]:
        Paged(q_lens, [5000, 17, 700], max_kv_len=max_kv_len, window=window, min_table_width=512).check(device)


@grid("max_q_len", [None, 71, 129, 4096, 2**31 - 1])
def test_max_q_len_may_be_loose(device, max_q_len):
    Paged(*MIXED, max_q_len=max_q_len).check(device)
    Paged([1, 1, 2], [40, 900, 2], max_q_len=max_q_len).check(device)
    Paged(None, [40, 900, 2], max_q_len=max_q_len).check(device)


@pytest.mark.cuda
@grid("options", [{}, {"window": 128}, {"fp8": "float", "dim": 128}, {"batch_invariant": True}])
@grid("context", [100, 3000])
@grid("max_q_len", [0, 1, 4, 9, 50])
def test_sequence_longer_than_max_q_len_is_right_or_nan(max_q_len, context, options):
    """A GPU cannot refuse it without a wait. It must not leave what the output held, or harm other sequences."""
    q_lens = [1, max_q_len + 1, max_q_len, 90]
    case = Paged(q_lens, [context + n for n in q_lens], kv_heads=3, group=8, max_q_len=max_q_len, **options)
    arguments = case.build("cuda")
    got = case.op(**arguments, out=torch.full_like(arguments["q"], 777), return_lse=True)
    too_long = torch.tensor([n > max_q_len for n in q_lens for _ in range(n)], device="cuda")
    poisoned = too_long[:, None] & got[0].isnan().all(-1)
    assert torch.equal(got[1].isnan(), poisoned)
    for part, want in zip(got, case.formula(**arguments), strict=True):
        assert_within(part[~poisoned], [bound[~poisoned] for bound in want], str(case))


@grid("spare_rows", [1, 300])
@grid(
    "q_lens, kv_lens",
    [([1, 1], [5, 2000]), ([70], [70]), ([0, 0, 1, 0, 40, 0], [0, 9, 9, 0, 50, 0]), ([0, 0], [0, 7])],
)
def test_padding_sequences_and_rows(device, q_lens, kv_lens, spare_rows):
    for max_q_len in "tight", None:
        Paged(q_lens, kv_lens, spare_rows=spare_rows, max_q_len=max_q_len, out_layout="ragged").check(device)


@grid("dim", [64, 128])
@grid("window", [1, 64, 128, 1000])
@grid("group", [1, 2, 3, 4])
def test_sequences_without_queries_beside_windowed_prefills(device, group, window, dim):
    """Such a sequence has no last row. Dividing row -1 by a group of 2 as unsigned gives a position of 2**31 - 1."""
    q_lens, kv_lens = [0, 100, 0, 70, 0], [0, 100, window - 1, 90, 0]
    Paged(q_lens, kv_lens, group=group, window=window, dim=dim).check(device)
    Paged(None, [1700, 3], dim=dim).check(device)  # needs the counters that the prefill must have left at zero


@grid("q_lens", [[3, 1, 2], [50, 1, 40]])
def test_rows_before_the_first_sequence_give_zeros(device, q_lens):
    case = Paged(q_lens, [60, 70, 80])
    arguments = case.build(device)
    arguments["q_offsets"][0] = 2
    case.check(device, arguments)


@grid("batch", [32, 33, 129, 1025])
@grid("mixed", [False, True])
def test_large_batches(device, batch, mixed):
    q_lens = [(1, 0, 2, 1, 19, 1, 1)[b % 7] for b in range(batch)] if mixed else None
    kv_lens = [b * 37 % 101 for b in range(batch - 1)] + [3000]
    Paged(q_lens, kv_lens, kv_heads=1).check(device)


@grid("window", [None, 128])
def test_one_long_sequence_among_short_ones(device, window):
    Paged(None, [3, 131072, 0, 700], kv_heads=1, window=window).check(device)


@pytest.mark.cuda
@grid("dtype, dim, page_size", [(torch.bfloat16, 64, 16), (torch.float16, 128, 1)])
@grid("window", [None, 128, 4096])
@grid(
    "q_lens, kv_lens",
    [
        (None, [131072]),
        (None, [32768, 5, 1000, 0, 8191]),
        ([2, 1], [20001, 16384]),
        ([4, 3, 1], [20001, 16, 9000]),
        ([1, 1500, 1, 300, 4], [30000, 1500, 77, 9000, 4097]),
    ],
)
def test_model_sized_problems(q_lens, kv_lens, window, dtype, dim, page_size):
    options = {"window": window, "dtype": dtype, "dim": dim, "page_size": page_size}
    Paged(q_lens, kv_lens, kv_heads=512 // dim, group=8, min_table_width=131072 // page_size, **options).check("cuda")


@pytest.mark.cuda
@grid("batch", [16, 64, 200])
def test_model_sized_decode_batches(batch):
    Paged(None, [b * 997 % 4099 for b in range(batch)], kv_heads=8, group=8, layout="vllm").check("cuda")


@grid("window", [None, 20])
@grid("q_lens", [None, [2, 40, 1]])
def test_lengths_are_clamped_to_the_table(device, q_lens, window):
    case = Paged(q_lens, [64, 64, 0], window=window)
    case.check(device, case.build(device) | {"kv_lens": int32([65, 2**31 - 1, -7], device)})


@grid("q_lens", [None, [40, 40]])
@grid("bad_id", [-1, 12, 2**31 - 1, -(2**31)])
def test_bad_page_ids_stay_inside_the_cache(device, bad_id, q_lens):
    """Sequence 0 sees a page that does not exist. Whatever it gets, the NaN around the cache is not in it."""
    case = Paged(q_lens, [80, 80])
    arguments = case.build(device)
    for name in "k_cache", "v_cache":
        assert len(arguments[name]) == 12
        arguments[name] = torch.nn.functional.pad(arguments[name].nan_to_num(), [0] * 6 + [2, 2], value=torch.nan)[2:-2]
    want, _ = case.formula(**arguments)
    arguments["page_table"][0, 1] = bad_id
    out = pyops.paged_sink_attention(**arguments)
    half = len(out) // 2
    assert out.isfinite().all()
    assert_within(out[half:], [part[half:] for part in want])


def test_sequences_share_pages(device):
    case = Paged([1, 40, 2], [200, 200, 200])
    arguments = case.build(device)
    arguments["page_table"][1:, :8] = arguments["page_table"][0, :8]
    case.check(device, arguments)


def test_table_is_a_slice_of_a_wider_one(device):
    case = Paged(*MIXED, min_table_width=41)
    arguments = case.build(device)
    case.check(device, arguments | {"page_table": arguments["page_table"][:, :27]})


def test_float32_on_the_cpu():
    Paged(*MIXED, dtype=torch.float32, window=100).check("cpu")


@grid("batch, tokens", [(0, 0), (2, 0), (0, 3), (2, 2)])
@grid("pages, width", [(0, 0), (0, 2), (3, 0), (3, 2)])
def test_empty_inputs(device, batch, tokens, pages, width):
    q = torch.ones(tokens, 4, 64, dtype=torch.bfloat16, device=device)
    cache = q.new_ones(pages, 16, 2, 64)
    table, kv_lens = (q.new_zeros(shape, dtype=torch.int32) for shape in [(batch, width), (batch,)])
    q_offsets = None if batch == tokens else int32([0] * (batch + 1), device)
    out, lse = pyops.paged_sink_attention(
        q, cache, cache, table, kv_lens, q_offsets=q_offsets, out=q.clone(), return_lse=True
    )
    assert (out.shape, lse.shape) == (q.shape, q.shape[:-1])
    assert_within(out, (0, 0))
    assert_within(lse, (-torch.inf, 0))


@st.composite
def paged_cases(draw):
    batch, group = draw(st.integers(1, 6)), draw(st.sampled_from(GROUPS))

    def per_sequence(values):
        return st.lists(values, min_size=batch, max_size=batch)

    q_lens = draw(st.none() | per_sequence(st.integers(0, 4)) | per_sequence(st.integers(0, 2 + 200 // group)))
    dtype, dim = draw(st.sampled_from(VARIANTS))
    return Paged(
        q_lens=q_lens,
        kv_lens=draw(per_sequence(st.integers(0, 150) | st.integers(0, 2500))),
        page_size=draw(st.sampled_from(PAGE_SIZES) | st.integers(1, 100)),
        layout=draw(st.sampled_from(CACHE_LAYOUTS)),
        out_layout=draw(st.sampled_from(["contiguous", "padded", "ragged"])),
        spare_rows=0 if q_lens is None else draw(st.integers(0, 5)),
        max_q_len=draw(st.sampled_from(["tight", None, 1000])),
        max_kv_len=draw(st.none() | st.integers(1, 200_000)),
        min_table_width=draw(st.integers(1, 600)),
        dtype=dtype,
        dim=dim,
        kv_heads=draw(st.integers(1, 3)),
        group=group,
        window=draw(st.none() | st.sampled_from(WINDOWS) | st.integers(1, 300)),
        sinks=draw(st.sampled_from(SINKS)),
        fp8=draw(st.sampled_from([None] * 16 + SCALES)),
        batch_invariant=draw(st.sampled_from([False] * 5 + [True])),
        seed=draw(st.integers(0, 999)),
    )


def test_random_problems(device):
    for_examples(paged_cases(), lambda case: case.check(device), device, 120)
