"""The examples run as their docstrings say."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

from tests.gpt_oss.checkpoints import write_checkpoint


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_engine_step(capsys, monkeypatch, tmp_path, has_checkpoint, device):
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    script = str(Path(__file__).parents[1] / "examples/engine_step.py")
    monkeypatch.setattr(sys, "argv", [script, str(write_checkpoint(tmp_path))] if has_checkpoint else [script])
    runpy.run_path(script, run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    assert [f"on {device}:" in line for line in lines] == [True, True]
    assert max(float(line.split()[-1]) for line in lines) < {"cpu": 1e-5, "cuda": 0.05}[device]
