"""Every mode's tokenizer, built once, with the library that it must agree with."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pytest

from pyops.tokenizers import get_tokenizer

from . import checkpoints
from .checkpoints import CHATML, HUB

# name: mode, folder builder, a marker that a user might type
_LOCAL = {
    "byte_level": ("hf", checkpoints.byte_level, "<|im_end|>"),
    "byte_fallback": ("hf", checkpoints.byte_fallback, "<|im_end|>"),
    "tekken": ("mistral", functools.partial(checkpoints.mistral, kind="tekken"), "[/INST]"),
    "spm_v1": ("mistral", functools.partial(checkpoints.mistral, kind="spm_v1"), "</s>"),
    "spm_v3": ("mistral", functools.partial(checkpoints.mistral, kind="spm_v3"), "[/INST]"),
    "spm_v7": ("mistral", functools.partial(checkpoints.mistral, kind="spm_v7"), "[/INST]"),
    "deepseek_v32": ("deepseek_v32", checkpoints.deepseek, "<｜Assistant｜>"),
    "deepseek_v4": ("deepseek_v4", checkpoints.deepseek, "<｜Assistant｜>"),
    "kimi_audio": ("kimi_audio", checkpoints.kimi, "<|im_msg_end|>"),
    "harmony": ("harmony", checkpoints.harmony, "<|end|>"),
}
_HUB_MARKERS = {"smol": "<|im_end|>", "gpt2": "<|endoftext|>", "t5": "</s>", "xlmr": "</s>"}


@dataclass
class Subject:
    name: str
    mode: str
    source: Any
    tokenizer: Any
    marker: str

    @property
    def is_lossless(self):
        return self.name not in ("t5", "xlmr")

    @property
    def chat_options(self):
        template = {"kimi_audio": "customary", "gpt2": CHATML, "t5": CHATML, "xlmr": CHATML}.get(self.name)
        return {"add_generation_prompt": True} | ({"chat_template": template} if template else {})

    def library_encoder(self) -> Callable[[str], list[int]]:
        if self.mode == "mistral":
            from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

            path = self.source / checkpoints.MISTRAL_FILES[self.name][1]
            library = MistralTokenizer.from_file(str(path)).instruct_tokenizer.tokenizer
            return lambda text: library.encode(text, bos=True, eos=False)
        if self.mode == "kimi_audio":
            import tiktoken

            ranks = {token: rank for rank, token in enumerate(checkpoints.o200k_tokens()[:151643])}
            library = tiktoken.Encoding(
                "kimi",
                pat_str=checkpoints.KIMI_PATTERN,
                mergeable_ranks=ranks,
                special_tokens=checkpoints.KIMI_SPECIALS,
            )
            return functools.partial(library.encode, allowed_special="all")
        if self.mode == "harmony":
            return functools.partial(checkpoints.harmony_encoding().encode, allowed_special="all")
        if self.mode == "hf":
            from transformers import AutoTokenizer

            return AutoTokenizer.from_pretrained(self.source).encode
        from tokenizers import Tokenizer

        library = Tokenizer.from_file(str(self.source / "tokenizer.json"))
        return lambda text: library.encode(text).ids


@pytest.fixture(scope="session")
def subjects(tmp_path_factory):
    """Loads by name, once. The tokenizers are shared, so a test must leave them as it found them."""

    @functools.cache
    def load(name):
        if name in HUB:
            return Subject(name, "hf", HUB[name], get_tokenizer(HUB[name]), _HUB_MARKERS[name])
        mode, build, marker = _LOCAL[name]
        folder = build(tmp_path_factory.mktemp(name))
        return Subject(name, mode, folder, get_tokenizer(folder, tokenizer_mode=mode), marker)

    return load


@pytest.fixture(params=[*_LOCAL, *(pytest.param(name, marks=pytest.mark.hub) for name in HUB)])
def subject(request, subjects):
    return subjects(request.param)


@pytest.fixture
def tokenizer(subject):
    return subject.tokenizer


@pytest.fixture
def folder(tmp_path):
    """A small byte-level checkpoint that the test may change."""
    return checkpoints.byte_level(tmp_path / "model")


@pytest.fixture(autouse=True)
def _default_switches(monkeypatch):
    monkeypatch.delenv("PYOPS_USE_FASTOKENS", raising=False)
    monkeypatch.delenv("PYOPS_USE_MODELSCOPE", raising=False)
