"""One way to load any model's tokenizer, share it between threads and stream its output.

Importing this package is cheap: a mode's libraries are imported when the mode is first used.
"""

from ._detokenizer import Detokenizer
from ._harmony_parser import HarmonyMessage, HarmonyParser
from ._loading import (
    cached_get_tokenizer,
    cached_resolve_tokenizer_args,
    cached_tokenizer_from_config,
    get_tokenizer,
    resolve_tokenizer_args,
    tokenizer_args_from_config,
)
from ._protocol import TokenizerLike
from ._registry import TokenizerRegistry

__all__ = [
    "Detokenizer",
    "HarmonyMessage",
    "HarmonyParser",
    "TokenizerLike",
    "TokenizerRegistry",
    "cached_get_tokenizer",
    "cached_resolve_tokenizer_args",
    "cached_tokenizer_from_config",
    "get_tokenizer",
    "resolve_tokenizer_args",
    "tokenizer_args_from_config",
]
