"""The `runai` backend: the Run:ai Model Streamer reads ranges of bytes into its ring of buffers in host memory."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import closing
from types import ModuleType
from typing import Any

import torch

from pyops._environment import require
from pyops.loader._slices import Part, Region, Tensors

_RING_BYTES = 512 << 20
_RANGE_BYTES = 32 << 20
_GAP_BYTES = 16 << 10  # Reading through a shorter gap is quicker than asking for one more range.


def import_streamer() -> ModuleType:
    return require("runai_model_streamer", package="runai-model-streamer", extra="runai", purpose="The runai backend")


def read(parts: Sequence[Part], *, borrow: bool) -> Tensors:
    """With `borrow`, a tensor may be a view of the streamer's buffers, which the next one overwrites."""
    runai = import_streamer()
    ranges = [list(_split(part.region(), whole=borrow)) for part in parts]
    # One request for each run of parts in a file. The streamer reports a range by its request and its place there.
    requests: list[Any] = []
    owners = []
    for shard, run in itertools.groupby(range(len(parts)), lambda number: parts[number].entry.shard):
        pieces = [(number, start, piece) for number in run for start, piece in ranges[number]]
        offsets, sizes = [piece.offset for *_, piece in pieces], [piece.span_bytes for *_, piece in pieces]
        requests.append(runai.FileChunks(len(requests), str(shard.path), offsets, sizes))
        owners.append(pieces)
    ring_bytes = max(_RING_BYTES, *(size for request in requests for size in request.sizes))

    unfinished: dict[int, torch.Tensor] = {}
    ranges_left = [len(each) for each in ranges]
    with runai.FileStreamer() as streamer:
        streamer.stream_files(requests, memory_limit=ring_bytes, owned=False)
        with closing(streamer.get_chunks()) as chunks:
            for request, position, buffer in chunks:
                number, start, piece = owners[request][position]
                part = parts[number]
                aligned = (buffer.data_ptr() | buffer.storage_offset()) % part.entry.dtype.itemsize == 0
                if borrow and aligned and 0 < part.size_bytes == piece.run_bytes:
                    yield part, buffer.view(-1).view(part.entry.dtype).view(part.shape)
                    continue
                if number not in unfinished:
                    unfinished[number] = part.allocate("cpu")
                _gather(buffer, piece, unfinished[number], start)
                ranges_left[number] -= 1
                if ranges_left[number] == 0:
                    yield part, unfinished.pop(number)


def _split(region: Region, *, whole: bool, start: int = 0) -> Iterator[tuple[int, Region]]:
    """Cuts a region into pieces of bounded span with no long gaps, each with its first byte's place in the tensor."""
    offset, run_bytes, axes = region
    if not axes:
        step = max(run_bytes, 1) if whole else _RANGE_BYTES
        for first in range(0, max(run_bytes, 1), step):
            yield start + first, Region(offset + first, min(step, run_bytes - first))
        return
    (count, stride), row = axes[0], Region(offset, run_bytes, axes[1:])
    if stride - row.size_bytes >= _GAP_BYTES * max(1, row.size_bytes // run_bytes) or stride > _RANGE_BYTES:
        for i in range(count):
            yield from _split(row._replace(offset=offset + i * stride), whole=False, start=start + i * row.size_bytes)
    else:
        rows = _RANGE_BYTES // stride
        for i in range(0, count, rows):
            piece = Region(offset + i * stride, run_bytes, ((min(rows, count - i), stride), *row.axes))
            yield start + i * row.size_bytes, piece


def _gather(buffer: torch.Tensor, piece: Region, tensor: torch.Tensor, start: int) -> None:
    if piece.size_bytes:
        counts, strides = zip(*piece.axes, (piece.run_bytes, 1), strict=True)
        out = tensor.view(-1).view(torch.uint8)[start : start + piece.size_bytes]
        out.view(counts).copy_(buffer.as_strided(counts, strides))
