"""Checks of values that lie on the device."""

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing


def require(condition: Tensor | bool, message: str) -> None:
    """Raises unless `condition` holds. A graph cannot read it on the host, so there the device asserts it."""
    if isinstance(condition, Tensor) and is_tracing(condition):
        torch._assert_async(condition, message)
    elif not condition:
        raise ValueError(message)
