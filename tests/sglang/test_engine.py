"""The real engine, with chunked prefill, prefix caching, a pool for the windows and graphs, against transformers."""

import json
from subprocess import CalledProcessError

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tests.engines import embedding_error, write_bert
from tests.gpt_oss.checkpoints import VOCAB_SIZE, seeded_weights, tiny_config, write_checkpoint

from .support import HAS_GPU, IS_OLD, LOAD_FORMAT, ROUNDS, error, run_engine

BF16_ERROR, FP8_ERROR = 0.03, 0.1
needs_fp8 = pytest.mark.skipif(not (HAS_GPU or IS_OLD), reason="on a CPU, SGLang keeps FP8 for its own backend")


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("packed"))


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("dense"), "dense")


@pytest.mark.parametrize(
    "options",
    [
        {"load_format": LOAD_FORMAT},
        {"page_size": 16, "enable_mixed_chunk": True},
        {"graphs": False, "disable_hybrid_swa_memory": True},
    ],
    ids=["default", "pages", "eager"],
)
def test_the_switch(tmp_path, packed, dense, options):
    result = run_engine(tmp_path, packed, quantization="pyops", **options)
    assert error(result, dense) < BF16_ERROR
    assert (result["model"], result["attention"]) == ("PyopsGptOssForCausalLM", "PyopsBackend")
    assert set(result["replays"]) == ({"prefill", "decode"} if options.get("graphs", True) else set())
    assert (result["loader"] == "PyopsLoader") == (options.get("load_format") == "pyops")
    assert result["window_layers"] == ([] if "disable_hybrid_swa_memory" in options else [0, 2])
    assert result["replies"][-1]["cached"] >= 128
    weights = seeded_weights(tiny_config()).values()
    assert result["packed_bytes"] == sum(tensor.nbytes for tensor in weights if tensor.dtype == torch.uint8)


@pytest.mark.skipif(HAS_GPU and torch.cuda.device_count() < 2, reason="needs two GPUs, or none")
@pytest.mark.parametrize("ep_size", [1, 2])
def test_two_ranks(tmp_path, dense, ep_size):
    model = write_checkpoint(tmp_path / "model", edit=add_scales)
    result = run_engine(tmp_path, model, quantization="pyops", tp_size=2, ep_size=ep_size, graphs=HAS_GPU)
    assert error(result, dense) < BF16_ERROR
    assert scales(result) == [([0.5], [v]) for v in (32, 64, 96)]


def add_scales(weights):
    """Values become a thousand times their usual size, so that without the scales most would saturate."""
    names = ["k_scale", "v_scale"], ["k_proj.k_scale", "v_proj.v_scale"], ["attn.k_scale", "attn.v_scale"]
    for index, ((k_name, v_name), v_scale) in enumerate(zip(names, [32.0, [64.0], [96.0, 48.0]], strict=True)):
        prefix = f"model.layers.{index}.self_attn."
        for name, factor in ("v_proj.weight", 1024), ("v_proj.bias", 1024), ("o_proj.weight", 1 / 1024):
            weights[prefix + name] *= factor
        weights[prefix + k_name], weights[prefix + v_name] = torch.tensor(0.5), torch.tensor(v_scale)


def scales(result):
    return [(k.tolist(), v.tolist()) for k, v in result["scales"]]


@needs_fp8
def test_an_fp8_cache_takes_the_checkpoints_scales(tmp_path, packed, dense):
    """They arrive in an update, after the graphs were captured."""
    update = write_checkpoint(tmp_path / "model", edit=add_scales)
    result = run_engine(tmp_path, packed, quantization="pyops", kv_cache_dtype="fp8_e4m3", update=update)
    assert error(result, dense) < FP8_ERROR
    assert scales(result) == [([0.5, 0.5], v) for v in ([32, 32], [64, 64], [96, 48])]


