"""What a patched model cannot compute is refused by name, never answered wrongly."""

from types import MethodType

import pytest
import torch
from transformers import BartConfig, BartModel, MistralConfig, MistralForCausalLM, StaticCache
from transformers.integrations.mxfp4 import Mxfp4GptOssExperts

import pyops
from pyops.integrations.transformers._attention import IMPLEMENTATION
from tests.integrations.tiny_models import (
    FAMILIES,
    HAS_GRANITE,
    needs_granite,
    padding_mask,
    random_ids,
    tiny_model,
)

IDS = random_ids(2, 6)
HOLES = torch.tensor([[1, 1, 1, 1, 1, 1], [0, 1, 0, 1, 1, 1]])


@pytest.fixture(scope="module", params=FAMILIES)
def patched(request):
    return pyops.patch_transformers(tiny_model(request.param))


def assert_refused_untouched(model, match):
    def snapshot():
        return [(type(module), dict(vars(module))) for module in model.modules() if not list(module.buffers())]

    config, implementation, modules = model.config, model.config._attn_implementation, snapshot()
    with pytest.raises(ValueError, match=match):
        pyops.patch_transformers(model)
    assert model.config is config
    assert config._attn_implementation == implementation
    assert snapshot() == modules


def test_another_family():
    config = MistralConfig(vocab_size=8, hidden_size=512, intermediate_size=8, num_hidden_layers=1)
    assert_refused_untouched(MistralForCausalLM(config), "Llama models, got MistralForCausalLM")


@pytest.mark.parametrize("thing", [torch.nn.Linear(1, 1), "a/hub-id", None], ids=["module", "str", "None"])
def test_not_a_transformers_model(thing):
    with pytest.raises(ValueError, match=f"got {type(thing).__name__}"):
        pyops.patch_transformers(thing)


@pytest.mark.parametrize(
    ("family", "overrides", "match"),
    [
        ("llama", {"head_dim": 32}, "head_dim of 64 or 128, got 32"),
        pytest.param("granitemoe", {"hidden_size": 384}, "head_dim of 64 or 128, got 96", marks=needs_granite),
        ("gpt_oss", {"num_local_experts": 513, "intermediate_size": 8}, "num_local_experts .* 512, got 513"),
        ("gpt_oss", {"num_local_experts": 20, "top_k": 17}, "num_experts_per_tok .* 16, got 17"),
        ("llama", {"attn_implementation": "eager", "output_attentions": True}, "output_attentions"),
    ],
)
def test_unsupported_config(family, overrides, match):
    assert_refused_untouched(tiny_model(family, **overrides), match)


@pytest.mark.skipif(HAS_GRANITE, reason="needs a transformers older than 5.13")
def test_granite_on_an_older_transformers():
    assert_refused_untouched(
        tiny_model("granitemoe"), r"needs transformers 5\.13 or later, and 5\.\d+\.\d+ is installed"
    )


def test_mxfp4_experts_that_were_never_loaded():
    model = tiny_model("gpt_oss")
    model.model.layers[1].mlp.experts = Mxfp4GptOssExperts(model.config)
    assert_refused_untouched(model, r"layers\.1\.mlp\.experts .*never loaded.*from_pretrained")


@pytest.mark.parametrize("name", ["model.norm", "model.layers.1.mlp", "model.layers.1.self_attn"])
def test_forward_replaced_by_another_library(name):
    model = tiny_model("gpt_oss")
    module = model.get_submodule(name)
    module.forward = MethodType(lambda self, x: x, module)
    assert_refused_untouched(model, f"{name} .* forward replaced")


def test_mask_with_holes(device):
    model = pyops.patch_transformers(tiny_model("gpt_oss").to(device, torch.bfloat16))
    with pytest.raises(ValueError, match="attention_mask has holes"):
        model(IDS.to(device), attention_mask=HOLES.to(device))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generating_after_right_padding(patched, cache):
    mask = padding_mask(6, [(0, 6), (0, 4)])
    with pytest.raises(ValueError, match=r"attention_mask has holes.*Pad on the left"):
        patched.generate(IDS, attention_mask=mask, max_new_tokens=2, cache_implementation=cache)


@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_mask_that_leaves_out_the_cache(patched, static):
    cache = StaticCache(config=patched.config, max_cache_len=16) if static else None
    cache = patched(IDS, past_key_values=cache, use_cache=True).past_key_values
    with pytest.raises(ValueError, match="attention_mask is too short"):
        patched(IDS, attention_mask=torch.ones_like(IDS), past_key_values=cache)


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"attention_mask": HOLES}, "holes"),
        ({"attention_mask": torch.ones(3, 6)}, r"must be \[2, tokens\], got \[3, 6\]"),
        ({"attention_mask": torch.zeros(2, 1, 6, 6)}, "4D"),
        ({"attention_mask": torch.ones(2, 1, 6, 6, dtype=torch.int32).tril()}, "4D"),
        ({"output_attentions": True}, "output_attentions"),
    ],
    ids=["holes", "batch", "4d_float", "4d_int32", "output_attentions"],
)
def test_unsupported_call(patched, options, match):
    with pytest.raises(ValueError, match=match):
        patched(IDS, **options)


def test_generating_with_only_the_inner_model_patched():
    model = tiny_model("llama")
    options = {
        "attention_mask": padding_mask(6, [(0, 6), (2, 6)]),
        "max_new_tokens": 2,
        "cache_implementation": "static",
    }
    expected = model.generate(IDS, **options)
    pyops.patch_transformers(model.model)
    with pytest.raises(ValueError, match="patch the whole model"):
        model.generate(IDS, **options)
    assert torch.equal(pyops.patch_transformers(model).generate(IDS, **options), expected)
    assert model.model.config is model.config


@pytest.mark.parametrize("part", ["encoder", "cross"])
def test_non_causal_attention_in_another_family(part):
    """It needs no patch to name our attention, whose masks would cut the encoder's keys to the decoder's length."""
    half = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in half.items()}
    model = BartModel(BartConfig(vocab_size=8, d_model=64, **sizes)).eval()
    model.set_attn_implementation(IMPLEMENTATION)
    ids = torch.arange(6)[None]
    inputs = {"input_ids": ids} if part == "encoder" else {"encoder_outputs": (torch.zeros(1, 6, 64),)}
    with pytest.raises(ValueError, match=r"non-causal attention only in .* got BartAttention"):
        model(**inputs, decoder_input_ids=ids[:, :3])


def test_a_bidirectional_window():
    assert_refused_untouched(tiny_model("gpt_oss", is_causal=False), "is_causal=False.*sliding window")
    with pytest.raises(ValueError, match="is_causal=False with a sliding window"):
        pyops.patch_transformers(tiny_model("gpt_oss"))(IDS, is_causal=False)


@pytest.mark.parametrize(
    ("options", "match"),
    [({"attention_mask": HOLES}, "holes"), ({"cu_seq_lens_q": torch.tensor([2, 12])}, "must ascend from 0")],
    ids=["holes", "packed"],
)
@torch.no_grad()
def test_masks_are_still_checked_when_compiled(options, match):
    torch.compiler.reset()
    model = torch.compile(pyops.patch_transformers(tiny_model("llama")), fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match=match):
        model(IDS, use_cache=False, **options)


def test_dropout_in_training_mode():
    model = pyops.patch_transformers(tiny_model("llama", attention_dropout=0.1))
    assert model(IDS).logits.isfinite().all()
    with pytest.raises(ValueError, match=r"no dropout.*model\.eval\(\)"):
        model.train()(IDS)
