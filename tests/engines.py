"""What the tests of vLLM, SGLang and LightLLM share: starting a server, and judging its log-probabilities."""

import socket
import time
from contextlib import suppress

import requests
import torch
from transformers import AutoModelForCausalLM


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return unused.getsockname()[1]


def wait_for(server, url, timeout):
    """Until the process answers there. `timeout` is for one request."""
    for _ in range(900):
        assert server.poll() is None, "the server did not start"
        with suppress(requests.ConnectionError):
            return requests.get(url, timeout=timeout)
        time.sleep(1)
    raise TimeoutError(f"no answer from {url}")


@torch.no_grad()
def step_errors(replies, reference):
    """For each reply and step, the mean distance of the log-probabilities from transformers' in fp32."""
    model = AutoModelForCausalLM.from_pretrained(reference, dtype=torch.float32, attn_implementation="eager")
    for reply in replies:
        logits = model(torch.tensor([reply["tokens"][:-1]])).logits[0, -len(reply["logprobs"]) :]
        yield (reply["logprobs"] - logits.log_softmax(-1)).abs().mean(-1)
