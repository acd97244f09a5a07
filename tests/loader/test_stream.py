"""What comes out of `stream_weights`: the same tensors from every backend, whole or sliced, on either device."""

import os
import re
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, note
from hypothesis import strategies as st
from safetensors.torch import load_file

from pyops import stream_weights
from pyops.loader import _header, _libraries, _native
from tests.loader.support import (
    BACKENDS,
    HAS_RUNAI,
    assert_same,
    bytes_of,
    random_tensor,
    save,
    save_index,
    save_raw,
)

every_backend = pytest.mark.parametrize("backend", ["auto", *BACKENDS])


@pytest.fixture
def small_buffers(monkeypatch):
    monkeypatch.setattr(_native, "_PIECE_BYTES", 1000)
    monkeypatch.setattr(_native, "_AHEAD_BYTES", 20_000)
    monkeypatch.setattr(_libraries, "_RING_BYTES", 20_000)
    monkeypatch.setattr(_libraries, "_PIECES_AT_ONCE", 50)
    monkeypatch.setattr(_libraries, "_PIECE_BYTES", 1000)
    monkeypatch.setattr(_libraries, "_GAP_BYTES", 100)


@pytest.fixture
def one(tmp_path):
    return save(tmp_path / "model.safetensors", {"w": torch.arange(12.0).view(3, 4)})


def bytes_read(counter="rchar"):
    return int(re.search(rf"{counter}: (\d+)", Path("/proc/self/io").read_text())[1])


@every_backend
def test_every_dtype_and_awkward_shape(tmp_path, backend, device):
    tensors = {
        f"{code} {shape}": random_tensor(shape, dtype)
        for code, dtype in _header._DTYPES.items()
        for shape in [(), (0,), (2, 0, 3), (1,), (3, 5)]
        if shape or code != "F4"
    }
    path = save(tmp_path / "model.safetensors", tensors)
    assert_same(load_file(path), tensors)
    loaded = dict(stream_weights(path, backend=backend, device=device))
    assert_same(loaded, tensors)
    assert all(tensor.device.type == device and tensor.is_contiguous() for tensor in loaded.values())


@every_backend
@pytest.mark.parametrize("cut", [None, (slice(1, None),)])
def test_tensors_that_are_misaligned_in_the_file_come_out_aligned(tmp_path, backend, device, cut):
    tensors = {
        "a": torch.tensor([1, 2, 3], dtype=torch.uint8),
        "b": torch.tensor([1.5, -2.0]),
        "c": torch.ones(3).double(),
    }
    header = {
        "a": {"dtype": "U8", "shape": [3], "data_offsets": [0, 3]},
        "b": {"dtype": "F32", "shape": [2], "data_offsets": [3, 11]},
        "c": {"dtype": "F64", "shape": [3], "data_offsets": [11, 35]},
    }
    path = save_raw(tmp_path / "m.safetensors", header, b"".join(bytes(bytes_of(t).tolist()) for t in tensors.values()))
    loaded = dict(stream_weights(path, backend=backend, device=device, slicer=lambda *_: cut))
    assert_same(loaded, {name: tensor[cut or ...] for name, tensor in tensors.items()})
    assert all(tensor.data_ptr() % 16 == 0 for tensor in loaded.values())


@every_backend
@pytest.mark.usefixtures("small_buffers")
def test_kept_tensors_outlive_the_buffers_and_the_files(tmp_path, backend, device):
    shards = [{f"{s}.{i}": random_tensor((i * 997 % 9000,), seed=50 * s + i) for i in range(30)} for s in range(7)]
    paths = [save(tmp_path / f"{s}.safetensors", shard) for s, shard in enumerate(shards)]
    loaded = list(stream_weights(tmp_path, backend=backend, device=device))
    for path in paths:
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
    assert_same(loaded, {name: tensor for shard in shards for name, tensor in shard.items()})
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for _, tensor in loaded)


@every_backend
def test_order_is_by_file_then_by_offset(tmp_path, backend):
    for file, names in [("2", "da"), ("1", "cb")]:
        header = {name: {"dtype": "U8", "shape": [1], "data_offsets": [i, i + 1]} for i, name in enumerate(names)}
        save_raw(tmp_path / f"{file}.safetensors", dict(sorted(header.items())), b"xy")
    assert [name for name, _ in stream_weights(tmp_path, backend=backend)] == list("cbda")


