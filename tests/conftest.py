"""What every test shares: the `device` fixture, skipping without a GPU, and repeatable property tests.

Markers, registered in pyproject.toml:
    cuda       needs a GPU; `-m cuda` selects exactly these tests
    hub        downloads from the Hugging Face Hub
    sanitizer  small GPU cases that reach every kernel path, to run under compute-sanitizer
"""

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "pyops",
    derandomize=True,
    deadline=None,
    database=None,
    # `device` is a plain string, so sharing it between examples is harmless.
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("pyops")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """Runs a test once on the CPU and once on the GPU."""
    return request.param


def pytest_collection_modifyitems(items):
    gpu_tests = [item for item in items if item.get_closest_marker("cuda")]
    if gpu_tests and not torch.cuda.is_available():
        for item in gpu_tests:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
