"""Wording for errors about things that may be many, or long."""

import itertools
import reprlib
from collections.abc import Collection, Mapping

_MAX_EXAMPLES = 8
_MAX_QUOTED = 200

_BRIEF = reprlib.Repr()  # Unlike repr, it shortens a value before writing it out.
_BRIEF.maxlevel, _BRIEF.maxlist, _BRIEF.maxtuple = 3, 16, 16
_BRIEF.maxstring = _BRIEF.maxother = _MAX_QUOTED


def examples(items: Collection[str]) -> str:
    """The first few, and how many more there are."""
    more = len(items) - _MAX_EXAMPLES
    return ", ".join(itertools.islice(items, _MAX_EXAMPLES)) + (f" and {more:,} more" if more > 0 else "")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def quoted(value: object) -> str:
    """A value, which may be of any length, as it can stand in a message."""
    text = _BRIEF.repr(value)
    return text if len(text) <= _MAX_QUOTED else f"{text[:_MAX_QUOTED]}..."


def summary(problems: Mapping[str, Collection[str]]) -> str:
    """Each kind that occurs, as in "2 missing tensors: a, b. 1 misfit: c"."""
    return ". ".join(f"{count(len(items), noun)}: {examples(items)}" for noun, items in problems.items() if items)
