"""Small seeded models of the three families."""

import pytest
import torch
import transformers
from packaging.version import Version
from transformers import AutoModelForCausalLM, GptOssConfig, GraniteMoeConfig, LlamaConfig

HAS_GRANITE = Version(transformers.__version__) >= Version("5.13")
needs_granite = pytest.mark.skipif(not HAS_GRANITE, reason="patching Granite MoE needs transformers 5.13")
GRANITE_MOE = pytest.param("granitemoe", marks=needs_granite)
FAMILIES = ["gpt_oss", GRANITE_MOE, "llama"]
VOCAB_SIZE = 96
WINDOW = 8
NUM_EXPERTS = 6


def tiny_config(family, top_k=2, **overrides):
    common = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 256,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "pad_token_id": 0,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    experts = {"num_local_experts": NUM_EXPERTS, "num_experts_per_tok": top_k}
    config_class, specific = {
        "gpt_oss": (GptOssConfig, {"head_dim": 64, "sliding_window": WINDOW, **experts}),
        # The multiplier is not head_dim ** -0.5, the ops' default scale.
        "granitemoe": (GraniteMoeConfig, {"attention_multiplier": 0.2, "residual_multiplier": 0.7, **experts}),
        "llama": (LlamaConfig, {"head_dim": 128}),
    }[family]
    return config_class(**common | specific | overrides)


@torch.no_grad()
def tiny_model(family, **overrides):
    """Weights are large enough that attention is far from uniform, and that sinks and norm weights matter."""
    model = AutoModelForCausalLM.from_config(tiny_config(family, **overrides), dtype=torch.float32).eval()
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        mean, std = (1.0, 0.2) if name.endswith("norm.weight") else (1.0, 1.0) if name.endswith("sinks") else (0, 0.05)
        parameter.normal_(mean, std, generator=generator)
    return model


def random_ids(batch, length, seed=0):
    return torch.randint(1, VOCAB_SIZE, (batch, length), generator=torch.Generator().manual_seed(seed))


def padding_mask(length, spans):
    """A row for each `(start, end)` of real tokens."""
    return torch.tensor([[int(start <= i < end) for i in range(length)] for start, end in spans])
