"""The native reader, from csrc/reader. It releases the GIL whenever it waits."""

from collections.abc import Sequence

class File:
    """Open for as long as Python or a request refers to it."""

    def __init__(self, path: bytes, direct: bool = False) -> None:
        """With `direct`, long runs bypass the page cache, where the file system allows that."""

class Reader:
    def __init__(self, num_threads: int, piece_bytes: int, device: int | None, /) -> None:
        """Destinations are on the CUDA device of this index, or without one in host memory."""

    def submit(
        self,
        owner: object,
        file: File,
        offset: int,
        run_bytes: int,
        axes: Sequence[tuple[int, int]],
        destination: int,
        after: int,
        /,
    ) -> None:
        """Starts reading a region to an address, once the GPU has passed the CUDA event `after` if that is not 0.

        `owner` is kept alive until the request is taken or the reader closed.
        """

    def take(self) -> None:
        """Waits for the oldest request. Raises OSError, EOFError or CUDA's RuntimeError if it failed."""

    def close(self) -> None:
        """Drops the requests, stops the threads and frees their buffers."""
