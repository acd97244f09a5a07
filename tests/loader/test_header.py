"""One safetensors file: what loads, and how the rest is refused."""

import gzip
import io
import json
import os
import pickle
import tracemalloc
import zipfile

import pytest
import torch
from safetensors.torch import load_file

from pyops import stream_weights
from pyops.loader import CheckpointError
from tests.forked import run_forked
from tests.loader.support import (
    LFS_POINTER,
    assert_same,
    random_tensor,
    refusal,
    save,
    save_index,
    save_raw,
)


def described(dtype="U8", shape=(4,), offsets=(0, 4)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def zipped():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("model.safetensors"), b"weights")
    return buffer.getvalue()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_every_dtype_loads_as_the_library_loads_it(path):
    names = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 "
    names += "float4_e2m1fn_x2 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"
    tensors = {name: random_tensor((3, 5), getattr(torch, name)) for name in names.split()}
    assert_same(stream_weights(save(path, tensors)), tensors)
    assert_same(stream_weights(path), load_file(path))


def test_unaligned_empty_scalar_and_packed_tensors_load_aligned(path):
    header = {
        "u8": described("U8", [3], [0, 3]),
        "f32": described("F32", [1], [3, 7]),
        "empty": described("F32", [0], [3, 3]),
        "scalar": described("I64", [], [7, 15]),
        "e8m0": described("F8_E8M0", [1], [15, 16]),
        "f4": described("F4", [1, 4], [16, 18]),
    }
    data = b"\1\2\3" + b"\0\0\xc0\x3f" + (-7).to_bytes(8, "little", signed=True) + b"\x80" + b"\x21\x43"
    tensors = dict(stream_weights(save_raw(path, header, data)))
    expected = {
        "u8": torch.tensor([1, 2, 3], dtype=torch.uint8),
        "f32": torch.tensor([1.5]),
        "empty": torch.empty(0),
        "scalar": torch.tensor(-7),
        "e8m0": torch.tensor([2.0]).to(torch.float8_e8m0fnu),
        "f4": torch.tensor([[0x21, 0x43]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
    }
    assert_same(tensors, expected)
    assert all(tensor.data_ptr() % 16 == 0 for tensor in tensors.values())


@pytest.mark.parametrize("name", ["", "ďábel 🌶", 'a"[{\\', "[" * 100, "../w"])
@pytest.mark.parametrize("ensure_ascii", [False, True])
def test_any_text_is_a_name(path, name, ensure_ascii):
    header = json.dumps({"__metadata__": {name: name}, name: described()}, ensure_ascii=ensure_ascii).encode()
    [(loaded, tensor)] = stream_weights(save_raw(path, header + b"   ", b"\1\2\3\4"))
    assert (loaded, tensor.tolist()) == (name, [1, 2, 3, 4])


def test_a_file_of_no_tensors_loads(path):
    assert list(stream_weights(save(path, {}))) == []


@pytest.mark.parametrize("name", ["pytorch_model.bin", "blob"])
def test_safetensors_under_another_name_loads(path, name):
    tensors = {"w": random_tensor((2, 3))}
    assert_same(stream_weights(save(path, tensors).rename(path.with_name(name))), tensors)


@pytest.mark.parametrize(("change", "cause"), [(-10, "cut short"), (-1, "cut short"), (10, "too long")])
def test_a_last_shard_of_the_wrong_size_is_refused_with_both_sizes(tmp_path, change, cause):
    save(tmp_path / "a.safetensors", {"a": torch.ones(100)})
    last = save(tmp_path / "b.safetensors", {"b": torch.ones(100)})
    size = last.stat().st_size
    os.truncate(last, size + change)
    message = refusal(tmp_path)
    assert all(str(part) in message for part in (last, cause, f" {size}", f" {size + change} "))


def test_a_file_cut_anywhere_is_refused(path):
    for size in reversed(range(save(path, {"w": torch.ones(2)}).stat().st_size)):
        os.truncate(path, size)
        assert f"{path} is {'cut short' if size else 'empty'}" in refusal(path.parent)


@pytest.mark.parametrize(
    ("content", "what", "advice"),
    [
        (LFS_POINTER, "Git LFS pointer", "git lfs pull"),
        (b"\xef\xbb\xbf" + LFS_POINTER.replace(b"\n", b"\r\n"), "Git LFS pointer", "git lfs pull"),
        (b"/annex/objects/SHA256E-s1024--00.safetensors\n", "git-annex pointer", "git annex get"),
        (b"<!DOCTYPE html>\n<html></html>", "HTML page", "download the file again"),
        (b"\r\n  <HTML><body>Sign in</body></HTML>", "HTML page", "download the file again"),
        (zipped(), "zip archive", "unpack it"),
        (pickle.dumps({"w": 1}, protocol=4), "pickle", "rename it"),
        (gzip.compress(b"weights", mtime=0), "gzip", "unpack it"),
        (b"GGUF\3\0\0\0" + bytes(16), "GGUF", "safetensors"),
        (bytes(1000), "zeros", "download it again"),
        (b"Entry not found", "Entry not found", "download it again"),
        (b'{"error":"Invalid token"}', '{"error":"Invali', "download it again"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_something_else_named_safetensors_is_refused_as_what_it_is(path, content, what, advice):
    path.write_bytes(content)
    message = refusal(path.parent)
    assert str(path) in message and what in message and advice in message


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        (b'{"w": ', "not valid JSON"),
        (b'{"\xff": 1}', "not valid JSON"),
        (b"[]", "not a JSON object"),
        (b'{"w": {}, "w": {}}', "'w' occurs more than once"),
        (b'{"w": {"dtype": "U8", "shape": [4], "data_offsets": [-0, 4]}}', "data_offsets"),
        ({"w": described(), "__metadata__": {"step": 1}}, "__metadata__"),
        ({"w": described(), "__metadata__": {"note": "\ud800"}}, "__metadata__"),
        ({"\ud800": described()}, "not valid Unicode"),
        ({"w": [1]}, "'w' is not described by an object"),
        ({"w": described(dtype=["U8"])}, "'w' has no dtype"),
        ({"w": described(dtype="Q4")}, "'w' has the unknown dtype 'Q4'"),
        ({"w": described(dtype="F6_E2M3")}, "F6_E2M3, which torch lacks"),
        ({"w": described("F4", [8, 1])}, "rows of an odd length"),
        *[({"w": described(shape=shape)}, "'w' has the shape") for shape in (None, [-2, -2], [4.0], [True, 4])],
        *[({"w": described(shape=shape)}, "'w' has the shape") for shape in ([1] * 65, [0, 2**62, 4], [2**64])],
        *[({"w": described(offsets=pair)}, "'w' has the data_offsets") for pair in ([4, 0], [0], [-4, 0], "04")],
        ({"w": described("F32")}, "'w' has 4 bytes, and F32 of shape [4] takes 16"),
        ({"v": described(), "w": described()}, "'w' overlaps"),
        ({"w": described(shape=[2], offsets=[2, 4])}, "'w' follows 2 unused bytes"),
        ({"w": described(shape=[2**50], offsets=[0, 2**50])}, "cut short"),
    ],
)
def test_a_wrong_header_is_refused_with_its_fault(path, header, cause):
    message = refusal(save_raw(path, header, bytes(4)).parent)
    assert str(path) in message and cause in message


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "does not exist"),
        (lambda path: path.symlink_to("gone"), "is a link to gone, which does not exist"),
        (lambda path: path.symlink_to(path.name), "is a link to"),
        (os.mkdir, "is a folder"),
        (os.mkfifo, "is not a regular file"),
    ],
)
def test_what_is_not_a_file_is_refused(path, make, cause):
    make(path)
    assert f"{path} {cause}" in refusal(path.parent, [path])


