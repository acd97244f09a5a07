"""How a sequence's tokens are chosen: the options of `pyops.sample`, and a stream of random numbers."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyops import ops

NO_TOKEN = -1
_TINY, _HUGE = 1e-30, 1e30  # in fp32, neither 0 nor infinite


class Sampling(NamedTuple):
    temperature: float
    top_p: float
    min_p: float
    top_k: int


def pack(samplings: Sequence[Sampling]) -> NDArray[np.int32]:
    """A row for each option and a column for each sequence. The floats are there as the bits of an fp32."""
    options = np.array(samplings, np.float64).T
    floats = np.where(options[:-1] > 0, options[:-1].clip(_TINY, _HUGE), 0).astype(np.float32)
    return np.vstack([floats.view(np.int32), options[-1:].astype(np.int32)])


def sample(logits: Tensor, draws: Tensor, packed: Tensor, out: Tensor) -> None:
    """The options are tensors, so that one graph serves them all."""
    temperature, top_p, min_p = packed[:-1].view(torch.float32)
    out.copy_(ops.sample(logits, draws, temperature=temperature, top_k=packed[-1], top_p=top_p, min_p=min_p))


def fingerprint(tokens: Sequence[int]) -> int:
    return int.from_bytes(hashlib.sha256(np.array(tokens, "<i8").tobytes()).digest(), "little")


def draw_uniform(seed: int, stream: tuple[int, ...], count: int) -> NDArray[np.float64]:
    """A number depends only on the seed, the stream and its place in it."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=stream)).random(count)
