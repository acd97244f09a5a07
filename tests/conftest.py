"""What every test shares: the `device` fixture, skipping without a GPU, workers' groups and repeatable examples.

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


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    has_gpu = torch.cuda.is_available()
    for item in items:
        if item.get_closest_marker("cuda") and not has_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
        if config.pluginmanager.hasplugin("xdist"):
            item.add_marker(pytest.mark.xdist_group(_group_of(item, has_gpu)))


def _group_of(item, has_gpu):
    """A group's tests run on one worker, one after another."""
    if has_gpu and item.get_closest_marker("cuda"):  # Some fill the GPU's memory.
        return "gpu"
    if item.get_closest_marker("hub"):  # Some load 5 GB of weights.
        return "hub"
    return f"{item.path.parent.name}.{item.path.stem}"  # A file's tests share their fixtures.
