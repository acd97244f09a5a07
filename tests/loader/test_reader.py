"""The native reader by itself, with pieces small enough to begin and end anywhere."""

import ctypes
import errno
import itertools
import math
import os
import random
import shutil
import subprocess
import weakref
from contextlib import closing
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyops.loader import _reader
from tests.loader.support import run_python

DATA = random.Random(0).randbytes(1 << 22)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("reader") / "data"
    path.write_bytes(DATA)
    return _reader.File(os.fsencode(path))


@st.composite
def regions(draw):
    """Runs and strides on both sides of where the reader stops reading through the gaps."""
    run_bytes = span = draw(st.sampled_from([1, 3, 127, 128, 1000]))
    axes = []
    for most in [40, 4, 3][: draw(st.integers(0, 3))]:
        count, stride = draw(st.integers(1, most)), span + draw(st.sampled_from([0, 1, 100, 3968, 3969, 5000]))
        axes.insert(0, (count, stride))
        span += (count - 1) * stride
    return draw(st.integers(0, 100) | st.just(len(DATA) - span)), run_bytes, axes


@given(regions(), st.integers(1, 4), st.sampled_from([1, 7, 256, 4096, 1 << 20]), st.integers(1, 16))
def test_any_region_in_any_pieces(file, region, num_threads, piece_bytes, margin):
    offset, run_bytes, axes = region
    size = run_bytes * math.prod(count for count, _ in axes)
    out = (ctypes.c_char * (size + 2 * margin))()
    with closing(_reader.Reader(num_threads, piece_bytes, None)) as reader:
        reader.submit(out, file, *region, ctypes.addressof(out) + margin, 0)
        reader.take()
    starts = (offset + sum(steps) for steps in itertools.product(*(range(0, n * step, step) for n, step in axes)))
    assert out.raw == bytes(margin) + b"".join(DATA[start : start + run_bytes] for start in starts) + bytes(margin)


def test_a_destination_is_kept_alive_until_it_is_taken_or_dropped(file):
    reader = _reader.Reader(2, 4096, None)
    references = []
    for _ in range(2):
        out = torch.empty(len(DATA), dtype=torch.uint8)
        reader.submit(out, file, 0, len(DATA), (), out.data_ptr(), 0)
        references.append(weakref.ref(out))
    del out
    reader.take()
    assert [reference() is None for reference in references] == [True, False]
    reader.close()
    assert references[1]() is None
    with pytest.raises(RuntimeError, match="closed"):
        reader.take()


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("size", [0, 4096, 300_000, len(DATA) - 1])
def test_a_file_that_ends_early(tmp_path, direct, size):
    (tmp_path / "data").write_bytes(DATA[:size])
    out = torch.empty(len(DATA), dtype=torch.uint8)
    with closing(_reader.Reader(1, len(DATA), None)) as reader:
        reader.submit(out, _reader.File(os.fsencode(tmp_path / "data"), direct), 0, len(DATA), (), out.data_ptr(), 0)
        with pytest.raises(EOFError, match=f"there is no byte {size}$"):
            reader.take()


def test_a_failed_read_is_the_systems_error(tmp_path):
    out = torch.empty(10, dtype=torch.uint8)
    with closing(_reader.Reader(1, 4096, None)) as reader:
        reader.submit(out, _reader.File(os.fsencode(tmp_path)), 0, 10, (), out.data_ptr(), 0)
        with pytest.raises(OSError) as failure:
            reader.take()
    assert failure.value.errno == errno.EISDIR


@pytest.mark.skipif(shutil.which("c++") is None, reason="needs a C++ compiler")
def test_uploads_through_a_simulated_driver(tmp_path):
    library, here = tmp_path / "libcuda.so.1", Path(__file__).parent
    flags = ["-std=c++20", "-shared", "-fPIC", "-pthread", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["c++", *flags, here / "simulated_driver.cpp", "-o", library], check=True)
    # torch built for CUDA may open the real driver as it is imported, so the reader is loaded without it.
    script = """
import importlib.util, sys, types, pytest
spec = importlib.util.spec_from_file_location("_reader", sys.argv[1])
sys.modules["pyops.loader"] = types.SimpleNamespace(_reader=importlib.util.module_from_spec(spec))
spec.loader.exec_module(sys.modules["pyops.loader"]._reader)
sys.exit(pytest.main(["-q", "--noconftest", "-p", "no:cacheprovider", sys.argv[2]]))
"""
    env = os.environ | {"SIMULATED_DRIVER": str(library), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert " passed" in run_python(script, _reader.__file__, here / "uploads.py", env=env).stdout
