"""The names, shapes and dtypes of the checkpoints' tensors, and a rank's slices of them."""

import math
from typing import NamedTuple

import torch

NUM_LAYERS = 24
NUM_RANKS = 8
_RANK = 3
_VOCAB, _WIDTH, _EXPERTS, _Q_HEADS, _KV_HEADS, _HEAD_DIM = 201_088, 2880, 32, 64, 8, 64


class Spec(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def gpt_oss(num_layers: int) -> list[Spec]:
    """gpt-oss-20b with MXFP4 experts. With fewer layers the vocabulary shrinks too, so it keeps its share of bytes."""
    table = (_VOCAB * num_layers // NUM_LAYERS, _WIDTH)
    layers = [spec._replace(name=f"model.layers.{i}.{spec.name}") for i in range(num_layers) for spec in _layer()]
    return [
        Spec("model.embed_tokens.weight", table),
        *layers,
        Spec("model.norm.weight", (_WIDTH,)),
        Spec("lm_head.weight", table),
    ]


def _layer() -> list[Spec]:
    specs = [
        Spec("input_layernorm.weight", (_WIDTH,)),
        Spec("post_attention_layernorm.weight", (_WIDTH,)),
        Spec("self_attn.sinks", (_Q_HEADS,)),
    ]
    for name, shape in {
        "self_attn.q_proj": (_Q_HEADS * _HEAD_DIM, _WIDTH),
        "self_attn.k_proj": (_KV_HEADS * _HEAD_DIM, _WIDTH),
        "self_attn.v_proj": (_KV_HEADS * _HEAD_DIM, _WIDTH),
        "self_attn.o_proj": (_WIDTH, _Q_HEADS * _HEAD_DIM),
        "mlp.router": (_EXPERTS, _WIDTH),
    }.items():
        specs += Spec(f"{name}.weight", shape), Spec(f"{name}.bias", shape[:1])
    for name, rows in {"mlp.experts.gate_up_proj": 2 * _WIDTH, "mlp.experts.down_proj": _WIDTH}.items():
        specs += [
            Spec(f"{name}_blocks", (_EXPERTS, rows, _WIDTH // 32, 16), torch.uint8),
            Spec(f"{name}_scales", (_EXPERTS, rows, _WIDTH // 32), torch.uint8),
            Spec(f"{name}_bias", (_EXPERTS, rows)),
        ]
    return specs


def small_tensors(count: int) -> list[Spec]:
    """1 KiB each, so that what is timed is the cost of a tensor and not of its bytes."""
    return [Spec(f"model.layers.{i // 100}.mlp.experts.{i % 100}.weight", (16, 32)) for i in range(count)]


def by_rows(name: str, shape: tuple[int, ...]) -> tuple[slice, ...] | None:
    """A rank's rows of a matrix, or its experts. Vectors are whole on every rank."""
    return _share(shape, axis=0) if len(shape) > 1 else None


def by_columns(name: str, shape: tuple[int, ...]) -> tuple[slice, ...] | None:
    """A rank's columns of a matrix, or of every expert's in whole MXFP4 blocks. Vectors are whole on every rank."""
    return _share(shape, axis=min(len(shape) - 1, 2)) if len(shape) > 1 else None


def _share(shape: tuple[int, ...], axis: int) -> tuple[slice, ...]:
    start, stop = (shape[axis] * rank // NUM_RANKS for rank in (_RANK, _RANK + 1))
    return (*[slice(None)] * axis, slice(start, stop))
