"""The part of a stored tensor that is wanted."""

import math
from collections.abc import Callable, Generator
from types import EllipsisType
from typing import Any, NamedTuple

import torch

from pyops.loader._errors import quoted
from pyops.loader._files import Entry
from pyops.loader._regions import Region

Slicer = Callable[[str, tuple[int, ...]], tuple[slice | EllipsisType, ...] | slice | None]


class Part(NamedTuple):
    """A stored tensor, or a slice of one."""

    entry: Entry
    shape: tuple[int, ...]
    size_bytes: int
    slices: tuple[slice, ...] | None  # one for each dimension, within its bounds; None for the whole

    def allocate(self, device: torch.device | str) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.entry.dtype, device=device)

    def copy_from(self, whole: torch.Tensor) -> torch.Tensor:
        """This part of the stored tensor, in host memory of its own."""
        return self.allocate("cpu").copy_(whole if self.slices is None else whole[self.slices])

    def region(self) -> Region:
        """Its bytes in a safetensors file, in as few runs and axes as will describe them."""
        offset = self.entry.offset
        if self.slices is None or self.size_bytes == 0:
            return Region(offset, self.size_bytes)
        run_bytes = size_stride = self.entry.dtype.itemsize
        axes: list[tuple[int, int]] = []  # innermost first
        for size, cut, count in reversed(list(zip(self.entry.shape, self.slices, self.shape, strict=True))):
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


Tensors = Generator[tuple[Part, torch.Tensor], None, None]  # what a backend gives


def part_of(entry: Entry, slicer: Slicer | None) -> Part:
    chosen = None if slicer is None else slicer(entry.name, entry.shape)
    if chosen is not None:
        slices = _normalise(chosen, entry)
        shape = tuple(len(range(cut.start, cut.stop, cut.step)) for cut in slices)
        if shape != entry.shape:
            return Part(entry, shape, math.prod(shape) * entry.dtype.itemsize, slices)
    return Part(entry, entry.shape, entry.size_bytes, None)


def _normalise(chosen: object, entry: Entry) -> tuple[slice, ...]:
    def message(rule: str) -> str:
        return f"slicer gave {quoted(chosen)} for {entry.name!r} of shape {list(entry.shape)}, and must give {rule}"

    cuts: list[Any] = list(chosen) if isinstance(chosen, tuple | list) else [chosen]
    ellipses = [position for position, cut in enumerate(cuts) if cut is ...]
    padding = ellipses[0] if ellipses else len(cuts)
    del cuts[padding : padding + 1]
    if not all(isinstance(cut, slice) for cut in cuts):
        raise TypeError(message("a tuple of slices, or None"))
    if len(cuts) > len(entry.shape):
        raise ValueError(message("no more slices than dimensions"))
    cuts[padding:padding] = [slice(None)] * (len(entry.shape) - len(cuts))
    try:
        if any(cut.step is not None and cut.step < 1 for cut in cuts):
            raise ValueError(message("positive steps"))
        return tuple(slice(*cut.indices(size)) for cut, size in zip(cuts, entry.shape, strict=True))
    except TypeError:
        raise TypeError(message("slices of integers")) from None
