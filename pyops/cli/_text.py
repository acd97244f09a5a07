"""A model's tokenizer, and printing a reply with it."""

import contextlib
import sys
from pathlib import Path
from typing import Protocol

from pyops.cli._errors import CommandError, note, reported_as
from pyops.cli._prompt import is_chat
from pyops.tokenizers import Detokenizer, HarmonyParser, TokenizerLike, get_tokenizer


def load_tokenizer(source: str, is_gpt_oss: bool) -> TokenizerLike:
    with reported_as(f"cannot load the tokenizer of {source}"):
        if is_gpt_oss:
            with contextlib.suppress(ValueError):  # The architecture may have been trained with another vocabulary.
                return get_tokenizer(source, tokenizer_mode="harmony")
        # The weights are transformers', so the tokenizer is too, whatever other formats lie beside it.
        return get_tokenizer(source, tokenizer_mode="hf")


def tokenizer_of_original(source: str) -> str:
    """GPT-OSS's repositories have their tokenizer in the folder above original/."""
    folder = Path(source)
    if not folder.is_dir() or (folder / "tokenizer.json").exists():
        return source
    if not (folder.resolve().parent / "tokenizer.json").exists():
        raise CommandError(f"neither {source} nor the folder above it has GPT-OSS's tokenizer.json")
    return str(folder.resolve().parent)


class Reply(Protocol):
    """Prints a reply as its ids arrive."""

    def push(self, token_id: int) -> None: ...

    def finish(self) -> None: ...


def start_reply(tokenizer: TokenizerLike, prompt_ids: list[int], *, raw: bool) -> Reply:
    try:
        parser = HarmonyParser(tokenizer)
    except ValueError:  # not GPT-OSS's vocabulary
        return _PlainReply(Detokenizer(tokenizer, prompt_ids))
    if is_chat(tokenizer, raw):
        start_id = tokenizer.convert_tokens_to_ids("<|start|>")
        last_start = max((index for index, each in enumerate(prompt_ids) if each == start_id), default=len(prompt_ids))
        return _HarmonyReply(parser, prompt_ids[last_start:])
    # Without its markers, a header would run into the text around it.
    return _PlainReply(Detokenizer(tokenizer, prompt_ids, skip_special_tokens=False))


class _PlainReply:
    def __init__(self, detokenizer: Detokenizer) -> None:
        self._detokenizer = detokenizer

    def push(self, token_id: int) -> None:
        print(self._detokenizer.push(token_id), end="", flush=True)

    def finish(self) -> None:
        print(self._detokenizer.finish(), flush=True)


class _HarmonyReply:
    """Prints the answer on standard output. Reasoning and tool calls go to standard error, each under a label."""

    def __init__(self, parser: HarmonyParser, header_ids: list[int]) -> None:
        self._parser = parser
        for token_id in header_ids:  # The template writes the start of the first header, or all of it.
            parser.push(token_id)
        self._number: int | None = None  # which of the parser's messages is being printed
        self._stream = sys.stdout

    def push(self, token_id: int) -> None:
        number = len(self._parser.messages)
        self._print(number, self._parser.push(token_id))

    def finish(self) -> None:
        number = len(self._parser.messages)
        self._print(number, self._parser.finish())
        print(file=self._stream, flush=True)
        if self._number is None or self._stream is not sys.stdout:
            note("the reply ended before the model answered")

    def _print(self, number: int, text: str) -> None:
        if not text:
            return
        if number != self._number:
            if self._number is not None:
                print("\n", file=self._stream, flush=True)
            label = self._label()
            self._number, self._stream = number, sys.stderr if label else sys.stdout
            text = label + text
        print(text, end="", file=self._stream, flush=True)

    def _label(self) -> str:
        if self._parser.recipient:
            return f"[call to {self._parser.recipient}] "
        return "[reasoning] " if self._parser.channel == "analysis" else ""
