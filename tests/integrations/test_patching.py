"""What patching changes, and what it leaves alone."""

import contextlib
import copy
import io
import json
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import pyops
from pyops.integrations.transformers import _attention, _modules
from tests.forked import run_forked
from tests.integrations.tiny_models import (
    FAMILIES,
    GRANITE_MOE,
    NUM_EXPERTS,
    needs_granite,
    padding_mask,
    random_ids,
    tiny_config,
    tiny_model,
)

IDS = random_ids(2, 12)
NO_CALLS = {"rms_norm": 0, "route": 0, "sink_attention": 0}


@pytest.fixture(params=FAMILIES)
def model(request):
    return tiny_model(request.param)


@torch.no_grad()
def op_calls(model):
    with (
        mock.patch.object(_modules, "rms_norm", wraps=pyops.rms_norm) as norm,
        mock.patch.object(_modules, "route", wraps=pyops.route) as route,
        mock.patch.object(_attention, "sink_attention", wraps=pyops.sink_attention) as attention,
    ):
        model(IDS)
    return {"rms_norm": norm.call_count, "route": route.call_count, "sink_attention": attention.call_count}


def assert_fully_patched(model):
    layers = model.config.num_hidden_layers
    routers = 0 if model.config.model_type == "llama" else layers
    assert op_calls(model) == {"rms_norm": 2 * layers + 1, "route": routers, "sink_attention": layers}


def test_every_layer_calls_the_ops(model):
    assert pyops.patch_transformers(model) is model
    assert_fully_patched(model)


def test_patching_twice(model):
    expected = pyops.patch_transformers(model)(IDS).logits
    assert torch.equal(pyops.patch_transformers(model)(IDS).logits, expected)
    assert_fully_patched(model)


def test_state_dict_holds_the_same_tensors(model):
    before = model.state_dict(keep_vars=True)
    after = pyops.patch_transformers(model).state_dict(keep_vars=True)
    assert list(after) == list(before)
    assert all(after[name] is before[name] for name in before)


def test_other_models_are_untouched_even_with_the_same_config(model):
    sibling = type(model)(model.config).eval()
    assert sibling.config is model.config
    expected = sibling(IDS).logits
    pyops.patch_transformers(model)
    assert torch.equal(sibling(IDS).logits, expected)
    assert op_calls(sibling) == NO_CALLS
    assert op_calls(tiny_model(model.config.model_type)) == NO_CALLS


def test_all_layers_still_share_the_models_config(model):
    pyops.patch_transformers(model)
    assert all(module.config is model.config for module in model.modules() if hasattr(module, "config"))


@pytest.mark.parametrize(
    ("family", "last"),
    [("gpt_oss", 3.390625), pytest.param("granitemoe", 3.40625, marks=needs_granite), ("llama", 3.40625)],
)
@torch.no_grad()
def test_norms_round_as_their_family_does(family, last, device):
    model = tiny_model(family).to(device, torch.bfloat16)
    model.model.norm.weight.fill_(3)
    x = torch.tensor([[3, 4] * 128], dtype=torch.bfloat16, device=device)
    unpatched = model.model.norm(x)
    patched = pyops.patch_transformers(model).model.norm(x)
    assert patched[0, :2].tolist() == [2.546875, last]
    assert torch.equal(patched, unpatched)


@pytest.mark.parametrize("family", ["gpt_oss", GRANITE_MOE])
@torch.no_grad()
def test_routers_return_what_they_did(family, device):
    model = tiny_model(family).to(device)
    router = first_router(model)
    x = torch.randn(50, model.config.hidden_size, generator=torch.Generator().manual_seed(0)).to(device)
    expected = router(x)
    pyops.patch_transformers(model)
    torch.testing.assert_close(router(x), expected)


def first_router(model):
    return next(module for name, module in model.named_modules() if name.endswith(".router"))


@pytest.mark.parametrize("family", ["gpt_oss", GRANITE_MOE])
@torch.no_grad()
def test_routers_choose_on_fp32_logits(family, device):
    router = first_router(pyops.patch_transformers(tiny_model(family).to(device, torch.bfloat16)))
    for parameter in router.parameters():
        parameter.zero_()
    router.weight[:, 0] = 1
    router.weight[:, 1] = torch.arange(NUM_EXPERTS) / 4096  # Too little for a bf16 logit to show.
    first, _, last = router(torch.ones(1, 256, dtype=torch.bfloat16, device=device))
    logits, ids = (first, last) if first.is_floating_point() else (last, first)
    assert logits.tolist() == [[1] * NUM_EXPERTS]
    assert ids.tolist() == [[NUM_EXPERTS - 1, NUM_EXPERTS - 2]]


@pytest.mark.parametrize("family", ["gpt_oss", GRANITE_MOE])
@pytest.mark.parametrize("dtypes", [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)], ids=str)
@torch.no_grad()
def test_routers_take_the_mixed_dtypes_of_autocast(family, dtypes, device):
    router = first_router(pyops.patch_transformers(tiny_model(family).to(device, dtypes[0])))
    x = torch.randn(5, 256, generator=torch.Generator().manual_seed(0)).to(device, dtypes[1])
    with torch.autocast(device, torch.bfloat16):
        weights = router(x)[1]
    torch.testing.assert_close(weights, router.float()(x.float())[1].to(x.dtype))


