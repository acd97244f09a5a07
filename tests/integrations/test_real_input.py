"""On trained weights and real activations, patched bf16 is about as close to fp32 as transformers' own bf16 is.

Set PYOPS_TEST_RECORDING to run without the hub: see recording.py.
"""

import copy
import os

import pytest
import torch
from transformers import AutoModel, GraniteMoeConfig, LlamaConfig

import pyops
from tests.integrations.recording import NUM_SMOLLM_LAYERS, Recording, record
from tests.integrations.tiny_models import needs_granite

RECORDING_PATH = os.environ.get("PYOPS_TEST_RECORDING")
MAX_ERROR_RATIO = 1.5

pytestmark = [] if RECORDING_PATH else [pytest.mark.hub, needs_granite]  # recording runs Granite's routers


@pytest.fixture(scope="module")
def recording():
    return Recording.load(RECORDING_PATH) if RECORDING_PATH else record()


@pytest.fixture
def check_errors(capsys, record_property):
    """Prints both distances from fp32, and bounds their ratio."""

    def check(label, patched, unpatched, exact):
        ours, theirs = (((x.double() - exact).norm() / exact.norm()).item() for x in (patched, unpatched))
        figures = f"relative error from fp32: pyops {ours:.3e}, transformers {theirs:.3e}, ratio {ours / theirs:.3f}"
        record_property(label, figures)
        with capsys.disabled():
            print(f"\n{label}: {figures}", end="")
        assert ours <= MAX_ERROR_RATIO * theirs

    return check


def smollm_layers(recording, dtype, device):
    overrides = {"num_hidden_layers": NUM_SMOLLM_LAYERS, "vocab_size": 8}
    model = AutoModel.from_config(LlamaConfig.from_dict(recording.configs["smollm"] | overrides), dtype=dtype)
    model.layers.load_state_dict(recording.under("smollm.layers."))
    return model.to(device).eval()


@torch.no_grad()
@pytest.mark.parametrize("decoded_tokens", [0, 16], ids=["prefill", "decode"])
def test_smollm_layers(recording, check_errors, device, decoded_tokens):
    embeddings = recording.tensors["smollm.embeddings"]

    # The final norm has unit weights here. It makes every token count equally, whereas in the raw residual stream a
    # few enormous activations of the first token would decide the error alone.
    def run(model):
        x = embeddings.to(model.device, model.dtype)
        prefill_tokens = x.shape[1] - decoded_tokens
        output = model(inputs_embeds=x[:, :prefill_tokens], use_cache=True)
        if not decoded_tokens:
            return output.last_hidden_state.cpu()
        tokens = x[:, prefill_tokens:].split(1, dim=1)
        steps = [model(inputs_embeds=token, past_key_values=output.past_key_values) for token in tokens]
        return torch.cat([step.last_hidden_state for step in steps], dim=1).cpu()

    exact = run(smollm_layers(recording, torch.float32, "cpu"))
    model = smollm_layers(recording, torch.bfloat16, device)
    unpatched = run(model)
    patched = run(pyops.patch_transformers(model))
    check_errors(f"SmolLM2, 4 layers, {'decode' if decoded_tokens else 'prefill'}, {device}", patched, unpatched, exact)


@torch.no_grad()
@needs_granite
def test_granite_routers(recording, check_errors, device):
    weights, inputs = recording.tensors["granite.router_weights"], recording.tensors["granite.router_inputs"]
    overrides = {"num_hidden_layers": 1, "intermediate_size": 8, "vocab_size": 8}
    model = AutoModel.from_config(GraniteMoeConfig.from_dict(recording.configs["granite"] | overrides)).eval()
    top_k = model.config.num_experts_per_tok

    def run(model):
        """Every expert's weight, zero unless chosen, so that a wrong choice counts as an error; and the logits."""
        router = model.layers[0].block_sparse_moe.router
        all_weights, all_logits = [], []
        for weight, x in zip(weights, inputs, strict=True):
            router.weight.copy_(weight)
            first, chosen_weights, last = router(x.to(model.device, model.dtype))
            logits, ids = (first, last) if first.is_floating_point() else (last, first)
            all_weights.append(torch.zeros_like(logits).scatter(1, ids, chosen_weights.float()))
            all_logits.append(logits)
        return torch.cat(all_weights).cpu(), torch.cat(all_logits).cpu()

    exact, logits = run(copy.deepcopy(model).float())
    unpatched, _ = run(model.to(device, torch.bfloat16))
    patched, _ = run(pyops.patch_transformers(model))
    check_errors(f"Granite, {len(weights)} routers, {device}", patched, unpatched, exact)

    # pyops chooses as fp32 does, unless two logits are so close that the order of a sum decides.
    ranked = logits.sort(descending=True).values
    clear = ranked[:, top_k - 1] - ranked[:, top_k] > 1e-3
    assert torch.equal(patched[clear] > 0, exact[clear] > 0)

    # transformers' other choices dominate its figure, so measure the arithmetic without them too.
    same = clear & ((unpatched > 0) == (exact > 0)).all(dim=1)
    check_errors(f"Granite, rows with the same choices, {device}", patched[same], unpatched[same], exact[same])
