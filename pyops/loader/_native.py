"""The `native` backend: allocates tensors a little ahead of the caller, and has csrc/reader fill them."""

import os
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

import torch

from pyops.loader._files import CheckpointError, Shard
from pyops.loader._plan import Tensors, TensorSlice

try:
    from pyops.loader import _reader
except ImportError as error:
    WHY_MISSING: str | None = (
        f"pyops' native reader is not compiled for Python {sys.version_info.major}.{sys.version_info.minor} "
        f"({error}): install pyops again under this Python"
    )
else:
    WHY_MISSING = None

_PIECE_BYTES = 2 << 20  # a huge page
# A disk needs several requests at once to reach its speed, however few the cores, and more with no read-ahead.
_MIN_THREADS, _MAX_THREADS = 8, 16
# What may be under way at once.
_AHEAD_BYTES = 256 << 20
_AHEAD_TENSORS = 256
_AHEAD_FILES = 4


class _Request(NamedTuple):
    part: TensorSlice
    tensor: torch.Tensor
    stream: torch.cuda.Stream | None  # the one that the tensor was allocated on
    opened_file: bool


class _ReadAhead:
    def __init__(self, parts: Sequence[TensorSlice], device: torch.device, direct_io: bool) -> None:
        self._device = device
        self._direct_io = direct_io
        self._waiting = deque(parts)
        self._requests: deque[_Request] = deque()
        self._most_requests = _AHEAD_TENSORS
        self._ahead_bytes = 0
        self._ahead_files = 0
        self._shard: Shard | None = None
        self._file: _reader.File | None = None
        uploads = device.type == "cuda"
        cores = len(os.sched_getaffinity(0)) - 2 * uploads  # The caller and the driver need theirs.
        num_threads = _MAX_THREADS if direct_io else min(max(cores, _MIN_THREADS), _MAX_THREADS)
        # A smaller piece stays in a core's cache until the GPU has fetched it, but each costs two calls to the driver.
        piece_bytes = _PIECE_BYTES - _PIECE_BYTES // 4 * uploads
        self._reader = _reader.Reader(num_threads, piece_bytes, device.index if uploads else None)

    def next_tensor(self) -> tuple[TensorSlice, torch.Tensor]:
        if not self._requests:
            self._submit()
        self._fill()
        part, tensor, stream, opened_file = self._requests.popleft()
        try:
            self._reader.take()
        except EOFError as error:
            raise CheckpointError(f"{part.info.shard.path} was cut short while it was being read: {error}") from None
        except OSError as error:
            raise _with_path(error, part.info.shard) from None
        self._ahead_bytes -= part.size_bytes
        self._ahead_files -= opened_file
        self._fill()
        if stream is not None and (current := torch.cuda.current_stream(self._device)) != stream:
            tensor.record_stream(current)  # Or freeing it would not wait for the caller's work.
        return part, tensor

    def close(self) -> None:
        self._reader.close()
        self._requests.clear()
        self._file = None

    def _fill(self) -> None:
        try:
            while self._waiting and self._has_room_for(self._waiting[0]):
                self._submit()
        except torch.OutOfMemoryError:  # By the time that the tensor is asked for, the caller may have made room.
            self._most_requests = len(self._requests)

    def _has_room_for(self, part: TensorSlice) -> bool:
        if len(self._requests) >= self._most_requests or self._ahead_files >= _AHEAD_FILES:
            return False
        if self._device.type == "cuda":  # However large, it is allocated while the one before it is read.
            return not self._requests or self._ahead_bytes - self._requests[0].part.size_bytes < _AHEAD_BYTES
        return self._ahead_bytes + part.size_bytes <= _AHEAD_BYTES  # A larger one waits until it is asked for.

    def _submit(self) -> None:
        tensor = self._waiting[0].allocate(self._device)
        part = self._waiting.popleft()
        shard = part.info.shard
        opens_file = shard is not self._shard
        if opens_file or self._file is None:
            try:
                self._shard, self._file = shard, _reader.File(os.fsencode(shard.path), self._direct_io)
            except OSError as error:
                raise _with_path(error, shard) from None

        stream = event = None
        if tensor.is_cuda:
            # torch hands out memory that work already queued on this stream may still be using.
            stream = torch.cuda.current_stream(self._device)
            event = stream.record_event()
        after = 0 if event is None else event.cuda_event
        self._reader.submit((tensor, event), self._file, *part.region(), tensor.data_ptr(), after)
        self._requests.append(_Request(part, tensor, stream, opens_file))
        self._ahead_bytes += part.size_bytes
        self._ahead_files += opens_file


def _with_path(error: OSError, shard: Shard) -> OSError:
    return OSError(error.errno, error.strerror, str(shard.path))


def read(parts: Sequence[TensorSlice], device: torch.device, *, direct_io: bool) -> Tensors:
    """`device` is the CPU, or a CUDA device with its index."""
    with closing(_ReadAhead(parts, device, direct_io)) as ahead:
        for _ in parts:
            yield ahead.next_tensor()
