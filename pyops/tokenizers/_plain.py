"""The protocol, for modes that are not built on a transformers tokenizer."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from ._chat import ChatTokenizer, Markers
from ._text import clean_up_spaces, fit, spell_bytes


class PlainTokenizer(ChatTokenizer, ABC):
    """A fixed table of tokens. No call changes it, so threads can share it.

    Args:
        ordinary: Each id's token, which must be unique. If it is bytes, its string has one character per byte.
        specials: The tokens that `skip_special_tokens` removes.
    """

    is_fast = True
    bos_token_id: int | None
    eos_token_id: int | None
    pad_token_id: int | None
    unk_token_id: int | None
    split_special_tokens = False
    _head: tuple[int, ...] = ()  # what `add_special_tokens` puts before a text

    def __init__(
        self,
        ordinary: Mapping[int, bytes | str],
        specials: Mapping[int, str],
        *,
        truncation_side: str = "left",
        padding_side: str = "left",
        model_max_length: int | None = None,
        clean_up_tokenization_spaces: bool = False,
        split_special_tokens: bool | None = None,
        chat_template: str | None = None,
    ) -> None:
        for name, side in (("truncation_side", truncation_side), ("padding_side", padding_side)):
            if side not in ("left", "right"):
                raise ValueError(f"{name} must be 'left' or 'right', got {side!r}")
        self.truncation_side = truncation_side
        self.padding_side = padding_side
        self.model_max_length = model_max_length
        self.clean_up_tokenization_spaces = clean_up_tokenization_spaces
        self.chat_template = chat_template
        if split_special_tokens is not None:
            self.split_special_tokens = split_special_tokens
        tokens = {**ordinary, **specials}
        self.max_token_id = max(tokens)
        self.vocab_size = self.max_token_id + 1
        self._bytes = {index: token if isinstance(token, bytes) else token.encode() for index, token in tokens.items()}
        self._tokens = {i: spell_bytes(token) if isinstance(token, bytes) else token for i, token in tokens.items()}
        self._special_ids = frozenset(specials)
        self._specials = {specials[index]: index for index in sorted(specials)}
        self._ids = {token: index for index, token in self._tokens.items()} | self._specials

    @abstractmethod
    def _encode_ordinary(self, text: str) -> list[int]:
        """The ids of a text in which nothing is a special token."""

    def _decode_known(self, ids: list[int]) -> str:
        """The text of ids that are all in the vocabulary."""
        return b"".join(map(self._bytes.__getitem__, ids)).decode(errors="replace")

    def __len__(self) -> int:
        return self.vocab_size

    def __call__(
        self,
        text: str | Sequence[str],
        text_pair: None = None,
        *,
        padding: bool | str = False,
        truncation: bool | str | None = None,
        max_length: int | None = None,
        return_attention_mask: bool | None = None,
        return_tensors: str | None = None,
        **options: Any,
    ) -> Any:
        from transformers import BatchEncoding

        if padding not in (False, True, "do_not_pad", "longest", "max_length"):
            raise ValueError(f"padding must be True, False, 'longest' or 'max_length', got {padding!r}")
        if padding is not False:  # `max_length` is then the length to pad to, and truncates nothing
            truncation = truncation or False
        texts = text if isinstance(text, list | tuple) else [text]
        rows = [self.encode(item, text_pair, truncation=truncation, max_length=max_length, **options) for item in texts]

        width = 0
        if padding == "max_length":
            width = max_length or self.model_max_length or 0
        elif padding in (True, "longest"):
            width = max(map(len, rows), default=0)
        if width and self.pad_token_id is None:
            raise ValueError("this vocabulary has no padding token; set pad_token_id to pad")
        columns = {"input_ids": [self._pad(row, width, self.pad_token_id) for row in rows]}
        if return_attention_mask is not False:
            columns["attention_mask"] = [self._pad([1] * len(row), width, 0) for row in rows]
        if isinstance(text, str) and return_tensors is None:
            return BatchEncoding({key: column[0] for key, column in columns.items()})
        return BatchEncoding(columns, tensor_type=return_tensors)

    def _pad(self, row: list[int], width: int, value: Any) -> list[int]:
        filler: list[int] = [value] * (width - len(row))
        return filler + row if self.padding_side == "left" else row + filler

    def encode(
        self,
        text: Any,
        text_pair: None = None,
        add_special_tokens: bool = True,
        *,
        truncation: bool | str | None = None,
        max_length: int | None = None,
        split_special_tokens: bool | None = None,
        verbose: bool = True,
    ) -> list[int]:
        if not isinstance(text, str):
            raise TypeError(f"text must be a string, got {type(text).__name__}")
        if text_pair is not None:
            raise ValueError(f"{type(self).__name__} does not encode text pairs")
        ids = self._encode_text(text, split_special_tokens)
        head = self._head if add_special_tokens and tuple(ids[: len(self._head)]) != self._head else ()
        return fit(self, ids, {"truncation": truncation, "max_length": max_length}, head)

    def _encode_text(self, text: str, split_special_tokens: bool | None) -> list[int]:
        if self.split_special_tokens if split_special_tokens is None else split_special_tokens:
            return self._encode_ordinary(text)
        ids: list[int] = []
        for index, part in enumerate(self._markers.pattern.split(text)):
            ids += [self._specials[part]] if index % 2 else self._encode_ordinary(part)
        return ids

    @cached_property
    def _markers(self) -> Markers:
        return Markers(self._specials)

    def decode(
        self, token_ids: Any, skip_special_tokens: bool = False, clean_up_tokenization_spaces: bool | None = None
    ) -> Any:
        ids = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
        ids = [ids] if isinstance(ids, int) else list(ids)
        if ids and isinstance(ids[0], list | tuple):
            return [self.decode(row, skip_special_tokens, clean_up_tokenization_spaces) for row in ids]
        skipped = self._special_ids if skip_special_tokens else ()
        text = self._decode_known([i for i in map(operator.index, ids) if i in self._tokens and i not in skipped])
        if clean_up_tokenization_spaces is None:
            clean_up_tokenization_spaces = self.clean_up_tokenization_spaces
        return clean_up_spaces(text) if clean_up_tokenization_spaces else text

    def convert_tokens_to_ids(self, tokens: str | Sequence[str]) -> Any:
        if isinstance(tokens, str):
            return self._ids.get(tokens, self.unk_token_id)
        return [self._ids.get(token, self.unk_token_id) for token in tokens]

    def convert_ids_to_tokens(self, ids: Any, skip_special_tokens: bool = False) -> Any:
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        if isinstance(ids, int):
            return self._tokens.get(ids)
        skipped = self._special_ids if skip_special_tokens else ()
        return [self._tokens.get(index) for index in map(operator.index, ids) if index not in skipped]

    def convert_tokens_to_string(self, tokens: Sequence[str]) -> str:
        try:
            return self._decode_known([self._ids[token] for token in tokens if token is not None])
        except KeyError as error:
            raise ValueError(f"{error} is not a token of this vocabulary") from None

    def get_vocab(self) -> dict[str, int]:
        return dict(self._ids)

    def get_added_vocab(self) -> dict[str, int]:
        return dict(self._specials)

    def num_special_tokens_to_add(self, pair: bool = False) -> int:
        if pair:
            raise ValueError(f"{type(self).__name__} does not encode text pairs")
        return len(self._head)

    @property
    def all_special_tokens(self) -> list[str]:
        return list(self._specials)

    @property
    def all_special_ids(self) -> list[int]:
        return list(self._specials.values())


def own_options(args: tuple[Any, ...], options: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords for `PlainTokenizer`. As in transformers, `from_pretrained` ignores those it has no use for."""
    if args:
        raise TypeError(f"this tokenizer mode takes no positional arguments after the name, got {args!r}")
    known = PlainTokenizer.__init__.__kwdefaults__ or {}
    return {key: value for key, value in options.items() if key in known}
