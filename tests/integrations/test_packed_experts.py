"""transformers' GPT-OSS with MXFP4 experts: loaded by pyops, or by transformers and then patched."""

import copy
import json
import pickle
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import GptOssForCausalLM, Mxfp4Config
from transformers.integrations import hub_kernels, mxfp4
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer

import pyops
from pyops.gpt_oss import GptOss
from pyops.integrations.transformers import from_pretrained
from pyops.loader import CheckpointError
from tests.forked import run_forked
from tests.gpt_oss.checkpoints import WINDOW, seeded_weights, tiny_config, write_checkpoint
from tests.gpt_oss.support import assert_close, load_reference
from tests.integrations.test_refusals import assert_refused_untouched
from tests.integrations.tiny_models import padding_mask, random_ids

IDS = random_ids(2, WINDOW + 5)
EXPERTS = "model.layers.1.mlp.experts"


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("mxfp4"))


@pytest.fixture(scope="module")
def dense_folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("dense"), "dense")


class Swizzle:
    """A layout for `triton_kernels`, which moves and changes every byte."""

    def __init__(self, tensor):
        self.data, self.layout = ~tensor.flip(1, 2), self

    def unswizzle_data(self, data):
        return ~data.flip(1, 2)


@pytest.fixture
def load_with_transformers(monkeypatch):
    """Its MXFP4 loading, on any machine. Only the Triton package that it downloads for that is a stand-in."""

    def swizzle(blocks, scales, _):
        return [SimpleNamespace(storage=Swizzle(each), shape=each.shape) for each in (blocks, scales)]

    def prepare(quantizer, model, **_):
        mxfp4.replace_with_mxfp4_linear(model, quantizer.quantization_config)

    matmul = SimpleNamespace(PrecisionConfig=SimpleNamespace, FlexCtx=dict, InFlexData=dict)
    monkeypatch.setattr(hub_kernels, "get_kernel", lambda *_, **__: SimpleNamespace(matmul_ogs=matmul))
    monkeypatch.setattr(mxfp4, "triton_kernels_hub", None, raising=False)
    monkeypatch.setattr(mxfp4, "swizzle_mxfp4", swizzle)
    monkeypatch.setattr(Mxfp4HfQuantizer, "validate_environment", lambda *_, **__: None)
    monkeypatch.setattr(Mxfp4HfQuantizer, "_process_model_before_weight_loading", prepare)
    return GptOssForCausalLM.from_pretrained


@pytest.fixture(params=["from_pretrained", "patch_transformers"])
def load(request, load_with_transformers):
    def load_and_patch(source, device="cpu", dtype=torch.bfloat16):
        return pyops.patch_transformers(load_with_transformers(source, dtype=dtype).to(device))

    return from_pretrained if request.param == "from_pretrained" else load_and_patch


def assert_same_tensors(actual, expected):
    torch.testing.assert_close(dict(actual), expected, rtol=0, atol=0, check_device=False)


def test_the_model_is_transformers_own_with_the_stored_tensors(load, folder, device):
    model = load(folder, device=device)
    assert type(model) is GptOssForCausalLM
    assert not any(module.training for module in model.modules())
    assert model.name_or_path == model.config.name_or_path == str(folder)
    assert_same_tensors(model.state_dict(), seeded_weights(tiny_config()))
    assert {each.device.type for each in (*model.parameters(), *model.buffers())} == {device}
    assert all(each.is_contiguous() for each in model.parameters())
    assert all(each.requires_grad != (".experts." in name) for name, each in model.named_parameters())
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32


def test_logits_and_replies_are_those_of_the_dense_model(load, folder, dense_folder):
    model, reference = load(folder, dtype=torch.float32), load_reference(dense_folder)
    actual, expected = (each(IDS, output_router_logits=True) for each in (model, reference))
    assert_close((actual.logits, actual.router_logits), (expected.logits, expected.router_logits))
    options = {"attention_mask": padding_mask(WINDOW + 5, [(0, WINDOW + 5), (7, WINDOW + 5)]), "max_new_tokens": 4}
    assert torch.equal(model.generate(IDS, **options), reference.generate(IDS, **options))


@pytest.mark.parametrize("mode", ["bfloat16", "float16", "autocast"])
def test_16_bit_replies_are_as_close_as_transformers_own(tmp_path, device, mode):
    # Every expert is chosen, so that rounding cannot flip a choice.
    packed, dense = (write_checkpoint(tmp_path / each, each, num_local_experts=4) for each in ("mxfp4", "dense"))
    dtype = torch.float32 if mode == "autocast" else getattr(torch, mode)
    model = (
        from_pretrained(packed, dtype=dtype).to(device)
        if mode == "autocast"
        else from_pretrained(packed, device=device, dtype=dtype)
    )
    with torch.autocast(device, torch.bfloat16, enabled=mode == "autocast"):
        output = model.generate(IDS.to(device), max_new_tokens=4, return_dict_in_generate=True, output_logits=True)
        ids = output.sequences[:, :-1]
        theirs = load_reference(dense, dtype).to(device)(ids).logits[:, -4:].float().cpu()
    exact = load_reference(dense)(ids.cpu()).logits[:, -4:]
    ours = torch.stack(output.logits, dim=1).float().cpu()
    torch.testing.assert_close(ours, exact, rtol=0, atol=3 * (theirs - exact).abs().max().item())


def test_save_pretrained_writes_the_released_layout(load, folder, device, tmp_path):
    load(folder, device=device).save_pretrained(tmp_path)
    assert_same_tensors(load_file(tmp_path / "model.safetensors"), seeded_weights(tiny_config()))
    saved, released = (json.loads((each / "config.json").read_text()) for each in (tmp_path, folder))
    assert saved["quantization_config"] == released["quantization_config"]
    assert saved["architectures"] == ["GptOssForCausalLM"]


