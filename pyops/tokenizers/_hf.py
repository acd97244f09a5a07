"""The `hf` mode: a transformers tokenizer that threads can share, with its vocabulary cached."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from transformers import TokenizersBackend

from pyops._utils.environment import enabled

from . import _fastokens, _hf_loading
from ._chat import choose_messages, finish_prompt
from ._hf_encoding import Encoding, Prompt
from ._protocol import Message, Tool
from ._source import Source, StrPath


def _cached(name: str) -> Any:
    """transformers' attribute, read once."""
    return property(lambda self: copy.copy(self._remember(name, lambda: getattr(self._uncached(), name))))


class HfTokenizer(Encoding):
    """Mixed into the class that transformers chose, so that the result is still an instance of that class."""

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
            is_foreign = isinstance(result, str) and not self._has_chat_format()
            return Prompt(result) if is_foreign and self._count_prompts([Prompt(result)]) else result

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

    def decode(self, token_ids: Any, *args: Any, **options: Any) -> Any:
        try:
            return super().decode(token_ids, *args, **options)
        except OverflowError:
            ids = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
            ids = [ids] if isinstance(ids, int) else ids
            if np.ndim(ids[0]):
                return [self.decode(row, *args, **options) for row in ids]
            return super().decode([index for index in ids if 0 <= index <= self.max_token_id], *args, **options)

    def convert_tokens_to_string(self, tokens: Sequence[str | None], *args: Any, **options: Any) -> Any:
        return super().convert_tokens_to_string([token for token in tokens if token is not None], *args, **options)

    # transformers computes all of these afresh each time. Callers get copies, which they are free to change.

    all_special_tokens = _cached("all_special_tokens")
    all_special_ids = _cached("all_special_ids")
    bos_token_id = _cached("bos_token_id")
    eos_token_id = _cached("eos_token_id")
    pad_token_id = _cached("pad_token_id")

    def get_vocab(self) -> dict[str, int]:
        return dict(self._remember("vocab", super().get_vocab))

    def get_added_vocab(self) -> dict[str, int]:
        return dict(self._remember("added_vocab", super().get_added_vocab))

    def __len__(self) -> int:
        return int(self._remember("len", super().__len__))

    @property
    def max_token_id(self) -> int:
        return self._remember("max_token_id", lambda: max(self.get_vocab().values()))

    def _uncached(self) -> Any:
        """This tokenizer as transformers' own class sees it. The two share their attributes."""
        return self._as_original(self.__dict__)

    # A change drops whatever it may have outdated.

    def add_tokens(self, *args: Any, **kwargs: Any) -> Any:
        return self._change("add_tokens", *args, **kwargs)

    def add_special_tokens(self, *args: Any, **kwargs: Any) -> Any:
        return self._change("add_special_tokens", *args, **kwargs)

    def update_post_processor(self) -> None:
        self._change("update_post_processor")

    def _change(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return getattr(self._uncached(), method)(*args, **kwargs)
        finally:
            self.__dict__.update(_idle_copies=[], _memory={})

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        self.__dict__.update(_idle_copies=[], _memory={} if "token" in name else self._memory)
        self._memory.pop("frame", None)  # which may depend on a language or a task

    def __reduce__(self) -> tuple[Any, ...]:
        # A class made at run time has no name to be pickled by, so the original travels and is adopted again.
        return _adopt, (self._as_original(self._original_state()), self._mode_class, self._use_fastokens)


def _adopt(original: Any, mode_class: type, use_fastokens: bool) -> HfTokenizer:
    vars(original).update(_use_fastokens=use_fastokens, _idle_copies=[], _memory={})
    original.__class__ = _mix(mode_class, original.__class__)
    tokenizer: HfTokenizer = original
    tokenizer._fastokens()  # built now, so that the first request does not wait for it
    return tokenizer


@functools.cache
def _mix(mode_class: type, original_class: type) -> type:
    encoding_methods = (name for name in dir(TokenizersBackend) if "encode" in name or name == "__call__")
    is_stock = all(getattr(original_class, name, None) is getattr(TokenizersBackend, name) for name in encoding_methods)
    # `save_pretrained` records the class's name, and copies its module if that is the checkpoint's own code.
    namespace = {
        "__module__": original_class.__module__,
        "_mode_class": mode_class,
        "_original_class": original_class,
        "_is_stock": is_stock,
    }
    return type(original_class.__name__, (mode_class, original_class), namespace)
