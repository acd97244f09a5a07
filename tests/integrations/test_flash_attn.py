"""The calls that engines make, with their layouts and keywords, against float64 formulas."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pyops.integrations.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache, get_scheduler_metadata
from tests.forked import run_forked
from tests.ops.support import assert_same_bits, grid, int32, nans
from tests.ops.test_streams_and_graphs import capture

from .flash_attn_batches import FP8, KV_HEADS, Q_HEADS, Batch, descales, on

PREFILL = [70, 33, 1], [70, 190, 9]
DECODE = [1, 1, 1], [300, 1, 129]
SPECULATIVE = [3, 3], [200, 3]
MIXED = [1, 40, 1, 0, 0], [150, 170, 17, 0, 0]  # ends in vLLM's padding sequences

FUNCTIONS = {
    "lightllm": flash_attn_with_kvcache,
    "sglang": flash_attn_with_kvcache,
    "sglang_packed": flash_attn_varlen_func,
    "vllm": flash_attn_varlen_func,
}
every_engine = grid("engine", list(FUNCTIONS))


def run(engine, batch, device, **changes):
    return FUNCTIONS[engine](**on(device, getattr(batch, engine)() | changes))


@every_engine
@grid("lengths", [PREFILL, DECODE, SPECULATIVE, MIXED])
@grid("window", [None, 128])
def test_engine_calls(device, engine, lengths, window):
    batch = Batch(*lengths, window=window)
    batch.verify(run(engine, batch, device))


@every_engine
def test_lse_has_heads_first_and_out_is_returned(device, engine):
    batch = Batch(*MIXED, window=20, dtype=torch.float16, dim=128)
    out = nans(batch.q.shape, batch.dtype, device)
    returned, lse = run(engine, batch, device, out=out, return_softmax_lse=True)
    assert returned is out
    batch.verify(out, lse)


@every_engine
def test_a_window_of_zero_sees_one_key(device, engine):
    batch = Batch(*SPECULATIVE, window=1)
    batch.verify(run(engine, batch, device))


@every_engine
@grid("lengths", [PREFILL, SPECULATIVE, MIXED, ([40, 3], [7, 2])])
@grid("num_splits", [0, 1])
def test_non_causal_calls(device, engine, lengths, num_splits):
    batch = Batch(*lengths, causal=False)
    batch.verify(*run(engine, batch, device, num_splits=num_splits, return_softmax_lse=True))


@every_engine
@grid("lengths, right", [(DECODE, -1), (DECODE, 127), (PREFILL, 0)])
def test_non_causal_masks_that_are_causal(device, engine, lengths, right):
    batch = Batch(*lengths, window=128)
    batch.verify(run(engine, batch, device, causal=False, window_size=(127, right)))


def test_nano_vllm_decode(device):
    """With every keyword that FlashAttention-2 has for it. The last sequence pads the batch to a graph's size."""
    batch = Batch([1, 1, 1, 0], [300, 1, 256, 0])
    batch.sinks = None
    k_cache, v_cache, table = (each.to(device) for each in batch.nano_vllm())
    q = torch.cat([batch.q, batch.q[:1]]).to(device)
    unused = dict.fromkeys(["k", "v", "rotary_cos", "rotary_sin", "cache_batch_idx", "cache_leftpad", "alibi_slopes"])
    off = {"window_size": (-1, -1), "softcap": 0.0, "rotary_interleaved": True, "return_softmax_lse": False}
    call = {"cache_seqlens": int32(batch.kv_lens, device), "block_table": table, "softmax_scale": batch.scale}
    out = flash_attn_with_kvcache(q[:, None], k_cache, v_cache, **call, causal=True, num_splits=0, **unused, **off)
    assert out.shape == (4, 1, Q_HEADS, 64)
    batch.verify(out[:3, 0])
    assert not out[3].any()


@grid("num_splits", [0, 1])
def test_nano_vllm_prefill_after_a_cached_prefix(device, num_splits):
    """With every keyword that FlashAttention-2 has for it."""
    batch = Batch([44, 33, 1], [300, 33, 257])
    batch.sinks = None
    k_cache, v_cache, table = batch.nano_vllm()
    call = batch.sglang_packed() | {"k": k_cache, "v": v_cache, "block_table": table, "num_splits": num_splits}
    off = {"dropout_p": 0.0, "alibi_slopes": None, "deterministic": False, "return_attn_probs": False}
    batch.verify(flash_attn_varlen_func(**on(device, call), **off))


