"""The `safetensors` backend, which reads with that package, into host memory."""

import itertools
from collections.abc import Sequence

import safetensors
import torch

from pyops.loader._slices import Part, Tensors

_MAX_MAPPED_BYTES = 256 << 20  # Pages that were read through a mapping count as this process's memory until it ends.


def read(parts: Sequence[Part]) -> Tensors:
    for shard, its_parts in itertools.groupby(parts, lambda part: part.entry.shard):
        with safetensors.safe_open(shard.path, "pt", backend="pread") as file:
            mapping, mapped_bytes = None, 0
            for part in its_parts:
                # With pread, the library reads all of a tensor to give a slice of it, and cannot give F4.
                if part.slices is None and part.entry.dtype != torch.float4_e2m1fn_x2:
                    yield part, file.get_tensor(part.entry.name)
                    continue
                shard.check_unchanged()
                if mapping is None or mapped_bytes > _MAX_MAPPED_BYTES:
                    mapping, mapped_bytes = safetensors.safe_open(shard.path, "pt", backend="mmap"), 0
                mapped_bytes += part.entry.size_bytes
                yield part, part.copy_from(mapping.get_tensor(part.entry.name))
