"""A stream's memory, threads and descriptors are bounded, and are given back however it ends."""

import errno
import gc
import os
import resource
import shutil
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch

from pyops import stream_weights
from pyops.loader import CheckpointError, _libraries, _native
from pyops.loader._plan import TensorSlice
from tests.forked import run_forked
from tests.loader.support import BACKENDS, assert_same, every_reader, random_tensor, run_python, save, save_raw

MIB = 1 << 20
every_backend = pytest.mark.parametrize("backend", BACKENDS)


def save_zeros(path, sizes):
    """A sparse file, which takes no time to write and no space."""
    header, end = {}, 0
    for i, size in enumerate(sizes):
        row = min(size, MIB)
        header[str(i)] = {"dtype": "U8", "shape": [size // row, row], "data_offsets": [end, end := end + size]}
    os.truncate(save_raw(path, header), path.stat().st_size + end)
    return path


def reader_threads():
    names = []
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            names.append((task / "comm").read_text())
    return names.count("pyops-reader\n")


def files_held(folder):
    links = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    return [line for line in [*links, *Path("/proc/self/maps").read_text().splitlines()] if str(folder) in line]


@contextmanager
def descriptors_left(number):
    limits, taken = resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(limits[0], 512), limits[1]))
    try:
        with suppress(OSError):
            while True:
                taken.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(number):
            os.close(taken.pop())
        yield
    finally:
        for descriptor in taken:
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.fixture
def short_read_ahead(monkeypatch):
    monkeypatch.setattr(_native, "_AHEAD_BYTES", 2 * MIB)
    monkeypatch.setattr(_libraries, "_RING_BYTES", 2 * MIB)


def many_tensors(path):
    return save(path, {f"{i:02}": torch.full((MIB,), i, dtype=torch.uint8) for i in range(16)})


def replace_with_a_twin(path):
    """Another file, of the same size and time."""
    twin = Path(shutil.copy2(path, path.with_name("twin")))
    while twin.stat().st_ctime_ns == path.stat().st_ctime_ns:
        shutil.copystat(path, twin)
    twin.replace(path)


PEAK = """
import re, sys, time, pyops.loader

def memory(key):
    return int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024

path, backend, *widths = sys.argv[1:]
if backend == "runai":
    import runai_model_streamer
before, kept = memory("VmRSS"), []
for width in map(int, widths):
    for _, tensor in pyops.stream_weights(path, backend=backend, slicer=lambda *_: (slice(None), slice(width))):
        time.sleep(0 if kept else 0.5)  # A slow caller lets the reader get as far ahead as it will.
        kept.append(tensor if tensor.nbytes < 1 << 16 else None)  # as an engine keeps scales
    del tensor
print(memory("VmHWM") - before)
"""


@pytest.fixture(
    scope="module",
    params=[[50 * MIB] * 6 + [600 * MIB] + [50 * MIB] * 6, [16 * MIB, 4096] * 96],
    ids=["one large", "small ones kept"],
)
def large_file(request, tmp_path_factory):
    """A file and its tensors' sizes. The backends share it, since filling the page cache takes seconds."""
    path = save_zeros(tmp_path_factory.mktemp("zeros") / "model.safetensors", request.param)
    yield path, request.param
    path.unlink()


@every_backend
def test_host_memory_stays_under_half_a_gib_plus_the_largest_tensor(large_file, backend):
    """That is half of what the docs allow, so that a smaller tensor can exceed it."""
    path, sizes = large_file
    peak = int(run_forked(PEAK, path, backend, MIB, MIB - 1, 1024, timeout=600))
    assert 0.99 * max(sizes) < peak < 512 * MIB + max(sizes)


@every_reader
def test_the_stream_keeps_no_tensor_that_it_has_given(tmp_path, backend, suffix):
    stream = stream_weights(many_tensors(tmp_path / f"model.{suffix}"), backend=backend)
    assert [weakref.ref(next(stream)[1])() for _ in range(16)] == [None] * 16


def test_running_out_of_memory_ahead_of_the_caller_is_no_error(tmp_path, monkeypatch, device):
    path, live, allocate = (
        many_tensors(tmp_path / "model.safetensors"),
        weakref.WeakValueDictionary(),
        TensorSlice.allocate,
    )
    expected = {name: tensor.clone() for name, tensor in stream_weights(path)}
    failures = []

    def allocate_one_at_a_time(part, where):
        if live:
            failures.append(part)
            raise torch.OutOfMemoryError("no room")
        live[0] = tensor = allocate(part, where)
        return tensor

    monkeypatch.setattr(TensorSlice, "allocate", allocate_one_at_a_time)
    stream = stream_weights(path, backend="native", device=device)
    for name, tensor in expected.items():
        got = next(stream)
        assert_same({got[0]: got[1].cpu()}, {name: tensor})
        del got
    assert len(failures) <= 2  # Each makes torch empty its cache.
    with pytest.raises(torch.OutOfMemoryError, match="no room"):
        list(stream_weights(path, backend="native", device=device))


