"""Starts engines, and compares their log-probabilities with transformers' in fp32."""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import torch

from tests.engines import step_errors
from tests.gpt_oss.checkpoints import random_ids

ROOT = Path(__file__).parents[2]
HAS_GPU = torch.cuda.is_available()
IS_OLD = version("sglang").startswith("0.")
LOAD_FORMAT = "auto" if IS_OLD else "pyops"
# Small, so that several engines share a GPU. Long prompts take several chunks, and batches fall between graphs' sizes.
SMALL = {
    "skip_tokenizer_init": True,
    "context_length": 2048,
    "max_total_tokens": 4096,
    "max_running_requests": 6,
    "chunked_prefill_size": 64,
    "sampling_backend": "pytorch",
}
GRAPH_SIZES = {"cuda_graph_bs_decode": [1, 2, 6], "cuda_graph_bs_prefill": [16, 48, 64]}
# On a CPU, SGLang 0.5.17 would name a backend itself, which the switch would refuse.
SMALL |= GRAPH_SIZES if HAS_GPU else {"device": "cpu", "attention_backend": "pyops", "disable_custom_all_reduce": True}
_LONG = random_ids(150)
# Each request's prompt and new tokens. The replies end one by one, so the batch shrinks.
ROUNDS = [
    [(_LONG, 16), (random_ids(37, 1), 32), (random_ids(3, 2), 28), (random_ids(90, 3), 22)],
    [(_LONG + random_ids(9, 4), 24)],
]


def run_engine(scratch, model, *, graphs=True, update=None, rounds=ROUNDS, **options):
    scratch.mkdir(exist_ok=True)
    options = SMALL | {"model_path": str(model)} | options
    if not graphs:
        options |= {"disable_decode_cuda_graph": True, "disable_prefill_cuda_graph": True}
    torch.save((options, rounds, update and str(update)), scratch / "job.pt")
    env = os.environ | {"SIMULATE_GRAPHS": str(int(graphs)), "DESCRIPTION": str(scratch / "description.pt")}
    env["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join("0" * options.get("tp_size", 1))  # or each rank needs a NUMA node
    subprocess.run([sys.executable, "-m", "tests.sglang.engine", scratch], check=True, cwd=ROOT, env=env, timeout=900)
    return torch.load(scratch / "result.pt")


def error(result, reference):
    """The mean error of the log-probabilities, at the upper quartile of steps: a router's near ties spoil a few."""
    errors = [each.quantile(0.75).item() for each in step_errors(result["replies"], reference)]
    print("errors:", errors, "replays:", result["replays"])
    return max(errors)


def flags(options):
    words = []
    for name, value in options.items():
        values = [] if value is True else value if isinstance(value, list) else [value]
        words += [f"--{name.replace('_', '-')}", *map(str, values)]
    return words
