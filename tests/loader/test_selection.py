"""Which files a source stands for when no index decides."""

from pathlib import Path

import pytest
import torch

from pyops import stream_weights
from tests.loader.support import assert_same, refusal, save, save_index


def fill(folder, listing):
    """Makes the files. Weights hold one tensor, named as the file is. `index=a,b` is an index of the files a and b."""
    for word in listing.split():
        name, _, shards = word.lstrip("+").partition("=")
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if shards:
            save_index(path, {str(Path(name).with_name(shard)): shard for shard in shards.split(",")})
        elif path.suffix in (".safetensors", ".bin", ".pt", ".pth"):
            save(path, {name: torch.ones(1)})
        else:
            path.write_text("{}")


def shards(pattern, first=1):
    return [pattern.replace("#", f"{number:05}-of-00002") for number in range(first, 3)]


def indexed(index, names, mark="", folder=""):
    return " ".join([f"{folder}{index}={','.join(names)}", *(mark + folder + name for name in names)]) + " "


def gpt_oss(mark, original_mark):
    root = indexed("model.safetensors.index.json", shards("model-#.safetensors", first=0), mark)
    return f"{root} {original_mark}original/model.safetensors metal/model.bin"


UNET = "diffusion_pytorch_model"
TRAINER = "training_args.bin optimizer.pt optimizer.bin scheduler.pt scaler.pt rng_state.pth rng_state_0.pth"

