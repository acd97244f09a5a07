"""`vllm serve` answers OpenAI's own client."""

import itertools
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import openai
import requests
import torch

from tests.engines import free_port, wait_for
from tests.gpt_oss.checkpoints import write_checkpoint
from tests.tokenizers.checkpoints import harmony, harmony_encoding

from .support import HAS_GPU, KERNELS, ROOT, SMALL

ANSWER = "Hello from pyops"


@contextmanager
def serve(model, *flags):
    port = free_port()
    options = SMALL | {"host": "127.0.0.1", "port": port, "worker_extension_cls": "tests.vllm.engine.Probe"}
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *flags]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    env = os.environ | {"VLLM_SERVER_DEV_MODE": "1", "TORCH_COMPILE_DISABLE": "0" if HAS_GPU else "1"}
    server = subprocess.Popen([*command, *([] if HAS_GPU else ["--enforce-eager"])], cwd=ROOT, env=env)
    try:
        wait_for(server, f"http://127.0.0.1:{port}/health", timeout=60)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.send_signal(signal.SIGTERM)
        server.wait(60)


def test_a_chat(tmp_path):
    """The seeded model's vocabulary projection makes each token of one reply follow the last."""
    reply = f"assistant<|channel|>final<|message|>{ANSWER}<|return|>"
    ids = harmony_encoding().encode(reply, allowed_special="all")

    def script(weights):
        embedding, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
        for token, following in itertools.pairwise(ids):
            embedding[token] *= 4
            head[following] = embedding[token] / torch.linalg.vector_norm(embedding[token]) * 4

    model = harmony(write_checkpoint(tmp_path, edit=script, stop_ids=ids[-1:], vocab_size=201_088))
    with serve(model, "--quantization=pyops", "--load-format=pyops", "--tokenizer-mode=pyops") as url:

        def call_worker(method):
            return requests.post(f"{url}/collective_rpc", json={"method": method}, timeout=300).text

        chat = openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions
        request = {"model": str(model), "messages": [{"role": "user", "content": "Hi"}], "temperature": 0}
        call_worker("start_trace")
        [choice] = chat.create(**request, max_tokens=20).choices
        trace = call_worker("stop_trace")
        pieces = [chunk.choices[0].delta.content for chunk in chat.create(**request, max_tokens=20, stream=True)]

    assert (choice.message.content, choice.finish_reason) == (ANSWER, "stop")
    assert "".join(filter(None, pieces)) == ANSWER
    assert all(kernel in trace for kernel in KERNELS), trace
