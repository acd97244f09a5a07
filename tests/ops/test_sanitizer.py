"""Small cases that reach every kernel path. Inputs and formulas stay on the CPU, so little else runs on the GPU.

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck python -m pytest -m sanitizer tests/ops
"""

from dataclasses import replace

import pytest
import torch

import pyops

from . import formulas, test_linear, test_merge_attention
from .attention_cases import VARIANTS, Dense, Paged
from .expert_cases import Experts, make_ids
from .linear_cases import projection, qkv_arguments
from .rope_cases import Rope, without_rope
from .support import FLOAT_DTYPES, Random, assert_same_bits, assert_within, grid, int32, laid_out, moved
from .test_norm import Norm
from .test_route import Router
from .test_sample import OPTIONS, check_sample
from .test_scored_routing import Scored
from .test_topk_route import check_route, make_logits
from .workloads import merge_arguments

pytestmark = [pytest.mark.cuda, pytest.mark.sanitizer]
both_dims = grid("dtype, dim", [VARIANTS[0], VARIANTS[3]])
both_caches = grid("fp8", [None, "per_head"])


def check(case):
    case.check("cuda", case.build("cpu"))


@grid("dtype", FLOAT_DTYPES)
def test_norm(dtype):
    for index, width in enumerate([7, 64, 576, 2880, 8192, 16384, 16392]):
        Norm((3, width), dtype, fp32_weight=index % 2 == 0, round_first=index % 3 == 0).check("cuda", home="cpu")


@grid("layout", ["misaligned", "every_other", "ragged"])
def test_strided_norm_in_place(layout):
    Norm((2, 2, 2, 264), x_layout=layout, out_layout=None).check("cuda", home="cpu")


@grid("experts, top_k", [(1, 1), (24, 4), (40, 8), (128, 4), (129, 7), (512, 16)])
def test_topk_route(experts, top_k):
    for dtype, layout, renormalize in (torch.bfloat16, "contiguous", True), (torch.float32, "reversed_dims", False):
        check_route(laid_out(make_logits(13, experts, dtype, "cpu"), layout), top_k, renormalize, "cuda")


@grid(
    "experts, num_groups, top_groups", [(24, 1, 1), (160, 8, 3), (255, 5, 2), (384, 3, 2), (500, 50, 9), (1024, 512, 8)]
)
def test_scored_routing(experts, num_groups, top_groups):
    case = Scored(13, experts, num_groups=num_groups, top_groups=top_groups)
    case.check_topk("cuda", home="cpu")
    for tokens in 1, 70:
        replace(case, tokens=tokens).check_routers("cuda")


@grid("tokens, experts", [(0, 8), (3, 1), (200, 40), (700, 512), (40, 1024), (700, 1024)])
def test_sorts(tokens, experts):
    ids = make_ids(Random("cpu"), (tokens, 3), experts, "some_absent")
    routing = pyops.sort_routing(ids.float().cuda(), ids.cuda(), experts)
    assert_same_bits(routing[2:], formulas.sort_routing(ids, experts))
    routing = pyops.topk_route(make_logits(tokens, experts, torch.bfloat16, "cpu").cuda(), 1, sort=True)
    assert_same_bits(routing[2:], formulas.sort_routing(routing.ids.cpu(), experts))


@grid(
    "tokens, experts, hidden",
    [(1, 32, 2880), (19, 130, 96), (5, 9, 1001), (70, 300, 32), (1100, 24, 96), (2200, 100, 800)],
)
def test_route(tokens, experts, hidden):
    Router(tokens, experts, hidden=hidden, out="x").check("cuda")


@grid("dtype", FLOAT_DTYPES)
@grid("vocab, repeats", [(9001, 1), (16, 14)])
def test_sample(vocab, repeats, dtype):
    """With clusters and without."""
    rows = OPTIONS * repeats
    check_sample(Random("cpu").normal((len(rows), vocab), dtype, 2), rows, "cuda")


@grid("fp8", [False, True])
@grid("tokens, rows, columns", [(1, 2113, 272), (9, 17, 2880), (17, 301, 48)])
def test_gemv(tokens, rows, columns, fp8):
    random, case = Random("cuda"), Rope(tokens, q_heads=3)
    x = random.normal((tokens, columns), case.dtype)
    test_linear.check(x, **projection(random, rows, columns, case.dtype, fp8), batch_invariant=True)
    test_linear.check_qkv(case, qkv_arguments(case, columns, "cuda", fp8), batch_invariant=True)