@pytest.mark.parametrize("family", ["gpt_oss", GRANITE_MOE])
@pytest.mark.parametrize("watcher", ["nobody", "hook", "global_hook"])
@torch.no_grad()
def test_router_logits_are_computed_only_for_a_hook(family, watcher):
    model = pyops.patch_transformers(tiny_model(family, num_hidden_layers=1))
    router, seen = first_router(model), []
    register = {
        "nobody": contextlib.nullcontext,
        "hook": router.register_forward_hook,
        "global_hook": torch.nn.modules.module.register_module_forward_hook,
    }[watcher]
    with (
        register(lambda module, args, output: seen.extend(output) if module is router else None),
        mock.patch("torch.nn.functional.linear", wraps=torch.nn.functional.linear) as linear,
        mock.patch.object(_modules, "route", lambda x, weight, *rest: pyops.route(x, weight.clone(), *rest)),
    ):
        model(IDS)
    num_projections = sum(call.args[1] is router.weight for call in linear.call_args_list)
    assert num_projections == (watcher != "nobody")
    assert [torch.is_tensor(each) for each in seen] == [True] * 3 * num_projections


@pytest.mark.parametrize("family", ["gpt_oss", GRANITE_MOE])
@torch.no_grad()
def test_a_router_inside_a_wrapper(family):
    model = tiny_model(family)
    expected = model(IDS).logits
    for block in [module for module in model.modules() if hasattr(module, "router")]:
        block.router = torch.nn.Sequential(block.router)
    torch.testing.assert_close(pyops.patch_transformers(model)(IDS).logits, expected, atol=1e-4, rtol=0)
    assert_fully_patched(model)


@pytest.mark.parametrize("recorded_before", [False, True])
@torch.no_grad()
def test_router_logits_and_hidden_states_are_recorded(recorded_before):
    model = tiny_model("gpt_oss")
    options = {"output_router_logits": True, "output_hidden_states": True}
    expected = (model if recorded_before else copy.deepcopy(model))(IDS, **options)
    actual = pyops.patch_transformers(model)(IDS, **options)
    assert len(actual.router_logits) == model.config.num_hidden_layers
    for name in ("router_logits", "hidden_states", "aux_loss"):
        torch.testing.assert_close(actual[name], expected[name], atol=1e-4, rtol=0)


@needs_granite
@torch.no_grad()
def test_granite_records_router_logits_as_it_did():
    model = tiny_model("granitemoe")
    expected = copy.deepcopy(model)(IDS, output_router_logits=True).router_logits
    actual = pyops.patch_transformers(model)(IDS, output_router_logits=True).router_logits
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_classifier_on_a_right_padded_batch():
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(tiny_config("llama")).eval()
    mask = padding_mask(12, [(0, 12), (0, 5)])
    expected = model(IDS * mask, attention_mask=mask).logits
    torch.testing.assert_close(pyops.patch_transformers(model)(IDS * mask, attention_mask=mask).logits, expected)


def test_deepcopy_is_patched_and_independent(model):
    clone = copy.deepcopy(pyops.patch_transformers(model))
    expected = model(IDS).logits
    for parameter in model.parameters():
        parameter.detach().zero_()
    assert torch.equal(clone(IDS).logits, expected)
    assert_fully_patched(clone)


def test_pickle_round_trip(model):
    file = io.BytesIO()
    torch.save(pyops.patch_transformers(model), file)
    file.seek(0)
    restored = torch.load(file, weights_only=False)
    assert torch.equal(restored(IDS).logits, model(IDS).logits)
    assert_fully_patched(restored)


def test_unpickling_in_a_process_that_never_patched(tmp_path):
    model = pyops.patch_transformers(tiny_model("llama"))
    mask = padding_mask(12, [(0, 12), (5, 12)])
    with torch.no_grad():
        torch.save((model, IDS, mask, model(IDS, mask).logits), tmp_path / "model.pt")
    script = (
        "import sys, torch\n"
        "model, ids, mask, expected = torch.load(sys.argv[1], weights_only=False)\n"
        "torch.testing.assert_close(model(ids, mask).logits, expected)"
    )
    run_forked(script, tmp_path / "model.pt")


def test_save_pretrained_writes_an_ordinary_checkpoint(model, tmp_path):
    model.save_pretrained(tmp_path / "before")
    pyops.patch_transformers(model).save_pretrained(tmp_path / "after")
    before, after = tmp_path / "before", tmp_path / "after"
    assert (after / "model.safetensors").read_bytes() == (before / "model.safetensors").read_bytes()
    assert json.loads((after / "config.json").read_text()) == json.loads((before / "config.json").read_text())
    assert op_calls(AutoModelForCausalLM.from_pretrained(after)) == NO_CALLS


def test_hooks_survive(model):
    outputs = []
    model.model.norm.register_forward_hook(lambda module, args, output: outputs.append(output))
    pyops.patch_transformers(model)(IDS)
    assert len(outputs) == 1


@pytest.mark.parametrize("removed", [False, True], ids=["hooked", "hooks_removed"])
@torch.no_grad()
def test_accelerate_offloading(model, removed):
    accelerate = pytest.importorskip("accelerate")
    expected = model(IDS).logits
    accelerate.cpu_offload(model, execution_device="cpu")
    assert model.model.norm.weight.is_meta
    if removed:
        accelerate.hooks.remove_hook_from_module(model, recurse=True)
    torch.testing.assert_close(pyops.patch_transformers(model)(IDS).logits, expected, atol=1e-4, rtol=0)
    assert_fully_patched(model)
