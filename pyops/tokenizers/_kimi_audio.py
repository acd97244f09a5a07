"""The `kimi_audio` mode: a tiktoken vocabulary file, with special tokens from `tokenizer_config.json`."""

import base64
import codecs
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pyops._utils.environment import require

from ._chat import check_fields, check_keywords, finish_prompt, variables_of
from ._plain import PlainTokenizer, own_options
from ._protocol import Message, Tool
from ._source import Source, StrPath, read_bytes

_VOCABULARY_FILES = ("tiktoken.model", "tokenizer.model")
_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_RELEASED_IDS = {"[BOS]": 151643, "[EOS]": 151644}
_CUSTOMARY_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'user' %}"
    "<|im_kimia_user_msg_start|>{{ message.content }}<|im_msg_end|><|im_kimia_assistant_msg_start|>"
    "{% elif message.role == 'assistant' %}"
    "{{ message.content }}<|im_kimia_text_eos|>"
    "{% endif %}"
    "{% endfor %}"
)


class KimiAudioTokenizer(PlainTokenizer):
    """Adds neither BOS nor EOS."""

    _TOKENIZES = False

    def __init__(self, ranks: Mapping[bytes, int], specials: Mapping[int, str], **options: Any) -> None:
        tiktoken = require("tiktoken", package="tiktoken", extra="tiktoken", purpose="the kimi_audio tokenizer mode")
        self._bpe = tiktoken.Encoding("kimi_audio", pat_str=_PATTERN, mergeable_ranks=dict(ranks), special_tokens={})
        self._missing_bytes = frozenset(byte for byte in range(256) if bytes([byte]) not in ranks)
        super().__init__({rank: token for token, rank in ranks.items()}, specials, **options)

        self.bos_token_id, self.eos_token_id = (
            self._specials.get(text, None if index in self._tokens else index) for text, index in _RELEASED_IDS.items()
        )
        self.pad_token_id = self.unk_token_id = self.eos_token_id

    @classmethod
    def from_pretrained(cls, name: StrPath, /, *args: Any, **options: Any) -> "KimiAudioTokenizer":
        """Loads from a vocabulary file, a folder or a hub id."""
        source = Source(name, options)
        path = source.file or next((source.fetch(file) for file in _VOCABULARY_FILES if file in source.files), None)
        if path is None:
            raise FileNotFoundError(f"{source.name} has neither {' nor '.join(_VOCABULARY_FILES)}")
        ranks = _read_ranks(path)
        return cls(ranks, _read_specials(source, ranks), **own_options(args, options))

    def _encode_ordinary(self, text: str) -> list[int]:
        if self._missing_bytes and (missing := self._missing_bytes.intersection(text.encode(errors="replace"))):
            raise ValueError(f"the vocabulary has no token for the byte {min(missing):#04x}")  # tiktoken would panic
        # `encode`, unlike `encode_ordinary`, reports a failure of its pattern as a ValueError and not as a panic.
        ids: list[int] = self._bpe.encode(text, disallowed_special=())
        return ids

    def _chat(self, messages: Sequence[Message], tools: Sequence[Tool] | None, tokenize: bool, **options: Any) -> Any:
        """Renders `chat_template`: a Jinja template, or "customary" for the model's usual layout."""
        from transformers.utils.chat_template_utils import render_jinja_template

        template = options.pop("chat_template", None) or self.chat_template
        if not template:
            raise ValueError("Kimi-Audio has no chat template of its own: pass a Jinja chat_template, or 'customary'")
        if template == "customary":
            _check_customary(messages, tools)
            template = _CUSTOMARY_TEMPLATE
        variables = {"bos_token": "[BOS]", "eos_token": "[EOS]", **options, "chat_template": template}
        check_keywords(options | {"tools": tools}, variables_of(template))

        def render(messages: Any, tools: Any, documents: Any) -> str:
            texts = render_jinja_template([messages], tools=tools, **(variables | {"documents": documents}))[0]
            return str(texts[0])

        return finish_prompt(self, render, (messages, tools, options.get("documents")), tokenize, options)


def _check_customary(messages: Sequence[Message], tools: Sequence[Tool] | None) -> None:
    if tools:
        raise ValueError("the customary layout has no place for tools")
    check_fields(enumerate(messages), {})
    for index, message in enumerate(messages):
        if message["role"] not in ("user", "assistant"):
            warnings.warn(f"message {index}: the customary layout leaves out {message['role']} messages", stacklevel=4)
        elif not isinstance(message.get("content", ""), str):
            raise ValueError(f"message {index}: the customary layout needs content that is a string")


def _read_ranks(path: Path) -> dict[bytes, int]:
    ranks: dict[bytes, int] = {}
    seen: set[int] = set()
    for number, line in enumerate(read_bytes(path).removeprefix(codecs.BOM_UTF8).splitlines(), start=1):
        if not line.strip():
            continue
        try:
            spelling, digits = line.split()
            token, rank = base64.b64decode(spelling, validate=True), int(digits)
        except ValueError:
            raise ValueError(f"{path}, line {number}: expected base64 and a rank, got {line[:40]!r}") from None
        if rank < 0 or rank in seen or token in ranks:
            raise ValueError(f"{path}, line {number}: the rank is negative, or it or its token is listed twice")
        ranks[token] = rank
        seen.add(rank)
    if not ranks:
        raise ValueError(f"{path} holds no tokens")
    return ranks


def _read_specials(source: Source, ranks: Mapping[bytes, int]) -> dict[int, str]:
    listed = source.read_json("tokenizer_config.json").get("added_tokens_decoder") or {}
    where = f"{source.name}: added_tokens_decoder in tokenizer_config.json"
    if not isinstance(listed, dict):
        raise ValueError(f"{where} must be an object, got {type(listed).__name__}")
    specials = {}
    for key, entry in listed.items():
        if not key.isdecimal() or not isinstance(entry, dict) or not isinstance(entry.get("content") or "", str):
            raise ValueError(f"{where} must map decimal ids to objects with a content, got {key!r}: {entry!r}")
        if entry.get("content"):
            specials[int(key)] = entry["content"]
    if taken := specials.keys() & ranks.values():
        raise ValueError(f"{where} lists the id {min(taken)}, which is an ordinary token's")
    return specials