@grid(
    "tokens, hidden, width", [(1, 1056, 96), (7, 96, 32), (7, 3104, 32), (7, 2880, 96), (150, 1120, 96), (30, 32, 32)]
)
@grid("odd_scales", [False, True])
def test_experts(tokens, hidden, width, odd_scales):
    case = Experts(tokens=tokens, experts=3, hidden=hidden, width=width)
    tensors, (x, weights, ids) = case.tensors("cpu"), case.inputs("cpu")
    if odd_scales:
        tensors["gate_up_scales"][0, 5, 0] = tensors["down_scales"][2, -1, -1] = 3
    out = case.module(tensors).cuda()(x.cuda(), pyops.Routing(weights.cuda(), ids.cuda()))
    assert_within(out, formulas.experts(x, weights, ids, tensors))


def test_experts_with_more_tiles_than_sms():
    case = Experts(tokens=1000, experts=300, top_k=4, hidden=32, width=32, pattern="uniform")
    tensors, (x, weights, ids) = case.tensors("cpu"), case.inputs("cpu")
    out = case.module(tensors).cuda()(x.cuda(), pyops.Routing(weights.cuda(), ids.cuda()))
    assert_within(out, formulas.experts(x, weights, ids, tensors))


@grid("tokens", [5, 50])
def test_experts_with_a_made_up_sort(tokens):
    """Its results mean nothing, but it must leave the GPU able to give right ones."""
    case = Experts(tokens=tokens)
    experts, (x, weights, ids) = case.module(case.tensors("cpu")).cuda(), (t.cuda() for t in case.inputs("cpu"))
    want = experts(x, pyops.Routing(weights, ids))
    order = int32([-1, 2**31 - 1, 4 * tokens, 0] * tokens, "cuda")
    experts(x, pyops.Routing(weights, ids, order, int32([3, -5, 2**31 - 1, 0, 4 * tokens + 1, 7, 9], "cuda")))
    assert_same_bits(experts(x, pyops.Routing(weights, ids)), want)


@both_dims
@both_caches
@grid("q_len, kv_len", [(1, 500), (5, 500), (1, 3100), (4, 3100)])
def test_decode(kv_len, q_len, fp8, dtype, dim):
    """The small tile of rows, and large ones; a block to a sequence, and blocks that share the keys."""
    check(Paged([q_len, 1, 1], [kv_len, 37, 0], kv_heads=1, group=8, spare_rows=1, fp8=fp8, dtype=dtype, dim=dim))


@both_caches
def test_split_kv_blocks_wrap_their_pipelines(fp8):
    """So many heads that each has few blocks, whose shares are long and span sequences."""
    check(Paged(None, [1900, 70, 0, 300], kv_heads=66, group=1, fp8=fp8))


def test_decode_with_more_blocks_than_a_wave():
    check(Paged(None, [b % 5 * 4 for b in range(35)] + [300], kv_heads=8, group=1))


def test_decode_with_too_many_heads_to_share_keys():
    check(Paged(None, [40], kv_heads=150, group=1, min_table_width=64))


@both_caches
def test_prefill_splits_few_tiles_on_many_keys(fp8):
    check(Paged([27, 5], [1300, 9], kv_heads=1, group=8, fp8=fp8))


@both_caches
@grid("group, window", [(8, 64), (8, 128), (7, 128)])
def test_prefill_tiles_of_one_step(group, window, fp8):
    check(Paged([50, 1], [300, 140], kv_heads=1, group=group, window=window, fp8=fp8))


@grid("q_lens", [[3, 1], [30, 5]])
def test_trees(q_lens):
    check(Paged(q_lens, [200, 5], kv_heads=1, group=8, window=9, tree="shuffled"))


@grid("kv_heads", [1, 140])
def test_batch_invariant_segments(kv_heads):
    """Shared among blocks if the tiles are few, and otherwise taken in turn."""
    check(Paged(None, [2060], kv_heads=kv_heads, group=1, batch_invariant=True))


