import pytest

from .checkpoints import LAYOUTS, write_checkpoint
from .support import load, load_reference


@pytest.fixture(scope="package")
def folders(tmp_path_factory):
    """The default checkpoint by layout. Like the models below, it is shared, and no test changes it."""
    return {layout: write_checkpoint(tmp_path_factory.mktemp(layout), layout) for layout in LAYOUTS}


@pytest.fixture(scope="package")
def model(folders):
    return load(folders["mxfp4"])


@pytest.fixture(scope="package")
def reference(folders):
    return load_reference(folders["dense"])
