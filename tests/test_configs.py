"""Which kernels a call runs. The choices are constexpr, so each file in configs/ states them with static_assert."""

import subprocess
from pathlib import Path

import pytest

TESTS = Path(__file__).parent


@pytest.mark.parametrize("source", sorted(TESTS.glob("configs/*.cpp")), ids=lambda path: path.stem)
def test_choices(source):
    command = ["c++", "-std=c++20", "-fsyntax-only", f"-I{TESTS.parent / 'csrc'}", source]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
