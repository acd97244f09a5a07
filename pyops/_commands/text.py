"""From the command line's text to a prompt's ids."""

from typing import Any

from pyops._commands import reported_as
from pyops.tokenizers import TokenizerLike, get_tokenizer


def load_tokenizer(source: str) -> TokenizerLike:
    with reported_as(f"cannot load the tokenizer of {source}"):
        # The model is loaded by transformers, so its tokenizer is too, whatever other formats lie beside it.
        return get_tokenizer(source, tokenizer_mode="hf")


def encode_prompt(tokenizer: Any, prompt: str, *, raw: bool) -> list[int]:
    """The prompt as a user's turn of a chat, unless `raw` is set or the model has no chat template."""
    if raw or not tokenizer.chat_template:
        return list(tokenizer.encode(prompt))
    messages = [{"role": "user", "content": prompt}]
    with reported_as("the model's chat template failed (--raw skips it)"):
        return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True))
