"""Tiny tokenizers and checkpoints for the `pyops` command."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.integrations.tiny_models import tiny_model


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    template = "Q: {{ messages[0].content }}{% if add_generation_prompt %} A:{% endif %}"
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template)


def harmony_tokenizer(template):
    """Bytes, and GPT-OSS's markers."""
    tokenizer = byte_tokenizer()
    names = ("start", "channel", "constrain", "message", "end", "call", "return")
    tokenizer.add_tokens([f"<|{name}|>" for name in names], special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def write_checkpoint(folder, family, **overrides):
    tiny_model(family, vocab_size=256, **overrides).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder
