"""An index decides which files and tensors count."""

import json

import pytest
import torch

from pyops import stream_weights
from tests.loader.support import LFS_POINTER, assert_same, refusal, save, save_index

TENSORS = {"v": torch.tensor([1.0]), "wé": torch.tensor([2.0])}
WEIGHT_MAP = {"v": "a.safetensors", "wé": "b.safetensors"}


@pytest.fixture
def index(tmp_path):
    for name, file in WEIGHT_MAP.items():
        save(tmp_path / "model" / file, {name: TENSORS[name]})
    return save_index(tmp_path / "model/model.safetensors.index.json", WEIGHT_MAP)


def test_only_what_the_index_names_loads_and_from_where_it_says(index):
    save(index.with_name("a.safetensors"), {"v": TENSORS["v"], "wé": torch.zeros(3), "unlisted": torch.zeros(1)})
    index.with_name("consolidated.safetensors").write_bytes(LFS_POINTER)
    assert_same(stream_weights(index.parent), TENSORS)
    assert_same(stream_weights(index), TENSORS)


@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["bare", "byte-order mark"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_an_index_saved_on_windows_loads(index, encoding, mark):
    text = json.dumps({"weight_map": WEIGHT_MAP}, indent=4, ensure_ascii=False) + "\n"
    index.write_bytes((mark + text.replace("\n", "\r\n")).encode(encoding))
    assert_same(stream_weights(index.parent), TENSORS)


@pytest.mark.parametrize(
    ("spelling", "file"),
    [
        ("./b.safetensors", "b.safetensors"),
        (".\\b.safetensors", "b.safetensors"),
        ("part/../b.safetensors", "b.safetensors"),
        ("part/b.safetensors", "part/b.safetensors"),
        ("part\\b.safetensors", "part/b.safetensors"),
        ("..b.safetensors", "..b.safetensors"),
        ("b.bin", "b.bin"),
    ],
)
def test_a_file_may_be_spelled_in_several_ways_at_once(index, spelling, file):
    save(index.parent / file, TENSORS)
    save_index(index, {"v": spelling, "wé": file})
    assert_same(stream_weights(index.parent), TENSORS)


@pytest.mark.parametrize("name", ["../x", "part/../../x", "..\\x", "..", "{}/x", "C:\\x", "\\\\server\\x"])
def test_an_entry_that_leaves_the_folder_is_refused(index, tmp_path, name):
    save(tmp_path / "x.safetensors", TENSORS).rename(tmp_path / "x")
    save_index(index, {"v": name.format(tmp_path)})
    message = refusal(tmp_path, index.parent)
    assert str(index) in message and "outside its folder" in message


def test_links_out_of_the_folder_are_followed(index, tmp_path):
    for number, path in enumerate(list(index.parent.iterdir())):
        path.rename(tmp_path / f"blob{number}")
        path.symlink_to(f"../blob{number}")
    assert_same(stream_weights(index.parent), TENSORS)


@pytest.mark.parametrize("key_filter", [None, lambda name: name == "v"])
def test_a_missing_shard_is_refused_by_name(index, key_filter):
    index.with_name("b.safetensors").unlink()
    message = refusal(index.parent, key_filter=key_filter)
    assert message == f"{index.parent} lacks 1 file that {index.name} names: b.safetensors"


@pytest.mark.parametrize(
    ("index_name", "whole", "variant"),
    [
        ("model.safetensors.index.json", "model.safetensors", None),
        ("pytorch_model.bin.index.json", "pytorch_model.bin", None),
        ("model.safetensors.index.fp16.json", "model.fp16.safetensors", "fp16"),
        ("model.fp16.safetensors.index.json", "model.fp16.safetensors", "fp16"),
    ],
)
def test_a_whole_file_replaces_an_index_whose_shards_are_all_gone(tmp_path, index_name, whole, variant):
    index = save_index(tmp_path / index_name, WEIGHT_MAP)
    assert "lacks 2 files" in refusal(tmp_path, variant=variant)
    save(tmp_path / whole, TENSORS)
    with pytest.warns(UserWarning, match=f"reading {whole}, as none of the files that {index_name} names"):
        assert_same(stream_weights(tmp_path, variant=variant), TENSORS)
    assert "lacks 2 files" in refusal(tmp_path, index)
    save(tmp_path / "a.safetensors", TENSORS)
    assert "lacks 1 file" in refusal(tmp_path, variant=variant)


def test_a_tensor_that_its_shard_lacks_is_refused_by_name(index):
    save_index(index, WEIGHT_MAP | {"v": "b.safetensors"})
    assert refusal(index.parent) == f"{index.parent}/b.safetensors lacks 1 tensor that {index.name} puts there: 'v'"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (LFS_POINTER, "Git LFS pointer"),
        (b"<!doctype html><html></html>", "HTML page"),
        (b'{"weight_map": {\n"v": "a.safetensors",\n', "line 3"),
        (b'{"weight_map": {"\xe9": "a.safetensors"}}', "is not text"),
        (b'{"weight_map": {"v": "a.safetensors", "v": "b.safetensors"}}', "'v' occurs more than once"),
        (b"[]", "not a JSON object"),
        *[(text, 'no "weight_map"') for text in (b"{}", b'{"weight_map": {}}', b'{"weight_map": ["a"]}')],
        *[({"v": name}, "not a file name") for name in (None, ["a"], "", ".", "a\0", "\ud800", "a/" * 1000)],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_index_is_refused_rather_than_ignored(index, content, cause):
    index.write_bytes(content) if isinstance(content, bytes) else save_index(index, content)
    message = refusal(index.parent)
    assert str(index) in message and cause in message


def test_an_index_of_too_many_files_is_refused(index):
    save_index(index, {str(number): str(number) for number in range(100_001)})
    assert f"{index} names more than the limit of 100,000 files" in refusal(index.parent)
