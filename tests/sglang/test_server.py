"""The flags on the command line, and the server that they start."""

import os
import subprocess
import sys

import requests
import torch
from sglang.srt.utils import kill_process_tree

from tests.engines import free_port, wait_for
from tests.gpt_oss.checkpoints import random_ids, write_checkpoint

from .support import LOAD_FORMAT, ROOT, SMALL, flags


def test_the_server_answers_and_describes_itself(tmp_path):
    port = free_port()
    options = SMALL | {"model_path": write_checkpoint(tmp_path / "model"), "host": "127.0.0.1", "port": port}
    options["admin_api_key"] = key = "for-this-test"  # to update the weights
    command = [sys.executable, "-m", "sglang.launch_server", *flags(options), "--skip-server-warmup"]
    env = os.environ | {"DESCRIPTION": str(tmp_path / "description.pt")}
    server = subprocess.Popen([*command, "--quantization", "pyops", "--load-format", LOAD_FORMAT], cwd=ROOT, env=env)

    def ask(path, body=None):
        url, headers = f"http://127.0.0.1:{port}/{path}", {"Authorization": f"Bearer {key}"}
        response = requests.request("POST" if body else "GET", url, json=body, headers=headers, timeout=300)
        response.raise_for_status()
        return response

    try:
        wait_for(server, f"http://127.0.0.1:{port}/model_info", timeout=300)
        ask("model_info")
        sampling = {"temperature": 0, "max_new_tokens": 5}
        reply = ask("generate", {"input_ids": random_ids(30), "sampling_params": sampling}).json()
        assert len(reply["output_ids"]) == 5
        assert ask("server_info").json()["quantization"] == "pyops"
        assert ask("update_weights_from_disk", {"model_path": str(options["model_path"])}).json()["success"]
        again = ask("generate", {"input_ids": random_ids(30), "sampling_params": sampling}).json()
        assert again["output_ids"] == reply["output_ids"]
    finally:
        kill_process_tree(server.pid)
        server.wait()
    description = torch.load(tmp_path / "description.pt")
    parts = [description[part] for part in ("model", "attention", "loader")]
    assert parts == [
        "PyopsGptOssForCausalLM",
        "PyopsBackend",
        "PyopsLoader" if LOAD_FORMAT == "pyops" else "DefaultModelLoader",
    ]
