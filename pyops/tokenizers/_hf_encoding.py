"""Encoding with a transformers tokenizer: safe across threads, with one BOS, and through fastokens if asked."""

import re
import sys
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import tokenizers
import transformers
from transformers import BatchEncoding, TokenizersBackend
from transformers.tokenization_utils_base import TruncationStrategy
from transformers.utils.generic import PaddingStrategy

from . import _fastokens
from ._chat import Markers
from ._hf_markers import HfMarkers, copy_backend, marker_ids
from ._text import SINGLE_TRUNCATIONS, check_max_length, check_unicode, fit, length_limit

_logger: Any = transformers.logging.get_logger()

# The keywords that `encode` honours by itself, and those that `pad` adds.
_ENCODE_OPTIONS = frozenset({"add_special_tokens", "truncation", "max_length", "split_special_tokens", "verbose"})
_PAD_OPTIONS = frozenset({"padding", "padding_side", "pad_to_multiple_of", "return_attention_mask", "return_tensors"})
# A call's optional results: the keyword that asks for one, its name, and the backend's name for it.
_COLUMNS = (
    ("return_token_type_ids", "token_type_ids", "type_ids"),
    ("return_attention_mask", "attention_mask", "attention_mask"),
    ("return_special_tokens_mask", "special_tokens_mask", "special_tokens_mask"),
    ("return_offsets_mapping", "offset_mapping", "offsets"),
)
_BACKEND_OPTIONS = _ENCODE_OPTIONS | {"padding", "return_tensors", *(row[0] for row in _COLUMNS)}
_KNOWN_OPTIONS = _BACKEND_OPTIONS | _PAD_OPTIONS | {"sanitize_control_tokens"}
_OTHER_INPUTS = frozenset({"text_target", "text_pair_target", "is_split_into_words", "tokenizer_kwargs"})
_WHOLE, _UNPADDED = TruncationStrategy.DO_NOT_TRUNCATE, PaddingStrategy.DO_NOT_PAD
_NO_TOKEN = 2**32 - 1
_AMPLE_LENGTH = 32  # more special tokens than any class adds, so that most calls need not count them


class Prompt(str):
    """A chat that begins with BOS, rendered by a template that is not the tokenizer's own."""


