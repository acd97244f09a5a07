"""Starts LightLLM's processes, and says how far their log-probabilities may be from transformers'."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import torch

from tests.engines import free_port

ROOT = Path(__file__).parents[2]
HAS_GPU = torch.cuda.is_available()
# Graphs for 1, 2 and 4 sequences of up to 64 tokens. Other decodes run eagerly.
SMALL = {
    "max_total_token_num": 2048,
    "max_req_total_len": 256,
    "running_max_req_size": 8,
    "batch_max_tokens": 96,
    "chunked_prefill_size": 32,
    "graph_split_batch_size": 2,
    "graph_max_batch_size": 4,
    "graph_max_len_in_batch": 64,
}
# For the typical token: in 16 bits, a near tie in a router spoils a few.
TOLERANCES = {"bfloat16": 0.08, "float16": 0.02, "float32": 1e-5}

_PATHS = [ROOT, *([] if HAS_GPU else [Path(__file__).with_name("no_gpu")]), *filter(None, [os.getenv("PYTHONPATH")])]
ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join(map(str, _PATHS)),
    "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),  # LightLLM starts hypercorn.
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def plan(prefills, decodes):
    """A prefill gives the tokens that each request adds, and a decode its requests. A step has their new positions."""
    lengths, steps = Counter(), []
    for index, counts in enumerate([*prefills, *map(Counter, decodes)]):
        steps.append((index < len(prefills), {i: range(lengths[i], lengths[i] + n) for i, n in counts.items()}))
        lengths.update(counts)
    return steps


def run_ranks(folder, texts, steps, is_stock=False, tp=1, **options):
    options |= {"nccl_port": free_port(), "disable_symm_mem_allreduce": True, "disable_flashinfer_allreduce": True}
    folder.mkdir(exist_ok=True)
    torch.save((SMALL | options | {"tp": tp}, texts, steps, is_stock), folder / "job.pt")
    command = [sys.executable, "-m", "tests.lightllm.rank", folder]
    ranks = [subprocess.Popen([*command, str(rank)], env=ENVIRONMENT) for rank in range(tp)]
    try:
        assert not any(rank.wait(600) for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(tp)]
