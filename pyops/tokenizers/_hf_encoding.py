"""Encoding with a transformers tokenizer: safe across threads, with one BOS, and through fastokens if asked."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from transformers.tokenization_utils_base import BatchEncoding, TruncationStrategy
from transformers.utils.generic import PaddingStrategy

from . import _fastokens
from ._hf_markers import HfMarkers, TextEncoder
from ._text import check_max_length, check_unicode, fit
from ._turns import Turns

if TYPE_CHECKING:
    _Transformers = Any  # the class that this one is mixed into is known only once a checkpoint is read
else:
    _Transformers = object

_T = TypeVar("_T")

# The keywords that a call made of `encode` and `pad` can honour.
_ENCODE_OPTIONS = frozenset({"add_special_tokens", "truncation", "max_length", "split_special_tokens", "verbose"})
_PAD_OPTIONS = frozenset({"padding", "padding_side", "pad_to_multiple_of", "return_attention_mask", "return_tensors"})
# What transformers stores in the Rust tokenizer before each call, in the order that `_in_turn` lists it.
_SETTINGS = (
    "padding_strategy",
    "truncation_strategy",
    "max_length",
    "split_special_tokens",
    "stride",
    "pad_to_multiple_of",
    "padding_side",
)
# A call's optional results: the keyword that asks for one, its name, and the Rust encoding's name for it.
_COLUMNS = (
    ("return_token_type_ids", "token_type_ids", "type_ids"),
    ("return_attention_mask", "attention_mask", "attention_mask"),
    ("return_special_tokens_mask", "special_tokens_mask", "special_tokens_mask"),
    ("return_offsets_mapping", "offset_mapping", "offsets"),
)
_EVERYDAY_OPTIONS = frozenset(
    {"add_special_tokens", "truncation", "max_length", "padding", "return_tensors", *(row[0] for row in _COLUMNS)}
)
_WHOLE, _UNPADDED = TruncationStrategy.DO_NOT_TRUNCATE, PaddingStrategy.DO_NOT_PAD


class Prompt(str):
    """A chat that begins with BOS, rendered by a template that is not the tokenizer's own."""


