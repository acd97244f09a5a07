"""Checks of the plain values in configs and requests."""

import math
from numbers import Integral, Real
from typing import Any


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def expect_integer(name: str, value: Any, least: int = 1) -> int:
    if not is_integer(value) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")
    return int(value)


def expect_number(name: str, value: Any, *, may_be_zero: bool = False) -> float:
    try:
        number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    except OverflowError:
        number = math.inf
    if not (0 < number < math.inf or (may_be_zero and number == 0)):
        raise ValueError(f"{name} must be {'0 or ' * may_be_zero}a positive, finite number, got {value!r}")
    return number


def whole(value: Any) -> Any:
    """JSON has one kind of number, and some tools write 2 as 2.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
