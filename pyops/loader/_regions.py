"""Where the bytes of a tensor, or of a slice of one, are in a file."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

_PIECE_BYTES = 32 << 20
_GAP_BYTES = 16 << 10  # Reading through a shorter gap is quicker than handling one more piece in Python.


class Region(NamedTuple):
    """Runs of adjacent bytes, at the points of a grid."""

    offset: int  # of the first run
    run_bytes: int
    axes: tuple[tuple[int, int], ...] = ()  # counts and strides in bytes, outermost first

    @property
    def size_bytes(self) -> int:
        return self.run_bytes * math.prod(count for count, _ in self.axes)

    @property
    def span_bytes(self) -> int:
        """From the first byte to the last, gaps included."""
        return self.run_bytes + sum((count - 1) * stride for count, stride in self.axes)

    @property
    def longest_gap_bytes(self) -> int:
        inner_spans = (self._replace(axes=self.axes[depth + 1 :]).span_bytes for depth in range(len(self.axes)))
        return max((stride - span for (_, stride), span in zip(self.axes, inner_spans, strict=True)), default=0)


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