def test_a_list_may_mix_formats(tmp_path, device):
    tensors = {
        name: random_tensor((5, 2), seed=seed) for seed, name in enumerate(["a.safetensors", "b.bin", "c.safetensors"])
    }
    files = [save(tmp_path / name, {name: tensor}) for name, tensor in tensors.items()]
    assert_same(stream_weights(files, device=device), tensors)


@every_backend
@pytest.mark.parametrize("tensors", [{}, {"empty": torch.ones(0)}], ids=["none", "empty"])
def test_a_file_with_no_bytes_to_read(tmp_path, backend, tensors):
    assert_same(stream_weights(save(tmp_path / "model.safetensors", tensors), backend=backend), tensors)


@every_backend
def test_a_path_is_fixed_when_it_is_given_and_may_be_any_text(tmp_path, monkeypatch, backend):
    save(tmp_path / "modèle [1]" / "权重.safetensors", {"é": torch.ones(2)})
    monkeypatch.chdir(tmp_path)
    stream = stream_weights("modèle [1]", backend=backend)
    os.chdir("/")
    assert_same(stream, {"é": torch.ones(2)})


@every_backend
def test_the_default_device_and_dtype_do_not_matter(one, backend):
    with torch.device("meta"), torch.inference_mode():
        loaded = dict(stream_weights(one, backend=backend))
    assert_same(loaded, load_file(one))


@st.composite
def sliced_tensors(draw):
    shape = draw(st.lists(st.sampled_from([0, 1, 1, 2, 3, 7, 7, 30]), max_size=4).filter(lambda s: s.count(30) < 3))
    bound = st.none() | st.integers(-9, 33)
    cuts = st.just(slice(None)) | st.builds(slice, bound, bound, st.none() | st.integers(1, 4))
    dtype = draw(st.sampled_from([torch.uint8, torch.bfloat16, torch.float64]))
    return random_tensor(shape, dtype), tuple(draw(st.lists(cuts, max_size=len(shape))))


@pytest.mark.usefixtures("small_buffers")
@given(cases=st.lists(sliced_tensors(), min_size=1, max_size=8))
def test_any_slice_is_torchs(tmp_path, device, cases):
    """Drawing the cases takes longer than reading them, so every reader gets each."""
    tensors = {str(i): tensor for i, (tensor, _) in enumerate(cases)}
    path = save(tmp_path / "model.safetensors", tensors)
    readers = {"native": path, "safetensors": path, "auto": save(tmp_path / "model.bin", tensors)}
    if HAS_RUNAI:
        readers["runai"] = path

    def slicer(name, shape):
        assert shape == tuple(cases[int(name)][0].shape)
        return cases[int(name)][1]

    for backend, path in readers.items():
        note(backend)
        loaded = dict(stream_weights(path, backend=backend, device=device, slicer=slicer))
        assert_same(loaded, {str(i): tensor[cuts] for i, (tensor, cuts) in enumerate(cases)})
        assert all(each.is_contiguous() and each.untyped_storage().nbytes() == each.nbytes for each in loaded.values())


@every_backend
@pytest.mark.parametrize(
    "cut", [slice(1, 2), [slice(1, 2)], (..., slice(1, 3)), (slice(2), ..., slice(0, 6, 2)), (...,)]
)
def test_other_spellings_of_a_slice_and_packed_f4(tmp_path, backend, cut):
    pairs = random_tensor((3, 4, 6), torch.uint8)
    path = save(tmp_path / "model.safetensors", {"w": pairs.view(torch.float4_e2m1fn_x2)})
    expected = pairs[tuple(cut) if isinstance(cut, list) else cut].contiguous().view(torch.float4_e2m1fn_x2)
    assert_same(stream_weights(path, backend=backend, slicer=lambda *_: cut), {"w": expected})


@pytest.mark.parametrize(
    ("cut", "error", "rule"),
    [
        ((0,), TypeError, "a tuple of slices"),
        ((..., ...), TypeError, "a tuple of slices"),
        ((slice(0, 1.5),), TypeError, "slices of integers"),
        ((slice(None),) * 3, ValueError, "no more slices than dimensions"),
        ((slice(None, None, -1),), ValueError, "positive steps"),
        ((slice(None, None, 0),), ValueError, "positive steps"),
    ],
)
def test_a_bad_slice_is_refused_before_any_tensor(one, cut, error, rule):
    with pytest.raises(error, match=rf"'w' of shape \[3, 4\], and must give {rule}"):
        stream_weights(one, slicer=lambda *_: cut)


