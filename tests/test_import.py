"""`import pyops` is light: engines import it in every worker, often before they fork or choose a GPU."""

import json
import subprocess
import sys

import pytest

_PROBE = """
import json, sys
import pyops, torch
print(json.dumps({"modules": list(sys.modules), "cuda": torch.cuda.is_initialized()}))
"""

# The driver answers CUDA_ERROR_NOT_INITIALIZED (3) until someone calls cuInit, which a static runtime could do unseen.
_DRIVER_PROBE = """
import ctypes
import pyops
print(ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())))
"""


def _run(script):
    return json.loads(subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.PIPE).stdout)


def test_import_loads_no_transformers_and_leaves_cuda_alone():
    state = _run(_PROBE)
    assert "pyops" in state["modules"]
    assert "transformers" not in state["modules"]
    assert not state["cuda"]


@pytest.mark.cuda
def test_import_does_not_initialise_the_driver():
    assert _run(_DRIVER_PROBE) == 3


def test_the_experts_keep_their_released_paths():
    import pyops
    from pyops.layers import DenseExperts, Mxfp4Experts

    for module in pyops, pyops.ops:
        assert (module.DenseExperts, module.Mxfp4Experts) == (DenseExperts, Mxfp4Experts)
        assert all(hasattr(module, name) for name in module.__all__)
