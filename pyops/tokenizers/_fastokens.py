"""fastokens as a second encoder for plain text. Everything else stays with the tokenizers library."""

import logging
import pickle
from collections.abc import Callable
from types import ModuleType
from typing import Any

from pyops._utils.environment import require

from ._hf_markers import copy_backend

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


def encoder_for(backend: Any) -> Encoder | None:
    """Building one takes seconds, so the backend keeps it for as long as its steps, tokens and ids seem the same."""
    copy = copy_backend(backend)
    copy.post_processor = None

    def reference(text: str) -> list[int]:
        return list(copy.encode(text).ids)

    steps = pickle.dumps((backend.normalizer, backend.pre_tokenizer, backend.get_added_tokens_decoder()))
    key = (steps, backend.get_vocab_size(with_added_tokens=False), reference(_PROBE))
    if getattr(backend, "_pyops_fastokens", (None,))[0] != key:
        backend._pyops_fastokens = key, build(copy, reference)
    encoder: Encoder | None = backend._pyops_fastokens[1]
    return encoder


def build(backend: Any, reference: Callable[[str], list[int]]) -> Encoder | None:
    """An encoder for this tokenizer, if fastokens can read it and agrees with `reference` on a sample."""
    try:
        encoder = Encoder(require_package().Tokenizer.from_json_str(backend.to_str()))
    except ValueError as error:
        _logger.warning("fastokens does not support this vocabulary, so it is not used: %s", error)
        return None
    added = "".join(f"a {token.content} b{token.content}" for token in backend.get_added_tokens_decoder().values())
    if any(encoder.encode(text) != reference(text) for text in (_PROBE, added)):
        _logger.warning("fastokens gives other ids for this vocabulary, so it is not used")
        return None
    return encoder
