"""The real engine, with chunked prefill, prefix caching, a pool for the windows and graphs, against transformers."""

from subprocess import CalledProcessError

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tests.gpt_oss.checkpoints import VOCAB_SIZE, seeded_weights, tiny_config, write_checkpoint

from .support import HAS_GPU, IS_OLD, LOAD_FORMAT, error, run_engine

BF16_ERROR, FP8_ERROR = 0.03, 0.1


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
def test_two_ranks(tmp_path, packed, dense, ep_size):
    result = run_engine(tmp_path, packed, quantization="pyops", tp_size=2, ep_size=ep_size, graphs=HAS_GPU)
    assert error(result, dense) < BF16_ERROR


@pytest.mark.skipif(not (HAS_GPU or IS_OLD), reason="on a CPU, SGLang keeps FP8 for its own backend")
def test_an_fp8_cache_takes_the_checkpoints_scales(tmp_path, dense):
    """Values are a thousand times their usual size, so that without the scales most would saturate."""
    names = ["k_scale", "v_scale"], ["k_proj.k_scale", "v_proj.v_scale"], ["attn.k_scale", "attn.v_scale"]

    def edit(weights):
        for index, (k_name, v_name) in enumerate(names):
            prefix = f"model.layers.{index}.self_attn."
            for name, factor in ("v_proj.weight", 1024), ("v_proj.bias", 1024), ("o_proj.weight", 1 / 1024):
                weights[prefix + name] *= factor
            weights[prefix + k_name], weights[prefix + v_name] = torch.tensor(0.5), torch.tensor(32.0 * (index + 1))

    model = write_checkpoint(tmp_path / "model", edit=edit)
    result = run_engine(tmp_path, model, quantization="pyops", kv_cache_dtype="fp8_e4m3")
    assert result["scales"] == [[0.5, 32], [0.5, 64], [0.5, 96]]
    assert error(result, dense) < FP8_ERROR


def test_graphs_see_updated_weights(tmp_path, packed, dense):
    def spoil(weights):
        weights.update({name: torch.ones_like(tensor) for name, tensor in weights.items()})

    spoiled = write_checkpoint(tmp_path / "spoiled", edit=spoil)
    result = run_engine(tmp_path, spoiled, quantization="pyops", load_format=LOAD_FORMAT, update=packed)
    assert error(result, dense) < BF16_ERROR


def test_the_attention_alone_in_another_model(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = LlamaConfig(vocab_size=VOCAB_SIZE, num_hidden_layers=2, initializer_range=0.06, **sizes)
    LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path / "llama")
    result = run_engine(tmp_path, tmp_path / "llama", attention_backend="pyops", load_format=LOAD_FORMAT)
    assert (result["model"], result["attention"]) == ("LlamaForCausalLM", "PyopsBackend")
    assert error(result, tmp_path / "llama") < BF16_ERROR


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda weights: weights.update(extra=torch.zeros(1)), "the checkpoint has extra, which"),
        pytest.param(
            lambda weights: weights.pop("model.layers.1.self_attn.k_proj.bias"),
            "lacks 1 of GPT-OSS's tensors: model.layers.1.self_attn.k_proj.bias",
            marks=pytest.mark.skipif(IS_OLD, reason="0.5.17 does not say when a load is of the whole model"),
        ),
    ],
    ids=["extra", "missing"],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path, capfd, edit, message):
    with pytest.raises(CalledProcessError):
        run_engine(tmp_path, write_checkpoint(tmp_path / "model", edit=edit), quantization="pyops")
    assert message in "".join(capfd.readouterr())
