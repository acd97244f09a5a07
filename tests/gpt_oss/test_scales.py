"""A checkpoint's scales for an FP8 cache."""

import math

import pytest
import torch

from pyops.gpt_oss import GptOss, GptOssLayer, PagedBatch
from pyops.loader import CheckpointError
from tests.ops.support import FP8, assert_same_bits, grid, int32

from .checkpoints import NUM_LAYERS, random_ids, write_checkpoint
from .support import load

NUM_TOKENS = 16
K_SCALE, V_SCALE = [0.5, 0.03], [0.25, 0.25]
# The keys of a layer's state_dict as first released, other than its experts'.
VERSION_1 = "attention_norm qkv_weight qkv_bias sinks out_weight out_bias experts_norm router_weight router_bias"


def write_scales(folder, scales, layout="mxfp4"):
    attention = "block.{}.attn" if layout == "original" else "model.layers.{}.self_attn"
    tensors = {
        f"{attention.format(index)}.{name}": torch.tensor(value)
        for index in range(NUM_LAYERS)
        for name, value in scales.items()
    }
    return write_checkpoint(folder, layout, edit=lambda weights: weights.update(tensors))


@pytest.fixture(scope="module")
def scaled(tmp_path_factory):
    return write_scales(tmp_path_factory.mktemp("scaled"), {"k_scale": K_SCALE, "v_scale": V_SCALE[0]})


def prefill(layer, cache_dtype):
    """The layer's output and its two caches, in fp32."""
    like, device = layer.qkv_weight, layer.qkv_weight.device
    x = torch.randn(NUM_TOKENS, 96, generator=torch.Generator().manual_seed(0)).to(like)
    places, offsets = torch.arange(NUM_TOKENS, device=device), int32([0, NUM_TOKENS], device)
    batch = PagedBatch(places, places, int32([[0]], device), int32([NUM_TOKENS], device), offsets)
    caches = [like.new_empty(1, NUM_TOKENS, 2, 64, dtype=cache_dtype) for _ in "kv"]
    x, residual = layer(x, None, batch, *caches)
    return [each.float().cpu() for each in (x + residual, *caches)]


def scales_of(layer):
    return [None if scale is None else pytest.approx(scale.tolist()) for scale in (layer.k_scale, layer.v_scale)]


def test_an_fp8_cache_is_written_and_read_with_them(scaled, device):
    layer = GptOssLayer.from_pretrained(scaled, 1, device=device)
    (out, *caches), (exact_out, *exact_caches) = prefill(layer, FP8), prefill(layer, torch.bfloat16)
    for cache, exact, scale in zip(caches, exact_caches, (K_SCALE, V_SCALE), strict=True):
        torch.testing.assert_close(cache * torch.tensor(scale)[:, None], exact, rtol=0.07, atol=1e-3)
    assert ((out - exact_out).norm(dim=1) / exact_out.norm(dim=1)).median() < 0.1


def test_other_caches_ignore_them(scaled, model):
    assert_same_bits(load(scaled).logits(random_ids(9)), model.logits(random_ids(9)))


def test_a_compiled_layer_uses_them(scaled):
    layer = GptOssLayer.from_pretrained(scaled, 1, dtype=torch.float32)
    with torch.no_grad():
        compiled = prefill(torch.compile(layer, fullgraph=True, backend="eager"), FP8)
    assert_same_bits(compiled, prefill(layer, FP8))


@grid(
    ("layout", "stored", "expected"),
    [
        ("dense", {"k_scale": 0.5, "v_scale": [2.0]}, [[0.5, 0.5], [2, 2]]),
        ("original", {"k_scale": 0.5, "v_scale": 2.0}, [[0.5, 0.5], [2, 2]]),
        ("mxfp4", {"k_proj.k_scale": 0.5, "v_proj.v_scale": 2.0}, [[0.5, 0.5], [2, 2]]),
        ("mxfp4", {"attn.k_scale": [[[0.5]], [[3.0]]]}, [[0.5, 3], None]),
        ("mxfp4", {"kv_scale": 0.5}, [[0.5, 0.5], [0.5, 0.5]]),
    ],
)
def test_spellings(tmp_path, layout, stored, expected):
    write_scales(tmp_path, stored, layout)
    assert scales_of(load(tmp_path).layers[2]) == expected
    assert scales_of(GptOssLayer.from_pretrained(tmp_path, 2)) == expected


@grid("value", [0.0, -1.0, math.nan, math.inf, [1.0, 1.0, 1.0], [], 1])
def test_an_unusable_scale_is_refused_by_name(tmp_path, value):
    with pytest.raises(CheckpointError, match=r"model\.layers\.0\.self_attn\.k_scale"):
        load(write_scales(tmp_path, {"k_scale": value}))


def test_they_follow_the_layer_but_stay_fp32(scaled, device):
    layer = GptOssLayer.from_pretrained(scaled, 1).to(device, torch.float16)
    assert_same_bits(layer.k_scale, torch.tensor(K_SCALE, device=device))


@grid("place", ["cpu", "meta"])
def test_a_state_dict_carries_them(scaled, place):
    source = load(scaled)
    with torch.device(place):
        copy = GptOss(source.config, dtype=torch.float32)
    copy.load_state_dict(source.state_dict(), assign=place == "meta")
    assert [scales_of(layer) for layer in copy.layers] == [[K_SCALE, V_SCALE]] * NUM_LAYERS


def test_a_state_dict_without_them_loads_strictly_and_means_1(scaled, model):
    assert [name for name in model.layers[0].state_dict() if "." not in name] == VERSION_1.split()
    target = load(scaled)
    target.load_state_dict(model.state_dict())
    assert_same_bits(prefill(target.layers[1], FP8), prefill(model.layers[1], FP8))


def test_part_of_a_state_dict_changes_only_that_part(scaled):
    layer = GptOssLayer.from_pretrained(scaled, 1)
    address = layer.k_scale.data_ptr()  # which a CUDA graph would hold
    layer.load_state_dict({"qkv_bias": layer.qkv_bias * 2, "k_scale": torch.tensor(4.0)}, strict=False)
    assert (scales_of(layer), layer.k_scale.data_ptr()) == ([[4, 4], V_SCALE], address)
