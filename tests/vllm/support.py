"""Starts engines, and compares their log-probabilities with transformers' in fp32."""

import os
import subprocess
import sys
from pathlib import Path

import torch

from tests.engines import step_errors
from tests.gpt_oss.checkpoints import random_ids

ROOT = Path(__file__).parents[2]
HAS_GPU = torch.cuda.is_available()
NUM_NEW = 24
# Parts of the names that a profile shows: our kernels' on a GPU, and our ops' on the CPU.
KERNELS = [f"{name}_kernel" for name in ("decode", "route_split_experts", "grouped_gemv")] + ["QkvEnds", "PlainEnds"]
if not HAS_GPU:
    KERNELS = [
        f"pyops::{op}" for op in ("add_rms_norm", "rope_append_kv", "paged_sink", "add_norm_route", "mxfp4_experts")
    ]
# Small, so that several engines share a GPU. Long prompts take several chunks, beside other prompts' decodes.
SMALL = {
    "dtype": "bfloat16",
    "max_model_len": 2048,
    "max_num_seqs": 6,
    "max_num_batched_tokens": 64,
    "block_size": 16,
    "kv_cache_memory_bytes": 2**26,
    "gpu_memory_utilization": 0.05,
}
_LONG = random_ids(150)
ROUNDS = [[_LONG, random_ids(37, 1), random_ids(3, 2), random_ids(90, 3)], [_LONG + random_ids(9, 4)]]


def run_engine(scratch, model, *, rounds=ROUNDS, num_new=NUM_NEW, adapter=None, **options):
    options = SMALL | {"model": str(model), "skip_tokenizer_init": True} | options
    scratch.mkdir(exist_ok=True)
    torch.save((options, rounds, num_new, adapter and str(adapter)), scratch / "job.pt")
    env = os.environ | {"TORCH_COMPILE_DISABLE": "1" if options.get("enforce_eager") else "0"}  # the sampler too
    subprocess.run([sys.executable, "-m", "tests.vllm.engine", scratch], check=True, cwd=ROOT, env=env, timeout=900)
    return torch.load(scratch / "result.pt")


def error(result, reference):
    """The mean error of every token's log-probability, at the typical step: a near tie in a router spoils a few."""
    assert all(len(reply["logprobs"]) == NUM_NEW for reply in result["replies"])
    errors = [each.median().item() for each in step_errors(result["replies"], reference)]
    print("errors:", errors)
    return max(errors)
