"""A model's tokenizer, and printing a reply with it."""

import contextlib
import os
import sys
from pathlib import Path
from typing import TextIO

from pyops.cli._errors import CommandError, note, reported_as
from pyops.tokenizers import Detokenizer, HarmonyParser, TokenizerLike, get_tokenizer

_ESCAPES = {code: f"\\x{code:02x}" for code in [*range(0x20), *range(0x7F, 0xA0)] if chr(code) not in "\t\n\r"}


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


def dimmed(text: str) -> str:
    """For standard error."""
    has_styles = sys.stderr.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return f"\x1b[2m{text}\x1b[0m" if has_styles else text


def _inert(text: str, stream: TextIO) -> str:
    """A model can write a terminal's control codes, or copy them from its prompt. A file gets them as they are."""
    return text.translate(_ESCAPES) if stream.isatty() else text


class Reply:
    """Prints an answer on standard output as its ids arrive, up to the first of `stops`.

    What may be the start of one is held back.
    """

    def __init__(self, decoder: Detokenizer | HarmonyParser, stops: list[str]) -> None:
        self.answer, self.is_stopped = "", False
        self._decoder, self._stops, self._num_printed = decoder, stops, 0

    def push(self, token_id: int) -> None:
        self._write(self._decoder.push(token_id))

    def finish(self) -> None:
        self._write(self._decoder.finish())
        self._end_with("\n")

    def _write(self, text: str) -> None:
        if self.is_stopped:
            return
        self.answer += text
        held = self.answer[self._num_printed :]
        if found := [held.index(stop) for stop in self._stops if stop in held]:
            self.answer, self.is_stopped = self.answer[: self._num_printed + min(found)], True
        else:
            starts = (each for each in range(len(held)) if any(stop.startswith(held[each:]) for stop in self._stops))
            self._print(held[: next(starts, len(held))])

    def _end_with(self, line_ends: str) -> None:
        self.answer += line_ends
        self._print(self.answer[self._num_printed :])

    def _print(self, text: str) -> None:
        print(_inert(text, sys.stdout), end="", flush=True)
        self._num_printed += len(text)


def start_reply(tokenizer: TokenizerLike, prompt_ids: list[int], stops: list[str], *, is_chat: bool) -> Reply:
    try:
        parser = HarmonyParser(tokenizer)
    except ValueError:  # not GPT-OSS's vocabulary
        return Reply(Detokenizer(tokenizer, prompt_ids), stops)
    if is_chat:
        start_id = tokenizer.convert_tokens_to_ids("<|start|>")
        last_start = max((index for index, each in enumerate(prompt_ids) if each == start_id), default=len(prompt_ids))
        return _HarmonyReply(parser, prompt_ids[last_start:], stops)
    # Without its markers, a header would run into the text around it.
    return Reply(Detokenizer(tokenizer, prompt_ids, skip_special_tokens=False), stops)


class _HarmonyReply(Reply):
    """Reasoning and tool calls are no part of the answer. They go to standard error, dimmed, each under a label."""

    _decoder: HarmonyParser

    def __init__(self, parser: HarmonyParser, header_ids: list[int], stops: list[str]) -> None:
        super().__init__(parser, stops)
        for token_id in header_ids:  # The template writes the start of the first header, or all of it.
            parser.push(token_id)
        self._number: int | None = None  # which of the parser's messages is being printed
        self._is_aside = False

    def push(self, token_id: int) -> None:
        number = len(self._decoder.messages)
        self._route(number, self._decoder.push(token_id))

    def finish(self) -> None:
        number = len(self._decoder.messages)
        self._route(number, self._decoder.finish())
        self._end_with("\n")
        if self._number is None or self._is_aside:
            note("the reply ended before the model answered")

    def _route(self, number: int, text: str) -> None:
        if not text:
            return
        if number != self._number:
            if self._number is not None:
                self._end_with("\n\n")
            label = self._label()
            self._number, self._is_aside, text = number, bool(label), label + text
        if self._is_aside:
            print(dimmed(_inert(text, sys.stderr)), end="", file=sys.stderr, flush=True)
        else:
            self._write(text)

    def _end_with(self, line_ends: str) -> None:
        if self._is_aside:
            print(end=line_ends, file=sys.stderr, flush=True)
        else:
            super()._end_with(line_ends)

    def _label(self) -> str:
        if self._decoder.recipient:
            return f"[call to {self._decoder.recipient}] "
        return "[reasoning] " if self._decoder.channel == "analysis" else ""
