"""Files that torch.save wrote."""

import argparse
import contextlib
import io
import os
import pickle
import struct
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch

from pyops import stream_weights
from pyops.cli import main
from pyops.loader import CheckpointError, compute_weights_checksum
from tests.loader.support import LFS_POINTER, assert_same, random_tensor, refusal, save

TENSORS = {"w": random_tensor((30, 50)), "b": random_tensor((7,), torch.bfloat16), "step": torch.tensor(3)}


def save_legacy(path, value):
    torch.save(value, path, _use_new_zipfile_serialization=False)
    return path


def save_rezipped(path, value, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(io.BytesIO(save(path, value).read_bytes())) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name), compression)
    return path


def save_unaligned(path, value):
    return save_rezipped(path, value, zipfile.ZIP_STORED)


def save_without_crc(path, value):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        return save(path, value)


def save_tar(path, name, floats):
    """One vector, as torch wrote it before 0.1.10."""

    def pickles(*values):
        return b"".join(pickle.dumps(value, protocol=2) for value in values)

    size = len(floats)
    members = {
        "storages": pickles(1, (1, "cpu", torch.FloatStorage)) + struct.pack(f"<q{size}f", size, *floats) + pickles([]),
        "tensors": pickles(1, (2, 1, None)) + struct.pack("<i4xqqq", 1, size, 1, 0),
        "pickle": b"(dV" + name.encode() + b"\nP2\ns.",  # {name: the persistent object 2}
    }
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as archive:
        for member, data in members.items():
            info = tarfile.TarInfo(member)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


class MakesMarker:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


def mapped_files(folder):
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {Path(line.split()[-1]).name for line in lines if str(folder) in line}


def loads_legacy_safely():
    save_legacy(file := io.BytesIO(), {})
    try:
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True) == {}
    except pickle.UnpicklingError:
        return False


needs_safe_legacy = pytest.mark.skipif(not loads_legacy_safely(), reason="this torch loads only zip files safely")
legacy = pytest.param(save_legacy, marks=needs_safe_legacy)
every_format = pytest.mark.parametrize("write", [save, save_rezipped, save_unaligned, save_without_crc, legacy])
both_formats = pytest.mark.parametrize("write", [save, legacy])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "pytorch_model.bin"


@every_format
def test_every_format_loads_and_is_filtered_and_sliced(path, write):
    assert_same(stream_weights(write(path, TENSORS).parent), TENSORS)
    stream = stream_weights(path, key_filter=lambda name: name == "w", slicer=lambda *_: (slice(3), slice(1, 9, 2)))
    assert_same(stream, {"w": TENSORS["w"][:3, 1:9:2]})


@every_format
def test_views_come_out_contiguous_in_memory_of_their_own(path, write):
    base = torch.arange(12.0).reshape(3, 4)
    views = {"base": base, "tied": base, "turned": base.T, "part": base[1:, ::2], "repeated": base[0].expand(2, 4)}
    views |= {"none": base[:0], "parameter": torch.nn.Parameter(base)}
    tensors = dict(stream_weights(write(path, views)))
    path.write_bytes(bytes(path.stat().st_size))
    assert_same(tensors, views)
    assert len({tensor.data_ptr() for tensor in tensors.values()}) == len(views)
    for tensor in tensors.values():
        assert type(tensor) is torch.Tensor and not tensor.requires_grad and tensor.is_contiguous()
        assert tensor.untyped_storage().nbytes() == tensor.nbytes


def test_zip_shards_are_mapped_one_at_a_time(tmp_path):
    for shard in "abc":
        save(tmp_path / f"{shard}.bin", {f"{shard}{number}": torch.ones(2000) for number in range(3)})
    stream = stream_weights(tmp_path)
    assert mapped_files(tmp_path) == set()
    kept = []
    for name, tensor in stream:
        kept.append(tensor)
        assert mapped_files(tmp_path) == ({f"{name[0]}.bin"} if name[1] != "2" else set())
    assert len(kept) == 9 and mapped_files(tmp_path) == set()


