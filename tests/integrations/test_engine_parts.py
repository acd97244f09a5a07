"""What the engines' plug-ins share, which needs no engine."""

from types import SimpleNamespace

import pytest

from pyops.integrations._experts import ShardedExperts
from pyops.integrations._support import check_version
from tests.ops.expert_cases import Experts


@pytest.mark.parametrize(
    "found, is_tested",
    [("0.26.3", True), ("1.0.1", True), ("0.260.1", False), ("1.0.10", False), ("1.0.1.post1", False)],
)
def test_an_untested_version_gets_a_warning(recwarn, found, is_tested):
    check_version("X", found, "0.26", "1.0.1")
    warning = f"pyops is tested with X 0.26 and 1.0.1, and this is {found}"
    assert [str(each.message) for each in recwarn] == ([] if is_tested else [warning])


@pytest.mark.parametrize("spoil", [lambda t: t[:1], lambda t: t.flatten(-2), lambda t: t.float()])
def test_a_tensor_that_does_not_fit_is_refused(spoil):
    case = Experts()
    sizes = SimpleNamespace(num_local_experts=case.experts, hidden_size=case.hidden, intermediate_size=case.width)
    parameter = ShardedExperts(sizes, by_expert=(0, 2), by_width=(0, 1)).down_proj_blocks
    with pytest.raises(ValueError, match=r"down_proj_blocks torch.uint8 \[6, 96, 2, 16\], but the checkpoint's"):
        parameter.weight_loader(parameter, spoil(case.tensors("cpu")["down_blocks"]))
    assert not parameter.any()
