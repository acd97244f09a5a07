"""The launcher starts LightLLM's whole server, whose spawned model process runs pyops' model."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import requests
import torch
from tokenizers import Tokenizer, models

from tests.engines import free_port, wait_for
from tests.gpt_oss.checkpoints import VOCAB_SIZE, random_ids, write_checkpoint
from tests.gpt_oss.support import load_reference, reference_logits
from tests.tokenizers.checkpoints import save

from .support import ENVIRONMENT, HAS_GPU, SMALL, TOLERANCES

NUM_NEW = 12


@contextmanager
def serve(model, log, **options):
    options |= SMALL | {"model_dir": model, "host": "127.0.0.1", "port": free_port()}
    command = [sys.executable, "-m", "pyops.integrations.lightllm", *(f"--{k}={v}" for k, v in options.items())]
    url = f"http://127.0.0.1:{options['port']}"
    with log.open("w") as file:
        server = subprocess.Popen(command, env=ENVIRONMENT, stdout=file, stderr=file)
    try:
        wait_for(server, f"{url}/liveness", timeout=300)
        yield url
    finally:
        server.terminate()
        server.wait(120)
        print(log.read_text())


@pytest.mark.parametrize("replicas", [1, 2])
def test_replies_have_transformers_log_probabilities(tmp_path, replicas):
    if HAS_GPU and replicas > torch.cuda.device_count():
        pytest.skip("each replica needs a GPU")
    model, log = write_checkpoint(tmp_path / "model", eos_token_id=0), tmp_path / "log"
    save(model, Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCAB_SIZE)}, unk_token="w1")), eos_token="w0")
    prompts = [random_ids(length, seed=length) for length in (90, 37, 3, 20)]

    with serve(model, log, tp=replicas, dp=replicas) as url, ThreadPoolExecutor() as pool:

        def generate(prompt):
            options = {"max_new_tokens": NUM_NEW, "do_sample": False, "ignore_eos": True, "return_details": True}
            response = requests.post(f"{url}/generate", json={"inputs": prompt, "parameters": options}, timeout=300)
            assert response.ok, response.text
            return response.json()["tokens"]

        replies = list(pool.map(generate, prompts))
        prompts.append(prompts[0] + random_ids(5))
        replies.append(generate(prompts[-1]))

    assert "loaded model class <class 'pyops." in log.read_text()
    assert "autotune warmup for length" not in log.read_text()  # LightLLM only logs a failure there.
    assert replicas > 1 or replies[-1][0]["prompt_cache_len"] >= len(prompts[0])
    reference = load_reference(write_checkpoint(tmp_path / "dense", "dense"))
    for prompt, reply in zip(prompts, replies, strict=True):
        ids, logprobs = ([token[key] for token in reply] for key in ("id", "logprob"))
        expected = reference_logits(reference, prompt + ids[:-1])[len(prompt) - 1 :].log_softmax(-1)
        errors = (torch.tensor(logprobs) - expected[range(NUM_NEW), ids]).abs()
        print("errors:", errors.median(), errors.max())
        assert errors.median() < TOLERANCES["bfloat16"]