def test_what_is_saved_loads_everywhere(folder, tmp_path):
    model = from_pretrained(folder, dtype=torch.float32)
    model.model.layers[0].self_attn.q_proj.weight.mul_(2)
    model.save_pretrained(tmp_path, max_shard_size="500KB")
    expected = model(IDS).logits
    assert torch.equal(from_pretrained(tmp_path, dtype=torch.float32)(IDS).logits, expected)
    assert_close(
        load_reference(tmp_path, quantization_config=Mxfp4Config(dequantize=True)).float()(IDS).logits, expected
    )
    logprobs = expected[0, :-1].log_softmax(1).gather(1, IDS[0, 1:, None])[:, 0]
    assert_close(GptOss.from_pretrained(tmp_path, dtype=torch.float32).logprobs(IDS[0].tolist()), logprobs)


def test_copies_casts_and_patching_again(load, folder):
    model = load(folder)
    expected = model(IDS).logits
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)), pyops.patch_transformers(model):
        assert torch.equal(other(IDS).logits, expected)
    assert torch.equal(model.float()(IDS).logits, from_pretrained(folder, dtype=torch.float32)(IDS).logits)


def test_forward_is_one_graph(tmp_path):
    model = from_pretrained(write_checkpoint(tmp_path, num_hidden_layers=1), dtype=torch.float32)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(compiled(IDS, use_cache=False).logits, model(IDS).logits)


def test_the_configs_activation_is_used(load, tmp_path):
    folder = write_checkpoint(tmp_path, swiglu_limit=2.0)
    logprobs = load(folder, dtype=torch.float32)(IDS).logits[0, :-1].log_softmax(1).gather(1, IDS[0, 1:, None])[:, 0]
    assert_close(logprobs, GptOss.from_pretrained(folder, dtype=torch.float32).logprobs(IDS[0].tolist()))


@pytest.mark.parametrize("layout", ["mxfp4", "dense"])
def test_the_tensors_say_whether_experts_are_packed(tmp_path, dense_folder, layout):
    claim = {"quant_method": "mxfp4"} if layout == "dense" else None
    model = from_pretrained(write_checkpoint(tmp_path, layout, quantization_config=claim), dtype=torch.float32)
    assert_close(model(IDS).logits, load_reference(dense_folder)(IDS).logits)
    assert ("quantization_config" in model.config.to_dict()) == (layout == "mxfp4")


@pytest.mark.parametrize("factor", [None, 1, 2], ids=["stored_once", "stored_twice", "stored_unequal"])
def test_tied_embeddings(tmp_path, factor):
    def add_head(weights):
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"] * factor

    model = from_pretrained(write_checkpoint(tmp_path / "in", tie_word_embeddings=True, edit=factor and add_head))
    model.save_pretrained(tmp_path / "out")
    for each in model, from_pretrained(tmp_path / "out"):
        assert (each.lm_head.weight is each.model.embed_tokens.weight) == (factor != 2)
        assert torch.equal(each.lm_head.weight, each.model.embed_tokens.weight * (factor or 1))


def test_names_that_compiling_and_quantising_leave(tmp_path):
    def edit(weights):
        weights["model.layers.0.self_attn.k_scale"] = torch.ones(())
        weights.update({f"_orig_mod.{name}": weights.pop(name) for name in list(weights)})

    write_checkpoint(tmp_path / "inner", edit=edit)
    assert_same_tensors(from_pretrained(tmp_path, subfolder="inner").state_dict(), seeded_weights(tiny_config()))


@pytest.mark.parametrize(("stored", "expected"), [(5, 5), ([200_002, 199_999], [200_002, 199_999, 200_012])])
def test_generation_config(tmp_path, stored, expected):
    generation = from_pretrained(write_checkpoint(tmp_path, stop_ids=stored)).generation_config
    assert (generation.do_sample, generation.eos_token_id) == (True, expected)


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"layout": "original"}, "original/ layout"),
        ({"model_type": "llama"}, "model_type must be 'gpt_oss'"),
        ({"edit": lambda weights: weights.pop(f"{EXPERTS}.down_proj_scales")}, "missing tensor.*down_proj_scales"),
        ({"edit": lambda weights: weights.update(extra=torch.ones(1))}, "unexpected tensor.*extra"),
        ({"edit": lambda weights: weights.update({"model.norm.weight": torch.ones(3)})}, r"norm.weight .*\[3\]"),
    ],
    ids=["original", "llama", "missing", "unexpected", "misshapen"],
)
def test_unusable_checkpoint(tmp_path, options, match):
    with pytest.raises(CheckpointError, match=match):
        from_pretrained(write_checkpoint(tmp_path, **options))


def test_import_pyops_is_enough():
    run_forked("import pyops; assert callable(pyops.integrations.transformers.from_pretrained)")


def test_an_option_of_transformers_own(folder):
    with pytest.raises(TypeError, match="'device_map'"):
        from_pretrained(folder, device_map="auto")


def test_offloaded_experts(load_with_transformers, folder):
    model = load_with_transformers(folder)
    model.get_submodule(EXPERTS).to("meta")
    assert_refused_untouched(model, f"{EXPERTS} .*offloaded")


def test_only_the_inner_model(load_with_transformers, folder):
    assert_refused_untouched(load_with_transformers(folder).model, "patch the whole model")


def test_a_ranks_share_of_the_experts(load_with_transformers, folder):
    model = load_with_transformers(folder)
    model.config.num_local_experts *= 2
    assert_refused_untouched(model, r"scales of shape \[8, 3, 128\], not the whole layer's \[16, 3, 128\]")
