"""Plans a read: the slice of a stored tensor that is wanted, and where in its file those bytes are."""

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, NamedTuple

import torch

from pyops._utils.messages import quoted
from pyops.loader._files import TensorInfo

Slicer = Callable[[str, tuple[int, ...]], tuple[slice | EllipsisType, ...] | slice | None]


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


@dataclass(eq=False, slots=True)
class TensorSlice:
    """A stored tensor, or a slice of one."""

    info: TensorInfo
    shape: tuple[int, ...]
    size_bytes: int
    slices: tuple[slice, ...] | None  # one for each dimension, within its bounds; None for the whole

    def allocate(self, device: torch.device | str) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.info.dtype, device=device)

    def copy_from(self, whole: torch.Tensor) -> torch.Tensor:
        """This part of the stored tensor, in host memory of its own."""
        return self.allocate("cpu").copy_(whole if self.slices is None else whole[self.slices])

    def region(self) -> Region:
        """Its bytes in a safetensors file, in as few runs and axes as will describe them."""
        offset = self.info.offset
        if self.slices is None or self.size_bytes == 0:
            return Region(offset, self.size_bytes)
        run_bytes = size_stride = self.info.dtype.itemsize
        axes: list[tuple[int, int]] = []  # innermost first
        for size, cut, count in reversed(list(zip(self.info.shape, self.slices, self.shape, strict=True))):
            offset += cut.start * size_stride
            stride = cut.step * size_stride
            size_stride *= size
            if count == 1:
                continue
            if not axes and stride == run_bytes:
                run_bytes *= count
            elif axes and stride == math.prod(axes[-1]):
                axes[-1] = (axes[-1][0] * count, axes[-1][1])
            else:
                axes.append((count, stride))
        return Region(offset, run_bytes, tuple(reversed(axes)))


Tensors = Generator[tuple[TensorSlice, torch.Tensor], None, None]  # what a backend gives


def slice_of(info: TensorInfo, chosen: object) -> TensorSlice:
    """`chosen` is what a `Slicer` returns."""
    if chosen is not None:
        slices = _normalise(chosen, info)
        shape = tuple(len(range(cut.start, cut.stop, cut.step)) for cut in slices)
        if shape != info.shape:
            return TensorSlice(info, shape, math.prod(shape) * info.dtype.itemsize, slices)
    return TensorSlice(info, info.shape, info.size_bytes, None)


def _normalise(chosen: object, info: TensorInfo) -> tuple[slice, ...]:
    def message(rule: str) -> str:
        return f"slicer gave {quoted(chosen)} for {info.name!r} of shape {list(info.shape)}, and must give {rule}"

    cuts: list[Any] = list(chosen) if isinstance(chosen, tuple | list) else [chosen]
    ellipses = [position for position, cut in enumerate(cuts) if cut is ...]
    padding = ellipses[0] if ellipses else len(cuts)
    del cuts[padding : padding + 1]
    if not all(isinstance(cut, slice) for cut in cuts):
        raise TypeError(message("a tuple of slices, or None"))
    if len(cuts) > len(info.shape):
        raise ValueError(message("no more slices than dimensions"))
    cuts[padding:padding] = [slice(None)] * (len(info.shape) - len(cuts))
    try:
        if any(cut.step is not None and cut.step < 1 for cut in cuts):
            raise ValueError(message("positive steps"))
        return tuple(slice(*cut.indices(size)) for cut, size in zip(cuts, info.shape, strict=True))
    except TypeError:
        raise TypeError(message("slices of integers")) from None
