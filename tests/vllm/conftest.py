"""These tests need the real vLLM, which `make test-vllm` installs. They use a GPU if there is one."""

import os
import sys
import tempfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0")  # Each process takes many seconds to import vLLM.
os.environ.update(VLLM_USE_FLASHINFER_SAMPLER="0", HUMMING_DISABLE_PARALLEL_BUILD="1")  # Both compile for minutes.

if find_spec("vllm") is None:
    collect_ignore_glob = ["test_*.py"]
elif not torch.cuda.is_available():
    # vLLM finds a platform through an entry point, in each of its processes.
    _site = tempfile.TemporaryDirectory()
    _package = Path(_site.name, "cpu_platform-0.dist-info")
    _package.mkdir()
    (_package / "METADATA").write_text("Name: cpu_platform\nVersion: 0\n")
    (_package / "entry_points.txt").write_text("[vllm.platform_plugins]\ncpu_platform = tests.vllm:platform\n")
    sys.path.append(_site.name)
    os.environ["PYTHONPATH"] = os.pathsep.join([_site.name, str(Path(__file__).parents[2])])
    if version("vllm").startswith("0.26."):
        os.environ.update(VLLM_USE_V2_MODEL_RUNNER="0")
    else:  # The one model runner that is left has Triton kernels of its own.
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    os.environ.update(VLLM_CPU_OMP_THREADS_BIND="nobind", OMP_NUM_THREADS="1")
