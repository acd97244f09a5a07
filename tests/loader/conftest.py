import os
import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def public_path():
    """Like `tmp_path`, which other users cannot enter, but with the permissions of /tmp."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o1777)
        yield Path(folder)