def test_graphs_see_updated_weights(tmp_path, packed, dense):
    def spoil(weights):
        weights.update({name: torch.ones_like(tensor) for name, tensor in weights.items()})
        weights["model.layers.0.self_attn.k_scale"] = torch.tensor(2.0)

    spoiled = write_checkpoint(tmp_path / "spoiled", edit=spoil)
    result = run_engine(tmp_path, spoiled, quantization="pyops", load_format=LOAD_FORMAT, update=packed)
    assert error(result, dense) < BF16_ERROR
    assert IS_OLD or scales(result)[0] == ([1, 1], [1, 1])  # The old scale was measured for the old weights.


def write_llama(folder, value_size=1):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCAB_SIZE, num_hidden_layers=2, initializer_range=0.06, **sizes))
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight.data *= value_size
        layer.self_attn.o_proj.weight.data /= value_size
    model.bfloat16().save_pretrained(folder)
    return folder


def test_the_attention_alone_in_another_model(tmp_path):
    llama = write_llama(tmp_path / "llama")
    result = run_engine(tmp_path, llama, attention_backend="pyops", load_format=LOAD_FORMAT)
    assert (result["model"], result["attention"]) == ("LlamaForCausalLM", "PyopsBackend")
    assert error(result, llama) < BF16_ERROR


def test_the_attention_alone_in_an_encoder(tmp_path):
    bert, prompts = write_bert(tmp_path / "bert"), [prompt for requests in ROUNDS for prompt, _ in requests]
    whole_prompts = {"chunked_prefill_size": -1, "disable_radix_cache": True, "context_length": 512}
    options = {"attention_backend": "pyops", "is_embedding": True, "skip_tokenizer_init": False, "graphs": False}
    result = run_engine(tmp_path, bert, **options, **whole_prompts)
    assert result["attention"] == "PyopsBackend"
    assert embedding_error(prompts, result["replies"], bert) < BF16_ERROR


def test_an_encoder_is_refused_with_the_radix_cache_and_chunks(tmp_path, capfd):
    options = {"attention_backend": "pyops", "is_embedding": True, "skip_tokenizer_init": False, "graphs": False}
    with pytest.raises(CalledProcessError):
        run_engine(tmp_path, write_bert(tmp_path / "bert"), **options, context_length=512)
    assert "a non-causal layer without --disable-radix-cache" in "".join(capfd.readouterr())


@needs_fp8
def test_the_attention_alone_takes_scales_from_a_file(tmp_path):
    llama, file = write_llama(tmp_path / "llama", value_size=1024), tmp_path / "scales.json"
    cache = {"dtype": "float8_e4m3fn", "scaling_factor": {0: {0: 16.0, 1: 16.0}}}
    file.write_text(json.dumps({"model_type": "llama", "kv_cache": cache}))
    options = {"kv_cache_dtype": "fp8_e4m3", "quantization_param_path": str(file)}
    assert error(run_engine(tmp_path, llama, attention_backend="pyops", **options), llama) < FP8_ERROR


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda weights: weights.update(extra=torch.zeros(1)), "the checkpoint has extra, which"),
        (
            lambda weights: weights.update({"model.layers.0.self_attn.v_scale": torch.tensor([1.0, 0.0])}),
            "self_attn.v_scale must be 1 or 2 positive, finite numbers",
        ),
        pytest.param(
            lambda weights: weights.pop("model.layers.1.self_attn.k_proj.bias"),
            "lacks 1 of GPT-OSS's tensors: model.layers.1.self_attn.k_proj.bias",
            marks=pytest.mark.skipif(IS_OLD, reason="0.5.17 does not say when a load is of the whole model"),
        ),
    ],
    ids=["extra", "scale", "missing"],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path, capfd, edit, message):
    with pytest.raises(CalledProcessError):
        run_engine(tmp_path, write_checkpoint(tmp_path / "model", edit=edit), quantization="pyops")
    assert message in "".join(capfd.readouterr())
