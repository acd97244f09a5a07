"""A seeded safetensors checkpoint: writing it, moving it in and out of the page cache, and checking a load of it.

A tensor is a series of windows on one pool of random bytes, at places that follow from its name. Writing therefore runs
at the speed of a copy in a few MiB of memory, and a load is checked on its own device without reading the files again.
"""

import json
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.loading.layouts import Spec

NamedTensors = Iterable[tuple[str, torch.Tensor]]
Slicer = Callable[[str, tuple[int, ...]], tuple[slice, ...] | None]

_WINDOW_BYTES = 8 << 20
_DTYPE_NAMES = {torch.bfloat16: "BF16", torch.uint8: "U8"}


class WrongResult(Exception):
    """A load differs from what was written."""


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    layout: Callable[[], list[Spec]]  # A function, so that a process holds no long list while its memory is measured.
    num_shards: int

    @property
    def files(self) -> list[str]:
        count = self.num_shards
        return [str(self.folder / f"model-{i + 1:05}-of-{count:05}.safetensors") for i in range(count)]

    @property
    def size_bytes(self) -> int:
        return sum(spec.size_bytes for spec in self.layout())

    def write(self) -> None:
        """Writes the shards and their index, and waits for the disk, so that no write-back runs beside a load."""
        shards = dict(zip(self.files, _split(self.layout(), self.num_shards), strict=True))
        pool = memoryview(_pool().numpy())
        self._for_each_file(lambda path: _write_shard(path, shards[path], pool))
        weight_map = {spec.name: Path(path).name for path, specs in shards.items() for spec in specs}
        index = {"metadata": {"total_size": self.size_bytes}, "weight_map": weight_map}
        (self.folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))

    def cache(self) -> None:
        self._for_each_file(_cache)

    def evict(self) -> None:
        self._for_each_file(_evict)

    def check(self, tensors: NamedTensors, device: torch.device, slicer: Slicer | None = None) -> int:
        """Requires every tensor once, on `device`, with the bytes that were written. Returns how many bytes that is."""
        awaited = {spec.name: spec for spec in self.layout()}
        pool = _pool().to(device)
        size_bytes = 0
        for name, tensor in tensors:
            if (spec := awaited.pop(name, None)) is None:
                raise WrongResult(f"{name} came twice, or was never written")
            expected = torch.cat([pool[window] for window in _windows(spec)]).view(spec.dtype).view(spec.shape)
            if slicer is not None and (slices := slicer(name, spec.shape)) is not None:
                expected = expected[slices]
            if _describe(tensor) != _describe(expected):
                raise WrongResult(f"{name} is {_describe(tensor)}, not {_describe(expected)}")
            if expected.view(torch.uint8).bitwise_xor_(tensor.view(torch.uint8)).max():  # torch.equal is slow on a CPU.
                raise WrongResult(f"{name} has other bytes than were written")
            size_bytes += tensor.nbytes
        if awaited:
            raise WrongResult(f"{next(iter(awaited))} is missing, of {len(awaited)} in all")
        return size_bytes

    def _for_each_file(self, action: Callable[[str], None]) -> None:
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(action, self.files))


def _pool() -> torch.Tensor:
    words = torch.empty(2 * _WINDOW_BYTES // 8, dtype=torch.int64)
    return words.random_(-(2**63), None, generator=torch.Generator().manual_seed(0)).view(torch.uint8)


def _windows(spec: Spec) -> Iterator[slice]:
    for offset in range(0, spec.size_bytes, _WINDOW_BYTES):
        start = zlib.crc32(f"{spec.name} {offset}".encode()) % _WINDOW_BYTES
        yield slice(start, start + min(_WINDOW_BYTES, spec.size_bytes - offset))


def _describe(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"


def _split(specs: list[Spec], num_shards: int) -> list[list[Spec]]:
    """Runs of about equal size."""
    total_bytes, offset = sum(spec.size_bytes for spec in specs), 0
    shards: list[list[Spec]] = [[] for _ in range(num_shards)]
    for spec in specs:
        shards[offset * num_shards // total_bytes].append(spec)
        offset += spec.size_bytes
    return shards


def _write_shard(path: str, specs: list[Spec], pool: memoryview) -> None:
    specs = sorted(specs, key=lambda spec: (-spec.dtype.itemsize, spec.name))  # as safetensors orders them
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for spec in specs:
        start, end = end, end + spec.size_bytes
        entries[spec.name] = {"dtype": _DTYPE_NAMES[spec.dtype], "shape": spec.shape, "data_offsets": [start, end]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with open(path, "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.writelines(pool[window] for spec in specs for window in _windows(spec))
        file.flush()
        os.fsync(file.fileno())


def _cache(path: str) -> None:
    with open(path, "rb") as file, open(os.devnull, "wb") as sink:
        while os.sendfile(sink.fileno(), file.fileno(), None, 1 << 30):  # Reads pages without copying them out.
            pass


def _evict(path: str) -> None:
    with open(path, "rb") as file:
        os.fsync(file.fileno())  # Dirty pages would stay.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
