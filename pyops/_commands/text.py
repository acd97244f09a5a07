"""Text to tokens and back: everything that the command line knows about tokenizers."""

from typing import Any

from transformers import AutoTokenizer

from pyops._commands import CommandError, reported_as


def load_tokenizer(source: str) -> Any:
    with reported_as(f"cannot load the tokenizer of {source}"):
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    # Given only a config, transformers makes up a tokenizer that has no vocabulary.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise CommandError(f"{source} has no tokenizer files")
    return tokenizer


def encode_prompt(tokenizer: Any, prompt: str, *, raw: bool) -> list[int]:
    """The prompt as a user's turn of a chat, unless `raw` is set or the model has no chat template."""
    if raw or not tokenizer.chat_template:
        return list(tokenizer.encode(prompt))
    messages = [{"role": "user", "content": prompt}]
    with reported_as("the model's chat template failed (--raw skips it)"):
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return list(tokenizer.encode(text, add_special_tokens=False))


class Detokenizer:
    """Turns a reply's tokens into text as they arrive, holding back a character until all of its bytes have."""

    def __init__(self, tokenizer: Any, prompt_ids: list[int]) -> None:
        self._tokenizer = tokenizer
        # Some tokenizers drop the space that starts a text, so the reply is decoded behind the prompt's end.
        self._ids = prompt_ids[-4:]
        self._num_emitted = len(self._decode())

    def push(self, token_id: int) -> str:
        self._ids.append(token_id)
        return self._take_new(self._decode().rstrip("\N{REPLACEMENT CHARACTER}"))

    def finish(self) -> str:
        return self._take_new(self._decode())

    def _decode(self) -> str:
        return str(self._tokenizer.decode(self._ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _take_new(self, text: str) -> str:
        new = text[self._num_emitted :]
        self._num_emitted += len(new)
        return new
