"""Encoding with a transformers tokenizer: safe across threads, with one BOS, and through fastokens if asked."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import tokenizers
import transformers
from transformers import BatchEncoding, TokenizersBackend

from . import _fastokens
from ._hf_markers import HfMarkers, TextEncoder, copy_backend
from ._text import SINGLE_TRUNCATIONS, check_max_length, check_unicode, fit, length_limit

if TYPE_CHECKING:
    _Transformers = Any  # the class that this one is mixed into is known only once a checkpoint is read
else:
    _Transformers = object

_T = TypeVar("_T")
_logger: Any = transformers.logging.get_logger()

# The keywords that a call made of `_encode_text` and `pad` can honour.
_ENCODE_OPTIONS = frozenset({"add_special_tokens", "truncation", "max_length", "split_special_tokens", "verbose"})
_PAD_OPTIONS = frozenset({"padding", "padding_side", "pad_to_multiple_of", "return_attention_mask", "return_tensors"})
# A call's optional results: the keyword that asks for one, its name, and the backend's name for it.
_COLUMNS = (
    ("return_token_type_ids", "token_type_ids", "type_ids"),
    ("return_attention_mask", "attention_mask", "attention_mask"),
    ("return_special_tokens_mask", "special_tokens_mask", "special_tokens_mask"),
    ("return_offsets_mapping", "offset_mapping", "offsets"),
)
_EVERYDAY_OPTIONS = _ENCODE_OPTIONS | {"padding", "return_tensors", *(row[0] for row in _COLUMNS)}
_OWN_STATE = ("_use_fastokens", "_idle_copies", "_memory")
_NO_TOKEN = 2**32 - 1
_AMPLE_LENGTH = 32  # more special tokens than any class adds, so that most calls need not count them


class Prompt(str):
    """A chat that begins with BOS, rendered by a template that is not the tokenizer's own."""


