"""What `from_pretrained` accepts, refuses and downloads."""

import re
import warnings
from unittest import mock

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from pyops import _library
from pyops._utils import memory
from pyops.gpt_oss import GptOss, GptOssLayer
from pyops.loader import CheckpointError, Streamer
from tests.loader import test_hub
from tests.loader.mock_hub import REPOSITORY
from tests.loader.support import assert_same, every_reader, save
from tests.ops.support import grid

from .checkpoints import LAYOUTS, as_dense, random_ids, seeded_weights, tiny_config, write_checkpoint, write_json
from .support import assert_close, load, load_reference, reference_logits

cache, hub = test_hub.cache, test_hub.hub  # fixtures

SHARDS = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
NAMES = [
    ("mxfp4", "model.layers.2.self_attn.k_proj.bias"),
    ("mxfp4", "model.layers.0.mlp.experts.gate_up_proj_scales"),
    ("dense", "model.layers.1.mlp.experts.down_proj"),
    ("dense", "lm_head.weight"),
    ("original", "block.1.attn.qkv.weight"),
    ("original", "block.2.mlp.mlp2_weight.blocks"),
]


@pytest.fixture
def refusal(monkeypatch):
    """Gives the message for a source, which must be refused before any weight is read."""
    monkeypatch.delattr(Streamer, "read")

    def message(source, **options):
        with pytest.raises(CheckpointError) as caught:
            load(source, **options)
        return str(caught.value)

    return message


@grid(("layout", "name"), NAMES)
def test_a_missing_tensor(tmp_path, refusal, layout, name):
    write_checkpoint(tmp_path, layout, edit=lambda weights: weights.pop(name))
    assert f"1 missing tensor: {name}" in refusal(tmp_path)


@grid(("layout", "name"), NAMES)
def test_a_misshapen_tensor(tmp_path, refusal, layout, name):
    write_checkpoint(tmp_path, layout, edit=lambda weights: weights.update({name: weights[name][1:]}))
    assert f"{name} (has shape" in refusal(tmp_path)


@grid(
    ("name", "dtype"),
    [
        ("model.layers.0.mlp.experts.down_proj_blocks", torch.int8),
        ("model.layers.0.mlp.experts.down_proj_scales", torch.bfloat16),
        ("model.layers.0.self_attn.q_proj.weight", torch.int8),
        ("model.layers.0.self_attn.q_proj.weight", torch.float8_e4m3fn),
    ],
)
def test_a_tensor_of_the_wrong_dtype(tmp_path, refusal, name, dtype):
    write_checkpoint(tmp_path, edit=lambda weights: weights.update({name: weights[name].to(dtype)}))
    assert f"{name} (has dtype {dtype}" in refusal(tmp_path)


@grid("name", ["model.layers.3.self_attn.sinks", "model.layers.0.self_attn.q_proj.lora_A.weight"])
def test_an_unexpected_tensor(tmp_path, refusal, name):
    write_checkpoint(tmp_path, edit=lambda weights: weights.update({name: torch.zeros(6)}))
    assert f"1 unexpected tensor: {name}" in refusal(tmp_path)


@grid(
    ("file", "content", "cause"),
    [
        ("config.json", tiny_config(model_type="llama"), "'llama'"),
        ("config.json", tiny_config(quantization_config={"quant_method": "bitsandbytes"}), "'bitsandbytes'"),
        ("config.json", tiny_config(head_dim=80), "head_dim"),
        ("config.json", tiny_config(num_hidden_layers=4), "missing tensors: model.layers.3."),
        ("config.json", {}, "model_type"),
        ("config.json", [], "object"),
        ("config.json", '{"model_type": ', "JSON"),
        ("config.json", "[" * 2000, "JSON"),
        ("config.json", "<!DOCTYPE html>", "page"),
        ("config.json", tiny_config(transformers_weights="../w.safetensors"), "transformers_weights"),
        ("config.json", None, "has no config.json"),
        ("generation_config.json", {"eos_token_id": ["</s>"]}, "eos_token_id"),
        (SHARDS[1], None, "model.safetensors.index.json"),
    ],
)
def test_a_bad_or_missing_file(tmp_path, refusal, file, content, cause):
    path = write_checkpoint(tmp_path) / file
    if content is None:
        path.unlink()
    elif isinstance(content, str):
        path.write_text(content)
    else:
        write_json(path, content)
    message = refusal(tmp_path).replace(str(tmp_path), "")
    assert file in message
    assert cause in message


