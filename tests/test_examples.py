"""The examples run as their docstrings say."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from pyops.gpt_oss import GptOss
from tests.cli.support import in_process
from tests.gpt_oss.checkpoints import write_checkpoint

EXAMPLES = Path(__file__).parents[1] / "examples"
cli = pytest.fixture(in_process)


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_engine_step(capsys, monkeypatch, tmp_path, has_checkpoint, device):
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    script = str(EXAMPLES / "engine_step.py")
    monkeypatch.setattr(sys, "argv", [script, str(write_checkpoint(tmp_path))] if has_checkpoint else [script])
    runpy.run_path(script, run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    assert [f"on {device}:" in line for line in lines] == [True, True]
    assert max(float(line.split()[-1]) for line in lines) < {"cpu": 1e-5, "cuda": 0.05}[device]


def test_finetune_lora(cli, tmp_path, device):
    """In a process of its own, because Trainer changes global state."""
    pytest.importorskip("trl")
    command = [sys.executable, "-m", "examples.finetune_lora", tmp_path]
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
    subprocess.run(command, cwd=EXAMPLES.parent, env=environment, timeout=300, check=True)

    tensors = load_file(tmp_path / "model.safetensors")
    assert tensors["model.layers.1.mlp.experts.down_proj_blocks"].dtype == torch.uint8
    assert not any("lora" in name for name in tensors)
    assert cli("generate", tmp_path, "Who wrote you?", "--device", "cpu").out == "A seed.\n"
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    [reply] = GptOss.from_pretrained(tmp_path, device="cpu").generate([tokenizer.encode("Two and two?<|end|>")], 20)
    assert tokenizer.decode(reply, skip_special_tokens=True) == "Four."
