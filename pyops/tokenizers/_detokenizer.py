"""Turning ids into text as they are generated."""

import codecs
import operator
import re
from collections.abc import Iterable

from ._protocol import TokenizerLike
from ._text import SPACE_CLEAN_UPS

_REPLACEMENT = "\ufffd"
# An unfinished character decodes to at most three U+FFFD. Three characters are at most twelve tokens.
_MAX_HELD = 3
_CONTEXT = 12
_BYTE_PIECE = re.compile(r"<0x([89A-F][0-9A-F])>")


class Detokenizer:
    """Streams the text of one sequence, at a constant cost per token.

    The pieces join to `decode` of all the ids, less the prompt's text. A token's text depends on its neighbours (on
    whether it is first, or holds part of a character), so each is decoded together with the few before it.

    Args:
        tokenizer: Any tokenizer. Many detokenizers can share one.
        prompt_ids: The ids before the first pushed one. Their text is not returned, except for a character that they
            leave unfinished.
        skip_special_tokens: Whether special tokens give no text.
    """

    def __init__(
        self, tokenizer: TokenizerLike, prompt_ids: Iterable[int] = (), *, skip_special_tokens: bool = True
    ) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._max_token_id: int = getattr(tokenizer, "max_token_id", None) or len(tokenizer) - 1
        self._ids: list[int] = []  # the window that is decoded
        self._sizes: list[int] = []  # how it may be cut: single ids, or the byte pieces of one character
        self._text = ""  # the window's text
        self._num_sent = 0  # how much of that has been returned
        self._utf8 = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._clean_ups = [_Replacer(*pair) for pair in SPACE_CLEAN_UPS] if _cleans_up_spaces(tokenizer) else []

        for token_id in self._end_of(prompt_ids):
            self._advance(token_id)
        # If these turn out to be U+FFFD for good, they are the prompt's.
        self._num_prompt_held = len(self._text) - self._num_sent + len(self._utf8.getstate()[0])

    def push(self, token_id: int) -> str:
        """Takes the next id, and returns the text that is now certain. An id that has no token gives none."""
        return self._release(self._advance(operator.index(token_id)), final=False)

    def finish(self) -> str:
        """Returns the text that was held back. An unfinished character becomes U+FFFD."""
        text = self._extend_by_bytes(b"", final=True) + self._text[self._num_sent :]
        self._num_sent = len(self._text)
        return self._release(text, final=True)

    def _end_of(self, prompt_ids: Iterable[int]) -> list[int]:
        tail: list[int] = []
        for token_id in map(operator.index, reversed(list(prompt_ids))):
            if self._token(token_id) is not None and not self._is_skipped(token_id):
                tail.append(token_id)
                if len(tail) == _CONTEXT:
                    break
        return tail[::-1]

    def _advance(self, token_id: int) -> str:
        token = self._token(token_id)
        if token is None:
            return ""
        if (piece := _BYTE_PIECE.fullmatch(token)) and self._decode([token_id]) == _REPLACEMENT:
            return self._extend_by_bytes(bytes.fromhex(piece[1]), final=False)
        if not self._utf8.getstate()[0]:
            return self._extend([token_id])
        if self._is_skipped(token_id):
            return ""
        return self._extend_by_bytes(b"", final=True) + self._extend([token_id])

    def _extend_by_bytes(self, data: bytes, *, final: bool) -> str:
        """Lets byte pieces such as `<0xE2>` into the window only as whole characters.

        The tokenizers library turns a whole run of them into U+FFFD if any part of the run is unfinished.
        """
        text = ""
        for character in self._utf8.decode(data, final):
            valid = _REPLACEMENT if "\udc80" <= character <= "\udcff" else character
            text += self._extend(self._tokenizer.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in valid.encode()]))
        return text

    def _extend(self, ids: list[int]) -> str:
        text = self._decode(self._ids + ids)
        if text == self._text and self._is_skipped(ids[0]):
            return ""  # kept out, or a run of these would push the context out of the window
        self._ids += ids
        self._sizes.append(len(ids))

        certain = max(len(text.rstrip(_REPLACEMENT)), len(text) - _MAX_HELD, self._num_sent)
        new_text = text[self._num_sent : certain]
        if len(self._sizes) == 2 * _CONTEXT:
            del self._ids[: sum(self._sizes[:_CONTEXT])], self._sizes[:_CONTEXT]
            num_held = max(len(text) - certain, 0)
            text = self._decode(self._ids)
            certain = max(len(text) - num_held, 0)
        self._text, self._num_sent = text, certain
        return new_text

    def _release(self, text: str, *, final: bool) -> str:
        while self._num_prompt_held and text:
            is_prompts = text[0] == _REPLACEMENT
            self._num_prompt_held = self._num_prompt_held - 1 if is_prompts else 0
            text = text[is_prompts:]
        for replacer in self._clean_ups:
            text = replacer.push(text, final)
        return text

    def _token(self, token_id: int) -> str | None:
        return self._tokenizer.convert_ids_to_tokens(token_id) if 0 <= token_id <= self._max_token_id else None

    def _decode(self, ids: list[int]) -> str:
        skip = self._skip_special_tokens
        return self._tokenizer.decode(ids, skip_special_tokens=skip, clean_up_tokenization_spaces=False)

    def _is_skipped(self, token_id: int) -> bool:
        # `all_special_ids` would not do: transformers skips more tokens than it lists there.
        return self._skip_special_tokens and not self._decode([token_id]) and bool(self._tokenizer.decode([token_id]))


def _cleans_up_spaces(tokenizer: TokenizerLike) -> bool:
    """Whether `decode` tidies spaces by default. transformers ignores the setting for some vocabularies."""
    if not getattr(tokenizer, "clean_up_tokenization_spaces", False):
        return False
    ids = tokenizer.encode("a ' b .", add_special_tokens=False)
    return tokenizer.decode(ids) != tokenizer.decode(ids, clean_up_tokenization_spaces=False)


class _Replacer:
    """`str.replace` on a stream: holds back an ending that may yet become a match."""

    def __init__(self, old: str, new: str) -> None:
        self._old, self._new = old, new
        self._held = ""

    def push(self, text: str, final: bool) -> str:
        if not self._held and self._old[0] not in text:
            return text
        *matched, rest = (self._held + text).split(self._old)
        sizes = () if final else range(len(self._old) - 1, 0, -1)
        self._held = next((self._old[:size] for size in sizes if rest.endswith(self._old[:size])), "")
        return self._new.join([*matched, rest.removesuffix(self._held)])
