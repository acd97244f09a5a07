"""Choosing the transformers class that really fits a checkpoint's tokenizer."""

import json
import logging
import re
import tempfile
from pathlib import Path
from typing import Any

import tokenizers
from transformers import AutoTokenizer, PreTrainedConfig, TokenizersBackend

from ._source import SOURCE_OPTIONS, Source

_logger = logging.getLogger(__package__)

_MISLABELLED_MODEL_TYPES = ("internlm2", "step3_vl", "step3p7", "unlimited-ocr")
_JSON_FILES = (
    "config.json",
    "tokenizer_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
)
_TOKENIZER_FILE = re.compile(r"token|vocab|tekken|\.model$|\.gguf$")
# Ordinary text that the usual byte-level patterns split differently. The leading space makes `add_prefix_space` moot.
_PROBE = " Hello world, IT'S 1234567 o'clock: print(camelCase.name)\n\n    return ďábelské 中文。\n"


def load(source: Source, args: tuple[Any, ...], options: dict[str, Any], tokenizer_cls: Any) -> Any:
    """Loads with `tokenizer_cls` if it is given, or else with the class that fits."""
    options = {key: value for key, value in options.items() if key not in SOURCE_OPTIONS}
    if source.file is not None:
        raise ValueError(f"{source.name} is a file; pass the folder that holds the tokenizer's files")
    # transformers takes `code_revision` only with a hub id, so a cached repository is then left where it is.
    folder = None if source.is_partial and options.get("code_revision") else source.folder
    texts = source.files & {*_JSON_FILES, "chat_template.jinja"}
    try:
        if not (folder and (marked := [name for name in texts if _has_mark(folder / name)])):
            return _load(source, args, options | source.hub_options, tokenizer_cls)
        # Windows tools save text with a byte-order mark, which transformers cannot read, so it gets copies without.
        with tempfile.TemporaryDirectory() as mirror:
            for path in folder.absolute().iterdir():
                if path.name in marked:
                    Path(mirror, path.name).write_bytes(_read_text(path).encode())
                else:
                    Path(mirror, path.name).symlink_to(path)
            tokenizer = _load(Source(mirror, {}), args, options, tokenizer_cls)
    except Exception:
        # A damaged file fails deep in transformers, with no name. Reading it here raises an error that has one.
        for name in _JSON_FILES:
            source.read_json(name)
        if "tokenizer.json" in source.files:
            _read_backend(source.fetch("tokenizer.json"))
        raise
    tokenizer.name_or_path = source.name
    return tokenizer


def _load(source: Source, args: tuple[Any, ...], options: dict[str, Any], tokenizer_cls: Any) -> Any:
    def load_with(cls: Any, **more: Any) -> Any:
        if cls is AutoTokenizer and source.is_partial and "config.json" not in source.files:
            # Offline, transformers cannot tell a config that does not exist from one that was not downloaded.
            more["config"] = PreTrainedConfig()
        return cls.from_pretrained(source.name, *args, **(more | options))

    if tokenizer_cls is not None:
        return load_with(tokenizer_cls)

    # Mistral's own format has its own mode; transformers' wrapper for it lacks half of the protocol.
    as_labelled = {"mistral_format": False}
    config = source.read_json("config.json")
    if "tokenizer.json" not in source.files:
        if any(map(_TOKENIZER_FILE.search, source.files)):
            tokenizer = load_with(AutoTokenizer, **as_labelled)
            # Where it finds no vocabulary, transformers makes a tokenizer of special tokens alone.
            if tokenizer.decode(tokenizer.encode(_PROBE), skip_special_tokens=True).strip():
                return tokenizer
        place = f"the cached copy of {source.name}" if source.is_partial else source.name
        raise FileNotFoundError(f"{place} has no tokenizer: neither tokenizer.json nor another vocabulary file")
    if config.get("model_type") in _MISLABELLED_MODEL_TYPES:
        return load_with(TokenizersBackend)

    has_own_code = "AutoTokenizer" in json.dumps(source.read_json("tokenizer_config.json").get("auto_map"))
    try:
        tokenizer = load_with(AutoTokenizer, **as_labelled)
    except Exception as error:  # a class given another kind of vocabulary fails in any way it likes
        if has_own_code or isinstance(error, OSError):
            raise
        tokenizer = load_with(TokenizersBackend)
        _logger.warning("%s: loaded tokenizer.json as it stands, as the class it names failed: %s", source.name, error)
        return tokenizer

    is_rebuilt = type(tokenizer) is not TokenizersBackend and type(tokenizer).__module__.startswith("transformers.")
    if is_rebuilt and not options.get("fix_mistral_regex") and _contradicts(tokenizer, source.fetch("tokenizer.json")):
        _logger.warning("%s: loading tokenizer.json as it stands; it is no %s", source.name, type(tokenizer).__name__)
        return load_with(TokenizersBackend)
    return tokenizer


def _contradicts(tokenizer: Any, tokenizer_json: Path) -> bool:
    """Whether a class, which keeps the file's vocabulary but builds its own pipeline, made another tokenizer of it."""
    if not isinstance(tokenizer, TokenizersBackend):
        return False
    built, stored = tokenizer.backend_tokenizer, _read_backend(tokenizer_json)
    if type(built.model) is not type(stored.model) or is_byte_level(built) != is_byte_level(stored):
        return True
    if not is_byte_level(stored):
        return False
    stored.no_truncation()
    stored.no_padding()
    expected = stored.encode(_PROBE, add_special_tokens=False).ids
    return bool(tokenizer.encode(_PROBE, add_special_tokens=False, verbose=False) != expected)


def is_byte_level(backend: Any) -> bool:
    return any(step and b'"ByteLevel"' in step.__getstate__() for step in (backend.pre_tokenizer, backend.decoder))


def _read_backend(path: Path) -> Any:
    try:
        return tokenizers.Tokenizer.from_str(_read_text(path))
    except Exception as error:  # the library raises nothing more specific
        raise ValueError(f"{path} does not describe a tokenizer: {error}") from error


def _read_text(path: Path) -> str:
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data))


def _has_mark(path: Path) -> bool:
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4)) != "utf-8"
