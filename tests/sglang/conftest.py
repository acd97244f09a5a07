"""These tests need the real SGLang, which `make test-sglang` installs. They use a GPU if there is one."""

import os
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import torch

if find_spec("sglang") is None:
    collect_ignore_glob = ["test_*.py"]
else:
    # SGLang finds the tests' own plug-in through an entry point, in each of its processes.
    _site = tempfile.TemporaryDirectory()
    _package = Path(_site.name, "probe-0.dist-info")
    _package.mkdir()
    (_package / "METADATA").write_text("Name: probe\nVersion: 0\n")
    (_package / "entry_points.txt").write_text("[sglang.srt.plugins]\nprobe = tests.sglang.probe:register\n")
    _paths = [_site.name, str(Path(__file__).parents[2])]
    os.environ.update(SGLANG_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", TORCH_COMPILE_DISABLE="1")
    if not torch.cuda.is_available():
        _paths.append(str(Path(__file__).with_name("cpu")))
        os.environ.update(SGLANG_USE_CPU_ENGINE="1", TRITON_INTERPRET="1", OMP_NUM_THREADS="1")
        os.environ.update(SGLANG_ROPE_CACHE_FP32="1")  # as on a GPU
        os.environ.update(SGLANG_NCCL_SO_PATH=os.devnull)  # Ranks use gloo only where NCCL does not load.
    sys.path[:0] = _paths
    os.environ["PYTHONPATH"] = os.pathsep.join([*_paths, *filter(None, [os.environ.get("PYTHONPATH")])])
