"""Keeps the tensors that a caller has dropped from staying in the process's memory.

glibc serves blocks of up to 32 MiB from its heap. If the caller keeps small tensors from among them, as an engine keeps
scales, the holes between those fit no later block, and the heap grows with the checkpoint.
"""

import ctypes

_LARGEST_HEAP_BLOCK_BYTES = 32 << 20
_TRIM_EVERY_BYTES = 128 << 20

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


class HeapTrimmer:
    def __init__(self) -> None:
        self._untrimmed_bytes = 0

    def count(self, allocated_bytes: int) -> None:
        if allocated_bytes <= _LARGEST_HEAP_BLOCK_BYTES:
            self._untrimmed_bytes += allocated_bytes
        if _malloc_trim and self._untrimmed_bytes >= _TRIM_EVERY_BYTES:
            _malloc_trim(ctypes.c_size_t(0))
            self._untrimmed_bytes = 0
