"""Encoding with a transformers tokenizer so that typed markers stay text."""

import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tokenizers import AddedToken, Tokenizer

from ._chat import Markers
from ._hf_loading import is_byte_level
from ._text import check_unicode, spell_bytes


def copy_backend(backend: Any, added_tokens: Iterable[AddedToken] | None = None) -> Any:
    """A Rust tokenizer that shares another's vocabulary and pipeline, without its truncation and padding."""
    if added_tokens is None:
        added_tokens = (token for _, token in sorted(backend.get_added_tokens_decoder().items()))
    copy = Tokenizer(backend.model)
    for step in ("normalizer", "pre_tokenizer", "post_processor", "decoder"):
        setattr(copy, step, getattr(backend, step))
    copy.add_tokens(list(added_tokens))
    return copy


def marker_ids(tokenizer: Any, own_markers: re.Pattern[str] | None) -> dict[int, str]:
    """The tokens that give a prompt its structure. The unknown token does not, and ordinary text produces it."""
    named, unknown = set(tokenizer.all_special_ids), tokenizer.unk_token_id
    return {
        index: token.content
        for index, token in tokenizer.added_tokens_decoder.items()
        if token.special or index in named or (own_markers and own_markers.search(token.content))
        if index != unknown or token.content == tokenizer.eos_token
    }


class HfMarkers(Markers):
    """Encodes with a second Rust tokenizer on the same vocabulary, which knows the markers only under secret aliases.

    The library's own switch would miss markers that are not flagged as special, and cannot spare a template's.
    """

    def __init__(self, markers: Mapping[int, str], backend: Any) -> None:
        super().__init__(markers.values())
        secret = secrets.token_hex(12)
        self._aliases = {marker: f"<{secret}{index}>" for index, marker in markers.items()}
        self._markers, self._model, self._is_byte_level = markers, backend.model, is_byte_level(backend)

        added = {
            index: AddedToken(self._aliases[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            if index in markers
            else token
            for index, token in backend.get_added_tokens_decoder().items()
            if index in markers or not token.special
        }
        self._rust = copy_backend(backend, added.values())
        self._added_ids = {self._rust.token_to_id(token.content): index for index, token in added.items()}

    def cut(self, render: Callable[..., str], inputs: Sequence[Any]) -> list[tuple[str, bool]]:
        """Leaves a prompt in one piece, because a piece's ids depend on its place.

        Llama 2's pipeline adds a space to the first piece only, and a marker may swallow the spaces beside it.
        """
        pieces, aliases = super().cut(render, inputs), self._aliases
        renamed = (text if typed else self.pattern.sub(lambda match: aliases[match[0]], text) for text, typed in pieces)
        return [("".join(renamed), True)] if len(pieces) > 1 else pieces

    def encode(self, text: str) -> list[int]:
        check_unicode(text)
        (encoding,) = self._rust.encode_batch([text], add_special_tokens=False)  # which releases the GIL
        ids = []
        for index, token in zip(encoding.ids, encoding.tokens, strict=True):
            # If the vocabulary's ids have gaps, an added token may have been given that of an ordinary one.
            if index in self._added_ids and token != self._model.id_to_token(index):
                ids.append(self._added_ids[index])
            elif index in self._markers:  # in a Unigram model, a marker is an ordinary piece too
                ids += self._spell(self._markers[index])
            else:
                ids.append(index)
        return ids

    def _spell(self, marker: str) -> list[int]:
        letters = spell_bytes(marker.encode()) if self._is_byte_level else marker
        return [token.id for letter in letters for token in self._model.tokenize(letter)]
