"""What the ops take, for code that must know before it calls one. The bindings enforce the same."""

import torch

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
GPU_DTYPES = (torch.bfloat16, torch.float16)  # of attention and the experts
HEAD_DIMS = (64, 128)
MAX_EXPERTS = 512
MAX_TOP_K = 16

# How many of an FP8 matrix's rows `ops.linear` widens at a time, for many tokens.
WIDENED_ROWS = 16384
