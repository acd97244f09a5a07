"""The examples run as their docstrings say."""

import runpy
import sys
from pathlib import Path

import pytest

from tests.gpt_oss.checkpoints import write_checkpoint


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_engine_step(capsys, monkeypatch, tmp_path, has_checkpoint):
    script = str(Path(__file__).parents[1] / "examples/engine_step.py")
    monkeypatch.setattr(sys, "argv", [script, str(write_checkpoint(tmp_path))] if has_checkpoint else [script])
    runpy.run_path(script, run_name="__main__")
    differences = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(differences) == 2
    assert max(differences) < 1e-4
