"""Cases of `sink_attention`'s forward and backward passes together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import pyops
from benchmarks.attention import WINDOW, Attention
from benchmarks.cases import Call, Contenders, Workload, compiled, count_sets, random_sets, row_error

# From q, k and v, each [1, tokens, heads, head_dim], and perhaps the sinks.
Forward = Callable[..., Tensor]


@dataclass(frozen=True)
class Training:
    """One sequence. The peers that know no sinks run without them, which spares them work."""

    forward: Attention

    @property
    def name(self) -> str:
        return self.forward.name

    @property
    def nbytes(self) -> int:
        """The backward pass moves the forward pass's four tensors, and a gradient for each."""
        return 3 * self.forward.nbytes

    @property
    def flops(self) -> int:
        """Five products more than its two."""
        return self.forward.flops // 2 * 7

    def workload(self, device: torch.device) -> Workload:
        case, [length], window = self.forward, self.forward.q_lens, self.forward.window
        heads = case.num_q_heads, case.num_kv_heads, case.num_kv_heads, case.num_q_heads
        sets = partial(random_sets, count_sets(self.nbytes), device=device)
        q, k, v, grad_out = (sets(1, length, each, case.head_dim) for each in heads)
        sinks = torch.randn(case.num_q_heads, device=device) + 4

        def both_passes(forward: Forward, *sinks: Tensor) -> Call:
            @torch.enable_grad()
            def call(i: int) -> Sequence[Tensor]:
                leaves = [each.detach().requires_grad_() for each in (q[i], k[i], v[i], *sinks)]
                return torch.autograd.grad(forward(*leaves), leaves, grad_out[i])

            return call

        @cache
        def formula(num_inputs: int) -> list[Tensor]:
            return _gradients((q[0], k[0], v[0], sinks)[:num_inputs], grad_out[0], window or length)

        def error(call: Call) -> float:
            got = call(0)
            return max(row_error(_by_head(a), _by_head(b)) for a, b in zip(got, formula(len(got)), strict=True))

        contenders: Contenders = {
            "flex": lambda: both_passes(_flex(length, window or length, device), sinks),
            "flash": lambda: both_passes(partial(_flash, window=window)),
            **({} if window else {"cudnn": lambda: both_passes(_cudnn)}),
            "pyops": lambda: both_passes(partial(pyops.sink_attention, window=window), sinks),
        }
        return Workload(len(q), contenders, error)


def _by_head(gradient: Tensor) -> Tensor:
    """A row for each head, since one token's gradient can cancel to nothing. The sinks' are one row."""
    return gradient if gradient.dim() == 1 else gradient[0].transpose(0, 1).flatten(1)


@torch.enable_grad()
def _gradients(inputs: Sequence[Tensor], grad_out: Tensor, window: int) -> list[Tensor]:
    """In fp32, by autograd, with 512 MiB of scores at a time."""
    q, k, v, *sinks = leaves = [each.to(torch.float32, copy=True).requires_grad_() for each in inputs]
    _, length, num_heads, head_dim = q.shape
    positions = torch.arange(length, device=q.device)
    for rows in positions.split(max(1, 2**27 // (num_heads * length))):
        keys = positions[max(0, int(rows[0]) - window + 1) : int(rows[-1]) + 1]
        scores = torch.einsum("qhgd,khd->hgqk", q[0, rows].unflatten(1, (k.shape[2], -1)), k[0, keys])
        age = rows[:, None] - keys
        scores = (scores * head_dim**-0.5).masked_fill((age < 0) | (age >= window), -torch.inf)
        lse = scores.logsumexp(-1, keepdim=True)
        if sinks:
            lse = lse.logaddexp(sinks[0].view(k.shape[2], -1, 1, 1))
        out = torch.einsum("hgqk,khd->qhgd", (scores - lse).exp(), v[0, keys])
        out.flatten(1, 2).backward(grad_out[0, rows].float())
    return [each.grad for each in leaves]


def _flex(length: int, window: int, device: torch.device) -> Forward:
    def sees(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key > query - window)

    blocks = create_block_mask(sees, None, None, length, length, device)

    def forward(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        out, lse = flex_attention(q, k, v, block_mask=blocks, enable_gqa=True, return_lse=True)
        share_of_keys = torch.sigmoid(lse - sinks.unsqueeze(-1)).unsqueeze(-1)
        return (out * share_of_keys).to(q.dtype).transpose(1, 2)

    return compiled(forward)


def _flash(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    """The op behind `scaled_dot_product_attention`, which itself offers no window."""
    left, right = (window - 1, 0) if window else (None, None)
    return torch.ops.aten._flash_attention_forward(
        q, k, v, None, None, q.shape[1], k.shape[1], 0.0, True, False, window_size_left=left, window_size_right=right
    )[0]


def _cudnn(*qkv: Tensor) -> Tensor:
    q, k, v = (each.transpose(1, 2) for each in qkv)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


TRAINING = [
    Training(Attention(f"{kind} training 1x16384", [16384], [16384], window))
    for kind, window in (("window", WINDOW), ("full", None))
]
