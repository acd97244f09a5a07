"""Small cases that reach every kernel path. Inputs and formulas stay on the CPU, so little else runs on the GPU.

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck python -m pytest -m sanitizer tests/ops
"""

import pytest
import torch

from .attention_cases import VARIANTS, Dense, Paged
from .support import FLOAT_DTYPES, assert_within, grid, int32, laid_out, moved
from .test_norm import Norm
from .test_topk_route import check_route, make_logits

pytestmark = [pytest.mark.cuda, pytest.mark.sanitizer]
both_dims = grid("dtype, dim", [VARIANTS[0], VARIANTS[3]])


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


@both_dims
@grid("q_len", [1, 2, 4])
def test_decode(q_len, dtype, dim):
    """8, 16 and 32 rows; a context that blocks share, one that warps share, and none."""
    check(Paged([q_len, 1, 1], [2100, 37, 0], kv_heads=1, group=8, spare_rows=1, dtype=dtype, dim=dim))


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
