"""Whole trained models, on the CPU in fp32."""

import pytest

from tests.integrations.recording import GRANITE, SMOLLM, run_whole
from tests.integrations.tiny_models import needs_granite


@pytest.mark.hub
@pytest.mark.parametrize("name", [SMOLLM, pytest.param(GRANITE, marks=needs_granite)])
def test_logits_match_unpatched(name):
    """Granite passes only if the CPU path rounds as torch does: one ulp in an early layer grows past 1e-4."""
    _, (short, long) = run_whole(name)
    print(f"{name}: largest difference {short:.2e} for a short prompt, and {long:.2e} for a long one")
    assert short <= 1e-4 and long <= 1e-4
