"""Parsing JSON from a stranger in bounded time and memory."""

import json
from collections import Counter
from typing import Any

import numpy as np

from pyops.loader._errors import quoted

MAX_BYTES = 100_000_000  # the safetensors format's own limit on a header
MAX_NON_ASCII_BYTES = MAX_BYTES // 4  # One wide character makes Python spend four bytes on each of the others.
MAX_VALUES = 2_500_000  # keys included; a matrix takes 12 in a header and 2 in an index
MAX_DEPTH = 32

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:'))
_DEPTH_CHANGE = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


def parse_object(data: bytes) -> dict[str, Any]:
    """The object in UTF-8 `data`. A ValueError's message completes the sentence "It ..."."""
    _check_limits(data)
    try:
        value = json.loads(data.decode(), object_pairs_hook=_without_repeats, parse_int=_integer)
    except ValueError as error:
        raise ValueError(f"is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError("is not a JSON object")
    return value


def _check_limits(data: bytes) -> None:
    """Measures the structure without building it. Up to a syntax error, where `json` stops, the measure is exact."""
    if len(data) > MAX_NON_ASCII_BYTES and (not data.isascii() or b"\\u" in data):
        raise ValueError(f"has {len(data)} bytes, over the limit of {MAX_NON_ASCII_BYTES:,} for text that is not ASCII")
    marks = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE), np.uint8)
    structure = marks[~np.logical_xor.accumulate(marks == ord('"'))].tobytes()  # what is outside strings
    if sum(map(structure.count, b"[{,:")) > MAX_VALUES:
        raise ValueError(f"holds more than the limit of {MAX_VALUES:,} JSON keys and values")
    changes = np.frombuffer(structure.translate(_DEPTH_CHANGE, b'",:')[: 2 * MAX_VALUES], np.int8)
    if changes.cumsum().max(initial=0) > MAX_DEPTH:
        raise ValueError(f"is nested deeper than the limit of {MAX_DEPTH} levels")


def _integer(text: str) -> int | float:
    return -0.0 if text == "-0" else int(text)  # as the safetensors package reads it


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {quoted(key)} occurs more than once")
    return value