@dataclass(eq=False)
class Encoder:
    """Encodes for a transformers tokenizer. It keeps what it derives from that, so a change calls for a new encoder.

    transformers stores a call's truncation, padding and target language in the tokenizer, and then encodes with the
    GIL released. So one call at a time gets the tokenizer itself, and the others get copies that share its vocabulary.
    """

    tokenizer: Any
    use_fastokens: bool
    own_markers: re.Pattern[str] | None  # finds them among the added tokens, if the mode has its own chat format
    results: dict[object, Any] = field(default_factory=dict)  # of the tokenizer's slower methods

    def __post_init__(self) -> None:
        self.has_chat_format = bool(self.own_markers or self.tokenizer.chat_template)
        self._class: Any = self.tokenizer.__class__
        self._is_stock = _is_stock(self._class)
        self._backend: Any = self.tokenizer.backend_tokenizer if self._is_stock else None
        self._num_added = cache(self.tokenizer.num_special_tokens_to_add)
        self._idle_copies: list[Any] = []

    def call(self, text: Any, pair: Any, args: Any, options: dict[str, Any]) -> Any:
        is_single = isinstance(text, str) and (pair is None or (isinstance(pair, str) and pair))
        if not is_single and isinstance(text, (list, tuple)) and not text and not pair:  # transformers' IndexError
            return BatchEncoding({name: [] for name in self.tokenizer.model_input_names})
        prompts = self.find_prompts(text, options) if self._added_bos and pair is None and not args else ()
        if prompts and all(prompts):
            options["add_special_tokens"] = False
        may_be_plain = self._is_stock and not args and _OTHER_INPUTS.isdisjoint(options)
        if not (may_be_plain and (is_single or (pair is None and _as_batch(text)))):
            return self.borrow(self._class.__call__, (text, pair, *args), options)

        # Given one text, transformers copies its result out of a batch. That is slower than all of this method.
        texts, pairs = [text] if is_single else text, [pair] if pair else None
        is_flat = is_single and options.get("return_tensors") is None and not options.get("return_overflowing_tokens")
        if _KNOWN_OPTIONS.issuperset(options):
            result = self._call_directly(texts, pairs, any(prompts), options)
        else:
            result = self.borrow(self._class.__call__, (texts, pairs), options)
        if is_flat:
            result.data = {name: rows[0] if isinstance(rows[0], list) else rows for name, rows in result.data.items()}
        return result

    def _call_directly(self, texts: Any, pairs: list[str] | None, has_prompts: bool, options: dict[str, Any]) -> Any:
        if not options.get("sanitize_control_tokens", True):  # newer versions of `apply_chat_template` always pass it
            del options["sanitize_control_tokens"]
        split = self._splits(options)
        if (split or has_prompts or self.fastokens) and not pairs and options.keys() <= _ENCODE_OPTIONS | _PAD_OPTIONS:
            return self._encode_and_pad(texts, options)
        is_everyday = not split and _has_only(options, _BACKEND_OPTIONS) and self._pads_simply(options)
        return self.borrow(_call_backend if is_everyday else self._class.__call__, (texts, pairs), options)

    def encode(self, text: Any, pair: Any, add_special_tokens: bool, args: Any, options: dict[str, Any]) -> Any:
        if pair is None and (prompts := self.find_prompts(text, options)) and all(prompts):
            add_special_tokens = False
        method = self._class.encode
        if args:
            return self.borrow(method, (text, pair, add_special_tokens, *args), options)
        if isinstance(text, str) and pair is None and self._is_stock and _has_only(options, _ENCODE_OPTIONS):
            encoder: Any = self.markers if self._splits(options) else self.fastokens
            if encoder and (ids := encoder.encode(text)) is not None:
                ids = fit(self.tokenizer, ids, options, *(self._frame if add_special_tokens else ()))
                return _check_length(self.tokenizer, ids, options)
            method = _encode_in_backend
        options["add_special_tokens"] = add_special_tokens
        return self.borrow(method, (text, pair), options)

    def borrow(self, method: Any, args: Any, options: dict[str, Any], add_special_tokens: bool = True) -> Any:
        """Calls `method` on a tokenizer that no other thread is using. `args` begin with a text and its pair."""
        if (limit := options.get("max_length")) is not None and limit < _AMPLE_LENGTH:
            check_max_length(limit)
            if options.get("add_special_tokens", add_special_tokens):
                # Asked for fewer tokens than it adds, the backend would truncate nothing.
                options["max_length"] = max(limit, self._num_added(any(args[1:2])))
        try:
            # A target's language, like a class's own code, may change the pipeline from which copies are made.
            if self._is_stock and len(args) <= 2 and "text_target" not in options:
                claims = self._backend.__dict__  # which shallow copies of the tokenizer share
                if claims.setdefault("_pyops_call", options) is options:  # atomic, and cheaper than a lock
                    try:
                        return method(self.tokenizer, *args, **options)
                    finally:
                        del claims["_pyops_call"]
            try:
                copy = self._idle_copies.pop()
            except IndexError:
                copy = self._make_copy()
            result = method(copy, *args, **options)
        except TypeError:
            check_unicode([*args, *options.values()])
            raise
        self._idle_copies.append(copy)  # not after a failure, which can leave a translator in its target language
        return result

    def find_prompts(self, text: Any, options: dict[str, Any]) -> list[bool]:
        """For each of a call's texts, whether it is a chat prompt to which encoding would add a second BOS."""
        bos = self._added_bos
        if not bos or (isinstance(text, str) and not text.startswith(bos)) or self._splits(options):
            return []
        return [item.startswith(bos) and (self.has_chat_format or isinstance(item, Prompt)) for item in _as_batch(text)]

    @cached_property
    def fastokens(self) -> _fastokens.Encoder | None:
        return _fastokens.encoder_for(self._backend) if self.use_fastokens and self._is_stock else None

    @cached_property
    def markers(self) -> Markers:
        markers = marker_ids(self.tokenizer, self.own_markers)
        return HfMarkers(markers, self._backend) if self._is_stock else Markers(markers.values())

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """The ids that `add_special_tokens` puts before and after a text."""
        text = tokenizers.Encoding()
        text.pad(1, pad_id=_NO_TOKEN)
        processor = self._backend.post_processor
        ids = (text if processor is None else processor.process(text)).ids
        return ids[: ids.index(_NO_TOKEN)], ids[ids.index(_NO_TOKEN) + 1 :]

    @cached_property
    def _added_bos(self) -> str | None:
        """BOS, if it is all that encoding puts before a text."""
        if not (bos := self.tokenizer.bos_token):
            return None
        encode = self._make_copy().encode
        start = [self.tokenizer.bos_token_id, *encode("a", add_special_tokens=False)]
        return str(bos) if encode("a")[: len(start)] == start else None

    def _make_copy(self) -> Any:
        state = vars(self.tokenizer).copy()
        backends = {key: copy_backend(item) for key, item in state.items() if isinstance(item, tokenizers.Tokenizer)}
        return instance_of(self._class, state | backends)

    def _splits(self, options: dict[str, Any]) -> bool:
        split = options.get("split_special_tokens")
        return bool(self.tokenizer.split_special_tokens if split is None else split)

    def _pads_simply(self, options: dict[str, Any]) -> bool:
        """Whether a call pads to its longest text or not at all, and transformers would have no complaint about it."""
        if (padding := options.get("padding", False)) is not True:
            return padding is False
        ignores_max_length = options.get("max_length") is not None and options.get("truncation") is not True
        return self.tokenizer.pad_token is not None and not ignores_max_length

    def _encode_and_pad(self, texts: list[str], options: dict[str, Any]) -> Any:
        pad_options = {"padding": False} | {key: options.pop(key) for key in options.keys() & _PAD_OPTIONS}
        if pad_options["padding"] is not False:  # `max_length` is then the length to pad to, and truncates nothing
            options["truncation"] = options.get("truncation") or False
        add_special_tokens = options.get("add_special_tokens", True)
        columns = {"input_ids": [self.encode(text, None, add_special_tokens, (), dict(options)) for text in texts]}
        if "token_type_ids" in self.tokenizer.model_input_names:
            columns["token_type_ids"] = [[0] * len(row) for row in columns["input_ids"]]
        return self.tokenizer.pad(columns, max_length=options.get("max_length"), verbose=False, **pad_options)