@every_reader
@pytest.mark.parametrize("ending", ["exhausted", "break", "close", "exception"])
@pytest.mark.usefixtures("short_read_ahead")
def test_however_a_loop_ends_nothing_is_left(tmp_path, backend, suffix, device, ending):
    path = many_tensors(tmp_path / f"model.{suffix}")
    gc.disable()
    try:
        if ending == "close":
            stream = stream_weights(path, backend=backend, device=device)
            next(stream)
            assert (reader_threads() > 0) == (backend == "native")
            stream.close()
        else:
            with suppress(KeyboardInterrupt):
                for _ in stream_weights(path, backend=backend, device=device):
                    if ending == "break":
                        break
                    if ending == "exception":
                        raise KeyboardInterrupt
        assert (reader_threads(), files_held(tmp_path)) == (0, [])
    finally:
        gc.enable()


def test_ctrl_c_interrupts_the_wait_for_one_long_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr(_native, "_PIECE_BYTES", 1)  # A billion system calls.
    stream = stream_weights(save_zeros(tmp_path / "model.safetensors", [1024 * MIB]))

    def interrupt():  # This runs only if the wait has released the GIL.
        while not files_held(tmp_path):
            pass
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, interrupt).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            next(stream)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (reader_threads(), files_held(tmp_path)) == (0, [])


@every_reader
@pytest.mark.parametrize("cut", [None, (slice(1, None),)], ids=["whole", "sliced"])
@pytest.mark.parametrize("after", [0, 1])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: os.truncate(path, 5 * MIB), "cut short"),
        (lambda path: os.utime(path, ns=(0, 0)), "changed"),
        (replace_with_a_twin, "changed"),
        (os.remove, "removed"),
    ],
    ids=["cut", "changed", "replaced", "removed"],
)
@pytest.mark.usefixtures("short_read_ahead")
def test_a_file_that_changes_meanwhile(tmp_path, backend, suffix, device, cut, after, damage, cause):
    path = many_tensors(tmp_path / f"model.{suffix}")
    stream = stream_weights(path, backend=backend, device=device, slicer=lambda *_: cut)
    for _ in range(after):
        next(stream)
    damage(path)
    with pytest.raises(CheckpointError, match=f"{path} was {cause} while it was being read"):
        next(stream)
    assert reader_threads() == 0


@every_backend
def test_many_shards_need_few_descriptors(tmp_path, backend):
    tensors = {str(i): random_tensor((10,), seed=i) for i in range(300)}
    for name, tensor in tensors.items():
        save(tmp_path / f"{name}.safetensors", {name: tensor})
    if backend == "runai":
        _libraries.import_streamer()
    with descriptors_left(64 if backend == "runai" else 8):
        loaded = dict(stream_weights(tmp_path, backend=backend))
    assert_same(loaded, tensors)


@every_reader
def test_running_out_of_descriptors_after_the_check_is_an_oserror(tmp_path, backend, suffix):
    stream = stream_weights(many_tensors(tmp_path / f"model.{suffix}"), backend=backend)
    with descriptors_left(0), pytest.raises(OSError) as failure:
        next(stream)
    assert failure.value.errno == errno.EMFILE


@every_backend
def test_streams_in_several_threads(tmp_path, backend, device):
    tensors = {str(i): random_tensor((300_000,), seed=i) for i in range(12)}
    path = save(tmp_path / "model.safetensors", tensors)
    with ThreadPoolExecutor(4) as pool:
        for loaded in pool.map(lambda _: dict(stream_weights(path, backend=backend, device=device)), range(8)):
            assert_same(loaded, tensors)


UNFINISHED = """
import os, sys, threading, time, pyops

unfinished = pyops.stream_weights(sys.argv[1])
next(unfinished)
if os.fork() == 0:
    try:
        next(unfinished)
    except RuntimeError as error:
        print(error, flush=True)
    print(len(list(pyops.stream_weights(sys.argv[1]))), flush=True)
    sys.exit()
print(os.wait()[1], next(unfinished)[0], flush=True)

def reads():
    return int(open("/proc/self/io").read().split("syscr:")[1].split()[0])

# The daemon thread stays in the reader's wait. Inside any call to torch, it would abort the process at exit.
pyops.loader._native._PIECE_BYTES = 1
endless, before = pyops.stream_weights(sys.argv[2]), reads()
threading.Thread(target=next, args=[endless], daemon=True).start()
while reads() < before + 200_000:
    time.sleep(0.05)
"""


def test_forking_and_exiting_in_the_middle_of_a_stream(tmp_path):
    short = save_zeros(tmp_path / "short.safetensors", [16 * MIB] * 8)
    done = run_python(UNFINISHED, short, save_zeros(tmp_path / "long.safetensors", [1024 * MIB]))
    refusal, *rest = done.stdout.splitlines()
    assert "forked process" in refusal
    assert rest == ["8", "0 1"]
