"""The native reader's uploads, against simulated_driver.cpp. test_reader.py runs this in a process of its own."""

import ctypes
import os
import random
import time
from contextlib import closing

import pytest

from pyops.loader import _reader

DEVICE = 1  # the simulated driver's only one
THREADS = 4
PIECE_BYTES = 4096
DATA = random.Random(0).randbytes(1 << 20)


@pytest.fixture(autouse=True)
def driver():
    library = ctypes.CDLL(os.environ["SIMULATED_DRIVER"])  # By its soname, this is now libcuda.so.1.
    library.fail_call(b"", 0)
    yield library
    assert ctypes.c_int.in_dll(library, "live_objects").value == 0


@pytest.fixture
def file(tmp_path):
    (tmp_path / "data").write_bytes(DATA)
    return _reader.File(os.fsencode(tmp_path / "data"))


@pytest.fixture
def reader():
    with closing(_reader.Reader(THREADS, PIECE_BYTES, DEVICE)) as reader:
        yield reader


def submit(reader, file, offset, size, event=None):
    out = (ctypes.c_char * size)()
    after = 0 if event is None else ctypes.addressof(event)
    reader.submit((out, event), file, offset, size, (), ctypes.addressof(out), after)
    return out


def test_a_request_is_whole_when_taken_and_pinned_buffers_are_reused(driver, reader, file):
    pinned_bytes = ctypes.c_long.in_dll(driver, "pinned_bytes_ever")
    pinned_bytes.value = 0
    draw = random.Random(1)
    for _ in range(30):
        spans = [(draw.randrange(1 << 19), draw.choice([0, 1, 4095, 4096, 4097, 300_000])) for _ in range(8)]
        for (offset, size), out in zip(spans, [submit(reader, file, *span) for span in spans], strict=True):
            reader.take()
            assert out.raw == DATA[offset : offset + size]
    assert 0 < pinned_bytes.value <= THREADS * 2 * PIECE_BYTES


@pytest.mark.parametrize(("run_bytes", "stride"), [(7, 90), (700, 900)])
def test_slices(reader, file, run_bytes, stride):
    out = (ctypes.c_char * (1000 * run_bytes))()
    reader.submit(out, file, 3, run_bytes, [(1000, stride)], ctypes.addressof(out), 0)
    reader.take()
    assert out.raw == b"".join(DATA[3 + row * stride :][:run_bytes] for row in range(1000))


def test_nothing_is_written_until_the_gpu_has_passed_the_event(reader, file):
    event = ctypes.c_int(0)
    other = submit(reader, file, 0, 1)
    reader.take()
    held = submit(reader, file, 0, 100_000, event)
    time.sleep(0.2)  # Time in which to go wrong.
    untouched = held.raw == bytes(100_000)
    event.value = 1
    reader.take()
    assert untouched
    assert (other.raw, held.raw) == (DATA[:1], DATA[:100_000])


def test_closing_finishes_the_copies_under_way(reader, file):
    outs = [submit(reader, file, 0, len(DATA)) for _ in range(50)]
    reader.take()
    reader.close()
    assert outs[0].raw == DATA


def test_a_short_file_fails_its_request_alone(reader, file):
    before = submit(reader, file, 0, 50_000)
    submit(reader, file, len(DATA) - 50_000, 100_000)
    reader.take()
    with pytest.raises(EOFError):
        reader.take()
    assert before.raw == DATA[:50_000]


@pytest.mark.parametrize(
    ("function", "after_calls"),
    [
        *[(name, 0) for name in ["cuInit", "cuDevicePrimaryCtxRetain", "cuCtxSetCurrent", "cuStreamCreate"]],
        ("cuMemHostAlloc", 0),
        ("cuStreamWaitEvent", 0),
        ("cuMemcpyHtoDAsync_v2", 0),
        ("cuMemcpyHtoDAsync_v2", 100),
        ("cuStreamSynchronize", 100),
    ],
)
def test_a_failed_driver_call_is_raised_by_name(driver, reader, file, function, after_calls):
    driver.fail_call(function.encode(), after_calls)
    submit(reader, file, 0, len(DATA), ctypes.c_int(1))
    with pytest.raises(RuntimeError, match=f"{function} failed: injected failure"):
        reader.take()
    reader.close()


def test_no_such_device(file):
    with closing(_reader.Reader(THREADS, PIECE_BYTES, DEVICE + 1)) as reader:
        submit(reader, file, 0, 10)
        with pytest.raises(RuntimeError, match="invalid device ordinal"):
            reader.take()