class Encoding(_Transformers):  # type: ignore[misc]
    """The part of `HfTokenizer` that turns text into ids."""

    _turns: Turns
    _use_fastokens: bool
    _memory: dict[str, Any] | None  # None while the vocabulary is changing
    _is_stock: bool  # whether the class encodes as `TokenizersBackend` does, so that its Rust half is all there is

    def __call__(self, text: Any = None, text_pair: Any = None, *args: Any, **options: Any) -> Any:
        texts = _as_batch(text)
        if isinstance(text, list | tuple) and not text and not text_pair:  # transformers raises an IndexError
            return BatchEncoding({name: [] for name in self.model_input_names})
        if args or not texts:
            return super().__call__(text, text_pair, *args, **options)
        is_single = isinstance(text, str)
        split = options.get("split_special_tokens", self.split_special_tokens)
        if text_pair is not None:
            pairs = _as_batch(text_pair) if text_pair and isinstance(text_pair, str) == is_single else []
            if self._is_stock and not split and len(pairs) == len(texts) and options.keys() <= _EVERYDAY_OPTIONS:
                return self._call_rust(list(zip(texts, pairs, strict=True)), is_single, **options)
            return super().__call__(text, text_pair, **options)

        if not options.get("sanitize_control_tokens"):  # newer versions of `apply_chat_template` always pass it
            options.pop("sanitize_control_tokens", None)
        bring_bos = list(map(self._brings_bos, texts))
        if self._is_stock:
            if self._fastokens() or any(bring_bos) or split:
                if options.keys() <= _ENCODE_OPTIONS | _PAD_OPTIONS:
                    return self._encode_and_pad(text, options)
            elif options.keys() <= _EVERYDAY_OPTIONS:
                return self._call_rust(texts, is_single, **options)
        if all(bring_bos):
            options["add_special_tokens"] = False
        return super().__call__(text, **options)

    def encode(
        self, text: Any, text_pair: Any = None, add_special_tokens: bool = True, *args: Any, **options: Any
    ) -> Any:
        """transformers' `encode`, except that a chat prompt which begins with BOS gets no second one."""
        is_text = isinstance(text, str) and text_pair is None
        split = options.get("split_special_tokens")
        split = self.split_special_tokens if split is None else bool(split)
        if add_special_tokens and not split and text_pair is None and (texts := _as_batch(text)):
            add_special_tokens = not all(map(self._brings_bos, texts))
        if args or not (is_text and self._is_stock and options.keys() <= _ENCODE_OPTIONS):
            return super().encode(text, text_pair, add_special_tokens, *args, **options)

        _, strategy, limit, _ = self._get_padding_truncation_strategies(
            truncation=options.get("truncation"), max_length=options.get("max_length")
        )
        if strategy == _WHOLE:
            limit = None
        ids = self._encode_text(text, add_special_tokens, strategy, limit, split)
        self._eventual_warn_about_too_long_sequence(ids, limit, options.get("verbose", True))
        return ids

    def _encode_plus(self, *args: Any, **options: Any) -> Any:
        """Where all of transformers' ways to encode meet."""
        settings = {name: options.get(name) for name in _SETTINGS}
        if settings["split_special_tokens"] is None:
            settings["split_special_tokens"] = self.split_special_tokens
        self._turns.enter(tuple(settings.values()))
        try:
            return super()._encode_plus(*args, **options)
        except TypeError:
            check_unicode([*args, options.get("text"), options.get("text_pair")])
            raise
        finally:
            self._turns.leave()

    def _get_padding_truncation_strategies(self, *args: Any, **options: Any) -> Any:
        check_max_length(options.get("max_length"))
        return super()._get_padding_truncation_strategies(*args, **options)

    def _encode_text(self, text: str, add_special: bool, strategy: Any, limit: int | None, split: bool) -> list[int]:
        if split or self._fastokens():
            head, tail = self._frame() if add_special else ((), ())
            # A request that cannot be met is left to the Rust tokenizer, to be answered in its way.
            if limit is None or (limit > len(head) + len(tail) and strategy != TruncationStrategy.ONLY_SECOND):
                ids = self._text_encoder().encode(text) if split else self._encode_with_fastokens(text)
                if ids is not None:
                    return fit(ids, limit, self.truncation_side, head, tail)
        return self._encode_in_rust(text, add_special, strategy, limit, split)

    def _encode_in_rust(
        self, text: str, add_special: bool, strategy: Any = _WHOLE, limit: int | None = None, split: bool = False
    ) -> list[int]:
        """What `TokenizersBackend.encode` does, less the offsets and masks that it computes and throws away."""
        encode = self.backend_tokenizer.encode_batch_fast
        ids: list[int] = self._in_turn(encode, [text], add_special, _UNPADDED, strategy, limit, split)[0].ids
        return ids

    def _call_rust(
        self,
        texts: list[Any],
        is_single: bool,
        add_special_tokens: bool = True,
        return_tensors: Any = None,
        **options: Any,
    ) -> Any:
        """What `TokenizersBackend.__call__` does, by a shorter way that makes up for the cost of taking turns."""
        padding, truncation, limit, _ = self._get_padding_truncation_strategies(**options)
        encode = self.backend_tokenizer.encode_batch
        encodings = self._in_turn(encode, texts, add_special_tokens, padding, truncation, limit, False)
        columns = {"input_ids": [encoding.ids for encoding in encodings]}
        for keyword, name, attribute in _COLUMNS:
            wanted = options.get(keyword)
            if wanted or (wanted is None and name in self.model_input_names):
                columns[name] = [getattr(encoding, attribute) for encoding in encodings]
        self._eventual_warn_about_too_long_sequence(max(columns["input_ids"], key=len), limit, True)
        if is_single and return_tensors is None:
            return BatchEncoding({name: column[0] for name, column in columns.items()}, encodings)
        return BatchEncoding(columns, encodings, tensor_type=return_tensors)

    def _in_turn(
        self, encode: Any, texts: list[Any], add_special: bool, padding: Any, truncation: Any, limit: Any, split: bool
    ) -> Any:
        """Sets up the Rust tokenizer and calls one of its methods, while no thread sets it up otherwise."""
        backend = self.backend_tokenizer
        if add_special and limit is not None and truncation != _WHOLE:
            # Asked for fewer tokens than it adds, the Rust tokenizer truncates nothing.
            limit = max(limit, backend.num_special_tokens_to_add(isinstance(texts[0], tuple)))
        self._turns.enter((padding, truncation, limit, split, 0, None, None))
        try:
            self.set_truncation_and_padding(padding, truncation, limit, 0, None, None)
            if backend.encode_special_tokens != split:
                backend.encode_special_tokens = split
            return encode(texts, add_special_tokens=add_special)
        except TypeError:
            check_unicode(texts)
            raise
        finally:
            self._turns.leave()

    def _encode_with_fastokens(self, text: str) -> list[int] | None:
        encoder = self._fastokens()
        return encoder.encode(text) if encoder else None

    def _fastokens(self) -> _fastokens.Encoder | None:
        if not (self._use_fastokens and self._is_stock):
            return None

        def build() -> _fastokens.Encoder | None:
            return _fastokens.build(self.backend_tokenizer.to_str(), lambda text: self._encode_in_rust(text, False))

        return self._remember("fastokens", build)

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
        rows = [self.encode(item, **encode_options) for item in ([text] if isinstance(text, str) else text)]
        columns = {"input_ids": rows}
        if "token_type_ids" in self.model_input_names:
            columns["token_type_ids"] = [[0] * len(row) for row in rows]
        is_flat = isinstance(text, str) and options.get("return_tensors") is None
        inputs = {key: column[0] for key, column in columns.items()} if is_flat else columns
        return self.pad(inputs, max_length=options.get("max_length"), verbose=False, **pad_options)

    def _brings_bos(self, text: str) -> bool:
        return (self._has_chat_format() or isinstance(text, Prompt)) and self._repeats_bos(text)

    def _repeats_bos(self, text: str) -> bool:
        """Whether a text begins with BOS, and encoding would add it again."""
        bos = self._remember("added_bos", self._added_bos)
        return bos is not None and text.startswith(bos)

    def _added_bos(self) -> str | None:
        return self.bos_token if self.bos_token and self._frame()[0] == (self.bos_token_id,) else None

    def _has_chat_format(self) -> bool:
        return bool(self.chat_template)

    def _frame(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The ids that `add_special_tokens` puts before and after a text."""

        def measure() -> tuple[tuple[int, ...], tuple[int, ...]]:
            encode = super(Encoding, self).encode
            bare, framed = encode("a", add_special_tokens=False), encode("a")
            start = next((index for index in range(len(framed)) if framed[index : index + len(bare)] == bare), 0)
            return tuple(framed[:start]), tuple(framed[start + len(bare) :])

        return self._remember("frame", measure)

    def _remember(self, name: str, compute: Callable[[], _T]) -> _T:
        memory = self._memory
        if memory is None:
            return compute()
        if name not in memory:
            memory[name] = compute()
        value: _T = memory[name]
        return value


class Translating(_Transformers):  # type: ignore[misc]
    """For translation models, whose `text_target` switches the whole tokenizer's language. Each call runs alone."""

    def __call__(self, *args: Any, **options: Any) -> Any:
        with self._turns.alone():
            try:
                return super().__call__(*args, **options)
            except BaseException:
                self._switch_to_input_mode()  # transformers would stay in the target language
                raise

    def encode(self, *args: Any, **options: Any) -> Any:
        with self._turns.alone():
            return super().encode(*args, **options)

    def tokenize(self, *args: Any, **options: Any) -> Any:
        with self._turns.alone():
            return super().tokenize(*args, **options)

    def convert_tokens_to_ids(self, *args: Any, **options: Any) -> Any:
        with self._turns.alone():
            return super().convert_tokens_to_ids(*args, **options)


def _as_batch(text: object) -> list[str]:
    """The texts of a call; none if it was given anything but a string or a list of them."""
    if isinstance(text, str):
        return [text]
    return list(text) if isinstance(text, list | tuple) and all(isinstance(item, str) for item in text) else []