# The files that load are marked with a plus.
LAYOUTS = {
    "safetensors before pickles": ("+model.safetensors pytorch_model.bin model.pt tf_model.h5 config.json", {}),
    "safetensors before indexed pickles": (
        indexed("pytorch_model.bin.index.json", shards("pytorch_model-#.bin")) + "+model.safetensors",
        {},
    ),
    "indexed pickles": (indexed("pytorch_model.bin.index.json", shards("pytorch_model-#.bin"), "+") + "old.bin", {}),
    "shards with no index": (" ".join(shards("+model-#.safetensors")), {}),
    "shards of any name": ("+a.safetensors +b.safetensors", {}),
    "a head in its own file": ("+model.safetensors +mtp.safetensors", {}),
    "LoRA beside a pickle": ("+pytorch_model.bin pytorch_lora_weights.safetensors", {}),
    "a side file beside indexed pickles": (
        indexed("pytorch_model.bin.index.json", shards("pytorch_model-#.bin"), "+") + "learned_embeds.safetensors",
        {},
    ),
    "a side file's index": (
        "+model.safetensors " + indexed("vision.safetensors.index.json", ["vision.safetensors"], "+"),
        {},
    ),
    "a copy's index": (
        "+model.safetensors " + indexed("consolidated.safetensors.index.json", ["consolidated.safetensors"]),
        {},
    ),
    "numbered pickles": ("+model.pt +model_1.pt +model-2.pt notes.pt", {}),
    "a trainer's states by rank": (
        "+w.safetensors optimizer_state.safetensors optimizer_rank0.safetensors rng_state_0_1.safetensors",
        {},
    ),
    "variants with no plain copy": ("+net.q4.safetensors net.q8.safetensors", {"variant": "q4"}),
    "a variant with a dot": ("model.safetensors +model.v1.5.safetensors", {"variant": "v1.5"}),
    "no variant": ("+model.safetensors model.fp16.safetensors model.fp8_e4m3fn.safetensors", {}),
    "a variant": ("model.safetensors +model.fp16.safetensors model.bf16.safetensors", {"variant": "fp16"}),
    "a variant of any name": ("net.safetensors +net.pruned.safetensors", {"variant": "pruned"}),
    "a variant only as a pickle": ("model.safetensors +pytorch_model.fp16.bin", {"variant": "fp16"}),
    "only the variant is indexed": (
        indexed("model.safetensors.index.fp16.json", shards("model.fp16-#.safetensors")) + "+model.safetensors",
        {},
    ),
    **{
        f"variant in {index}": (
            indexed(f"{UNET}.safetensors.index.json", shards(f"{UNET}-#.safetensors"))
            + indexed(f"{UNET}.{index}", shards(f"{UNET}{shard}.safetensors"), "+"),
            {"variant": "fp16"},
        )
        for index, shard in [
            ("safetensors.index.fp16.json", ".fp16-#"),
            ("safetensors.fp16.index.json", "-#.fp16"),
            ("fp16.safetensors.index.json", ".fp16-#"),
        ]
    },
    "diffusers": (f"+{UNET}.safetensors {UNET}.non_ema.safetensors {UNET}.fp16.safetensors {UNET}.bin", {}),
    "diffusers' subfolder": (
        indexed(f"{UNET}.safetensors.index.json", shards(f"{UNET}-#.safetensors"), "+", "unet/")
        + f"model_index.json sd_xl_base_1.0.safetensors vae/{UNET}.safetensors unet/stale.safetensors",
        {"subfolder": "unet"},
    ),
    "Mistral, indexed": (
        indexed("model.safetensors.index.json", shards("model-#.safetensors"), "+")
        + indexed("consolidated.safetensors.index.json", shards("consolidated-#.safetensors"))
        + "consolidated.safetensors",
        {},
    ),
    "Mistral, whole": ("+model.safetensors consolidated.safetensors", {}),
    "Mistral, consolidated and indexed": (
        indexed("consolidated.safetensors.index.json", shards("consolidated-#.safetensors"), "+"),
        {},
    ),
    "Mistral, consolidated only": ("+consolidated.safetensors params.json", {}),
    "gpt-oss": (gpt_oss("+", ""), {}),
    "gpt-oss, original": (gpt_oss("", "+"), {"subfolder": "original"}),
    "gpt-oss with no index": (" ".join(shards("+model-#.safetensors", first=0)), {}),
    "Qwen": (indexed("model.safetensors.index.json", shards("model.safetensors-#.safetensors"), "+"), {}),
    "Qwen with no index": (" ".join(shards("+model.safetensors-#.safetensors")) + " consolidated.safetensors", {}),
    "Meta": ("+consolidated.00.pth params.json tokenizer.model checklist.chk", {}),
    "dots that are no variant": ("+llama-3.1-8b.safetensors +sd_xl_base_1.0.safetensors", {}),
    "an adapter": (f"+adapter_model.safetensors adapter_model.bin adapter_config.json {TRAINER}", {}),
    "an adapter beside the model": ("+model.safetensors adapter_model.safetensors adapter.eng.safetensors", {}),
    "an adapter beside a pickled model": ("+pytorch_model.bin adapter_model.safetensors", {}),
    "a trainer's checkpoint": (f"+pytorch_model.bin pytorch_model_fsdp.bin {TRAINER} checkpoint-5/model.bin", {}),
    "trainer state beside any name": (f"+weights.pth {TRAINER}", {}),
    "indexed trainer state": (
        indexed("optimizer.safetensors.index.json", shards("optimizer-#.safetensors")) + "+model.safetensors",
        {},
    ),
    "qualified trainer state": ("+model_with_optimizer.pt ema_optimizer.pt lr_scheduler.pt grad_scaler.pt", {}),
    "names like trainer state": ("+upscaler.pt +optimizer_head.pt", {}),
    "macOS": ("+model.safetensors ._model.safetensors ._model.safetensors.index.json .DS_Store", {}),
    "unfinished downloads": ("+model.safetensors model.safetensors.part b.safetensors.incomplete", {}),
    "OpenVINO": ("+pytorch_model.bin openvino_model.bin openvino_model.xml", {}),
    "OpenVINO beside any name": ("+best.pt best.bin best.xml", {}),
    "CTranslate2": ("+pytorch_model.bin model.bin", {}),
    "other .bin files": ("+model.pt tokenizer.bin", {}),
}


