"""The model's logits against transformers' and those of OpenAI's package."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
from transformers import Mxfp4Config

from tests.ops.support import grid

from .checkpoints import (
    LAYOUTS,
    NUM_EXPERTS,
    VOCAB_SIZE,
    WINDOW,
    random_ids,
    seeded_weights,
    tiny_config,
    write_checkpoint,
)
from .support import assert_close, load, load_reference, reference_logits

IDS = random_ids(3 * WINDOW + 7)


def test_the_weights_choose_every_expert_and_reach_every_clamp(folders):
    reference, inputs = load_reference(folders["dense"]), {}
    for layer in reference.model.layers:
        layer.mlp.register_forward_pre_hook(lambda mlp, arguments: inputs.update({mlp: arguments[0][0]}))
    reference_logits(reference, IDS)
    assert len(inputs) == len(reference.model.layers)
    for mlp, x in inputs.items():
        chosen = F.linear(x, mlp.router.weight, mlp.router.bias).topk(4).indices
        assert chosen.unique().tolist() == list(range(NUM_EXPERTS))
        assert len(chosen.sort().values.unique(dim=0)) > 10
        projected = torch.einsum("th,tkhc->tkc", x, mlp.experts.gate_up_proj[chosen])
        projected += mlp.experts.gate_up_proj_bias[chosen]
        for half in projected[..., 0::2], projected[..., 1::2]:
            assert 0.02 < (half > 7).float().mean() < 0.2
            assert 0.02 < (half < -7).float().mean() < 0.2


@grid("index", [0, 1, 2])
def test_each_layers_sinks_matter(folders, model, index):
    without = load(folders["mxfp4"])
    without.layers[index].sinks.fill_(-torch.inf)
    assert (without.logits(IDS) - model.logits(IDS)).abs().max() > 0.1


def test_transformers_unpacks_the_mxfp4_checkpoint_to_the_dense_one(folders, reference):
    unpacked = load_reference(folders["mxfp4"], torch.bfloat16, quantization_config=Mxfp4Config(dequantize=True))
    torch.testing.assert_close(unpacked.float().state_dict(), reference.state_dict(), rtol=0, atol=0)


@grid(("layout", "chunk_size"), [*product(LAYOUTS, [7, 4096]), *product(["dense"], [1, 16, WINDOW, 33])])
def test_fp32_matches_transformers(folders, reference, layout, chunk_size):
    assert_close(load(folders[layout]).logits(IDS, chunk_size=chunk_size), reference_logits(reference, IDS))


@grid("layout", LAYOUTS)
def test_the_released_window(tmp_path, layout):
    ids = random_ids(300)
    expected = reference_logits(load_reference(write_checkpoint(tmp_path / "hf", "dense", sliding_window=128)), ids)
    model = load(write_checkpoint(tmp_path / "ours", layout, sliding_window=128))
    for chunk_size in 100, 4096:
        assert_close(model.logits(ids, chunk_size=chunk_size), expected)


@grid("overrides", [{}, {"sliding_window": 128}, {"swiglu_limit": 3.0, "rope_theta": 50_000}])
def test_the_original_layout_matches_openais_package(tmp_path, overrides):
    openai = pytest.importorskip("gpt_oss.torch.model")
    folder, ids = write_checkpoint(tmp_path, "original", **overrides), random_ids(150)
    with torch.no_grad():
        expected = openai.Transformer.from_checkpoint(str(folder), "cpu").float()(torch.tensor(ids))
    assert_close(load(folder).logits(ids), expected)


@grid("dtype", [torch.bfloat16, torch.float16])
@grid("layout", LAYOUTS)
def test_half_precision_is_about_as_near_fp32_as_transformers(folders, reference, layout, dtype, device):
    ids = random_ids(256)
    exact = reference_logits(reference, ids)
    ours = load(folders[layout], dtype, device=device).logits(ids, chunk_size=100).cpu()
    theirs = reference_logits(load_reference(folders["dense"], dtype).to(device), ids).cpu()
    assert ours.dtype == dtype
    # Rounding sends a few tokens to another expert, which outweighs every other error. Quantiles leave those out.
    quantiles = torch.tensor([0.25, 0.5, 0.75])
    our_errors, their_errors = ((logits - exact).norm(dim=1).quantile(quantiles) for logits in (ours, theirs))
    assert (our_errors / their_errors).max() <= 1.5


@grid("layout", ["mxfp4", "original"])
def test_mxfp4_stays_packed(folders, layout):
    model, stored = load(folders[layout], torch.bfloat16), seeded_weights(tiny_config())
    model.logits(IDS)
    held = [*model.parameters(), *model.buffers()]
    assert sum(each.untyped_storage().nbytes() for each in held) == sum(each.nbytes for each in stored.values())
    assert model.layers[1].experts.state_dict()["down_blocks"].dtype == torch.uint8


def test_no_tokens(model):
    assert model.logits([]).shape == (0, VOCAB_SIZE)