@pytest.mark.parametrize("is_index", [False, True], ids=["header", "index"])
@pytest.mark.parametrize(
    ("make_value", "cause"),
    [
        (lambda: b"[" * 32 + b"]" * 32, "limit of 32 levels"),
        (lambda: b'{"a":' * 200_000, "limit of 32 levels"),
        (lambda: b"[" + b"[]," * 1_250_000 + b"0]", "limit of 2,500,000 JSON keys and values"),
        (lambda: b"[" + b'",,",' * 2_500_000 + b"0]", "limit of 2,500,000 JSON keys and values"),
        (lambda: b'"\\ud83c\\udf36' + b"a" * 25_000_000 + b'"', "limit of 25,000,000"),
        (lambda: b"9" * 100_000, "not valid JSON"),
    ],
    ids=["depth", "great depth", "lists", "strings", "wide text", "long number"],
)
def test_json_past_a_limit_is_refused_before_it_is_built(path, is_index, make_value, cause):
    text = b'{"w":' + make_value() + b"}"
    if is_index:
        (path := path.with_suffix(".index.json")).write_bytes(text)
    else:
        save_raw(path, text)
    tracemalloc.start()
    try:
        with pytest.raises(CheckpointError, match=f"{path.name}.*{cause}"):
            stream_weights(path)
        assert tracemalloc.get_traced_memory()[1] < 16 * len(text) + 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["model.safetensors", "model.safetensors.index.json"])
def test_json_past_the_size_limit_is_refused_unread(tmp_path, name):
    (tmp_path / name).write_bytes((100_000_001).to_bytes(8, "little") + b"{")
    os.truncate(tmp_path / name, 200_000_000)
    with pytest.raises(CheckpointError, match=f"{name}.*limit of 100,000,000"):
        stream_weights(tmp_path)


def test_json_at_the_depth_limit_loads(path):
    header = {"w": described() | {"note": json.loads("[" * 30 + "]" * 30)}}
    assert_same(stream_weights(save_raw(path, header, bytes(4))), {"w": torch.zeros(4, dtype=torch.uint8)})


@pytest.mark.parametrize("header", [{"w" * 10**6: 1}, {"w": described(shape=[["w" * 1000] * 100] * 100)}])
def test_a_message_stays_short(path, header):
    assert len(refusal(save_raw(path, header).parent)) < len(str(path)) + 300


def test_running_out_of_file_descriptors_is_an_oserror(tmp_path):
    save(tmp_path / "indexed/a.safetensors", {"w": torch.ones(2)})
    save_index(tmp_path / "indexed/model.safetensors.index.json", {"w": "a.safetensors"})
    save(tmp_path / "zip.bin", {"w": torch.ones(2)})
    torch.save({"w": torch.ones(2)}, tmp_path / "legacy.bin", _use_new_zipfile_serialization=False)
    script = """if True:
        import contextlib, errno, itertools, os, resource, sys
        from pyops import stream_weights
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        for name in ("indexed", "indexed/a.safetensors", "zip.bin", "legacy.bin"):
            source = os.path.join(sys.argv[1], name)
            list(stream_weights(source, allow_pickle=True))
            held = []
            with contextlib.suppress(OSError):
                while True:
                    held.append(os.dup(1))
            for num_free in itertools.count():
                try:
                    assert dict(stream_weights(source, allow_pickle=True))["w"].tolist() == [1, 1] and num_free > 0
                    break
                except OSError as error:
                    assert error.errno == errno.EMFILE, error
                os.close(held.pop())
            list(map(os.close, held))
    """
    run_forked(script, tmp_path)