def test_a_mapped_shard_cut_short_meanwhile_raises(path):
    stream = stream_weights(save(path, {"a": torch.ones(5000), "b": torch.ones(5000)}))
    next(stream)
    os.truncate(path, 100)
    with pytest.raises(CheckpointError, match="cut short while"):
        next(stream)


@pytest.mark.parametrize(
    "value",
    [
        TENSORS | {"epoch": 3, "config": {"sizes": [1, 2]}, "model": "llama"},
        {"state_dict": TENSORS, "epoch": 3},
        {"model_state_dict": TENSORS, "optimizer_state_dict": {"state": {0: {"step": torch.tensor(1)}}}},
        {"model": {"name": "llama"}, "module": TENSORS},
        {"model": {"state_dict": TENSORS}},
    ],
)
def test_a_trainers_wrapping_is_taken_off(path, value):
    assert_same(stream_weights(save(path, value)), TENSORS)


def test_a_dict_that_holds_itself_is_refused(path):
    value = dict(TENSORS)
    value["model"] = value
    assert "'model' is a dict" in refusal(save(path, value).parent)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (torch.ones(2), "holds a Tensor, not a dict"),
        ([torch.ones(2)], "holds a list, not a dict"),
        ({"epoch": 3}, "holds no tensors"),
        ({"generator": TENSORS, "critic": TENSORS}, "'generator' is a dict"),
        ({0: torch.ones(2)}, "not a dict of named tensors"),
        ({"w": torch.ones(2, device="meta")}, "'w' is a meta, quantised or sparse tensor"),
        ({"w": torch.ones(2).to_sparse()}, "'w' is a meta, quantised or sparse tensor"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*[Ss]parse")
def test_what_is_not_a_state_dict_is_refused(path, value, cause):
    message = refusal(save(path, value).parent)
    assert str(path) in message and cause in message


@every_format
def test_a_pickle_that_would_run_code_is_refused_unrun(path, write, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    marker = path.with_name("marker")
    message = refusal(write(path, TENSORS | {"extra": MakesMarker(marker)}).parent)
    assert str(path) in message and "posix.mkdir" in message and "allow_pickle=True" in message
    assert not marker.exists()


def test_a_bare_pickle_that_would_run_code_is_refused_unrun(path):
    path.write_bytes(pickle.dumps(MakesMarker(path.with_name("marker"))))
    assert str(path) in refusal(path.parent)
    assert not path.with_name("marker").exists()


def test_the_format_before_zip_needs_allow_pickle_only_where_torch_does(path):
    save_legacy(path, TENSORS)
    if not loads_legacy_safely():
        assert "before torch 1.6" in (message := refusal(path.parent)) and "allow_pickle=True" in message
    assert_same(stream_weights(path, allow_pickle=not loads_legacy_safely()), TENSORS)


def test_a_legacy_tar_needs_allow_pickle(path):
    message = refusal(save_tar(path, "w", [1.5, -2.0]).parent)
    assert str(path) in message and "legacy tar" in message and "allow_pickle=True" in message
    assert_same(stream_weights(path, allow_pickle=True), {"w": torch.tensor([1.5, -2.0])})


@pytest.mark.parametrize(
    "write",
    [
        lambda model, path: torch.save({"model": model.state_dict(), "args": argparse.Namespace()}, path),
        lambda model, path: save_legacy(path, {"model": model.state_dict(), "args": argparse.Namespace()}),
        lambda model, path: torch.save(model.state_dict(), path, pickle_protocol=4),
        lambda model, path: torch.save(model.state_dict(), path, pickle, 4, _use_new_zipfile_serialization=False),
        lambda model, path: torch.save(model, path),
        lambda model, path: torch.save({"model": model, "epoch": 3}, path),
        pytest.param(
            lambda model, path: torch.jit.trace(model, torch.ones(2)).save(str(path)),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript"),
        ),
    ],
    ids=["object", "legacy object", "protocol 4", "legacy protocol 4", "module", "wrapped module", "TorchScript"],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_allow_pickle_loads_what_it_is_advised_for(path, write):
    write(model := torch.nn.Linear(2, 3), path)
    assert "allow_pickle=True" in refusal(path.parent)
    assert_same(stream_weights(path, allow_pickle=True), model.state_dict())


def test_a_class_that_cannot_be_imported_is_not_called_damage(path, monkeypatch):
    save(path, TENSORS | {"args": argparse.Namespace()})
    with monkeypatch.context() as patch:
        patch.delattr(argparse, "Namespace")
        message = refusal(path.parent, allow_pickle=True)
    assert "needs code that cannot be imported" in message and "Namespace" in message


@both_formats
def test_a_file_cut_anywhere_is_refused_as_damaged(path, write):
    for size in range(write(path, {"w": torch.ones(9)}).stat().st_size - 1, 4, -3):
        os.truncate(path, size)
        assert f"{path} is cut short or damaged" in refusal(path.parent)


def test_damage_to_a_zips_pickle_is_never_followed_nor_blamed_on_code(path):
    original = save(path, TENSORS).read_bytes()
    with zipfile.ZipFile(path) as archive:
        instructions = archive.read("pytorch_model/data.pkl")
    start = original.index(instructions)
    for position in range(start, start + len(instructions)):
        path.write_bytes(original[:position] + bytes([original[position] ^ 1]) + original[position + 1 :])
        assert f"{path} is cut short or damaged" in refusal(path.parent)


@both_formats
@pytest.mark.filterwarnings("ignore")
def test_a_changed_byte_raises_nothing_but_a_refusal(path, write):
    original = write(path, {"w": torch.ones(2)}).read_bytes()
    for position in range(0, len(original), 2):
        path.write_bytes(original[:position] + bytes([original[position] ^ 0x55]) + original[position + 1 :])
        with contextlib.suppress(CheckpointError):
            list(stream_weights(path))


@needs_safe_legacy
def test_a_size_that_the_file_cannot_hold_is_damage_and_not_a_lack_of_memory(path):
    original = save_legacy(path, {"w": torch.ones(77)}).read_bytes()
    path.write_bytes(original.replace(b"K\x4dN", b"\x8a\x08" + (2**58).to_bytes(8, "little") + b"N"))
    assert f"{path} is cut short or damaged" in refusal(path.parent)


@pytest.mark.parametrize(
    ("content", "cause"), [(LFS_POINTER, "Git LFS pointer"), (b"lmgg\1\0\0\0", "neither safetensors nor from torch")]
)
def test_something_else_named_bin_is_refused_as_what_it_is(path, content, cause):
    path.write_bytes(content)
    assert cause in refusal(path.parent, allow_pickle=True)


def test_a_zip_of_files_is_refused_as_one(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/config.json", "{}")
    assert "unpack it" in refusal(path.parent)


def test_a_storage_cut_short_inside_a_sound_archive(tmp_path):
    whole = save(tmp_path / "whole.pt", {"a": torch.ones(1000), "b": torch.zeros(1000)})
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(tmp_path / "cut.pt", "w") as cut:
        for name in source.namelist():
            cut.writestr(name, source.read(name)[: 3000 if name.endswith("data/0") else None])
    assert "cut.pt is cut short or damaged" in refusal(tmp_path, tmp_path / "cut.pt")


def test_tensors_beside_a_wrapper_are_warned_of_unless_they_are_a_trainers(tmp_path):
    w = torch.ones(1)
    path = save(tmp_path / "model.pt", {"model": {"w": w}, "optimizer": {"m": w}, "head.weight": w, "ema": {"w": w}})
    with pytest.warns(UserWarning, match="the tensors in 'head.weight', 'ema' are beside") as caught:
        assert_same(stream_weights(path), {"w": w})
    assert len(caught) == 1


def test_a_checksum_in_name_order_does_not_load_a_shard_at_every_turn(tmp_path, monkeypatch, capsys):
    tensors = {f"{i:02}": torch.full((2,), i) for i in range(40)}
    for first in range(2):
        save(tmp_path / f"{first}.bin", dict(list(tensors.items())[first::2]))
    loads, load = [], torch.load
    monkeypatch.setattr(torch, "load", lambda path, **options: loads.append(path) or load(path, **options))
    assert main(["inspect", str(tmp_path), "--checksum"]) == 0
    assert capsys.readouterr().out.split()[-1] == compute_weights_checksum(tensors)
    assert len(loads) == 4
