"""The real engine, with chunked prefill, prefix caching and the hybrid cache manager, against transformers."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

from tests.gpt_oss.checkpoints import NUM_LAYERS, VOCAB_SIZE, seeded_weights, tiny_config, write_checkpoint

from .support import HAS_GPU, KERNELS, error, run_engine

BF16_ERROR, FP8_ERROR = 0.02, 0.06
HEADS = {"num_attention_heads": 6, "intermediate_size": 96}  # three blocks, which two ranks divide unevenly


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("packed"), **HEADS)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("dense"), "dense", **HEADS)


def _graphs(mode, **options):
    return pytest.param({"compilation_config": {"cudagraph_mode": mode, **options}}, marks=pytest.mark.cuda)


@pytest.mark.parametrize(
    "options",
    [
        {"load_format": "pyops"},  # compiled, with both kinds of graph on a GPU; and then reloaded
        {"enforce_eager": True},
        _graphs("PIECEWISE"),
        _graphs("FULL"),
        _graphs("FULL_AND_PIECEWISE", use_inductor_graph_partition=True),
    ],
    ids=["compiled", "eager", "piecewise", "full", "partitioned"],
)
def test_the_switch(tmp_path, packed, dense, options):
    result = run_engine(tmp_path, packed, quantization="pyops", **options)
    assert error(result, dense) < BF16_ERROR
    assert (result["model"], result["attention"]) == ("PyopsGptOssForCausalLM", ["PyopsImpl"])
    assert all(kernel in result["trace"] for kernel in KERNELS), result["trace"]
    assert result["replies"][-1]["cached"] == 144
    assert result["cache_groups"] > 1 or not HAS_GPU
    weights = seeded_weights(tiny_config(**HEADS)).values()
    assert result["packed_bytes"] == sum(tensor.nbytes for tensor in weights if tensor.dtype == torch.uint8)


@pytest.mark.skipif(HAS_GPU and torch.cuda.device_count() < 2, reason="needs two GPUs, or none")
@pytest.mark.parametrize("by_expert", [False, True])
def test_two_ranks(tmp_path, packed, dense, by_expert):
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": by_expert, "enforce_eager": not HAS_GPU}
    assert error(run_engine(tmp_path, packed, quantization="pyops", **options), dense) < BF16_ERROR


def test_an_fp8_cache_takes_the_checkpoints_scales(tmp_path, dense):
    """Values are a thousand times their usual size, so that without the scales most would saturate."""
    names = ["k_scale", "v_scale"], ["k_proj.k_scale", "v_proj.v_scale"], ["attn.k_scale", "attn.v_scale"]

    def edit(weights):
        for index, (k_name, v_name) in enumerate(names):
            prefix = f"model.layers.{index}.self_attn."
            for name, factor in ("v_proj.weight", 1024), ("v_proj.bias", 1024), ("o_proj.weight", 1 / 1024):
                weights[prefix + name] *= factor
            weights[prefix + k_name], weights[prefix + v_name] = torch.tensor(0.5), torch.tensor(32.0 * (index + 1))

    model = write_checkpoint(tmp_path / "model", edit=edit, **HEADS)
    result = run_engine(tmp_path, model, quantization="pyops", kv_cache_dtype="fp8", enforce_eager=not HAS_GPU)
    assert result["scales"] == [[0.5, 32], [0.5, 64], [0.5, 96]]
    assert error(result, dense) < FP8_ERROR


@pytest.mark.cuda
def test_lora_on_attention(tmp_path, packed):
    generator, adapter, tensors = torch.Generator().manual_seed(0), tmp_path / "adapter", {}

    def merge(weights):
        for name in [f"model.layers.{index}.self_attn.{x}_proj" for index in range(NUM_LAYERS) for x in "qvo"]:
            outputs, inputs = weights[f"{name}.weight"].shape
            a, b = (0.15 * torch.randn(shape, generator=generator) for shape in ((8, inputs), (outputs, 8)))
            tensors[f"base_model.model.{name}.lora_A.weight"], tensors[f"base_model.model.{name}.lora_B.weight"] = a, b
            weights[f"{name}.weight"] = weights[f"{name}.weight"] + b @ a

    merged = write_checkpoint(tmp_path / "merged", "dense", edit=merge, **HEADS)
    adapter.mkdir()
    save_file(tensors, adapter / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj", "o_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    options = {"enable_lora": True, "lora_target_modules": ["qkv_proj", "o_proj"], "adapter": adapter}
    assert error(run_engine(tmp_path, packed, quantization="pyops", **options), merged) < 3 * BF16_ERROR


def test_the_attention_alone_in_another_model(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = LlamaConfig(vocab_size=VOCAB_SIZE, num_hidden_layers=2, initializer_range=0.06, **sizes)
    LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path / "llama")
    options = {} if HAS_GPU else {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
    result = run_engine(tmp_path, tmp_path / "llama", attention_backend="CUSTOM", load_format="pyops", **options)
    assert not result["model"].startswith("Pyops") and result["attention"] == ["PyopsImpl"]
    assert error(result, tmp_path / "llama") < BF16_ERROR
