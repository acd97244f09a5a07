"""SGLang's or LightLLM's server, without and with pyops, on seeded weights. See docs/benchmarks.md.

python -m benchmarks.inside_server sglang
python -m benchmarks.inside_server lightllm --chunked_prefill_size 8192    # further flags go to both servers
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import requests
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import GptOssConfig, PreTrainedTokenizerFast

from benchmarks.inside_vllm import DECODE_STEPS, PROMPT_TOKENS, in_new_process, table, time_calls, write_seeded
from benchmarks.seeded_model import SIZES
from tests.engines import free_port, wait_for

BATCHES, TIMEOUT_S = (1, 64), 600
SHORT_TOKENS = 256  # The last request must join the batch before the first ends, or the two lengths start differently.


class Engine(NamedTuple):
    name: str
    stock: str  # a module and its flags
    ours: str
    common: str  # flags, of which the last takes the checkpoint
    ready_path: str
    body: Callable[[list[int], dict[str, Any]], dict[str, Any]]
    num_generated: Callable[[Any], int]


ENGINES = {
    "sglang": Engine(
        name="SGLang",
        stock="sglang.launch_server",
        ours="sglang.launch_server --quantization pyops",
        common="--skip-tokenizer-init --skip-server-warmup --model-path",
        ready_path="model_info",
        body=lambda prompt, sampling: {"input_ids": prompt, "sampling_params": sampling},
        num_generated=lambda reply: len(reply["output_ids"]),
    ),
    "lightllm": Engine(
        name="LightLLM",
        stock="lightllm.server.api_server",
        ours="pyops.integrations.lightllm",
        # Left to itself, LightLLM gives its cache the memory that its own experts then need.
        common="--max_total_token_num 140000 --model_dir",
        ready_path="liveness",
        body=lambda prompt, sampling: {"inputs": prompt, "parameters": sampling | {"do_sample": True}},
        num_generated=lambda reply: reply["count_output_tokens"],
    ),
}


def write_model(size: str, folder: Path, device: str = "cuda") -> None:
    write_seeded(size, folder, device)
    config = GptOssConfig.from_pretrained(folder)
    config.update({"swiglu_limit": 7.0, "eos_token_id": 0})  # SGLang needs the first, and LightLLM the second.
    config.save_pretrained(folder)
    # LightLLM always detokenizes, and decodes a token without text again at each later step, so each has a word.
    words = WordLevel({str(token): token for token in range(SIZES[size]["vocab_size"])})
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(folder)


@contextmanager
def serve(engine: Engine, launcher: str, folder: Path, flags: Sequence[str]) -> Iterator[str]:
    """Yields the URL. The server's log goes to stderr."""
    host, port = "127.0.0.1", str(free_port())
    words = [*launcher.split(), *engine.common.split(), str(folder), *flags, "--host", host, "--port", port]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])  # LightLLM starts hypercorn.
    env = os.environ | {"PATH": path, "SGLANG_HOST_IP": host, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    server, url = subprocess.Popen([sys.executable, "-m", *words], env=env, stdout=2), f"http://{host}:{port}"
    try:
        wait_for(server, f"{url}/{engine.ready_path}", TIMEOUT_S)
        yield url
    finally:
        tree = [] if server.poll() is not None else psutil.Process(server.pid).children(recursive=True)
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(60)
        for process in server, *tree:  # After a failed start, LightLLM leaves one that ignores SIGTERM.
            with suppress(psutil.NoSuchProcess):
                process.kill()


def seconds(engine: Engine, url: str, prompts: list[list[int]], num_new: int) -> float:
    """Sends a request for each prompt, all at once, and waits for the last reply."""

    def generate(prompt: list[int]) -> None:
        body = engine.body(prompt, {"max_new_tokens": num_new, "temperature": 1.0, "ignore_eos": True})
        response = requests.post(f"{url}/generate", json=body, timeout=TIMEOUT_S)
        if not response.ok or engine.num_generated(response.json()) != num_new:
            raise RuntimeError(f"{engine.name} did not generate {num_new} tokens: {response.text[:500]}")

    with ThreadPoolExecutor(len(prompts)) as pool:
        start = time.perf_counter()
        list(pool.map(generate, prompts))
        return time.perf_counter() - start


def measure(engine: Engine, url: str, size: str) -> dict[str, float]:
    ids, timer = random.Random(0), partial(seconds, engine, url)

    def new_prompts(batch: int, length: int = PROMPT_TOKENS) -> list[list[int]]:
        return [ids.choices(range(SIZES[size]["vocab_size"]), k=length) for _ in range(batch)]

    lengths = (PROMPT_TOKENS,)
    return time_calls(timer, new_prompts, batches=BATCHES, short=SHORT_TOKENS, steps=DECODE_STEPS, lengths=lengths)


def compare(engine: Engine, size: str, flags: Sequence[str], device: str = "cuda") -> str:
    figures = []
    with tempfile.TemporaryDirectory() as folder:
        in_new_process(write_model, size, Path(folder), device)
        for launcher in engine.stock, engine.ours:
            with serve(engine, launcher, Path(folder), flags) as url:
                figures.append(measure(engine, url, size))
    return table(*figures, engine=engine.name)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("--size", choices=SIZES, default="20b", help="of the seeded weights")
    args, flags = parser.parse_known_args()
    if not torch.cuda.is_available():
        parser.error(f"timing needs a CUDA GPU, and torch {torch.__version__} finds none")
    engine, release = ENGINES[args.engine], version(args.engine)
    rows = compare(engine, args.size, flags)
    print(f"\n{torch.cuda.get_device_name()}, {engine.name} {release}, torch {torch.__version__}\n\n{rows}")


if __name__ == "__main__":
    main()
