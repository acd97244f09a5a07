"""The `safetensors` backend, which reads with that package, into host memory."""

import itertools
import os
from collections.abc import Sequence

import safetensors
import torch

from pyops.loader._regions import split
from pyops.loader._slices import Part, Tensors


def read(parts: Sequence[Part]) -> Tensors:
    for shard, its_parts in itertools.groupby(parts, lambda part: part.entry.shard):
        # The package's other way is a memory map, where a file that is cut short ends the process.
        with safetensors.safe_open(shard.path, "pt", backend="pread") as file:
            for part in its_parts:
                # This way, it reads all of a tensor to give a slice of it, and cannot give F4.
                if part.slices is None and part.entry.dtype != torch.float4_e2m1fn_x2:
                    yield part, file.get_tensor(part.entry.name)
                else:
                    yield part, _read_in_pieces(part)


def _read_in_pieces(part: Part) -> torch.Tensor:
    tensor = part.allocate("cpu")
    with open(part.entry.shard.path, "rb", buffering=0) as file:
        for piece in split(part.region()):
            span = torch.empty(piece.region.span_bytes, dtype=torch.uint8, device="cpu")
            if os.preadv(file.fileno(), [span.numpy().data], piece.region.offset) < len(span):
                raise EOFError(f"{file.name} ends inside {part.entry.name!r}")
            piece.copy(span, tensor)
    return tensor