@grid(("plain", "compiled"), [("^", "_orig_mod."), (r"((layers|block)\.\d\.)", r"\1_orig_mod.")])
@grid("layout", LAYOUTS)
def test_names_from_torch_compile(tmp_path, folders, layout, plain, compiled):
    def rename(weights):
        weights.update({re.sub(plain, compiled, name): weights.pop(name) for name in list(weights)})

    write_checkpoint(tmp_path, layout, edit=rename)
    expected = load(folders[layout])
    assert_same(load(tmp_path).state_dict(), expected.state_dict())
    layer = GptOssLayer.from_pretrained(tmp_path, 1, dtype=torch.float32)
    assert_same(layer.state_dict(), expected.layers[1].state_dict())


@every_reader
def test_every_reader_gives_several_slices_of_one_tensor(tmp_path, model, backend, suffix):
    """The original layout stores q, k and v as one."""
    path = write_checkpoint(tmp_path, "original") / "model.safetensors"
    weights = load_file(path.rename(tmp_path / "old"))
    save(path.with_suffix(f".{suffix}"), weights)
    assert_same(load(tmp_path, backend=backend).state_dict(), model.state_dict())


def test_a_tensor_under_both_its_names(tmp_path, refusal):
    write_checkpoint(tmp_path, edit=lambda weights: weights.update({"_orig_mod.model.norm.weight": torch.ones(96)}))
    assert "twice: as model.norm.weight and as _orig_mod.model.norm.weight" in refusal(tmp_path)


def test_the_config_may_name_the_weights(tmp_path):
    write_checkpoint(tmp_path, "dense", transformers_weights="tuned.safetensors")
    save_file(as_dense(seeded_weights(tiny_config(), seed=1)), tmp_path / "tuned.safetensors", {"format": "pt"})
    ids = random_ids(9)
    assert_close(load(tmp_path).logits(ids), reference_logits(load_reference(tmp_path), ids))


def test_an_adapter_is_not_dropped_silently(tmp_path, refusal):
    write_json(write_checkpoint(tmp_path) / "adapter_config.json", {"peft_type": "LORA"})
    save_file({"lora_A.weight": torch.ones(1)}, tmp_path / "adapter_model.safetensors")
    assert "has a PEFT adapter" in refusal(tmp_path)


@grid(
    ("layers", "experts", "dtype", "warns"),
    [(36, 128, torch.float16, True), (36, 128, torch.bfloat16, False), (24, 32, torch.float16, False)],
)
def test_the_120b_in_fp16_warns_before_its_weights_are_needed(tmp_path, layers, experts, dtype, warns):
    write_json(tmp_path / "config.json", tiny_config(num_hidden_layers=layers, num_local_experts=experts))
    with warnings.catch_warnings(record=True) as caught, pytest.raises(CheckpointError):
        warnings.simplefilter("always")
        GptOss.from_pretrained(tmp_path, dtype=dtype)
    assert [each.filename for each in caught if "overflow float16" in str(each.message)] == [__file__] * warns


def test_a_source_that_is_no_folder(folders, refusal):
    assert "is a file" in refusal(folders["original"] / "model.safetensors")
    assert "does not exist" in refusal(folders["original"] / "absent")
    assert "no subfolder 'original'" in refusal(folders["mxfp4"], subfolder="original")


@grid(
    ("options", "error", "named"),
    [
        ({"device": "cuda:99"}, ValueError, "cuda:99"),
        ({"device": torch.device("cuda", 99)}, ValueError, "cuda:99"),
        ({"device": 99}, ValueError, "cuda:99"),
        ({"device": -1}, ValueError, "device"),
        ({"device": "cuda:first"}, ValueError, "cuda:first"),
        ({"device": "cuda", "dtype": torch.float32}, ValueError, "on a GPU, got torch.float32"),
        ({"device": "meta"}, ValueError, "device"),
        ({"dtype": torch.float64}, ValueError, "dtype"),
        ({"dtype": "auto"}, ValueError, "dtype"),
        ({"backend": "fast"}, ValueError, "backend"),
        ({"device_map": "auto"}, TypeError, "device_map"),
        ({"group": 2}, TypeError, "group"),
    ],
)
def test_bad_options(folders, options, error, named):
    with pytest.raises(error, match=named):
        GptOss.from_pretrained(folders["mxfp4"], **options)
    with pytest.raises(error, match=named):
        GptOssLayer.from_pretrained(folders["mxfp4"], 0, **options)


