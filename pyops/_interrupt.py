"""Makes Ctrl-C end the `pyops` command at once. Other programs that import pyops keep their own handling.

A bare KeyboardInterrupt would not do: it waits for native calls and for other threads, and libraries may swallow it or
turn it into another error.
"""

import atexit
import contextlib
import os
import signal
import sys
import threading
import time
import traceback
from types import FrameType

STATUS = 128 + signal.SIGINT
_GRACE_S = 0.5  # for the stack to unwind, which deletes the partial file of a download


def exit_on_ctrl_c() -> None:
    """Leaves SIGINT alone if it is ignored, as in a script's background job, or already has a handler."""
    is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not is_default or threading.current_thread() is not threading.main_thread():
        return
    signal.signal(signal.SIGINT, _unwind)
    # That handler waits for the main thread to run Python again. The signal's number reaches the pipe without delay.
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    threading.Thread(target=_exit_after_grace, args=(reader,), daemon=True).start()


def _unwind(_number: int, frame: FrameType | None) -> None:
    with contextlib.suppress(OSError):
        os.write(2, b"\n")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    if any(each.f_code.co_filename.startswith("<frozen importlib") for each, _ in traceback.walk_stack(frame)):
        os._exit(STATUS)  # An exception aborts the process if it reaches torch's C++ during the import.
    atexit.register(os._exit, STATUS)
    raise KeyboardInterrupt


def _exit_after_grace(reader: int) -> None:
    while signal.SIGINT not in os.read(reader, 1):
        pass
    time.sleep(_GRACE_S)
    os._exit(STATUS)


def _is_command() -> bool:
    """The word before the program's arguments is its script, or its module's name."""
    program = sys.orig_argv[-len(sys.argv) :][:1]
    return any(os.path.basename(word).removeprefix("-m") == "pyops" for word in program)


# Both `pyops` and `python -m pyops` import the package, and with it torch, for seconds before they reach `cli.main`.
if _is_command():
    exit_on_ctrl_c()
