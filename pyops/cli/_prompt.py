"""From what the user wrote to the ids that the model reads."""

import argparse
import io
import sys
from itertools import cycle
from typing import Any, TextIO

from pyops.cli._errors import CommandError, reported_as
from pyops.cli._model import Model

_PIECE_CHARACTERS = 1 << 16
_TOKENS_PER_CUT = 32  # far more than cutting a text adds to its count
_TRANSCRIPT = (
    "{{ bos_token or '' }}{% for each in messages %}{{ each.role | capitalize }}: {{ each.content | trim }}\n"
    "{% endfor %}Assistant:"
)


def standard_input(why: str = "") -> TextIO:
    if sys.stdin is None:
        raise CommandError(f"{why}standard input is closed")
    if isinstance(sys.stdin, io.TextIOWrapper):  # Drops Windows' byte-order mark, and translates its line ends.
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    return sys.stdin


class Prompter:
    def __init__(self, tokenizer: Any, model: Model, args: argparse.Namespace) -> None:
        self._tokenizer, self._model, self._raw = tokenizer, model, args.raw
        self._is_one_prompt = args.command == "generate"
        self._name = "PROMPT" if self._is_one_prompt else "the message"
        self._opening = [] if args.system is None else [{"role": "system", "content": args.system}]
        self._options: dict[str, Any] = {"add_generation_prompt": True, "split_special_tokens": True}
        self.is_chat = not args.raw and bool(tokenizer.chat_template)
        if args.reasoning_effort:
            if not (self.is_chat and "reasoning_effort" in str(tokenizer.chat_template)):
                raise CommandError("--reasoning-effort needs a chat template that reads it, as GPT-OSS's does")
            self._options["reasoning_effort"] = args.reasoning_effort

    def use_transcript(self) -> list[str]:
        """In place of a chat template. Returns the texts that end a reply."""
        self._options["chat_template"] = _TRANSCRIPT
        return ["\nUser:"]

    def read(self, stream: TextIO) -> str:
        """Stops once the text cannot fit, since a tokenizer takes a hundred times a text's size in memory."""
        pieces, least_tokens = [], 0
        while piece := stream.read(_PIECE_CHARACTERS):
            try:
                piece.encode()  # Python passes on invalid bytes as surrogates.
            except UnicodeError:
                raise CommandError(f"{self._name} is not valid UTF-8") from None
            pieces.append(piece)
            if len(piece) == _PIECE_CHARACTERS:
                least_tokens += len(self._tokenizer.encode(piece)) - _TOKENS_PER_CUT
            if least_tokens >= self._model.context:
                raise self._too_long(self._name, f"over {least_tokens}")
        return "".join(pieces)

    def encode(self, turns: list[str]) -> list[int]:
        """For the user's and the model's texts in turn. The ids are the model's, and leave it room for a reply."""
        if self.is_chat or "chat_template" in self._options:
            roles = cycle(["user", "assistant"])
            messages = self._opening + [{"role": next(roles), "content": text} for text in turns]
            with reported_as("the model's chat template failed" + " (--raw skips it)" * self._is_one_prompt):
                ids = list(self._tokenizer.apply_chat_template(messages, **self._options))
        else:  # Only in a raw prompt do typed markers become control tokens.
            with reported_as(f"the tokenizer failed on {self._name}"):
                ids = list(self._tokenizer.encode(turns[0], split_special_tokens=not self._raw))
        if not ids:
            raise CommandError(f"the tokenizer made no tokens of {self._name}")
        if (largest := max(ids)) >= (size := self._model.vocab_size):
            raise CommandError(f"the tokenizer made id {largest}, but the model's vocabulary has {size} tokens")
        if len(ids) >= self._model.context:
            if len(turns) > 1:
                raise self._too_long("the conversation", len(ids), ": /clear starts a new one")
            raise self._too_long(self._name, len(ids))
        return ids

    def _too_long(self, name: str, num_tokens: int | str, advice: str = "") -> CommandError:
        return CommandError(
            f"{name} has {num_tokens} tokens, which leaves no room in a context of {self._model.context}{advice}"
        )
