"""Whole trained models, on the CPU in fp32."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import pyops
from tests.integrations.recording import GRANITE, SMOLLM, prompt_ids


@pytest.mark.hub
@pytest.mark.parametrize("name", [SMOLLM, GRANITE])
@torch.no_grad()
def test_logits_match_unpatched(name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = prompt_ids(name)
    expected = model(ids).logits
    actual = pyops.patch_transformers(model)(ids).logits
    print(f"{name}: {ids.shape[1]} tokens, largest difference {(actual - expected).abs().max():.2e}")
    # The logits reach 41, where an absolute 1e-4 alone is within fp32's noise: on this prompt, unpatched Granite's
    # eager and SDPA attention differ by 1.5e-4.
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-5)
