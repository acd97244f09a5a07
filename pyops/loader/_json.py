"""The JSON of headers, indexes and configs, within limits that bound the time and memory that it takes."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from pyops._utils.messages import quoted
from pyops.loader._files import DamagedFileError, examine

MAX_BYTES = 100_000_000  # the safetensors format's own limit on a header
_MAX_NON_ASCII_BYTES = MAX_BYTES // 4  # One wide character makes Python spend four bytes on each of the others.
_MAX_VALUES = 2_500_000  # keys included; a matrix takes 12 in a header and 2 in an index
_MAX_DEPTH = 32


def read_object(path: Path, **options: Any) -> dict[str, Any]:
    file = examine(path)
    if file.status.st_size > MAX_BYTES:
        raise DamagedFileError(f"{path} has {file.status.st_size} bytes, over the limit of {MAX_BYTES:,}")
    try:
        return parse_object(path.read_bytes(), **options)
    except ValueError as error:
        file.refuse_impostor()
        raise DamagedFileError(f"{path} {error}") from None


def parse_object(data: bytes, encoding: str | None = None, **options: Any) -> dict[str, Any]:
    """`options` go to `json.loads`, which by default finds the encoding. A ValueError's message completes "It ..."."""
    if len(data) > _MAX_NON_ASCII_BYTES and (not data.isascii() or b"\\u" in data):
        raise ValueError(f"has {len(data)} bytes, over the limit of {_MAX_NON_ASCII_BYTES:,} for text beyond ASCII")
    if sum(map(data.count, b"[{,:")) > _MAX_VALUES:  # One of these comes before each key or value.
        raise ValueError(f"holds more than the limit of {_MAX_VALUES:,} JSON keys and values, going by its punctuation")
    too_deep = f"has JSON nested deeper than the limit of {_MAX_DEPTH} levels"
    try:
        value = json.loads(data.decode(encoding) if encoding else data, **options)
    except RecursionError:
        raise ValueError(too_deep) from None
    except ValueError as error:
        cause = "is not text, so " if isinstance(error, UnicodeError) else "is "
        raise ValueError(f"{cause}not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError("is not a JSON object")
    level: list[Any] = [value]
    for _ in range(_MAX_DEPTH):
        contents = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in contents for item in items if isinstance(item, (dict, list))]
    if level:
        raise ValueError(too_deep)
    return value


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook`."""
    value = dict(pairs)
    if len(value) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {quoted(key)} occurs more than once")
    return value
