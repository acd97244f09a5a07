"""Reads into host memory through a library: safetensors, the Run:ai Model Streamer, or torch for its pickles."""

import itertools
import os
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from types import ModuleType
from typing import NamedTuple

import safetensors
import torch

from pyops._utils.environment import require
from pyops.loader import _pickle
from pyops.loader._files import Shard
from pyops.loader._plan import Region, Tensors, TensorSlice

_MAX_MAPPED_BYTES = 256 << 20
_PIECE_BYTES = 32 << 20
_GAP_BYTES = 16 << 10  # Reading through a shorter gap is quicker than handling one more piece in Python.
# For Run:ai, which reads spans into a ring of buffers:
_RING_BYTES = 256 << 20
_PIECES_AT_ONCE = 16_384
_FILES_AT_ONCE = 16  # The streamer may open all that it is given.


def read_pickles(parts: Sequence[TensorSlice]) -> Tensors:
    """Copies in host memory. A file stays mapped while there is more to come from it, and little has been read."""
    last_of_file = {part.info.shard: part for part in parts}
    last_of_tensor = {part.info: part for part in parts}
    loaded: dict[Shard, dict[str, torch.Tensor]] = {}
    copied_bytes = 0
    for shard, its_parts in itertools.groupby(parts, lambda part: part.info.shard):
        if copied_bytes > _MAX_MAPPED_BYTES:
            loaded, copied_bytes = {}, 0
        for part in its_parts:
            shard.check_unchanged()  # Reading past the end of a mapped file would end the process.
            if shard not in loaded:
                loaded[shard] = _pickle.load(shard)[0]
            copied_bytes += part.info.size_bytes
            take = loaded[shard].pop if part is last_of_tensor[part.info] else loaded[shard].__getitem__
            yield part, part.copy_from(take(part.info.name))
        if part is last_of_file[shard] or not shard.is_mappable:
            del loaded[shard]


class Piece(NamedTuple):
    """Some of a region, for a library that can only read spans."""

    start: int  # the place of its first byte in the tensor
    region: Region

    def copy(self, span: torch.Tensor, tensor: torch.Tensor) -> None:
        """From the bytes of its span to their place in the tensor."""
        _, run_bytes, axes = self.region
        if run_bytes:
            counts, strides = zip(*axes, (run_bytes, 1), strict=True)
            out = tensor.view(-1).view(torch.uint8)[self.start : self.start + self.region.size_bytes]
            out.view(counts).copy_(span.as_strided(counts, strides))


def split(region: Region, start: int = 0) -> Iterator[Piece]:
    """At least one piece, each of bounded span and with short gaps."""
    offset, run_bytes, axes = region
    if not axes:
        for first in range(0, max(run_bytes, 1), _PIECE_BYTES):
            yield Piece(start + first, Region(offset + first, min(_PIECE_BYTES, run_bytes - first)))
        return
    (count, stride), row = axes[0], Region(offset, run_bytes, axes[1:])
    if stride > _PIECE_BYTES or region.longest_gap_bytes >= _GAP_BYTES:
        for i in range(count):
            yield from split(row._replace(offset=offset + i * stride), start + i * row.size_bytes)
    else:
        step = _PIECE_BYTES // stride
        for i in range(0, count, step):
            rows = Region(offset + i * stride, run_bytes, ((min(step, count - i), stride), *row.axes))
            yield Piece(start + i * row.size_bytes, rows)


def check_safetensors() -> None:
    if tuple(map(int, (version := safetensors.__version__).split(".")[:2])) < (0, 8):  # for backend="pread"
        raise ImportError(f"The safetensors backend needs safetensors 0.8, not {version}: pip install -U safetensors")


def read_safetensors(parts: Sequence[TensorSlice]) -> Tensors:
    for shard, its_parts in itertools.groupby(parts, lambda part: part.info.shard):
        # The package's other way is a memory map, where a file that is cut short ends the process.
        with safetensors.safe_open(shard.path, "pt", backend="pread") as file:
            for part in its_parts:
                # This way, it reads all of a tensor to give a slice of it, and cannot give F4.
                if part.slices is None and part.info.dtype != torch.float4_e2m1fn_x2:
                    yield part, file.get_tensor(part.info.name)
                else:
                    yield part, _read_in_pieces(part)


def _read_in_pieces(part: TensorSlice) -> torch.Tensor:
    tensor = part.allocate("cpu")
    with open(part.info.shard.path, "rb", buffering=0) as file:
        for piece in split(part.region()):
            span = torch.empty(piece.region.span_bytes, dtype=torch.uint8, device="cpu")
            if os.preadv(file.fileno(), [span.numpy().data], piece.region.offset) < len(span):
                raise EOFError(f"{file.name} ends inside {part.info.name!r}")
            piece.copy(span, tensor)
    return tensor


def import_streamer() -> ModuleType:
    return require("runai_model_streamer", package="runai-model-streamer", extra="runai", purpose="The runai backend")


def read_runai(parts: Sequence[TensorSlice], *, borrow: bool) -> Tensors:
    """With `borrow`, a tensor may be a view of the streamer's buffers, which the next one overwrites."""
    unfinished: dict[TensorSlice, torch.Tensor] = {}  # The streamer can be told to give spans out of order.
    copied_bytes: Counter[TensorSlice] = Counter()
    with closing(_read_spans(parts, borrow=borrow)) as spans:
        for part, piece, span in spans:
            dtype = part.info.dtype
            is_whole = 0 < part.size_bytes == piece.region.run_bytes
            if borrow and is_whole and span.data_ptr() % dtype.itemsize == 0:
                yield part, span.view(-1).view(dtype).view(part.shape)
                continue
            if part not in unfinished:
                unfinished[part] = part.allocate("cpu")
            piece.copy(span, unfinished[part])
            copied_bytes[part] += piece.region.size_bytes
            if copied_bytes[part] == part.size_bytes:
                yield part, unfinished.pop(part)


def _read_spans(
    parts: Sequence[TensorSlice], *, borrow: bool
) -> Generator[tuple[TensorSlice, Piece, torch.Tensor], None, None]:
    """Each piece with the bytes of its span, which last until the next is asked for."""
    runai = import_streamer()
    with runai.FileStreamer() as streamer:
        for batch in _batches(parts, borrow=borrow):
            requests = []
            for number, spans in enumerate(batch):
                regions = [piece.region for _, piece in spans]
                offsets, sizes = [region.offset for region in regions], [region.span_bytes for region in regions]
                requests.append(runai.FileChunks(number, str(spans[0][0].info.shard.path), offsets, sizes))
            streamer.stream_files(requests, memory_limit=_RING_BYTES, owned=False)
            with closing(streamer.get_chunks()) as chunks:
                for number, position, span in chunks:
                    yield *batch[number][position], span


def _batches(parts: Sequence[TensorSlice], *, borrow: bool) -> Iterator[list[list[tuple[TensorSlice, Piece]]]]:
    """What to ask for at once: the pieces in each of a few files."""

    def pieces_of(part: TensorSlice) -> Iterable[Piece]:
        region = part.region()
        return [Piece(0, region)] if borrow and not region.axes and region.run_bytes <= _RING_BYTES else split(region)

    pieces = ((part, piece) for part in parts for piece in pieces_of(part))
    while some := list(itertools.islice(pieces, _PIECES_AT_ONCE)):
        files = [list(spans) for _, spans in itertools.groupby(some, lambda span: span[0].info.shard)]
        for first in range(0, len(files), _FILES_AT_ONCE):
            yield files[first : first + _FILES_AT_ONCE]