@pytest.mark.parametrize(("listing", "options"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_folder_gives_the_models_files(tmp_path, listing, options):
    fill(tmp_path, listing)
    expected = sorted(word[1:] for word in listing.split() if word.startswith("+"))
    assert [name for name, _ in stream_weights(tmp_path, **options)] == expected


@pytest.mark.parametrize(
    ("listing", "options", "cause"),
    [
        ("", {}, "it is empty"),
        ("config.json model.gguf training_args.bin", {}, "it holds config.json, model.gguf, training_args.bin"),
        ("openvino_model.bin openvino_model.xml", {}, "has no weights"),
        (f"model_index.json unet/{UNET}.bin vae/{UNET}.bin .git/HEAD", {}, "for `subfolder`, it has unet/, vae/"),
        ("model.safetensors", {"subfolder": "unet"}, "no subfolder 'unet'"),
        ("model.fp16.safetensors", {}, "for `variant`, it has 'fp16'"),
        ("model.safetensors model.fp16.safetensors", {"variant": "bf16"}, "no weights of the variant 'bf16'"),
        ("model-00001-of-00002.safetensors", {}, "lacks the shard model-00002-of-00002.safetensors"),
        ("pytorch_model_00002-of-00002.bin", {}, "lacks the shard pytorch_model_00001-of-00002.bin"),
        ("m-00000-of-00002.safetensors m-00002-of-00002.safetensors", {}, "lacks the shard m-00001-of-00002"),
        ("model-1-of-999999999.fp16.bin", {"variant": "fp16"}, "lacks the shard model-2-of-999999999.fp16.bin"),
        ("a.bin.index.json=a.bin b.bin.index.json=b.bin", {}, "several indexes"),
    ],
)
def test_a_folder_without_one_whole_model_is_refused(tmp_path, listing, options, cause):
    fill(tmp_path, listing)
    message = refusal(tmp_path, **options)
    assert str(tmp_path) in message and cause in message


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (".", ["a.safetensors"]),
        ("~", ["a.safetensors"]),
        ("owner/name/", ["owner/name/c.safetensors"]),
        ("b.bin", ["b.bin"]),
        (Path("optimizer.pt"), ["optimizer.pt"]),
        (["b.bin", Path("a.safetensors")], ["b.bin", "a.safetensors"]),
        (("b.bin",), ["b.bin"]),
        ("index.json", ["b.bin"]),
    ],
)
def test_a_source_is_a_folder_a_file_or_a_list(tmp_path, monkeypatch, source, expected):
    fill(tmp_path, "a.safetensors b.bin optimizer.pt owner/name/c.safetensors index.json=b.bin")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    stream = stream_weights(source)
    monkeypatch.chdir("owner")
    assert [name for name, _ in stream] == expected


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ([], "list of files is empty"),
        ("", "not an existing file or folder"),
        ("./no/such", "not an existing file or folder"),
        ("no/such.safetensors", "such.safetensors does not exist"),
        (Path("no/such"), "such does not exist"),
    ],
)
def test_a_source_that_names_nothing_is_refused(tmp_path, monkeypatch, source, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert cause in refusal(tmp_path, source)


@pytest.mark.parametrize("source", [None, 3, b"model.safetensors", [3]])
def test_a_source_of_another_type_is_a_type_error(source):
    with pytest.raises(TypeError, match="source must"):
        stream_weights(source)


@pytest.mark.parametrize("names", [("a.safetensors", "b.safetensors"), ("consolidated.00.pth", "consolidated.01.pth")])
def test_a_name_in_two_files_is_refused_with_both(tmp_path, names):
    first, second = (save(tmp_path / name, {"w": torch.ones(1), name: torch.ones(1)}) for name in names)
    for source in (tmp_path, [first, second]):
        message = refusal(tmp_path, source)
        assert message.startswith("1 tensor name ") and f"'w' (in {first}, {second})" in message
    assert_same(stream_weights([second]), {"w": torch.ones(1), second.name: torch.ones(1)})


def test_many_repeated_names_are_counted_with_eight_examples(tmp_path):
    for name in "abc":
        save(tmp_path / f"{name}.safetensors", {f"w{number}": torch.ones(1) for number in range(20)})
    message = refusal(tmp_path)
    assert message.startswith("20 tensor names ") and "and 12 more" in message
    assert message.count("'w") == message.count("c.safetensors") == 8


def test_safetensors_of_another_name_are_preferred_to_a_pickle_with_a_warning(tmp_path):
    fill(tmp_path, "weights.safetensors pytorch_model.bin")
    with pytest.warns(UserWarning, match="reading weights.safetensors and not pytorch_model.bin"):
        assert [name for name, _ in stream_weights(tmp_path)] == ["weights.safetensors"]


def test_a_side_file_does_not_stand_in_for_a_model_of_another_variant(tmp_path):
    fill(tmp_path, "model.fp16.safetensors head.safetensors")
    assert "for `variant`, it has 'fp16'" in refusal(tmp_path)
