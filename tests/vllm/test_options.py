"""What registration adds, and what is refused or warned of at start-up. No engine is started."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import vllm
from transformers import LlamaConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import get_model_architecture
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from pyops.integrations import vllm as plugin
from pyops.integrations._support import check_version
from pyops.integrations.vllm import _support
from tests.gpt_oss.checkpoints import seeded_weights, tiny_config, write_checkpoint

from .support import ROOT, SMALL


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("packed"))


def configure(model, **options):
    return EngineArgs(model=str(model), skip_tokenizer_init=True, **SMALL | options).create_engine_config()


def test_only_the_switch_changes_the_model(packed):
    stock, ours = configure(packed), configure(packed, quantization="pyops")
    assert get_model_architecture(ours.model_config)[0].__module__.startswith("pyops.")
    assert get_model_architecture(stock.model_config)[0].__module__.startswith("vllm.")
    assert type(stock.quant_config).__module__.startswith("vllm.")
    assert stock.attention_config.backend is None
    key = "compute_hash" if hasattr(ours, "compute_hash") else "compile_factors"
    assert getattr(ours, key)() != getattr(stock, key)()  # or they would share compiled graphs
    assert ours.structured_outputs_config.reasoning_parser == "openai_gptoss"


def test_registration_is_light():
    script = """
import sys, torch
from vllm.plugins import load_general_plugins
load_general_plugins()
assert "pyops.integrations.vllm._switch" in sys.modules, "the entry point was not found"
assert "pyops.integrations.vllm._model" not in sys.modules and not torch.cuda.is_initialized()
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)


def test_another_plugins_backend_is_left_alone():
    register_backend(AttentionBackendEnum.CUSTOM, "theirs.Backend")
    plugin.register()
    assert AttentionBackendEnum.CUSTOM.get_path() == "theirs.Backend"
    AttentionBackendEnum.CUSTOM.clear_override()
    plugin.register()
    assert AttentionBackendEnum.CUSTOM.get_class().__name__ == "PyopsBackend"


def test_a_vllm_without_the_hooks_still_starts(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.backends.registry", None)
    with pytest.warns(UserWarning, match="will run without it"):
        plugin.register()


def test_this_version_gets_no_warning(recwarn):
    check_version.cache_clear()
    _support.warn_if_untested()
    assert not recwarn


def test_the_switch_refuses_other_checkpoints(tmp_path):
    LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path / "llama")
    awq = write_checkpoint(tmp_path / "awq", quantization_config={"quant_method": "awq"})
    dense = write_checkpoint(tmp_path / "dense", "dense")
    for model, cause in (tmp_path / "llama", "'llama'"), (awq, "'awq'"), (dense, "quant_method None"):
        with pytest.raises(ValueError, match=f"GPT-OSS in MXFP4.*{cause}"):
            configure(model, quantization="pyops")


@pytest.mark.parametrize(
    "options, name",
    [
        ({"enable_lora": True}, "LoRA"),
        ({"enable_lora": True, "lora_target_modules": ["o_proj", "experts"]}, "LoRA"),
        ({"enable_expert_parallel": True, "data_parallel_size": 2}, "--enable-expert-parallel"),
        ({"offload_group_size": 2}, "--offload-group-size"),
        ({"moe_backend": "marlin"}, "--moe-backend"),
        ({"attention_backend": "TRITON_ATTN"}, "--attention-backend"),
    ],
)
def test_options_are_refused_by_name(packed, options, name):
    config = configure(packed, quantization="pyops", **options)
    with pytest.raises(ValueError, match=f"--quantization pyops does not support .*{name}"):
        get_model_architecture(config.model_config)[0](vllm_config=config)


def test_options_that_vllm_checks_first_are_refused_too(packed, monkeypatch):
    """Without several GPUs, vLLM does not get as far as the model with these."""
    config = configure(packed, quantization="pyops")
    outputs = getattr(config, "aux_output_config", config.model_config)
    outputs.enable_return_routed_experts = config.parallel_config.enable_eplb = True
    monkeypatch.setattr(vllm.envs, "VLLM_BATCH_INVARIANT", True)
    with pytest.raises(ValueError, match=r"enable_eplb.*enable_return_routed_experts.*BATCH_INVARIANT"):
        _support.check_model_options(config)


@pytest.mark.parametrize(
    "options, name",
    [
        ({"alibi_slopes": [1.0]}, "ALiBi"),
        ({"logits_soft_cap": 30.0}, "soft cap"),
        ({"rel_bias": 0}, "rel_bias"),
        ({"attn_type": "encoder_only", "sliding_window": 64}, "window in an encoder"),
    ],
)
def test_the_attention_refuses_by_name(options, name):
    from pyops.integrations.vllm._attention import PyopsImpl

    with pytest.raises(ValueError, match=f"attention does not support .*{name}"):
        PyopsImpl(1, 64, 0.125, **options)


def test_the_load_format_gives_every_tensor(packed):
    config = configure(packed, load_format="pyops")
    loader = get_model_loader(config.load_config)
    loader.download_model(config.model_config)
    model = torch.nn.Linear(1, 1, device="meta")
    got = dict(loader.get_all_weights(config.model_config, model))
    assert type(loader).__name__ == "PyopsLoader"
    torch.testing.assert_close(got, seeded_weights(tiny_config()), rtol=0, atol=0, check_device=False)

    model.allow_patterns_overrides = ["mtp.safetensors"]
    with pytest.raises(ValueError, match="Linear, which chooses its own files"):
        dict(loader.get_all_weights(config.model_config, model))


@pytest.mark.parametrize(("num_kv_heads", "num_requests"), [(8, 17), (2, 65), (1, 129)])
def test_a_rank_with_fewer_heads_needs_more_requests_to_cascade(num_kv_heads, num_requests):
    from pyops.integrations.vllm._attention import PyopsMetadataBuilder

    def cascades(count):
        query_lens, heads = torch.ones(count, dtype=torch.int32).numpy(), (8 * num_kv_heads, num_kv_heads)
        return PyopsMetadataBuilder.use_cascade_attention(None, 4096, query_lens, *heads, False, False)

    assert cascades(num_requests)
    assert not cascades(num_requests - 1)


@pytest.mark.parametrize(
    "causal, name",
    [(False, "--long-prefill-token-threshold"), (torch.tensor([True, False]), "both causal and non-causal")],
)
def test_a_batch_is_refused_by_name(packed, causal, name):
    from pyops.integrations.vllm._attention import PyopsMetadataBuilder

    builder = PyopsMetadataBuilder(None, [], configure(packed, long_prefill_token_threshold=16), "cpu")
    with pytest.raises(ValueError, match=f"attention does not support .*{name}"):
        builder.build(0, SimpleNamespace(causal=causal))
