"""One batch of sequences, its float64 result, and the calls in which each engine would pass it."""

import itertools
import math

import torch

from tests.ops import formulas
from tests.ops.support import Random, assert_within, int32, moved, nans

FP8 = torch.float8_e4m3fn
KV_HEADS, Q_HEADS = 2, 8


class Batch:
    """Tensors are built on the CPU; `on` moves a call. With `fp8`, the keys and values are stored in it."""

    def __init__(self, q_lens, kv_lens, *, window=None, causal=True, dtype=torch.bfloat16, dim=64, fp8=False, seed=0):
        random = Random("cpu", seed)
        self.q_lens, self.kv_lens, self.window, self.dtype, self.dim = q_lens, kv_lens, window, dtype, dim
        self.causal, self.scale = causal, 0.11
        self.sinks = random.normal((Q_HEADS,), dtype, 2.0)
        self.q = random.normal((sum(q_lens), Q_HEADS, dim), dtype, 1.5)
        self.k, self.v = (random.normal((sum(kv_lens), KV_HEADS, dim), FP8 if fp8 else dtype) for _ in "kv")
        if fp8:
            self.q = self.q.to(FP8).to(dtype)  # so that it can be passed as either
        self.cu_q, self.cu_k = (int32([0, *itertools.accumulate(lens)], "cpu") for lens in (q_lens, kv_lens))

    def verify(self, out, lse=None, *, q_descale=None, k_descale=None, v_descale=None):
        """`lse` is `[q_heads, tokens]`, and a descale anything that expands to `[batch, kv_heads]`."""
        assert (out.dtype, out.shape) == (self.dtype, self.q.shape)
        if lse is not None:
            assert (lse.dtype, lse.shape, lse.is_contiguous()) == (torch.float32, (Q_HEADS, len(self.q)), True)
            lse = lse.cpu()
        out = out.cpu()
        q_descale, k_descale, v_descale = (
            torch.as_tensor(1 if descale is None else descale).double().expand(len(self.q_lens), KV_HEADS)[..., None]
            for descale in (q_descale, k_descale, v_descale)
        )
        keys, values = self.k.double().split(self.kv_lens), self.v.double().split(self.kv_lens)
        for b, (begin, end) in enumerate(itertools.pairwise(self.cu_q.tolist())):
            if begin == end:
                continue
            k, v = keys[b] * q_descale[b] * k_descale[b], values[b] * v_descale[b]
            want_out, want_lse = formulas.sink_attention(
                self.q[None, begin:end],
                k[None],
                v[None],
                self.sinks,
                window=self.window,
                scale=self.scale,
                causal=self.causal,
            )
            if lse is not None:
                assert_within(lse.T[None, begin:end], want_lse, f"lse of sequence {b}")
            assert_within(out[None, begin:end], want_out, f"out of sequence {b}")

    def window_size(self, right):
        return (-1, -1) if self.window is None else (self.window - 1, right)

    def _fill(self, k_cache, v_cache):
        """Writes the keys to shuffled pages, and returns a table whose tails name page 0, which stays NaN."""
        pages, page_size = k_cache.shape[:2]
        free = (1 + torch.randperm(pages - 1, generator=torch.Generator().manual_seed(0))).int()
        table = torch.zeros(len(self.kv_lens), max(self.kv_lens) // page_size + 3, dtype=torch.int32)
        for row, k, v in zip(table, self.k.split(self.kv_lens), self.v.split(self.kv_lens), strict=True):
            count = math.ceil(len(k) / page_size)
            row[:count], free = free[:count], free[count:]
            positions = torch.arange(len(k))
            slots = row[positions // page_size].long(), positions % page_size
            k_cache[slots], v_cache[slots] = k, v
        return table

    def _room(self, *shape):
        return nans(shape, self.k.dtype, "cpu")

    def _kvcache_call(self, k_cache, v_cache, right):
        return {
            "q": self.q,
            "k_cache": k_cache,
            "v_cache": v_cache,
            "page_table": self._fill(k_cache, v_cache),
            "cache_seqlens": int32(self.kv_lens, "cpu"),
            "cu_seqlens_q": self.cu_q,
            "cu_seqlens_k_new": self.cu_k,
            "max_seqlen_q": max(self.q_lens),
            "softmax_scale": self.scale,
            "causal": self.causal,
            "window_size": self.window_size(right),
            "softcap": 0.0,
            "return_softmax_lse": False,
            "sinks": self.sinks,
        }

    def lightllm(self):
        k_cache, v_cache = self._room(len(self.k) + 1, 1, 2 * KV_HEADS, self.dim).split(KV_HEADS, dim=2)
        right = -1 if self.window is None else self.window - 1
        return self._kvcache_call(k_cache, v_cache, right) | {"k_descale": None, "v_descale": None}

    def sglang(self):
        k_cache, v_cache = (self._room(len(self.k) + 1, 1, KV_HEADS, self.dim) for _ in "kv")
        return self._kvcache_call(k_cache, v_cache, 0) | {"num_splits": 0, "out": None, "scheduler_metadata": None}

    def sglang_packed(self):
        return {
            "q": self.q,
            "k": self.k,
            "v": self.v,
            "cu_seqlens_q": self.cu_q,
            "cu_seqlens_k": self.cu_k,
            "max_seqlen_q": max(self.q_lens),
            "max_seqlen_k": max(self.kv_lens),
            "softmax_scale": self.scale,
            "causal": self.causal,
            "window_size": self.window_size(0),
            "softcap": 0.0,
            "num_splits": 0,
            "out": None,
            "sinks": self.sinks,
        }

    def vllm(self, page_size=16):
        batch = len(self.kv_lens)
        cache = self._room(len(self.k) // page_size + batch + 1, KV_HEADS, page_size, 2 * self.dim)
        k_cache, v_cache = cache.transpose(1, 2).split(self.dim, dim=-1)
        qkv = nans((len(self.q), Q_HEADS + 2 * KV_HEADS, self.dim), self.dtype, "cpu")
        return {
            "q": qkv[:, :Q_HEADS].copy_(self.q),
            "k": k_cache,
            "v": v_cache,
            "out": torch.full_like(self.q, math.nan),
            "cu_seqlens_q": self.cu_q,
            "max_seqlen_q": max(self.q_lens),
            "seqused_k": int32(self.kv_lens, "cpu"),
            "max_seqlen_k": max(self.kv_lens),
            "softmax_scale": self.scale,
            "causal": self.causal,
            "alibi_slopes": None,
            "window_size": list(self.window_size(0)),
            "block_table": self._fill(k_cache, v_cache),
            "softcap": 0,
            "scheduler_metadata": None,
            "fa_version": 3,
            **self.expanded(q_descale=0.7, k_descale=1.3, v_descale=2.1),
            "dynamic_causal": None,
            "num_splits": 32,
            "s_aux": self.sinks,
            "mask_mod": None,
            "aux_tensors": None,
        }

    def nano_vllm(self):
        """The cache and table of both its calls. Pages hold 256 tokens, and a row's unused entries are -1."""
        k_cache, v_cache = self._room(2, len(self.k) // 256 + len(self.kv_lens) + 1, 256, KV_HEADS, self.dim)
        table = self._fill(k_cache, v_cache)
        return k_cache, v_cache, table.masked_fill(table == 0, -1)

    def expanded(self, **scales):
        return {name: torch.tensor(scale).expand(len(self.q_lens), KV_HEADS) for name, scale in scales.items()}


def on(device, call):
    return {name: moved(value, device) for name, value in call.items()}


def descales(call):
    return {name: value for name, value in call.items() if name.endswith("_descale")}