def test_seqused_k_overrides_cu_seqlens_k_on_pages(device):
    batch = Batch(*PREFILL)
    batch.verify(run("vllm", batch, device, cu_seqlens_k=batch.cu_q))


@grid("lengths", [DECODE, MIXED, ([5], [90])])
@grid("fp8_q", [False, True])
@grid("k_descale", [1.3, [0.6, 1.7]])
def test_vllm_fp8(device, lengths, fp8_q, k_descale):
    batch = Batch(*lengths, window=128, fp8=True)
    call = batch.vllm(page_size=64) | batch.expanded(k_descale=k_descale) | {"return_softmax_lse": True}
    if fp8_q:
        call["q"] = batch.q.to(FP8)
    applied = descales(call) | ({} if fp8_q else {"q_descale": None})
    batch.verify(*flash_attn_varlen_func(**on(device, call)), **applied)


@grid("engine", ["sglang", "sglang_packed"])
@grid("scales", [{}, {"k_descale": 0.8, "v_descale": 3.3}])
def test_sglang_fp8_gives_bf16(device, engine, scales):
    batch = Batch(*PREFILL, fp8=True)
    batch.verify(run(engine, batch, device, q=batch.q.to(FP8), **batch.expanded(**scales)), **scales)


@grid("lengths", [DECODE, ([2, 0, 40, 1], [30, 0, 60, 9])])
@grid("names, q_dtype", [("q", FP8), ("qkv", FP8), ("kv", torch.bfloat16)])
def test_lightllm_fp8_has_descales_per_sequence(device, lengths, names, q_dtype):
    batch = Batch(*lengths, fp8=True)
    scales = batch.expanded(k_descale=[0.6, 1.7], v_descale=[2.1, 0.3])
    for shift, name in enumerate(names):  # powers of two, which add no rounding for the formula to allow for
        exponents = (torch.arange(len(batch.q_lens) * KV_HEADS) + shift) % 3 - 1
        scales[f"{name}_descale"] = 2.0 ** exponents.view(-1, KV_HEADS)
    call = on(device, batch.lightllm() | scales | {"q": batch.q.to(q_dtype, copy=True)})
    batch.verify(flash_attn_with_kvcache(**call), **scales)
    assert torch.equal(call["q"].cpu().to(batch.dtype), batch.q)


@grid("q_len", [1, 5])
@grid("cache_seqlens", [None, 40, "tensor"])
@grid("out_layout", [None, "contiguous", "transposed"])
def test_batched_queries_on_a_cache_without_pages(device, q_len, cache_seqlens, out_layout):
    batch = Batch([q_len] * 3, [40] * 3, window=30)
    caches = [nans((3, 40 if cache_seqlens is None else 50, KV_HEADS, 64), batch.dtype, device) for _ in "kv"]
    for cache, content in zip(caches, (batch.k, batch.v), strict=True):
        cache[:, :40] = content.unflatten(0, (3, 40))
    q = batch.q.unflatten(0, (3, q_len)).to(device)
    out = {
        None: None,
        "contiguous": nans(q.shape, q.dtype, device),
        "transposed": nans((3, Q_HEADS, q_len, 64), q.dtype, device).transpose(1, 2),
    }[out_layout]
    returned, lse = flash_attn_with_kvcache(
        q,
        *caches,
        cache_seqlens=int32([40] * 3, device) if cache_seqlens == "tensor" else cache_seqlens,
        softmax_scale=batch.scale,
        causal=True,
        window_size=(29, 0),
        s_aux=batch.sinks.to(device),
        out=out,
        return_softmax_lse=True,
    )
    assert out is None or returned is out
    assert (returned.shape, lse.shape, lse.is_contiguous()) == (q.shape, (3, Q_HEADS, q_len), True)
    batch.verify(returned.flatten(0, 1), lse.transpose(0, 1).flatten(1).contiguous())


def test_positional_order_and_defaults(device):
    batch = Batch(*DECODE)
    batch.sinks, batch.scale = None, None
    q, k, v, cu_q, cu_k = (each.to(device) for each in (batch.q, batch.k, batch.v, batch.cu_q, batch.cu_k))
    batch.verify(flash_attn_varlen_func(q, k, v, cu_q, cu_k, 1, 300))

    call = on(device, batch.sglang())
    tail = call["cache_seqlens"], None, None, call["page_table"], cu_q, cu_k, 1
    batch.verify(flash_attn_with_kvcache(q, call["k_cache"], call["v_cache"], *[None] * 5, *tail))


