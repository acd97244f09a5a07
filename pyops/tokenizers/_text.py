"""Small operations on text and ids that several modes share."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

# Byte-level vocabularies spell each byte as one printable character: itself if it is one, else the next from U+0100.
_PRINTABLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_SPELLING = {byte: 0x100 + index for index, byte in enumerate(sorted(set(range(256)).difference(_PRINTABLE)))}

# The values of transformers' `truncation` that apply to a text without a pair.
SINGLE_TRUNCATIONS = (None, False, "do_not_truncate", True, "longest_first", "only_first")

# What transformers' `clean_up_tokenization_spaces` replaces, in order.
SPACE_CLEAN_UPS = (
    *((f" {mark}", mark) for mark in ".?!,"),
    (" ' ", "'"),
    *((f" {ending}", ending) for ending in ("n't", "'m", "'s", "'ve", "'re")),
)


def spell_bytes(data: bytes) -> str:
    """A reversible string for a token that need not be valid UTF-8."""
    return data.decode("latin-1").translate(_SPELLING)


def clean_up_spaces(text: str) -> str:
    for old, new in SPACE_CLEAN_UPS:
        text = text.replace(old, new)
    return text


def any_of(markers: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest marker. Its `split` gives text at even positions and markers at odd ones."""
    alternatives = "|".join(map(re.escape, sorted(markers, key=len, reverse=True)))
    return re.compile(f"({alternatives or '(?!)'})")


def check_unicode(texts: object) -> None:
    """Names a lone surrogate, which JSON can carry, in a text or nested lists of them. Native tokenizers do not."""
    if isinstance(texts, list | tuple):
        for text in texts:
            check_unicode(text)
    elif isinstance(texts, str) and (match := re.search(r"[\ud800-\udfff]", texts)):
        raise ValueError(f"the text is not valid Unicode: it has the lone surrogate {match[0]!a} at {match.start()}")


def check_max_length(max_length: int | None) -> None:
    if max_length is not None and max_length < 0:
        raise ValueError(f"max_length must not be negative, got {max_length}")


def length_limit(tokenizer: Any, options: Mapping[str, Any]) -> int | None:
    """The length to truncate to. As in transformers, `max_length` alone turns truncation on."""
    truncation, max_length = options.get("truncation"), options.get("max_length")
    check_max_length(max_length)
    if truncation in (False, "do_not_truncate") or (truncation is None and max_length is None):
        return None
    if truncation not in SINGLE_TRUNCATIONS:
        raise ValueError(f"truncation must be True, False, 'longest_first' or 'only_first', got {truncation!r}")
    limit: int | None = tokenizer.model_max_length if max_length is None else max_length
    return limit


def fit(
    tokenizer: Any, ids: list[int], options: Mapping[str, Any], head: Sequence[int] = (), tail: Sequence[int] = ()
) -> list[int]:
    """`head + ids + tail`, with `ids` cut on the tokenizer's side to keep the whole within the call's limit."""
    if (limit := length_limit(tokenizer, options)) is not None and len(head) + len(ids) + len(tail) > limit:
        room = max(limit - len(head) - len(tail), 0)
        ids = ids[max(len(ids) - room, 0) :] if tokenizer.truncation_side == "left" else ids[:room]
    return [*head, *ids, *tail] if head or tail else ids
