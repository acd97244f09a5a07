"""How the loader refuses."""

import itertools
from collections.abc import Collection

_MAX_EXAMPLES = 8


class CheckpointError(ValueError):
    """A checkpoint cannot be loaded. The message names the file or tensor, and the cause."""


class DamagedFileError(CheckpointError):
    """A file is not what was once written, so another copy of it may load."""


def examples(items: Collection[str]) -> str:
    """The first few, and how many more there are."""
    more = len(items) - _MAX_EXAMPLES
    return ", ".join(itertools.islice(items, _MAX_EXAMPLES)) + (f" and {more:,} more" if more > 0 else "")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def quoted(value: object) -> str:
    """A value from a file, which may be of any length, as it can stand in a message."""
    text = repr(value)
    return text if len(text) <= 200 else f"{text[:200]}..."