class Encoding(_Transformers):  # type: ignore[misc]
    """The part of `HfTokenizer` that turns text into ids.

    transformers stores a call's truncation, padding and target language in the tokenizer, and then encodes with the
    GIL released. So each call borrows a copy that no other thread is using. The copies share the vocabulary.
    """

    _original_class: Any
    _is_stock: bool  # whether the class encodes as `TokenizersBackend` does, so that its backend is all there is
    _use_fastokens: bool
    _idle_copies: list[Any]
    _memory: dict[str, Any]

    def __call__(self, text: Any = None, text_pair: Any = None, *args: Any, **options: Any) -> Any:
        split = options.get("split_special_tokens", self.split_special_tokens)
        texts = _as_batch(text) if text_pair is None and not args else []
        if texts:
            num_prompts = self._count_prompts(texts)
            if (num_prompts or split or self._fastokens()) and self._is_stock:
                if not options.get("sanitize_control_tokens"):  # newer versions of `apply_chat_template` always pass it
                    options.pop("sanitize_control_tokens", None)
                if options.keys() <= _ENCODE_OPTIONS | _PAD_OPTIONS:
                    return self._encode_and_pad(text, options)
            if num_prompts == len(texts):
                options["add_special_tokens"] = False
        elif not text_pair and isinstance(text, list | tuple) and not text:  # transformers raises an IndexError
            return BatchEncoding({name: [] for name in self.model_input_names})
        is_pair = isinstance(text, str) and isinstance(text_pair, str) and text_pair and not args
        is_everyday = (texts or is_pair) and self._is_stock and not split and self._is_everyday(options)
        method = _call_backend if is_everyday else self._original_class.__call__
        return self._on_a_copy(method, (text, text_pair, *args), options)

    def encode(
        self, text: Any, text_pair: Any = None, add_special_tokens: bool = True, *args: Any, **options: Any
    ) -> Any:
        """transformers' `encode`, except that a chat prompt which begins with BOS gets no second one."""
        split = options.get("split_special_tokens")
        split = self.split_special_tokens if split is None else bool(split)
        if add_special_tokens and not split and text_pair is None and (texts := _as_batch(text)):
            add_special_tokens = self._count_prompts(texts) < len(texts)
        is_text = isinstance(text, str) and text_pair is None
        if args:
            return self._on_a_copy(self._original_class.encode, (text, text_pair, add_special_tokens, *args), options)
        if not (is_text and self._is_stock and _has_only(options, _ENCODE_OPTIONS)):
            options["add_special_tokens"] = add_special_tokens
            return self._on_a_copy(self._original_class.encode, (text, text_pair), options)

        limit = length_limit(options.get("truncation"), options.get("max_length"), self.model_max_length)
        head, tail = self._remember("frame", self._frame) if add_special_tokens else ((), ())
        ids = fit(self._encode_text(text, split), limit, self.truncation_side, head, tail)
        if limit is None and options.get("verbose", True):
            _warn_if_too_long(ids, self.model_max_length)
        return ids

    def tokenize(self, *args: Any, **options: Any) -> Any:
        return self._on_a_copy(self._original_class.tokenize, args, options, adds_special_tokens=False)

    def _is_everyday(self, options: dict[str, Any]) -> bool:
        """Whether `_call_backend` can answer a call, and transformers would have no complaint about it."""
        if (padding := options.get("padding", False)) is not False:
            ignores_max_length = options.get("max_length") is not None and options.get("truncation") is not True
            if padding is not True or self.pad_token_id is None or ignores_max_length:
                return False
        return _has_only(options, _EVERYDAY_OPTIONS)

    def _on_a_copy(self, method: Any, args: Any, options: dict[str, Any], adds_special_tokens: bool = True) -> Any:
        """Calls one of transformers' methods, whose `args` begin with a text and its pair."""
        if (limit := options.get("max_length")) is not None and limit < _AMPLE_LENGTH:
            check_max_length(limit)
            if options.get("add_special_tokens", adds_special_tokens):
                # Asked for fewer tokens than it adds, the backend would truncate nothing.
                options["max_length"] = max(limit, self.num_special_tokens_to_add(any(args[1:2])))
        idle = self._idle_copies
        try:
            copy = idle.pop()
        except IndexError:
            copy = self._make_copy()
        try:
            result = method(copy, *args, **options)
        except TypeError:
            check_unicode([*args, *options.values()])
            raise
        idle.append(copy)  # not after a failure, which can leave a translator in its target language
        return result

    def _make_copy(self) -> Any:
        backend = self.backend_tokenizer if isinstance(self, TokenizersBackend) else object()
        state = self._original_state()
        return self._as_original({key: copy_backend(item) if item is backend else item for key, item in state.items()})

    def _original_state(self) -> dict[str, Any]:
        return {key: item for key, item in vars(self).copy().items() if key not in _OWN_STATE}

    def _as_original(self, state: dict[str, Any]) -> Any:
        """An instance of transformers' own class, with `state` as its attributes."""
        original = object.__new__(self._original_class)
        object.__setattr__(original, "__dict__", state)
        return original

    def _encode_text(self, text: str, split: bool) -> list[int]:
        """A text's own ids, from encoders whose settings never change, so that threads can share them."""
        if split:
            return self._text_encoder().encode(text)
        if (fastokens := self._fastokens()) and (ids := fastokens.encode(text)) is not None:
            return ids
        return self._encode_in_backend(text)

    def _encode_in_backend(self, text: str) -> list[int]:
        backend = self._remember("backend", lambda: copy_backend(self.backend_tokenizer))
        try:  # Unlike `encode`, this releases the GIL and computes no offsets.
            ids: list[int] = backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        except TypeError:
            check_unicode(text)
            raise
        return ids

    def _frame(self) -> tuple[list[int], list[int]]:
        """The ids that `add_special_tokens` puts before and after a text."""
        text = tokenizers.Encoding()
        text.pad(1, pad_id=_NO_TOKEN)
        processor = self.backend_tokenizer.post_processor
        ids = (text if processor is None else processor.process(text)).ids
        return ids[: ids.index(_NO_TOKEN)], ids[ids.index(_NO_TOKEN) + 1 :]

    def _fastokens(self) -> _fastokens.Encoder | None:
        if not (self._use_fastokens and self._is_stock):
            return None
        backend = self.backend_tokenizer
        return self._remember("fastokens", lambda: _fastokens.build(backend.to_str(), self._encode_in_backend))

    def _text_encoder(self) -> TextEncoder:
        return self._remember("text_encoder", lambda: TextEncoder(self.backend_tokenizer, self._marker_ids()))

    def _marker_ids(self) -> dict[int, str]:
        """The tokens that give a prompt its structure. The unknown token does not, and ordinary text produces it."""
        named = set(self.all_special_ids)
        return {
            index: token.content
            for index, token in self.added_tokens_decoder.items()
            if (token.special or index in named) and (index != self.unk_token_id or token.content == self.eos_token)
        }

    def _markers(self) -> HfMarkers:
        def build() -> HfMarkers:
            return HfMarkers(self._marker_ids().values(), self._text_encoder().aliases if self._is_stock else None)

        return self._remember("markers", build)

    def _encode_and_pad(self, text: Any, options: dict[str, Any]) -> Any:
        encode_options = {key: value for key, value in options.items() if key in _ENCODE_OPTIONS}
        pad_options = {"padding": False} | {key: value for key, value in options.items() if key in _PAD_OPTIONS}
        if pad_options["padding"] is not False:  # `max_length` is then the length to pad to, and truncates nothing
            encode_options["truncation"] = options.get("truncation") or False
        rows = [self.encode(item, **encode_options) for item in _as_batch(text)]
        columns = {"input_ids": rows}
        if "token_type_ids" in self.model_input_names:
            columns["token_type_ids"] = [[0] * len(row) for row in rows]
        is_flat = isinstance(text, str) and options.get("return_tensors") is None
        inputs = {key: column[0] for key, column in columns.items()} if is_flat else columns
        return self.pad(inputs, max_length=options.get("max_length"), verbose=False, **pad_options)

    def _count_prompts(self, texts: list[str]) -> int:
        """How many of the texts are chat prompts to which encoding would add a second BOS."""
        count = 0
        if bos := self._remember("added_bos", self._added_bos):
            for text in texts:
                count += text.startswith(bos) and (isinstance(text, Prompt) or self._has_chat_format())
        return count

    def _added_bos(self) -> str | None:
        """BOS, if it is all that encoding puts before a text."""
        if not self.bos_token:
            return None
        encode = self._make_copy().encode
        start = [self.bos_token_id, *encode("a", add_special_tokens=False)]
        return self.bos_token if encode("a")[: len(start)] == start else None

    def _has_chat_format(self) -> bool:
        return bool(self.chat_template)

    def _remember(self, name: str, compute: Callable[[], _T]) -> _T:
        memory = self._memory
        if name not in memory:
            memory[name] = compute()
        value: _T = memory[name]
        return value


