"""The `runai` backend: the Run:ai Model Streamer reads spans of bytes into its ring of buffers in host memory."""

import itertools
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from types import ModuleType
from typing import Any

import torch

from pyops._environment import require
from pyops.loader._regions import Piece, split
from pyops.loader._slices import Part, Tensors

_RING_BYTES = 256 << 20
_FILES_AT_ONCE = 16  # The streamer may open all that it is given.


def import_streamer() -> ModuleType:
    return require("runai_model_streamer", package="runai-model-streamer", extra="runai", purpose="The runai backend")


def read(parts: Sequence[Part], *, borrow: bool) -> Tensors:
    """With `borrow`, a tensor may be a view of the streamer's buffers, which the next one overwrites."""
    files = [list(its_parts) for _, its_parts in itertools.groupby(parts, lambda part: part.entry.shard)]
    with import_streamer().FileStreamer() as streamer:
        for first in range(0, len(files), _FILES_AT_ONCE):
            yield from _read_files(streamer, files[first : first + _FILES_AT_ONCE], borrow=borrow)


def _read_files(streamer: Any, files: list[list[Part]], *, borrow: bool) -> Tensors:
    def pieces_of(part: Part) -> list[Piece]:
        region = part.region()
        return [Piece(0, region)] if borrow and not region.axes else list(split(region))

    spans = [[(part, piece) for part in parts for piece in pieces_of(part)] for parts in files]
    requests = []
    for number, its_spans in enumerate(spans):
        regions = [piece.region for _, piece in its_spans]
        offsets, sizes = [region.offset for region in regions], [region.span_bytes for region in regions]
        requests.append(import_streamer().FileChunks(number, str(files[number][0].entry.shard.path), offsets, sizes))
    ring_bytes = max(_RING_BYTES, *(max(request.sizes) for request in requests))
    streamer.stream_files(requests, memory_limit=ring_bytes, owned=False)

    # The streamer can be told to give spans out of order.
    pieces_left = Counter(part.entry.name for its_spans in spans for part, _ in its_spans)
    unfinished: dict[str, torch.Tensor] = {}
    with closing(streamer.get_chunks()) as chunks:
        for number, position, span in chunks:
            part, piece = spans[number][position]
            name, dtype = part.entry.name, part.entry.dtype
            if borrow and 0 < part.size_bytes == piece.region.run_bytes and span.data_ptr() % dtype.itemsize == 0:
                yield part, span.view(-1).view(dtype).view(part.shape)
                continue
            if name not in unfinished:
                unfinished[name] = part.allocate("cpu")
            piece.copy(span, unfinished[name])
            pieces_left[name] -= 1
            if pieces_left[name] == 0:
                yield part, unfinished.pop(name)