@every_backend
@pytest.mark.parametrize(
    "choice",
    [
        {"key_filter": lambda name: name == "3"},
        {"slicer": lambda *_: (slice(8, 16),)},
        {"slicer": lambda *_: (slice(None), slice(8192, 16384))},
    ],
    ids=["names", "rows", "columns"],
)
def test_a_rank_reads_about_its_share(tmp_path, monkeypatch, backend, choice):
    monkeypatch.setenv("RUNAI_STREAMER_FS_STRATEGY", "sync_buffered")  # The kernel does not count its other reads.
    path = save(tmp_path / "model.safetensors", {str(i): torch.ones(64, 65536, dtype=torch.uint8) for i in range(8)})
    stream = stream_weights(path, backend=backend, **choice)
    before = bytes_read()
    assert sum(int(tensor.sum()) for _, tensor in stream) == 1 << 22
    assert 1 <= (bytes_read() - before) / (1 << 22) < 1.1


def test_native_skips_the_gaps_between_a_column_splits_short_rows(tmp_path):
    path = save(tmp_path / "model.safetensors", {"blocks": torch.ones(4, 2880, 90, 16, dtype=torch.uint8)})
    stream = stream_weights(path, slicer=lambda *_: (..., slice(11, 22), slice(None)))
    before = bytes_read()
    [(_, tensor)] = stream
    assert 1 <= (bytes_read() - before) / tensor.nbytes < 1.01


@pytest.mark.parametrize("piece_bytes", [300_001, 2 << 20, 16 << 20])
@pytest.mark.parametrize("cut", [None, (slice(1, None, 2), slice(4097, -1))])
def test_direct_io_at_any_offset_and_up_to_the_last_byte(tmp_path, monkeypatch, device, piece_bytes, cut):
    monkeypatch.setattr(_native, "_PIECE_BYTES", piece_bytes)
    shapes = [(2, 5), (3, 3_000_001), (4, 65536), (2, 300_003)]
    tensors = {str(i): random_tensor(shape, torch.uint8, i) for i, shape in enumerate(shapes)}
    path = save(tmp_path / "model.safetensors", tensors)
    stream = stream_weights(path, backend="native", device=device, direct_io=True, slicer=lambda *_: cut)
    assert_same(stream, {name: tensor[cut or ...] for name, tensor in tensors.items()})


def test_direct_io_bypasses_the_page_cache(tmp_path):
    path = save(tmp_path / "model.safetensors", {"w": torch.ones(16 << 20, dtype=torch.uint8)})

    def from_disk(**options):
        before = bytes_read("read_bytes")
        list(stream_weights(path, **options))
        return (bytes_read("read_bytes") - before) / (16 << 20)

    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if from_disk() < 0.9:
        pytest.skip("the temporary folder is not on a disk whose reads are counted")
    assert from_disk() < 0.5 < from_disk(direct_io=True)