def instance_of(cls: type, state: dict[str, Any]) -> Any:
    """An instance whose attributes are `state` itself. Unlike `copy`, this has no class read its files again."""
    instance: Any = object.__new__(cls)
    object.__setattr__(instance, "__dict__", state)
    return instance


@cache
def _is_stock(cls: type) -> bool:
    """Whether a class encodes as `TokenizersBackend` does, so that its backend is all there is."""
    methods = (name for name in dir(TokenizersBackend) if "encode" in name or name == "__call__")
    return all(getattr(cls, name, None) is getattr(TokenizersBackend, name) for name in methods)


# The commonest calls go straight to the backend. On a short text, transformers' own steps take a third of the time.


def _encode_in_backend(tokenizer: Any, text: str, pair: None, add_special_tokens: bool, **options: Any) -> list[int]:
    # Unlike `encode`, this releases the GIL and computes no offsets.
    (encoding,) = _set_up(tokenizer, options).encode_batch_fast([text], add_special_tokens=add_special_tokens)
    return _check_length(tokenizer, encoding.ids, options)


def _call_backend(tokenizer: Any, texts: Any, pairs: Any, add_special_tokens: bool = True, **options: Any) -> Any:
    inputs = list(zip(texts, pairs, strict=True)) if pairs else texts
    encodings = _set_up(tokenizer, options).encode_batch(inputs, add_special_tokens=add_special_tokens)
    columns = {"input_ids": [encoding.ids for encoding in encodings]}
    for keyword, name, attribute in _COLUMNS:
        if name in tokenizer.model_input_names if options.get(keyword) is None else options[keyword]:
            columns[name] = [getattr(encoding, attribute) for encoding in encodings]
    _check_length(tokenizer, max(columns["input_ids"], key=len), options)
    return BatchEncoding(columns, encodings, tensor_type=options.get("return_tensors"))


def _set_up(tokenizer: Any, options: dict[str, Any]) -> Any:
    """The backend, with a call's settings."""
    limit, truncation = length_limit(tokenizer, options), _WHOLE
    if limit is not None and limit <= sys.maxsize:  # more is how transformers says that a model has no limit
        truncation = TruncationStrategy("only_first" if options.get("truncation") == "only_first" else "longest_first")
    padding = PaddingStrategy.LONGEST if options.get("padding") else _UNPADDED
    tokenizer.set_truncation_and_padding(padding, truncation, limit, 0, None, None)
    if (backend := tokenizer.backend_tokenizer).encode_special_tokens:
        backend.encode_special_tokens = False
    return backend


def _check_length(tokenizer: Any, ids: list[int], options: dict[str, Any]) -> list[int]:
    if len(ids) > tokenizer.model_max_length and options.get("max_length") is None and options.get("verbose", True):
        _logger.warning_once(f"a text has more tokens than the model's maximum length, {tokenizer.model_max_length}")
    return ids


def _has_only(options: dict[str, Any], known: frozenset[str]) -> bool:
    return known.issuperset(options) and options.get("truncation") in SINGLE_TRUNCATIONS


def _as_batch(text: object) -> list[str]:
    """The texts of a call; none if it was given anything but a string or a list of them."""
    if isinstance(text, str):
        return [text]
    return list(text) if isinstance(text, list | tuple) and all(isinstance(item, str) for item in text) else []
