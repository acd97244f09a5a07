"""Parsing JSON from a stranger in bounded time and memory."""

import itertools
import json
from array import array
from collections import Counter
from typing import Any

from pyops.loader._errors import quoted

MAX_BYTES = 100_000_000  # the safetensors format's own limit on a header
MAX_VALUES = 3_000_000  # each becomes an object of up to 200 bytes; a tensor in a header takes about nine
MAX_DEPTH = 32

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGE = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


def parse_object(data: bytes) -> dict[str, Any]:
    """The object in UTF-8 `data`. A ValueError's message completes the sentence "It ..."."""
    _check_limits(data)
    try:
        value = json.loads(data.decode(), object_pairs_hook=_without_repeats)
    except ValueError as error:
        raise ValueError(f"is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError("is not a JSON object")
    return value


def _check_limits(data: bytes) -> None:
    """Measures the structure without building it. Up to a syntax error, where `json` stops, the measure is exact."""
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    too_many = ValueError(f"holds more than the limit of {MAX_VALUES:,} JSON values")
    if marks.count(b'"') > 4 * MAX_VALUES:  # A value and its key have four at most.
        raise too_many
    # Dropping two adjacent quotes moves nothing into or out of a string, and leaves few strings to split off.
    outside_strings = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
    if len(outside_strings.translate(None, b"]}")) > MAX_VALUES:
        raise too_many
    changes = array("b", outside_strings.translate(_DEPTH_CHANGE, b",")[: 2 * MAX_VALUES])
    if max(itertools.accumulate(changes), default=0) > MAX_DEPTH:
        raise ValueError(f"is nested deeper than the limit of {MAX_DEPTH} levels")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {quoted(key)} occurs more than once")
    return value
