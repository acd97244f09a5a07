"""The `hf` mode: a transformers tokenizer that threads can share, with its vocabulary cached."""

import copy
import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from transformers import TokenizersBackend

from pyops._utils.environment import enabled

from . import _fastokens, _hf_loading
from ._chat import ChatTokenizer, Markers, finish_prompt
from ._hf_encoding import Encoder, Prompt, instance_of
from ._protocol import Message, Tool
from ._source import Source, StrPath

if TYPE_CHECKING:
    _Transformers = Any  # the class that `HfTokenizer` is mixed into is known only once a checkpoint is read
else:
    _Transformers = object


def _once(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A method that reads transformers' tokenizer once. Callers get copies, which they are free to change."""

    def method(self: Any) -> Any:
        encoder = self._encoder
        if read not in encoder.results:
            encoder.results[read] = read(encoder.tokenizer)
        return copy.copy(encoder.results[read])

    return method


class HfTokenizer(ChatTokenizer, _Transformers):  # type: ignore[misc]
    """Mixed into the class that transformers chose, so that the result is still an instance of that class.

    It shares its attributes with transformers' own instance, `_encoder.tokenizer`.
    """

    __slots__ = ("_encoder",)
    _encoder: Encoder
    _OWN_MARKERS: ClassVar[re.Pattern[str] | None] = None

    @classmethod
    def from_pretrained(
        cls, name: StrPath, /, *args: Any, trust_remote_code: bool = False, tokenizer_cls: Any = None, **options: Any
    ) -> "HfTokenizer":
        if use_fastokens := enabled("PYOPS_USE_FASTOKENS"):
            _fastokens.require_package()
        # Given None, transformers would ask on the terminal.
        options["trust_remote_code"] = trust_remote_code is True
        source = Source(name, options)
        original = _hf_loading.load(source, args, options, tokenizer_cls or cls._class_for(source))
        return _adopt(original, getattr(cls, "_mode_class", cls), use_fastokens)

    @classmethod
    def _class_for(cls, source: Source) -> Any:
        """The transformers class that the mode insists on, if any."""
        return None

    def __call__(self, text: Any = None, text_pair: Any = None, *args: Any, **options: Any) -> Any:
        return self._encoder.call(text, text_pair, args, options)

    def encode(
        self, text: Any, text_pair: Any = None, add_special_tokens: bool = True, *args: Any, **options: Any
    ) -> Any:
        """transformers' `encode`, except that a chat prompt which begins with BOS gets no second one."""
        return self._encoder.encode(text, text_pair, add_special_tokens, args, options)

    def tokenize(self, *args: Any, **options: Any) -> Any:
        return self._encoder.borrow(type(self._encoder.tokenizer).tokenize, args, options, add_special_tokens=False)

    def _chat(self, messages: Sequence[Message], tools: Sequence[Tool] | None, tokenize: bool, **options: Any) -> Any:
        """transformers' `apply_chat_template`, giving a flat list of ids unless `return_dict=True`."""
        apply = functools.partial(type(self._encoder.tokenizer).apply_chat_template, self)
        if not options.get("split_special_tokens"):
            options.pop("split_special_tokens", None)
            # The template's own markers are never text. Naming offsets keeps a call that needs them from fastokens.
            encoding = {"split_special_tokens": False} if self.split_special_tokens else {}
            if options.get("return_assistant_tokens_mask"):
                encoding["return_offsets_mapping"] = False
            options["tokenizer_kwargs"] = encoding | (options.get("tokenizer_kwargs") or {})
            result = apply(messages, tools=tools, tokenize=tokenize, **({"return_dict": False} | options))
            is_foreign = isinstance(result, str) and not self._encoder.has_chat_format
            return Prompt(result) if is_foreign and any(self._encoder.find_prompts(Prompt(result), {})) else result

        if options.get("padding"):
            raise ValueError("split_special_tokens=True gives a flat list of ids, so it cannot take padding")

        def render(messages: Any, tools: Any, documents: Any) -> str:
            text = apply(messages, tools=tools, tokenize=False, **(options | {"documents": documents}))
            if not isinstance(text, str):
                raise ValueError("split_special_tokens=True takes one conversation, not a batch")
            return text

        options.setdefault("truncation", False)  # In transformers' chats, `max_length` alone cuts nothing.
        return finish_prompt(self, render, (messages, tools, options.get("documents")), tokenize, options)

    @property
    def _markers(self) -> Markers:
        return self._encoder.markers

    # Decoding reads `backend_tokenizer`, which here would drop the caches, so it is left to transformers' instance.

    def decode(self, token_ids: Any, *args: Any, **options: Any) -> Any:
        """An id without a token gives no text. A Rust backend sees to that only for ids that fit in a u32."""
        decode = self._encoder.tokenizer.decode if isinstance(self, TokenizersBackend) else super().decode
        try:
            return decode(token_ids, *args, **options)
        except OverflowError:
            ids = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
            ids = [ids] if isinstance(ids, int) else ids
            if np.ndim(ids[0]):
                return [self.decode(row, *args, **options) for row in ids]
            return decode([index for index in ids if 0 <= index <= self.max_token_id], *args, **options)

    def convert_tokens_to_string(self, tokens: Sequence[str | None], *args: Any, **options: Any) -> Any:
        known = [token for token in tokens if token is not None]
        return self._encoder.tokenizer.convert_tokens_to_string(known, *args, **options)

    # transformers computes all of these afresh each time.

    all_special_tokens = property(_once(attrgetter("all_special_tokens")))
    all_special_ids = property(_once(attrgetter("all_special_ids")))
    bos_token_id = property(_once(attrgetter("bos_token_id")))
    eos_token_id = property(_once(attrgetter("eos_token_id")))
    pad_token_id = property(_once(attrgetter("pad_token_id")))
    max_token_id = property(_once(lambda tokenizer: max(tokenizer.get_vocab().values())))
    get_vocab = _once(lambda tokenizer: tokenizer.get_vocab())
    get_added_vocab = _once(lambda tokenizer: tokenizer.get_added_vocab())
    __len__ = _once(len)

    # A change drops whatever it may have outdated.

    @property
    def backend_tokenizer(self) -> Any:
        """Whoever asks for it may change it."""
        self._renew()
        return self._encoder.tokenizer.backend_tokenizer

    def _change(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return getattr(self._encoder.tokenizer, method)(*args, **kwargs)
        finally:
            self._renew()

    add_tokens = functools.partialmethod(_change, "add_tokens")
    add_special_tokens = functools.partialmethod(_change, "add_special_tokens")
    update_post_processor = functools.partialmethod(_change, "update_post_processor")

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        self._renew(keep_results="token" not in name)

    def _renew(self, keep_results: bool = False) -> None:
        results = self._encoder.results if keep_results else {}
        object.__setattr__(self, "_encoder", dataclasses.replace(self._encoder, results=results))

    def __reduce__(self) -> tuple[Any, ...]:
        # A class made at run time has no name to be pickled by, so the original travels and is adopted again.
        original = instance_of(type(self._encoder.tokenizer), vars(self).copy())
        return _adopt, (original, self._mode_class, self._encoder.use_fastokens)


def _adopt(original: Any, mode_class: type, use_fastokens: bool) -> HfTokenizer:
    tokenizer: HfTokenizer = instance_of(_mix(mode_class, original.__class__), vars(original))
    object.__setattr__(tokenizer, "_encoder", Encoder(original, use_fastokens, tokenizer._OWN_MARKERS))
    _ = tokenizer._encoder.fastokens  # built now, so that the first request does not wait for it
    return tokenizer


@functools.cache
def _mix(mode_class: type, original_class: type) -> type:
    # `save_pretrained` records the class's name, and copies its module if that is the checkpoint's own code.
    namespace = {"__module__": original_class.__module__, "_mode_class": mode_class}
    return type(original_class.__name__, (mode_class, original_class), namespace)
