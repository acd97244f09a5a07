"""Whole trained models, on the CPU in fp32."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import pyops
from tests.integrations.recording import GRANITE, PROMPT, SMOLLM, prompt_ids
from tests.integrations.tiny_models import needs_granite


@pytest.mark.hub
@pytest.mark.parametrize("name", [SMOLLM, pytest.param(GRANITE, marks=needs_granite)])
@torch.no_grad()
def test_logits_match_unpatched(name):
    """Granite passes only if the CPU path rounds as torch does: one ulp in an early layer grows past 1e-4."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompts = [prompt_ids(name, prompt) for prompt in ("What is the capital of France?", PROMPT)]
    unpatched = [model(ids).logits for ids in prompts]
    pyops.patch_transformers(model)
    for ids, expected in zip(prompts, unpatched, strict=True):
        actual = model(ids).logits
        print(f"{name}: {ids.shape[1]} tokens, largest difference {(actual - expected).abs().max():.2e}")
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