def _call_backend(
    tokenizer: Any,
    text: Any,
    pair: str | None,
    add_special_tokens: bool = True,
    return_tensors: Any = None,
    **options: Any,
) -> Any:
    """An everyday call, straight to the backend. On a short text, that more than repays the borrowing of a copy."""
    backend = tokenizer.backend_tokenizer
    backend.encode_special_tokens = False
    if options.get("padding"):
        token = {"pad_id": tokenizer.pad_token_id, "pad_token": tokenizer.pad_token}
        backend.enable_padding(direction=tokenizer.padding_side, pad_type_id=tokenizer.pad_token_type_id, **token)
    else:
        backend.no_padding()
    limit = length_limit(options.get("truncation"), options.get("max_length"), tokenizer.model_max_length)
    if limit is None or limit > sys.maxsize:  # which is how transformers says that a model has no limit
        backend.no_truncation()
    else:
        strategy = "only_first" if options.get("truncation") == "only_first" else "longest_first"
        backend.enable_truncation(limit, strategy=strategy, direction=tokenizer.truncation_side)
    is_single = isinstance(text, str)
    inputs = [(text, pair) if pair else text] if is_single else text
    encodings = backend.encode_batch(inputs, add_special_tokens=add_special_tokens)
    columns = {"input_ids": [encoding.ids for encoding in encodings]}
    for keyword, name, attribute in _COLUMNS:
        if name in tokenizer.model_input_names if options.get(keyword) is None else options[keyword]:
            columns[name] = [getattr(encoding, attribute) for encoding in encodings]
    if limit is None and options.get("verbose", True):
        _warn_if_too_long(max(columns["input_ids"], key=len), tokenizer.model_max_length)
    if is_single and return_tensors is None:
        return BatchEncoding({name: column[0] for name, column in columns.items()}, encodings)
    return BatchEncoding(columns, encodings, tensor_type=return_tensors)


def _has_only(options: dict[str, Any], known: frozenset[str]) -> bool:
    return options.keys() <= known and options.get("truncation") in SINGLE_TRUNCATIONS


def _warn_if_too_long(ids: list[int], model_max_length: int) -> None:
    if len(ids) > model_max_length:
        _logger.warning_once(f"a text has more tokens than the model's maximum length, {model_max_length}")


def _as_batch(text: object) -> list[str]:
    """The texts of a call; none if it was given anything but a string or a list of them."""
    if isinstance(text, str):
        return [text]
    return list(text) if isinstance(text, list | tuple) and all(isinstance(item, str) for item in text) else []
