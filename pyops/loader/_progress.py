"""A progress bar in bytes, on rank 0's standard error."""

import os
import sys
import threading
import time
from contextlib import suppress
from typing import Any

import torch
from tqdm import tqdm

_LABEL = "Loading weights"
_QUIET_SECONDS = 1.0  # A load quicker than this shows nothing, unless asked to.
_LINE_SECONDS = 5.0


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # tqdm's monitor is a thread that outlives the bar.


_Bar.set_lock(threading.RLock())  # Making tqdm's own would settle multiprocessing's start method for the whole program.


class DisabledTqdm(_Bar):
    """A `tqdm_class` that shows nothing, whatever it is told."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.update(disable=True)
        super().__init__(*args, **kwargs)


class _Lines:
    """For a log file, where a bar's carriage returns would pile up on one line."""

    def __init__(self, total_bytes: int, delay: float) -> None:
        self._total_bytes = total_bytes
        self._done_bytes = 0
        self._shown_bytes: int | None = None
        self._started = time.monotonic()
        self._due = self._started + delay
        self.update(0)

    def update(self, size_bytes: int) -> None:
        self._done_bytes += size_bytes
        if time.monotonic() >= self._due:
            self._show()

    def close(self) -> None:
        if self._shown_bytes not in (None, self._done_bytes):
            self._show()

    def _show(self) -> None:
        now = time.monotonic()
        meter = (self._done_bytes, self._total_bytes, now - self._started)
        form = "{l_bar} {n_fmt}B/{total_fmt}B [{elapsed}<{remaining}, {rate_fmt}]"
        line = tqdm.format_meter(*meter, prefix=_LABEL, unit="B", unit_scale=True, bar_format=form)
        with suppress(OSError, ValueError):  # A log that has been closed is no reason to fail a load.
            print(line, file=sys.stderr, flush=True)
        self._shown_bytes, self._due = self._done_bytes, now + _LINE_SECONDS


def progress_bar(total_bytes: int, progress: bool | None) -> Any:
    """Something with `update(size_bytes)` and `close()`."""
    if (progress is not None and not progress) or sys.stderr is None or not _is_first_rank():
        return DisabledTqdm()
    delay = 0.0 if progress else _QUIET_SECONDS
    with suppress(AttributeError, ValueError):  # A program may have replaced or closed standard error.
        if sys.stderr.isatty():
            return _Bar(total=total_bytes, desc=_LABEL, unit="B", unit_scale=True, miniters=1, delay=delay)
    return _Lines(total_bytes, delay)


def _is_first_rank() -> bool:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank() == 0
    return os.environ.get("RANK", "0").strip() in ("", "0")
