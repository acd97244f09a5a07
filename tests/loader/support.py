"""Making checkpoints, and comparing what comes out of them."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from pyops.loader import CheckpointError, stream_weights

HAS_RUNAI = find_spec("runai_model_streamer") is not None
needs_runai = pytest.mark.skipif(not HAS_RUNAI, reason="needs the runai extra")
BACKENDS = ["native", "safetensors", pytest.param("runai", marks=needs_runai)]
every_reader = pytest.mark.parametrize(
    ("backend", "suffix"),
    [
        ("native", "safetensors"),
        ("safetensors", "safetensors"),
        pytest.param("runai", "safetensors", marks=needs_runai),
        ("auto", "bin"),
    ],
)
DTYPES = [
    getattr(torch, name)
    for names in (
        "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128",
        "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2",
    )
    for name in names.split()
]
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1024\n"
# Permissions do not bind root. A script runs this line after its imports, since the interpreter's files may be root's.
BECOME_ANOTHER_USER = "os.geteuid() or (os.setgroups([]), os.setgid(54321), os.setuid(54321))"


def random_tensor(shape, dtype=torch.float32, seed=0):
    """Random bits, so NaNs and every other pattern occur."""
    tensor = torch.empty(shape, dtype=dtype)
    bytes_of(tensor).random_(2 if dtype == torch.bool else 256, generator=torch.Generator().manual_seed(seed))
    return tensor


def bytes_of(tensor):
    """A view, if the tensor is contiguous."""
    return tensor.detach().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


def assert_same(actual, expected):
    """The same names, each once, with the same dtypes, shapes and bits. `actual` may be a stream."""
    pairs = list(actual.items() if isinstance(actual, dict) else actual)
    assert sorted(name for name, _ in pairs) == sorted(expected)
    for name, tensor in pairs:
        assert (name, tensor.dtype, tensor.shape) == (name, expected[name].dtype, expected[name].shape)
        assert torch.equal(bytes_of(tensor).cpu(), bytes_of(expected[name]).cpu()), name


def save(path, tensors):
    """With safetensors or torch.save, as the name says."""
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path) if path.suffix == ".safetensors" else torch.save(tensors, path)
    return path


def save_raw(path, header, data=b""):
    """A safetensors file with this header, which is bytes or goes to JSON, unpadded and unchecked."""
    header = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)
    return path


def save_index(path, weight_map):
    path.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2))
    return path


def refusal(folder, source=None, **options):
    """The message, which must come from the call and not from the iterator, and leave `folder` as it was."""

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}

    before = contents()
    with pytest.raises(CheckpointError) as caught:
        stream_weights(folder if source is None else source, **options)
    assert contents() == before
    return str(caught.value)


def run_python(script, *args, timeout=120, **options):
    """Runs a script in a fresh interpreter, which can import `tests`, and requires it to succeed."""
    command = [sys.executable, "-c", script, *map(str, args)]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=timeout, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done
