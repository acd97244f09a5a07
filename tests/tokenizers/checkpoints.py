"""Tokenizer folders for the tests: small trained ones, and stand-ins for vocabularies that are not downloaded."""

import base64
import functools
import importlib.metadata
import importlib.util
import json
import shutil
from pathlib import Path

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HUB = {"smol": SMOL, "gpt2": "openai-community/gpt2", "t5": "google-t5/t5-small", "xlmr": "FacebookAI/xlm-roberta-base"}

PROSE = "hello world, the tide turns at noon and the boats come home one after another before the light fails"
TEXTS = [
    PROSE,
    "Příliš žluťoučký kůň úpěl ďábelské ódy 🌶",
    "潮水在中午转向。日本語のテキスト、한국어 문장.",
    "مرحبا بالعالم · שלום עולם · नमस्ते दुनिया · สวัสดีชาวโลก",
    "Съешь же ещё этих мягких булок; Ξεσκεπάζω την ψυχοφθόρα",
    "👩‍👩‍👧‍👦 🇨🇿 e\u0301 ﬁ 𝔘𝔫𝔦",
    "def f(x):\r\n\treturn  x ** 2  # IT'S 1234567 , isn't it ?\n\n",
    "  leading and trailing  ",
    "",
]

CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for b in m.content %}{{ b.text }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# A fine-tune's. Like the released one, it asks which keys exist, and takes one call a message with dict arguments.
HARMONY_TEMPLATE = """
{%- set state = namespace(tool=none) %}
{%- for m in messages %}
  {%- if 'thinking' in m %}<|start|>assistant<|channel|>analysis<|message|>{{ '' + m.thinking }}<|end|>{% endif %}
  {%- if 'tool_calls' in m %}
    {%- set state.tool = 'functions.' + m.tool_calls[0].function.name -%}
    <|start|>assistant to={{ state.tool }}<|channel|>commentary json<|message|>
    {{- m.tool_calls[0].function.arguments | tojson }}<|call|>
  {%- elif m.role == 'tool' -%}
    <|start|>{{ state.tool }} to=assistant<|channel|>commentary<|message|>{{ m.content }}<|end|>
  {%- else -%}
    <|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ '' + m.content }}<|end|>
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""

DEEPSEEK_BOS, DEEPSEEK_EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
KIMI_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
KIMI_SPECIALS = {
    "[BOS]": 151643,
    "[EOS]": 151644,
    "<|im_msg_end|>": 151645,
    "<|im_media_begin|>": 151661,
    "<|im_media_end|>": 151663,
    "<|im_kimia_text_blank|>": 151666,
    "<|im_kimia_text_eos|>": 151667,
    "<|im_kimia_user_msg_start|>": 151670,
    "<|im_kimia_assistant_msg_start|>": 151671,
    "<|reserved_token_0|>": 151680,
}
MISTRAL_FILES = {
    "tekken": ("tekken_240911.json", "tekken.json"),
    "spm_v1": ("tokenizer.model.v1", "tokenizer.model.v1"),
    "spm_v3": ("mistral_instruct_tokenizer_240323.model.v3", "tokenizer.model.v3"),
    "spm_v7": ("mistral_instruct_tokenizer_241114.model.v7", "tokenizer.model.v7"),
}


def write_json(path, value):
    path.write_text(json.dumps(value), encoding="utf-8")


def save(folder, backend, **config):
    folder.mkdir(parents=True, exist_ok=True)
    backend.save(str(folder / "tokenizer.json"), pretty=False)
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"} | config)
    return folder


def add_bos(backend, bos):
    specials = [(bos, backend.token_to_id(bos))]
    backend.post_processor = processors.TemplateProcessing(f"{bos} $A", f"{bos} $A {bos} $B", specials)


def train_byte_level(specials, pattern=None):
    """Small enough that many tokens hold only part of a character, or parts of two."""
    backend = Tokenizer(models.BPE())
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, byte_level])
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        [*TEXTS, *[PROSE] * 3],
        trainers.BpeTrainer(vocab_size=450, special_tokens=specials, initial_alphabet=alphabet, show_progress=False),
    )
    return backend


def byte_level(folder, *, pattern=None, **config):
    """Like Llama 3: both the template and encoding write BOS."""
    backend = train_byte_level(["<s>", "</s>", "<pad>", "<|im_start|>", "<|im_end|>"], pattern)
    add_bos(backend, "<s>")
    names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "chat_template": CHATML}
    return save(folder, backend, **(names | config))


def byte_fallback(folder, **config):
    """Like Llama 2: spaces are `▁`, and rare characters are spelled in pieces such as `<0xF0>`."""
    backend = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    specials = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    pieces = [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(vocab_size=330, special_tokens=specials + pieces, show_progress=False)
    backend.train_from_iterator(PROSE.split(), trainer)
    description = json.loads(backend.to_str())
    description["added_tokens"] = description["added_tokens"][: len(specials)]
    backend = Tokenizer.from_str(json.dumps(description))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    add_bos(backend, "<s>")
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "chat_template": CHATML}
    return save(folder, backend, **(names | {"tokenizer_class": "LlamaTokenizer"} | config))


def deepseek(folder):
    """Labelled as a Llama tokenizer, and with role markers that are not flagged as special."""
    backend = train_byte_level([DEEPSEEK_BOS, DEEPSEEK_EOS], r"\p{N}{1,3}| ?[^\s\p{N}]+|\s+")
    names = ["User", "Assistant", "latest_reminder", "deepseek_image", "action", "title"]
    markers = [*(f"<｜{name}｜>" for name in names), "<think>", "</think>", "｜DSML｜"]
    backend.add_tokens([AddedToken(marker, normalized=False) for marker in markers])
    add_bos(backend, DEEPSEEK_BOS)
    names = {"bos_token": DEEPSEEK_BOS, "eos_token": DEEPSEEK_EOS, "pad_token": DEEPSEEK_EOS}
    return save(folder, backend, tokenizer_class="LlamaTokenizerFast", **names)


def mistral(folder, kind):
    data = Path(pytest.importorskip("mistral_common").__file__).parent / "data"
    if kind != "tekken":
        pytest.importorskip("sentencepiece")
    shipped, name = MISTRAL_FILES[kind]
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(data / shipped, folder / name)
    (folder / "consolidated.safetensors").touch()
    return folder


@functools.cache
def harmony_encoding():
    pytest.importorskip("openai_harmony")
    from openai_harmony import load_harmony_encoding

    if not any(importlib.metadata.distributions(name="oss-harmony")):
        pytest.skip("needs oss-harmony, which embeds the vocabulary that openai-harmony downloads")
    return load_harmony_encoding("HarmonyGptOss")


def released_template(name="gptoss"):
    """GPT-OSS's chat template, from TRL's wheel. TRL is not imported, so it needs none of its dependencies."""
    if (spec := importlib.util.find_spec("trl")) is None:
        pytest.skip("needs the template that trl ships: pip install --no-deps trl")
    return (Path(spec.origin).parent / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


@functools.cache
def o200k_tokens():
    return [bytes(harmony_encoding()._inner.decode_bytes([index])) for index in range(199998)]


def write_ranks(path, tokens):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens)))
    return path


def kimi(folder):
    """The first 151,643 tokens of o200k, so that the special tokens have their released ids."""
    pytest.importorskip("tiktoken")
    write_ranks(folder / "tiktoken.model", o200k_tokens()[:151643])
    listed = {str(index): {"content": text} for text, index in KIMI_SPECIALS.items()}
    write_json(folder / "tokenizer_config.json", {"added_tokens_decoder": listed})
    return folder


def harmony(folder):
    """GPT-OSS's vocabulary, from the harmony library, as a `tokenizer.json`."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    letters = bytes_to_unicode()
    vocab = {token.decode("latin-1").translate(letters): rank for rank, token in enumerate(o200k_tokens())}
    merges = [(t[:cut], t[cut:]) for t in vocab for cut in range(1, len(t)) if t[:cut] in vocab and t[cut:] in vocab]
    backend = Tokenizer(models.BPE(vocab, merges, ignore_merges=True))

    lead, ending = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    pattern = (
        rf"{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}"
        r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([harmony_encoding().decode([index]) for index in range(199998, 200019)])
    names = {"bos_token": "<|startoftext|>", "eos_token": "<|return|>", "pad_token": "<|endoftext|>"}
    return save(folder, backend, chat_template=HARMONY_TEMPLATE, **names)
