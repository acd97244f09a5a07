"""Ctrl-C, sent to a real `pyops` command that cannot go on by itself."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from tests.loader.mock_hub import REPOSITORY, MockHub
from tests.loader.support import save

MODULE, SCRIPT = [sys.executable, "-m", "pyops"], [str(Path(sys.executable).with_name("pyops"))]
PATIENCE_S = 120

# Stand-ins for torch whose import never ends. As the real one's can, they swallow exceptions or stay in native code.
STUCK_IMPORTS = {
    "python": "import time\nwhile True:\n try: print(flush=True); time.sleep(999)\n except BaseException: pass",
    "native": "import hashlib; print(flush=True); hashlib.pbkdf2_hmac('sha512', b'', b'', 2**31 - 1)",
}


@contextmanager
def running(command, sigint=signal.SIG_DFL, **variables):
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | variables,
        preexec_fn=lambda: signal.signal(signal.SIGINT, sigint),
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def interrupt(process):
    process.send_signal(signal.SIGINT)
    _, errors = process.communicate(timeout=PATIENCE_S)
    return process.returncode, errors.strip()


def with_torch(folder, source):
    (folder / "torch.py").write_text(source)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


@pytest.mark.parametrize("stuck_in", STUCK_IMPORTS)
@pytest.mark.parametrize("command", [MODULE, SCRIPT], ids=["module", "script"])
def test_while_torch_is_imported(tmp_path, command, stuck_in):
    with running([*command, "info"], **with_torch(tmp_path, STUCK_IMPORTS[stuck_in])) as process:
        process.stdout.readline()
        assert interrupt(process) == (130, "")


@pytest.mark.parametrize(
    ("command", "sigint", "handler"),
    [
        ([sys.executable, "-c", "import pyops", "pyops"], signal.SIG_DFL, signal.default_int_handler),
        ([*MODULE, "info"], signal.SIG_IGN, signal.SIG_IGN),
    ],
    ids=["another_program", "background_job"],
)
def test_sigint_is_otherwise_left_alone(tmp_path, command, sigint, handler):
    probe = with_torch(tmp_path, "import signal; print(repr(signal.getsignal(signal.SIGINT))); raise SystemExit")
    with running(command, sigint, **probe) as process:
        assert process.stdout.read().strip() == repr(handler)


def test_during_a_download_which_the_next_run_completes(tmp_path):
    save(tmp_path / "upstream/model.safetensors", {"w": torch.ones(3)})
    hub, has_begun, may_end = MockHub(), threading.Event(), threading.Event()
    hub.publish(tmp_path / "upstream")
    hub.on_download = lambda name, content: (has_begun.set(), may_end.wait(), content)[-1]
    command = [*MODULE, "inspect", REPOSITORY]
    variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "cache")}
    variables |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DOWNLOAD_TIMEOUT": "999", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    try:
        with running(command, **variables) as process:
            assert has_begun.wait(PATIENCE_S)
            assert interrupt(process) == (130, "")
        assert not list(tmp_path.rglob("*.incomplete"))
        may_end.set()
        with running(command, **variables) as process:
            assert process.stdout.read().endswith("1 file, 1 tensor, 12 B (12 bytes)\n")
    finally:
        may_end.set()
        hub.stop()
