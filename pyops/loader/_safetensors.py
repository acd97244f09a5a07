"""The `safetensors` backend, which reads with that package, into host memory."""

import itertools
from collections.abc import Sequence

import safetensors
import torch

from pyops.loader._files import Shard
from pyops.loader._regions import split
from pyops.loader._slices import Part, Tensors

_MAX_MAPPED_BYTES = 256 << 20


class _Mapping:
    """Pages that were read through a mapping count as this process's memory, so it is made anew now and then."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._file: safetensors.safe_open | None = None
        self._touched_bytes = 0

    def read(self, part: Part) -> torch.Tensor:
        tensor = part.allocate("cpu")
        for piece in split(part.region()) if part.size_bytes else ():
            self._shard.check_unchanged()  # Reading past the end of a mapped file would end the process.
            if self._file is None or self._touched_bytes > _MAX_MAPPED_BYTES:
                self._file, self._touched_bytes = safetensors.safe_open(self._shard.path, "pt", backend="mmap"), 0
            self._touched_bytes += piece.region.span_bytes
            stored = self._file.get_tensor(part.entry.name).view(-1).view(torch.uint8)
            piece.copy(stored[piece.region.offset - part.entry.offset :], tensor)
        return tensor


def read(parts: Sequence[Part]) -> Tensors:
    for shard, its_parts in itertools.groupby(parts, lambda part: part.entry.shard):
        mapping = _Mapping(shard)
        with safetensors.safe_open(shard.path, "pt", backend="pread") as file:
            for part in its_parts:
                # With pread, the package reads all of a tensor to give a slice of it, and cannot give F4.
                if part.slices is None and part.entry.dtype != torch.float4_e2m1fn_x2:
                    yield part, file.get_tensor(part.entry.name)
                else:
                    yield part, mapping.read(part)
