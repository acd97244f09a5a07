"""From the command line's PROMPT to the ids that the model reads."""

import io
import sys
from typing import Any, TextIO

from pyops.cli._errors import CommandError, reported_as
from pyops.cli._model import Model

_PIECE_CHARACTERS = 1 << 16
_TOKENS_PER_CUT = 32  # far more than cutting a text adds to its count


def is_chat(tokenizer: Any, raw: bool) -> bool:
    return not raw and bool(tokenizer.chat_template)


def prompt_ids(argument: str, tokenizer: Any, model: Model, *, raw: bool) -> list[int]:
    """They are in the model's vocabulary, and leave room in its context for a reply."""
    try:
        if argument == "-":
            prompt = _read_within(model.context, _standard_input(), tokenizer).removesuffix("\n")
        else:
            prompt = _read_within(model.context, io.StringIO(argument), tokenizer)
    except UnicodeError:
        raise CommandError("PROMPT is not valid UTF-8") from None
    if not prompt.strip():
        raise CommandError("PROMPT is empty")

    ids = _encode(tokenizer, prompt, raw)
    if not ids:
        raise CommandError("the tokenizer made no tokens of PROMPT")
    if (largest := max(ids)) >= model.vocab_size:
        raise CommandError(f"the tokenizer made id {largest}, but the model's vocabulary has {model.vocab_size} tokens")
    if len(ids) >= model.context:
        raise _too_long(len(ids), model.context)
    return ids


def _standard_input() -> TextIO:
    if sys.stdin is None:
        raise CommandError("PROMPT is -, but standard input is closed")
    if isinstance(sys.stdin, io.TextIOWrapper):  # Drops Windows' byte-order mark, and translates its line ends.
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    return sys.stdin


def _read_within(context: int, stream: TextIO, tokenizer: Any) -> str:
    """Stops once the text cannot fit, since a tokenizer takes a hundred times a text's size in memory."""
    pieces, least_tokens = [], 0
    while piece := stream.read(_PIECE_CHARACTERS):
        piece.encode()  # Python passes on an argument's invalid bytes as surrogates.
        pieces.append(piece)
        if len(piece) == _PIECE_CHARACTERS:
            least_tokens += len(tokenizer.encode(piece)) - _TOKENS_PER_CUT
        if least_tokens >= context:
            raise _too_long(f"over {least_tokens}", context)
    return "".join(pieces)


def _encode(tokenizer: Any, prompt: str, raw: bool) -> list[int]:
    """Only in a raw prompt do typed markers become control tokens."""
    if not is_chat(tokenizer, raw):
        with reported_as("the tokenizer failed on PROMPT"):
            return list(tokenizer.encode(prompt, split_special_tokens=not raw))
    messages = [{"role": "user", "content": prompt}]
    with reported_as("the model's chat template failed (--raw skips it)"):
        return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True, split_special_tokens=True))


def _too_long(num_tokens: int | str, context: int) -> CommandError:
    return CommandError(f"PROMPT has {num_tokens} tokens, which leaves no room in a context of {context}")
