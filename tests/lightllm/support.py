"""What LightLLM's processes are started with, and how far their log-probabilities may be from transformers'."""

import os
import sys
from pathlib import Path

import torch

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