@every_backend
def test_callbacks_are_asked_once_and_only_about_what_counts(tmp_path, backend):
    save(tmp_path / "a.safetensors", {name: torch.ones(2) for name in ["kept", "dropped", "not indexed"]})
    save_index(tmp_path / "model.safetensors.index.json", dict.fromkeys(["kept", "dropped"], "a.safetensors"))
    filtered, sliced = [], []
    options = {
        "key_filter": lambda name: filtered.append(name) or name == "kept",
        "slicer": lambda *a: sliced.append(a),
    }
    assert_same(stream_weights(tmp_path, backend=backend, **options), {"kept": torch.ones(2)})
    assert (sorted(filtered), sliced) == (["dropped", "kept"], [("kept", (2,))])
    assert list(stream_weights(tmp_path, backend=backend, key_filter=lambda name: False)) == []


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"backend": "fast"}, ValueError, "one of auto, native, safetensors, runai, got 'fast'"),
        ({"backend": "runai", "direct_io": True}, ValueError, "direct_io needs the native backend, got 'runai'"),
        ({"device": "gpu"}, ValueError, "device must be .* got 'gpu'"),
        ({"device": "cuda:99"}, ValueError, r"device is cuda:99, and torch .* sees \d+ GPUs"),
        ({"device": 99}, ValueError, "device is cuda:99"),
        ({"slicer": (slice(1),)}, TypeError, "slicer must be a function"),
        ({"key_filter": "w"}, TypeError, "key_filter must be a function"),
    ],
)
def test_bad_options_are_refused_before_the_source_is_looked_at(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        stream_weights(tmp_path / "absent", **options)


def test_the_environment_makes_runai_the_choice_of_auto_alone(one, monkeypatch):
    monkeypatch.setitem(sys.modules, "runai_model_streamer", None)
    assert_same(stream_weights(one), load_file(one))
    monkeypatch.setenv("PYOPS_USE_RUNAI_MODEL_STREAMER", "1")
    with pytest.raises(ImportError, match=r"needs runai-model-streamer .*pyops-kernels\[runai\]"):
        stream_weights(one)
    assert_same(stream_weights(one, backend="native"), load_file(one))


def test_without_the_native_reader_auto_warns_and_native_refuses(one, monkeypatch):
    monkeypatch.setattr(_native, "WHY_MISSING", "not compiled")
    monkeypatch.delattr(_native, "_reader")
    with pytest.warns(UserWarning, match="not compiled.*safetensors backend"):
        assert_same(stream_weights(one), load_file(one))
    with pytest.raises(ImportError, match="not compiled"):
        stream_weights(one, backend="native")


@pytest.mark.filterwarnings("ignore:not compiled")
def test_the_safetensors_backend_alone_needs_safetensors_0_8(one, monkeypatch):
    monkeypatch.setattr("safetensors.__version__", "0.6.2")
    assert_same(stream_weights(one), load_file(one))
    monkeypatch.setattr(_native, "WHY_MISSING", "not compiled")
    for backend in "safetensors", "auto":
        with pytest.raises(ImportError, match=r"needs safetensors 0\.8, not 0\.6\.2"):
            stream_weights(one.with_name("absent"), backend=backend)


@pytest.mark.cuda
@every_backend
@pytest.mark.parametrize("switching", [False, True], ids=["one stream", "switching streams"])
def test_memory_that_queued_work_still_reads_is_not_overwritten(tmp_path, monkeypatch, backend, switching):
    """Each tensor is freed while its sum waits behind a slow kernel, and torch gives its memory to a later one."""
    monkeypatch.setattr(_native, "_AHEAD_TENSORS", 2)
    path = save(tmp_path / "model.safetensors", {f"{i:02}": torch.full((1 << 20,), i) for i in range(24)})
    streams = [torch.cuda.Stream() for _ in range(3 if switching else 1)]
    weights, sums = stream_weights(path, device="cuda", backend=backend), []
    for i in range(24):
        with torch.cuda.stream(streams[i % len(streams)]):
            _, tensor = next(weights)
            torch.cuda._sleep(20_000_000)
            sums.append(tensor.sum())
            del tensor
    torch.cuda.synchronize()
    assert [int(each) for each in sums] == [i << 20 for i in range(24)]


@pytest.mark.cuda
def test_reading_ahead_does_not_spoil_a_capture(tmp_path):
    tensors = {str(i): random_tensor((size,), torch.uint8, i) for i, size in enumerate([1, 200 << 20])}
    path, graph, count = save(tmp_path / "model.safetensors", tensors), torch.cuda.CUDAGraph(), torch.zeros(1).cuda()
    count.add_(1)
    weights = stream_weights(path, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        first = next(weights)
        graph.capture_begin()  # `torch.cuda.graph` would first wait for the GPU.
        for _ in range(2000):
            count.add_(1)
        graph.capture_end()
    assert_same(dict([first, *weights]), tensors)
    graph.replay()
    assert count.item() == 2001


@pytest.mark.cuda
@every_backend
def test_tensors_of_many_pieces_reach_the_gpu(tmp_path, backend):
    tensors = {str(i): random_tensor((size,), torch.uint8, i) for i, size in enumerate([100 << 20, 5, (33 << 20) + 1])}
    path = save(tmp_path / "model.safetensors", tensors)
    assert_same(stream_weights(path, device=torch.cuda.device_count() - 1, backend=backend), load_file(path))
