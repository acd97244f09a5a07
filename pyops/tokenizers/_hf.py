"""The `hf` mode: a transformers tokenizer that threads can share, with its vocabulary cached."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from transformers import TokenizersBackend

from pyops._utils.environment import enabled

from . import _fastokens, _hf_loading
from ._chat import choose_messages, finish_prompt
from ._hf_encoding import Encoding, Prompt, Translating
from ._protocol import Message, Tool
from ._source import Source, StrPath
from ._turns import Turns

_OWN_STATE = ("_turns", "_use_fastokens", "_memory")


class HfTokenizer(Encoding):
    """Mixed into the class that transformers chose, so that the result is still an instance of that class."""

    _original_class: Any

    @classmethod
    def from_pretrained(
        cls, name: StrPath, /, *args: Any, trust_remote_code: bool = False, tokenizer_cls: Any = None, **options: Any
    ) -> "HfTokenizer":
        use_fastokens = enabled("PYOPS_USE_FASTOKENS")
        if use_fastokens:
            _fastokens.require_package()
        # Given None, transformers would ask on the terminal.
        options["trust_remote_code"] = trust_remote_code is True
        source = Source(name, options)
        original = _hf_loading.load(source, args, options, tokenizer_cls=tokenizer_cls or cls._class_for(source))
        return _adopt(original, getattr(cls, "_mode_class", cls), use_fastokens)

    @classmethod
    def _class_for(cls, source: Source) -> Any:
        """The transformers class that the mode insists on, if any."""
        return None

    def apply_chat_template(
        self,
        messages: Sequence[Message] | None = None,
        tools: Sequence[Tool] | None = None,
        *,
        conversation: Sequence[Message] | None = None,
        tokenize: bool = True,
        **options: Any,
    ) -> Any:
        """transformers' method, giving a flat list of ids unless `return_dict=True`.

        With `split_special_tokens=True`, special tokens inside the messages, tools and documents stay text.
        """
        messages = choose_messages(messages, conversation)
        apply = super().apply_chat_template
        if not options.get("split_special_tokens"):
            options.pop("split_special_tokens", None)
            # The template's own markers are never text. Naming offsets keeps a call that needs them from fastokens.
            encoding = {"split_special_tokens": False} if self.split_special_tokens else {}
            if options.get("return_assistant_tokens_mask"):
                encoding["return_offsets_mapping"] = False
            options["tokenizer_kwargs"] = encoding | (options.get("tokenizer_kwargs") or {})
            result = apply(messages, tools=tools, tokenize=tokenize, **({"return_dict": False} | options))
            is_foreign = isinstance(result, str) and not self._has_chat_format() and self._repeats_bos(result)
            return Prompt(result) if is_foreign else result

        for name in ("return_dict", "return_tensors", "padding"):
            if options.get(name):
                raise ValueError(f"split_special_tokens=True gives a flat list of ids, so it cannot take {name}")

        def render(messages: Any, tools: Any, documents: Any) -> str:
            text = apply(messages, tools=tools, tokenize=False, **(options | {"documents": documents}))
            if not isinstance(text, str):
                raise ValueError("split_special_tokens=True takes one conversation, not a batch")
            return text

        inputs = (messages, tools, options.get("documents"))
        return finish_prompt(self, render, inputs, markers=self._markers, tokenize=tokenize, options=options)

    # An id without a token gives no text. The Rust tokenizer sees to that only for ids that fit in a u32.

    def _decode(self, token_ids: Any, *args: Any, **options: Any) -> Any:
        try:
            return super()._decode(token_ids, *args, **options)
        except OverflowError:
            ids = [token_ids] if isinstance(token_ids, int) else token_ids
            return super()._decode([index for index in ids if 0 <= index <= self.max_token_id], *args, **options)

    def convert_tokens_to_string(self, tokens: Sequence[str | None], *args: Any, **options: Any) -> Any:
        return super().convert_tokens_to_string([token for token in tokens if token is not None], *args, **options)

    # transformers computes all of these afresh each time. Callers get copies, which they are free to change.

    def get_vocab(self) -> dict[str, int]:
        return dict(self._remember("vocab", super().get_vocab))

    def get_added_vocab(self) -> dict[str, int]:
        return dict(self._remember("added_vocab", super().get_added_vocab))

    def __len__(self) -> int:
        return int(self._remember("len", super().__len__))

    @property
    def max_token_id(self) -> int:
        return self._remember("max_token_id", lambda: max(self.get_vocab().values()))

    @property
    def all_special_tokens(self) -> list[str]:
        return list(self._remember("all_special_tokens", lambda: super(HfTokenizer, self).all_special_tokens))

    @property
    def all_special_ids(self) -> list[int]:
        return list(self._remember("all_special_ids", lambda: super(HfTokenizer, self).all_special_ids))

    @property
    def bos_token_id(self) -> int | None:
        return self._special_id("bos_token")

    @property
    def eos_token_id(self) -> int | None:
        return self._special_id("eos_token")

    @property
    def pad_token_id(self) -> int | None:
        return self._special_id("pad_token")

    def _special_id(self, name: str) -> int | None:
        def look_up() -> int | None:
            token = getattr(self, name)
            return None if token is None else self.convert_tokens_to_ids(token)

        return self._remember(name, look_up)

    # Whatever changes the vocabulary empties the cache.

    def add_tokens(self, *args: Any, **kwargs: Any) -> int:
        with self._changing():
            return int(super().add_tokens(*args, **kwargs))

    def add_special_tokens(self, *args: Any, **kwargs: Any) -> int:
        with self._changing():
            return int(super().add_special_tokens(*args, **kwargs))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if self._memory and "token" in name:
            self._memory = {}

    @contextmanager
    def _changing(self) -> Iterator[None]:
        is_outermost = self._memory is not None
        self._memory = None
        try:
            yield
        finally:
            self._memory = {} if is_outermost else None

    def __reduce__(self) -> tuple[Any, ...]:
        # A class made at run time has no name to be pickled by, so the original travels and is adopted again.
        original = object.__new__(self._original_class)
        vars(original).update({key: value for key, value in vars(self).items() if key not in _OWN_STATE})
        return _adopt, (original, self._mode_class, self._use_fastokens)

    def __copy__(self) -> "HfTokenizer":
        # A shallow copy shares the Rust tokenizer, so it must take turns with this one.
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, _memory={})
        return twin


def _adopt(original: Any, mode_class: type, use_fastokens: bool) -> HfTokenizer:
    vars(original).update(_turns=Turns(), _use_fastokens=use_fastokens, _memory={})
    original.__class__ = _mix(mode_class, original.__class__)
    tokenizer: HfTokenizer = original
    tokenizer._fastokens()  # built now, so that the first request does not wait for it
    return tokenizer


@functools.cache
def _mix(mode_class: type, original_class: type) -> type:
    translates = hasattr(original_class, "_switch_to_target_mode")
    is_stock = not translates and all(
        getattr(original_class, name, None) is getattr(TokenizersBackend, name)
        for name in ("__call__", "encode", "_encode_plus")
    )
    # `save_pretrained` records the class's name, and copies its module if that is the checkpoint's own code.
    namespace = {
        "__module__": original_class.__module__,
        "_mode_class": mode_class,
        "_original_class": original_class,
        "_is_stock": is_stock,
    }
    bases = (Translating, mode_class, original_class) if translates else (mode_class, original_class)
    return type(original_class.__name__, bases, namespace)
