"""What registration adds, and what is refused or warned of at start-up. No engine is started."""

import argparse
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.models.registry import ModelRegistry
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs
from transformers import LlamaConfig

from pyops.integrations._support import check_version
from pyops.integrations.sglang import _attention, _support
from tests.gpt_oss.checkpoints import write_checkpoint

from .support import SMALL, flags


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("packed"))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    return folder


def configure(model, **options):
    load_plugins()
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    server_args = ServerArgs.from_cli_args(parser.parse_args(flags(SMALL | {"model_path": model} | options)))
    if hasattr(server_args, "resolve_once"):  # 0.5.17 has already.
        server_args.resolve_once()
    return server_args


def test_nothing_changes_without_a_flag(packed):
    server_args = configure(packed, attention_backend="triton", enable_return_routed_experts=True)
    assert (server_args.attention_backend, server_args.load_format) == ("triton", "auto")
    assert ModelRegistry.resolve_model_cls(["GptOssForCausalLM"])[0].__module__.startswith("sglang.")


def test_this_version_gets_no_warning(recwarn):
    check_version.cache_clear()
    _support.warn_if_untested()
    assert not recwarn


def test_the_switch_refuses_other_checkpoints(tmp_path, llama):
    awq = write_checkpoint(tmp_path / "awq", quantization_config={"quant_method": "awq"})
    dense = write_checkpoint(tmp_path / "dense", "dense")
    for model, cause in (llama, "'llama'"), (awq, "'awq'"), (dense, "quant_method None"):
        with pytest.raises(ValueError, match=f"GPT-OSS in MXFP4.*{cause}"):
            configure(model, quantization="pyops")


@pytest.mark.parametrize(
    "options",
    [
        {"attention_backend": "fa3"},
        {"decode_attention_backend": "triton"},
        {"moe_runner_backend": "triton"},
        {"moe_a2a_backend": "deepep"},
        {"dtype": "float16"},
        {"model_impl": "transformers"},
        {"pp_size": 2},
        {"enable_lora": True},
        {"enable_eplb": True},
        {"enable_return_routed_experts": True},
        {"enable_deterministic_inference": True},
        {"speculative_algorithm": "NGRAM"},
        {"kv_cache_dtype": "fp8_e5m2"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_switch_refuses_options_by_name(packed, options):
    with pytest.raises(ValueError, match=f"^--quantization pyops does not support {' '.join(flags(options))}$"):
        configure(packed, quantization="pyops", **options)


def test_the_attention_alone_refuses_only_its_own(llama):
    configure(llama, attention_backend="pyops", dtype="float16", pp_size=2)
    with pytest.raises(ValueError, match=r"^--attention-backend pyops does not support --kv-cache-dtype fp8_e5m2$"):
        configure(llama, attention_backend="pyops", kv_cache_dtype="fp8_e5m2")


def test_sglang_refuses_the_attention_alone_for_gpt_oss(packed):
    with pytest.raises(AssertionError, match="GptOssForCausalLM requires one of"):
        configure(packed, attention_backend="pyops")


def create_backend(monkeypatch, graphs="breakable", cache=(16, 1, 64), head_dim=64, radix=True, chunk=64, **options):
    config = SimpleNamespace(cuda_graph_config=SimpleNamespace(prefill=SimpleNamespace(backend=graphs)))
    monkeypatch.setattr(_attention, "get_exec", lambda: SimpleNamespace(graph=config))
    monkeypatch.setattr(_attention, "get_memory", lambda: SimpleNamespace(disable_radix_cache=not radix))
    monkeypatch.setattr(_attention, "get_schedule", lambda: SimpleNamespace(chunked_prefill_size=chunk))
    pool = SimpleNamespace(get_kv_buffer=lambda layer_id: torch.zeros(2, *cache, dtype=torch.bfloat16))
    model = RadixAttention(2, head_dim, 0.125, 1, 0, **options)
    runner = SimpleNamespace(model=model, token_to_kv_pool=pool, req_to_token_pool=None, page_size=1)
    return _attention.PyopsBackend(runner)


@pytest.mark.parametrize(
    "options, name",
    [
        ({"head_dim": 96}, "heads of 96"),
        ({"v_head_dim": 128}, "values of 128"),
        ({"logit_cap": 30.0}, "soft cap"),
        ({"is_cross_attention": True}, "cross-attention"),
        ({"attn_type": AttentionType.ENCODER_ONLY, "sliding_window_size": 64}, "non-causal window"),
        ({"use_irope": True}, "within chunks"),
        ({"graphs": "full"}, "--cuda-graph-backend-prefill full"),
        ({"cache": (4, 1, 4, 64)}, r"a cache of torch.bfloat16 \[4, 1, 4, 64\]"),
    ],
)
def test_the_backend_refuses_by_name(monkeypatch, options, name):
    with pytest.raises(ValueError, match=f"attention does not support .*{name}"):
        create_backend(monkeypatch, **options)


@pytest.mark.parametrize("attn_type", [AttentionType.ENCODER_ONLY, AttentionType.DECODER_BIDIRECTIONAL])
@pytest.mark.parametrize("radix, chunk", [(True, 64), (True, -1), (False, 64)])
def test_a_non_causal_layer_needs_whole_prompts(monkeypatch, attn_type, radix, chunk):
    create_backend(monkeypatch, attn_type=attn_type, radix=False, chunk=-1)
    with pytest.raises(ValueError, match="without --disable-radix-cache and --chunked-prefill-size -1"):
        create_backend(monkeypatch, attn_type=attn_type, radix=radix, chunk=chunk)


def test_the_backend_refuses_a_keyword_that_it_would_ignore(monkeypatch):
    with pytest.raises(ValueError, match="attention does not support rel_bias"):
        create_backend(monkeypatch).forward_decode(*[None] * 5, rel_bias=torch.zeros(1))
