"""fastokens as a second encoder for plain text. Everything else stays with the tokenizers library."""

import json
import logging
from collections.abc import Callable
from types import ModuleType
from typing import Any

from pyops._utils.environment import require

_logger = logging.getLogger(__package__)

_PROBE = "  Hello, WORLD'S 1234567 ďábelske\u0301 中文。 مرحبا नमस्ते 🌶\r\n\n\tcamelCase/path  "
# Where a pattern ignores case, the tokenizers library takes a long s for an s, and fastokens 0.3 does not.
_LONG_S = "\u017f"


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def encode(self, text: str) -> list[int] | None:
        """The ids without added special tokens, or None for a text that the tokenizers library must encode."""
        if _LONG_S in text:
            return None
        try:
            ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        except ValueError:  # for one, a byte that the vocabulary lacks
            return None
        return ids


def require_package() -> ModuleType:
    return require("fastokens", package="fastokens", extra="fastokens", purpose="PYOPS_USE_FASTOKENS=1")


def build(tokenizer_json: str, reference: Callable[[str], list[int]]) -> Encoder | None:
    """An encoder for this tokenizer, if fastokens can read it and agrees with `reference` on a sample."""
    description = json.loads(tokenizer_json) | {"truncation": None, "padding": None, "post_processor": None}
    try:
        encoder = Encoder(require_package().Tokenizer.from_json_str(json.dumps(description)))
    except ValueError as error:
        _logger.warning("fastokens does not support this vocabulary, so it is not used: %s", error)
        return None
    added = "".join(f"a {token['content']} b{token['content']}" for token in description["added_tokens"])
    if any(encoder.encode(text) != reference(text) for text in (_PROBE, added)):
        _logger.warning("fastokens gives other ids for this vocabulary, so it is not used")
        return None
    return encoder
