"""Tiny tokenizers and checkpoints for the `pyops` command, and its standard streams."""

import io
import re
import sys
from types import SimpleNamespace

import huggingface_hub
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from pyops.cli import main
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


def assert_one_line_error(result, match, status=1):
    assert (result.status, result.out) == (status, "")
    assert re.fullmatch(rf"pyops: error: .*{match}.*\n", result.err), result.err


def pipe_in(monkeypatch, data):
    """As Python opens standard input, in a locale that is not UTF-8."""
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), "latin-1", newline="\n"))
    return sys.stdin.buffer


def in_process(capsys):
    """A fixture that runs the command in this process, and undoes its silencing of the libraries."""

    def run(*argv):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in argv])
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    levels = {library: library.logging.get_verbosity() for library in (transformers, huggingface_hub)}
    yield run
    for library, level in levels.items():
        library.logging.set_verbosity(level)