@grid("num_splits", [0, 1])
def test_seqused_k_shortens_packed_keys(device, num_splits):
    batch = Batch([4, 1], [20, 7])
    k, v = (nans((40, KV_HEADS, 64), batch.dtype, "cpu") for _ in "kv")
    for room, content in (k, batch.k), (v, batch.v):
        room[:20], room[25:32] = content.split(batch.kv_lens)
    lengths = {"cu_seqlens_k": int32([0, 25, 40], "cpu"), "seqused_k": int32(batch.kv_lens, "cpu")}
    batch.verify(run("sglang_packed", batch, device, k=k, v=v, num_splits=num_splits, **lengths))


@every_engine
def test_one_split_is_batch_invariant(device, engine):
    """The last query of a prefill among others, and the same query as a decode on its own."""
    together, alone = Batch([1, 30], [50, 1500]), Batch([1], [1500])
    alone.q, alone.k, alone.v, alone.sinks = together.q[-1:], together.k[50:], together.v[50:], together.sinks
    (out, lse), (out_alone, lse_alone) = (
        run(engine, batch, device, num_splits=1, return_softmax_lse=True) for batch in (together, alone)
    )
    together.verify(out, lse)
    assert_same_bits((out_alone[0], lse_alone[:, 0]), (out[-1], lse[:, -1]))


class _Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and op is not torch.ops.aten.empty_like.default:
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


@every_engine
@grid("fp8", [False, True])
def test_a_call_is_one_op_on_the_engines_own_cache(device, engine, fp8):
    call = on(device, getattr(Batch(*MIXED, fp8=fp8), engine)())
    with _Calls() as recorder:
        FUNCTIONS[engine](**call)
    [(op, (_, k, v, *_))] = recorder.calls
    assert op.namespace == "pyops"
    assert k is call.get("k_cache", call.get("k"))
    assert v is call.get("v_cache", call.get("v"))


@every_engine
@grid("num_splits", ["default", 0, 1, 16, 32])
def test_only_one_split_asks_for_batch_invariance(engine, num_splits):
    call = getattr(Batch(*DECODE), engine)() | {"num_splits": num_splits}
    if num_splits == "default":  # which is 1 in FlashAttention-3's own flash_attn_varlen_func
        del call["num_splits"]
    with _Calls() as recorder:
        FUNCTIONS[engine](**call)
    op, args = recorder.calls[-1]
    passed = {argument.name: value for argument, value in zip(op._schema.arguments, args, strict=False)}
    assert passed.get("batch_invariant", False) == (num_splits == 1)


@every_engine
@grid("fp8", [False, True])
def test_no_queries(device, engine, fp8):
    batch = Batch([0], [0], fp8=fp8)
    out, lse = run(engine, batch, device, return_softmax_lse=True)
    assert (out.shape, lse.shape) == ((0, Q_HEADS, 64), (Q_HEADS, 0))


@pytest.mark.cuda
@every_engine
@grid("num_splits", [0, 1])
def test_graph_replays_with_new_lengths(engine, num_splits):
    """With FP8 queries, descales and an lse, which is when the adapter launches kernels of its own."""
    batches = Batch([1, 40, 3], [150, 170, 17], fp8=True), Batch([3, 1, 40], [17, 150, 170], fp8=True, seed=1)
    scales = batches[0].expanded(q_descale=0.5, k_descale=1.3, v_descale=2.1)
    if num_splits == 0:
        scales["q_descale"] = torch.tensor([[0.5, 1.0], [2.0, 0.25], [1.0, 0.5]])
    changes = scales | {"num_splits": num_splits, "return_softmax_lse": True}
    first, second = (on("cuda", getattr(each, engine)() | changes | {"q": each.q.to(FP8)}) for each in batches)
    FUNCTIONS[engine](**first)
    graph, result = capture(lambda: FUNCTIONS[engine](**first))
    for name, value in second.items():
        if isinstance(value, torch.Tensor) and name not in scales:
            first[name].copy_(value)
    graph.replay()
    batches[1].verify(*result, **scales)


def test_scheduler_metadata_is_none_in_both_spellings():
    shared = {"batch_size": 1, "max_seqlen_q": 1, "max_seqlen_k": 9, "headdim": 64, "cache_seqlens": int32([9], "cpu")}
    assert get_scheduler_metadata(**shared, num_heads_q=8, num_heads_kv=2) is None
    assert get_scheduler_metadata(**shared, num_heads=8, num_heads_k=2) is None


def test_reachable_from_pyops_without_transformers():
    script = "import sys, pyops; pyops.integrations.flash_attn; print('transformers' in sys.modules)"
    assert run_forked(script) == "False\n"
