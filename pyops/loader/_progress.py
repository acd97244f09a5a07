"""A progress bar in bytes, on rank 0's standard error."""

import io
import os
import sys
import threading
from contextlib import suppress
from typing import Any

import torch
from tqdm import tqdm

_STYLE: dict[str, Any] = {"desc": "Loading weights", "unit": "B", "unit_scale": True, "miniters": 1}
_LINE_FORMAT = "{l_bar} {n_fmt}B/{total_fmt}B [{elapsed}<{remaining}, {rate_fmt}]"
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


class _Lines(_Bar):
    """For a log file, where a bar's carriage returns would pile up on one line."""

    _shown_bytes: float | None = None

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if self.n != self._shown_bytes:
            with suppress(OSError, ValueError):  # A log that has been closed is no reason to fail a load.
                print(self, file=sys.stderr, flush=True)
        self._shown_bytes, self.mininterval = self.n, _LINE_SECONDS


def progress_bar(total_bytes: int, progress: bool | None) -> _Bar:
    if (progress is not None and not progress) or sys.stderr is None or not _is_first_rank():
        return DisabledTqdm()
    options = {"total": total_bytes, "delay": 0.0 if progress else _QUIET_SECONDS, **_STYLE}
    with suppress(AttributeError, ValueError):  # A program may have replaced or closed standard error.
        if sys.stderr.isatty():
            return _Bar(**options)
    # What tqdm writes by itself, such as a last newline, goes nowhere.
    return _Lines(**options, file=io.StringIO(), bar_format=_LINE_FORMAT, mininterval=0, smoothing=0)


def _is_first_rank() -> bool:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank() == 0
    return os.environ.get("RANK", "0").strip() in ("", "0")
