"""The `mistral` mode: Tekken and SentencePiece vocabularies, through mistral-common."""

import copy
import itertools
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from pyops._utils.environment import require

from ._chat import REASONING_FIELDS, check_fields, check_flat_result, check_keywords, check_messages
from ._plain import PlainTokenizer, own_options
from ._protocol import Message, Tool
from ._source import Source, StrPath, read_bytes
from ._text import check_unicode, fit


class _Prompt(str):
    """A rendered chat that remembers its ids, since its text cannot tell control tokens from what people typed."""

    ids: tuple[int, ...]


class MistralTokenizer(PlainTokenizer):
    """As in mistral-common, control tokens in a text stay text unless `split_special_tokens=False`."""

    split_special_tokens = True

    def __init__(self, path: Path, **options: Any) -> None:
        if options.get("chat_template"):
            raise ValueError("the mistral mode has a fixed chat format and takes no chat_template")
        self._file = (path.name, read_bytes(path))  # for pickling: mistral-common pickles only the path
        self._open(path)
        vocabulary = self._vocabulary
        # Tekken's own strings turn every partial character into U+FFFD, so that tokens collide.
        self._is_tekken = hasattr(vocabulary, "id_to_byte_piece")
        tokens = dict(enumerate(vocabulary.vocab()))
        specials = {index: token for index, token in tokens.items() if vocabulary.is_special(index)}
        if self._is_tekken:
            tokens |= {index: vocabulary.id_to_byte_piece(index) for index in tokens.keys() - specials}
        super().__init__(tokens, specials, **options)

        self.bos_token_id, self.eos_token_id, self.pad_token_id, self.unk_token_id = (
            index if index >= 0 else None
            for index in (vocabulary.bos_id, vocabulary.eos_id, vocabulary.pad_id, vocabulary.unk_id)
        )
        self._head = (vocabulary.bos_id,)

    @classmethod
    def from_pretrained(cls, name: StrPath, /, *args: Any, **options: Any) -> "MistralTokenizer":
        """Loads from a vocabulary file, a folder or a hub id."""
        _import("tokens.tokenizers.mistral")
        source = Source(name, options)
        return cls(source.file or source.fetch(_vocabulary_file(source)), **own_options(args, options))

    def _open(self, path: Path) -> None:
        library = _import("tokens.tokenizers.mistral")
        if path.suffix != ".json":
            require("sentencepiece", package="sentencepiece", extra="mistral", purpose=f"reading {path.name}")
        try:
            self._instruct = library.MistralTokenizer.from_file(str(path))
        except (OSError, ImportError):
            raise
        except Exception as error:  # it checks a file by assertions and look-ups
            raise ValueError(f"{path} is not a vocabulary that mistral-common can read: {error!r}") from error
        self._vocabulary = self._instruct.instruct_tokenizer.tokenizer

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("_instruct", "_vocabulary")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        name, data = self._file
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, name).write_bytes(data)
            self._open(Path(folder, name))

    def _encode_text(self, text: str, split_special_tokens: bool | None) -> list[int]:
        if isinstance(text, _Prompt) and not split_special_tokens:
            return list(text.ids)
        return super()._encode_text(text, split_special_tokens)

    def _encode_ordinary(self, text: str) -> list[int]:
        if not self._is_tekken:  # Tekken reads a lone surrogate as U+FFFD
            check_unicode(text)
        ids: list[int] = self._vocabulary.encode(text, bos=False, eos=False)
        return ids

    def _decode_known(self, ids: list[int]) -> str:
        if self._is_tekken:
            return super()._decode_known(ids)
        # Asked to keep control tokens, mistral-common returns raw pieces, such as "▁a<0x0A>".
        parts: list[str] = []
        for is_special, group in itertools.groupby(ids, self._special_ids.__contains__):
            run = list(group)
            if is_special:
                parts += (self._tokens[index] for index in run)
            else:
                # SentencePiece drops the space that begins a text, which is right only at the very start.
                space = " " if parts and self._tokens[run[0]].startswith("▁") else ""
                parts.append(space + self._vocabulary.decode(run))
        return "".join(parts)

    def _chat(self, messages: Sequence[Message], tools: Sequence[Tool] | None, tokenize: bool, **options: Any) -> Any:
        """mistral-common's prompt, which always ends where the model is to go on. Content always stays text."""
        check_messages(messages, ("system", "user", "assistant", "tool"))
        check_fields(enumerate(messages), {"assistant": (*REASONING_FIELDS, "tool_calls", "prefix")})
        thinks = options.get("reasoning_effort") not in (None, "none")  # vLLM says so with both keywords
        check_keywords(options | {"tools": tools}, ("tools", "reasoning_effort"), enable_thinking=thinks)
        # mistral-common edits the lists that it is given.
        request: dict[str, Any] = copy.deepcopy({"messages": list(messages), "tools": list(tools) if tools else None})
        request["messages"] = [
            {key: value for key, value in message.items() if value or key not in REASONING_FIELDS}
            for message in request["messages"]  # it would write an empty thought, which most vocabularies cannot
        ]
        if options.get("continue_final_message") or (messages and messages[-1].get("prefix")):
            request["continue_final_message"] = True
        if options.get("reasoning_effort") is not None:
            request["reasoning_effort"] = options["reasoning_effort"]
        try:
            parsed = _import("protocol.instruct.request").ChatCompletionRequest.from_openai(**request)
            ids: list[int] = self._instruct.encode_chat_completion(parsed).tokens
        except (_import("exceptions").MistralCommonException, AssertionError, KeyError) as error:
            raise ValueError(f"mistral-common refused the conversation: {error!r}") from error

        if tokenize:
            check_flat_result(options)
            return fit(self, ids, options)
        prompt = _Prompt(self._decode_known(ids))
        prompt.ids = tuple(ids)
        return prompt


def _import(module: str) -> ModuleType:
    purpose = "the mistral tokenizer mode"
    return require(f"mistral_common.{module}", package="mistral-common", extra="mistral", purpose=purpose)


def _vocabulary_file(source: Source) -> str:
    """Tekken if there is one, else the newest SentencePiece model."""
    if "tekken.json" in source.files:
        return "tekken.json"
    for pattern in (r"tekken.*\.json", r"[^.].*\.model\.v\d+(m\d+)?", r"tokenizer\.model"):
        if names := [name for name in source.files if re.fullmatch(pattern, name)]:
            return max(names, key=lambda name: ([int(number) for number in re.findall(r"\d+", name)], name))
    raise FileNotFoundError(f"{source.name} has neither tekken.json nor a tokenizer.model.v* file")
