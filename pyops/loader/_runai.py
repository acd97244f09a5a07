"""The `runai` backend: the Run:ai Model Streamer reads spans of bytes into its ring of buffers in host memory."""

import itertools
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from types import ModuleType

import torch

from pyops._utils.environment import require
from pyops.loader._regions import Piece, split
from pyops.loader._slices import Part, Tensors

_RING_BYTES = 256 << 20
_PIECES_AT_ONCE = 16_384
_FILES_AT_ONCE = 16  # The streamer may open all that it is given.


def import_streamer() -> ModuleType:
    return require("runai_model_streamer", package="runai-model-streamer", extra="runai", purpose="The runai backend")


def read(parts: Sequence[Part], *, borrow: bool) -> Tensors:
    """With `borrow`, a tensor may be a view of the streamer's buffers, which the next one overwrites."""
    unfinished: dict[str, torch.Tensor] = {}  # The streamer can be told to give spans out of order.
    copied_bytes: Counter[str] = Counter()
    with closing(_read_spans(parts, borrow=borrow)) as spans:
        for part, piece, span in spans:
            name, dtype = part.entry.name, part.entry.dtype
            is_whole = 0 < part.size_bytes == piece.region.run_bytes
            if borrow and is_whole and span.data_ptr() % dtype.itemsize == 0:
                yield part, span.view(-1).view(dtype).view(part.shape)
                continue
            if name not in unfinished:
                unfinished[name] = part.allocate("cpu")
            piece.copy(span, unfinished[name])
            copied_bytes[name] += piece.region.size_bytes
            if copied_bytes[name] == part.size_bytes:
                yield part, unfinished.pop(name)


def _read_spans(parts: Sequence[Part], *, borrow: bool) -> Generator[tuple[Part, Piece, torch.Tensor], None, None]:
    """Each piece with the bytes of its span, which last until the next is asked for."""
    runai = import_streamer()
    with runai.FileStreamer() as streamer:
        for batch in _batches(parts, borrow=borrow):
            requests = []
            for number, spans in enumerate(batch):
                regions = [piece.region for _, piece in spans]
                offsets, sizes = [region.offset for region in regions], [region.span_bytes for region in regions]
                requests.append(runai.FileChunks(number, str(spans[0][0].entry.shard.path), offsets, sizes))
            streamer.stream_files(requests, memory_limit=_RING_BYTES, owned=False)
            with closing(streamer.get_chunks()) as chunks:
                for number, position, span in chunks:
                    yield *batch[number][position], span


def _batches(parts: Sequence[Part], *, borrow: bool) -> Iterator[list[list[tuple[Part, Piece]]]]:
    """What to ask for at once: the pieces in each of a few files."""

    def pieces_of(part: Part) -> Iterable[Piece]:
        region = part.region()
        return [Piece(0, region)] if borrow and not region.axes and region.run_bytes <= _RING_BYTES else split(region)

    pieces = ((part, piece) for part in parts for piece in pieces_of(part))
    while some := list(itertools.islice(pieces, _PIECES_AT_ONCE)):
        files = [list(spans) for _, spans in itertools.groupby(some, lambda span: span[0].entry.shard)]
        for first in range(0, len(files), _FILES_AT_ONCE):
            yield files[first : first + _FILES_AT_ONCE]
