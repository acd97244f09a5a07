"""The progress bar: in bytes, on rank 0, and fit for a log file."""

import io
import os
import pty
import subprocess
import sys
import threading

import pytest
import torch

from pyops import stream_weights
from pyops.loader import _progress
from tests.loader.support import save


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def shown(tmp_path, monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    path = save(tmp_path / "model.safetensors", {str(i): torch.ones(250_000) for i in range(4)})

    def load(kind=io.StringIO, **options):
        monkeypatch.setattr("sys.stderr", output := kind())
        list(stream_weights(path, **options))
        return output.getvalue()

    return load


def test_a_log_gets_whole_lines(shown, monkeypatch):
    monkeypatch.setattr(_progress, "_LINE_SECONDS", 0)
    text = shown(progress=True)
    assert "\r" not in text and "\x1b" not in text and text.endswith("\n")
    assert [line.split()[3] for line in text.splitlines()] == [
        f"{done}B/4.00MB" for done in ["0.00", "1.00M", "2.00M", "3.00M", "4.00M"]
    ]


def test_a_log_gets_few_lines_and_always_the_last(shown, monkeypatch):
    monkeypatch.setattr(_progress, "_LINE_SECONDS", 1e6)
    assert [line.split()[2] for line in shown(progress=True).splitlines()] == ["0%|", "100%|"]


def test_a_terminal_gets_one_bar_of_the_bytes_wanted(shown):
    threads = threading.active_count()
    text = shown(Terminal, progress=True, key_filter=lambda name: name != "0", slicer=lambda *_: (slice(125_000),))
    assert text.count("\n") == 1
    assert "100%" in text.rpartition("\r")[2] and "1.50M/1.50M" in text
    assert threading.active_count() == threads


@pytest.mark.parametrize("kind", [io.StringIO, Terminal])
def test_by_default_only_a_slow_load_shows(shown, monkeypatch, kind):
    monkeypatch.setattr(_progress, "_QUIET_SECONDS", 1e6)
    assert shown(kind) == ""
    monkeypatch.setattr(_progress, "_QUIET_SECONDS", 0)
    assert "100%" in shown(kind)
    assert shown(kind, progress=False) == ""


def test_only_rank_0_shows_it(shown, monkeypatch, tmp_path):
    monkeypatch.setenv("RANK", "3")
    assert shown(progress=True) == ""
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        assert "100%" in shown(progress=True)
    finally:
        torch.distributed.destroy_process_group()


def test_nothing_to_read(shown):
    assert "0.00B" in shown(progress=True, key_filter=lambda name: False)


class BrokenLog:
    def write(self, text):
        raise BrokenPipeError

    def getvalue(self):
        return "loaded"


def test_a_broken_log_does_not_fail_the_load(shown):
    assert shown(BrokenLog, progress=True) == "loaded"


def test_a_bar_leaves_the_choice_of_a_start_method_open(tmp_path):
    script = (
        "import multiprocessing as m, sys, pyops; list(pyops.stream_weights(sys.argv[1])); m.set_start_method('spawn')"
    )
    path = save(tmp_path / "model.safetensors", {"w": torch.ones(1)})
    ends = pty.openpty()
    try:
        assert subprocess.run([sys.executable, "-c", script, path], stderr=ends[1], timeout=120).returncode == 0
    finally:
        for end in ends:
            os.close(end)