@both_caches
@grid("q_lens", [[25, 25, 25], [25, 1, 4]])
def test_prefill_on_a_wide_table(q_lens, fp8):
    """In FP8 or without Hopper, two launches unless the shapes show that no sequence is a decode."""
    check(Paged(q_lens, [30, 600, 40], kv_heads=8, group=8, min_table_width=128, fp8=fp8))


@both_dims
def test_persistent_blocks_wrap_their_pipelines(dtype, dim):
    """More tiles than all the SMs' query stages hold, some empty, and one with more keys than its stages."""
    q_lens = [70] + [b % 12 and 1 for b in range(5120 // dim)]
    check(Paged(q_lens, [700] + [b % 9 for b in range(len(q_lens) - 1)], kv_heads=8, group=1, dtype=dtype, dim=dim))


@both_dims
@both_caches
def test_batch_invariant(fp8, dtype, dim):
    options = {"kv_heads": 1, "group": 3, "window": 200, "fp8": fp8, "dtype": dtype, "dim": dim}
    check(Paged([50, 1, 0], [400, 70, 0], spare_rows=1, batch_invariant=True, **options))


@grid("tokens", [0, 3])
def test_no_sequences(tokens):
    case = Paged([0], [0], spare_rows=tokens)
    arguments = case.build("cpu")
    case.check("cuda", arguments | {name: arguments[name][:-1] for name in ("page_table", "kv_lens", "q_offsets")})


@grid("min_table_width", [1, 128])
def test_sequence_longer_than_max_q_len(min_table_width):
    case = Paged([1, 9], [20, 20], kv_heads=1, max_q_len=1, min_table_width=min_table_width)
    arguments = case.build("cpu")
    want, _ = case.formula(**arguments)
    out = case.op(**{name: moved(value, "cuda") for name, value in arguments.items()}).cpu()
    assert_within(out[0], [part[0] for part in want])


@grid("dtype", FLOAT_DTYPES)
def test_merge(dtype):
    test_merge_attention.check(merge_arguments(Random("cpu"), (7, 3, 72), dtype), "cuda")


@both_dims
@both_caches
def test_rope_append_kv(fp8, dtype, dim):
    case = Rope(7, dtype, dim, q_heads=3, fp8=fp8, index_dtype=torch.int32 if fp8 else torch.int64)
    arguments = case.build("cpu")
    arguments["positions"][:3] = int32([-1, case.num_positions, case.num_positions - 1], "cpu")
    arguments["slots"][3:5] = int32([-1, case.pages * case.page_size], "cpu")
    on_gpu = {name: moved(value, "cuda") for name, value in without_rope(arguments).items()}
    pyops.append_kv(**on_gpu)
    case.check("cuda", arguments)


@both_dims
@grid("window", [None, 100, 300])
def test_prefill(window, dtype, dim):
    options = {"kv_heads": 1, "group": 3, "window": window, "dtype": dtype, "dim": dim}
    check(Dense(50, 400, batch=1, starts=[5], ends=[397], **options))
    check(Paged([50, 1, 0, 20], [400, 70, 0, 9], page_size=3, layout="vllm", spare_rows=2, **options))


@both_dims
def test_dense_decode(dtype, dim):
    check(Dense(1, 2100, starts=[3, 50], ends=[2099, 50], kv_heads=1, layout="transformers", dtype=dtype, dim=dim))


def test_windowed_decode_on_single_slots():
    check(Paged(None, [300, 5], page_size=1, layout="lightllm", window=128))


def test_group_larger_than_a_tile():
    check(Paged(None, [70], kv_heads=1, group=130))


def test_batch_larger_than_a_warp():
    check(Paged([1, 0, 0] * 11 + [20], [9] * 33 + [20], kv_heads=1, max_q_len=None))


def test_bad_page_ids_and_lengths():
    """Sequences 0 and 1 see pages that do not exist; sequence 2 claims more keys than the table holds."""
    case = Paged([1, 20, 1], [48, 48, 48], kv_heads=1)
    arguments = case.build("cpu") | {"kv_lens": int32([48, 48, 2**31 - 1], "cpu")}
    want, _ = case.formula(**arguments)
    arguments["page_table"][:2] = int32([-1, len(arguments["k_cache"]), 2**31 - 1], "cpu")
    out = case.op(**{name: moved(value, "cuda") for name, value in arguments.items()}).cpu()
    assert_within(out[-1], [part[-1] for part in want])
