"""Whole trained models, on the CPU in fp32."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import pyops
from tests.integrations.recording import GRANITE, PROMPT, SMOLLM, run_whole
from tests.integrations.tiny_models import needs_granite


@pytest.mark.hub
@pytest.mark.parametrize("name", [SMOLLM, pytest.param(GRANITE, marks=needs_granite)])
def test_logits_match_unpatched(name):
    """Granite passes only if the CPU path rounds as torch does: one ulp in an early layer grows past 1e-4."""
    _, (short, long) = run_whole(name)
    print(f"{name}: largest difference {short:.2e} for a short prompt, and {long:.2e} for a long one")
    assert short <= 1e-4 and long <= 1e-4


def _lora_losses(patches):
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    torch.manual_seed(0)
    lora = LoraConfig(r=8, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
    model = get_peft_model(pyops.patch_transformers(model) if patches else model, lora).train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-3)
    rows, losses = AutoTokenizer.from_pretrained(SMOLLM)(PROMPT, return_tensors="pt").input_ids[:, :48].split(16, 1), []
    for ids in rows * 10:
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


@pytest.mark.hub
def test_30_steps_of_lora_follow_the_unpatched_loss():
    ours, theirs = _lora_losses(patches=True), _lora_losses(patches=False)
    print(f"the loss falls from {theirs[0]:.3f} to {theirs[-1]:.3f}; they differ by {(ours - theirs).abs().max():.1e}")
    assert theirs[-3:].mean() < theirs[:3].mean() / 2
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)
