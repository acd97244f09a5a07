"""Loading a checkpoint with pyops and with transformers, and comparing them."""

import torch
from transformers import GptOssForCausalLM

from pyops.gpt_oss import GptOss


def load(source, dtype=torch.float32, **options):
    return GptOss.from_pretrained(source, dtype=dtype, **options)


def load_reference(folder, dtype=torch.float32, **options):
    options |= {"attn_implementation": "eager", "experts_implementation": "eager"}
    return GptOssForCausalLM.from_pretrained(folder, dtype=dtype, **options).requires_grad_(False)


def reference_logits(reference, ids):
    return reference(torch.tensor([ids], device=reference.device)).logits[0]


def up_to(stop_ids, reply):
    return next((reply[: index + 1] for index, each in enumerate(reply) if each in stop_ids), reply)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