def test_a_gpu_that_the_kernels_were_not_built_for(folders, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    monkeypatch.setattr(_library, "cuda_architectures", lambda: ("80", "90a"))
    with pytest.raises(ValueError, match="cuda:0, an sm_75, and pyops was built for sm_80, sm_90a"):
        GptOss.from_pretrained(folders["mxfp4"], device=0)


def test_a_driver_older_than_the_build(folders, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(_library, "cuda_architectures", lambda: ("80",))
    monkeypatch.setattr(_library, "cuda_version", lambda: "13.0")
    monkeypatch.setattr(_library, "driver_version", lambda: "12.8")
    with pytest.raises(ValueError, match=r"compiled with CUDA 13\.0, and the driver supports only CUDA 12\.8"):
        GptOss.from_pretrained(folders["mxfp4"], device=0)


@grid("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(tmp_path, model, encoding):
    path = write_checkpoint(tmp_path) / "config.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert load(tmp_path).config == model.config


@grid(("layout", "stated"), [("mxfp4", None), ("dense", {"quant_method": "mxfp4"})])
def test_the_tensors_say_whether_the_experts_are_packed(tmp_path, folders, layout, stated):
    write_checkpoint(tmp_path, layout, quantization_config=stated)
    assert_same(load(tmp_path).state_dict(), load(folders[layout]).state_dict())


def test_fp32_tensors_are_cast_and_bf16_is_the_default(tmp_path, folders):
    write_checkpoint(tmp_path, "dense", edit=lambda weights: weights.update({k: v.float() for k, v in weights.items()}))
    assert_same(GptOss.from_pretrained(tmp_path).state_dict(), load(folders["dense"], torch.bfloat16).state_dict())


@grid("layout", LAYOUTS)
@pytest.mark.parametrize("load_part", [load, lambda path: GptOssLayer.from_pretrained(path, 1)], ids=["model", "layer"])
def test_weights_beyond_the_memory_are_refused_before_any_is_read(folders, monkeypatch, layout, load_part):
    size = sum(tensor.nbytes for tensor in load_part(folders[layout]).state_dict().values())
    monkeypatch.setattr(memory, "available_memory_bytes", lambda: size)
    load_part(folders[layout])

    monkeypatch.setattr(memory, "available_memory_bytes", lambda: size - 1)
    monkeypatch.delattr(Streamer, "read")
    with pytest.raises(torch.OutOfMemoryError, match=r"the weights of .* need at least"):
        load_part(folders[layout])


@pytest.fixture
def upstream(tmp_path):
    """What `hub` serves: three copies of the weights, as in the released repositories."""
    folder = write_checkpoint(tmp_path / "upstream", stop_ids=[5, 6])
    write_checkpoint(folder / "original", "original")
    (folder / "metal").mkdir()
    (folder / "metal/model.bin").write_bytes(bytes(100))
    return folder


@grid(
    ("subfolder", "files"),
    [
        (None, ["config.json", "generation_config.json", *SHARDS, "model.safetensors.index.json"]),
        ("original", ["original/config.json", "original/model.safetensors"]),
    ],
)
def test_only_the_layout_in_use_is_downloaded_and_then_loads_offline(hub, model, monkeypatch, subfolder, files):
    online = load(REPOSITORY, subfolder=subfolder)
    assert hub.take_downloads() == files
    assert online.config.stop_ids == ((199_999, 200_002, 200_012) if subfolder else (5, 6))
    assert_same(online.state_dict(), model.state_dict())

    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    offline = load(REPOSITORY, subfolder=subfolder)
    assert not hub.requests
    assert offline.config == online.config
    assert_same(offline.state_dict(), model.state_dict())


def test_one_layer_downloads_only_its_shard(hub, model):
    layer = GptOssLayer.from_pretrained(REPOSITORY, 2, dtype=torch.float32)
    assert [name for name in hub.downloads if name in SHARDS] == SHARDS[1:]
    assert_same(layer.state_dict(), model.layers[2].state_dict())


def test_refusals_come_before_the_weights_are_downloaded(hub, upstream, refusal):
    with pytest.raises(ValueError, match="float32"):
        load(REPOSITORY, torch.float32, device="cuda")
    assert not hub.requests
    with pytest.raises(ValueError, match="index"):
        GptOssLayer.from_pretrained(REPOSITORY, 3)
    with mock.patch.object(memory, "available_memory_bytes", lambda: 1000), pytest.raises(torch.OutOfMemoryError):
        load(REPOSITORY)
    write_json(upstream / "config.json", tiny_config(model_type="llama"))
    hub.publish(upstream)
    assert re.search(f"{REPOSITORY}.*'llama'", refusal(REPOSITORY))
    assert set(hub.downloads) == {"config.json", "generation_config.json"}
