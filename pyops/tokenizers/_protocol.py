"""What every tokenizer mode offers."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, overload, runtime_checkable

Message = Mapping[str, Any]
Tool = Mapping[str, Any]


@runtime_checkable
class TokenizerLike(Protocol):
    """A tokenizer, with transformers' names and meanings."""

    truncation_side: str

    @classmethod
    def from_pretrained(cls, name: Any, /, *args: Any, **kwargs: Any) -> "TokenizerLike":
        """Loads from a folder or a hub id.

        `get_tokenizer` always passes `trust_remote_code`, `revision`, `download_dir` and `truncation_side`.
        """

    def __call__(self, text: str | list[str], **options: Any) -> Any:
        """Encodes a text or a batch, giving a mapping with `input_ids` and `attention_mask`."""

    def __len__(self) -> int:
        """The size of the vocabulary, added tokens included."""

    def encode(
        self,
        text: str,
        *,
        add_special_tokens: bool = True,
        truncation: bool | None = None,
        max_length: int | None = None,
        split_special_tokens: bool | None = None,
    ) -> list[int]:
        """The ids of a text. With `split_special_tokens=True`, special tokens written in it stay text."""

    def decode(
        self,
        token_ids: Sequence[int] | int,
        skip_special_tokens: bool = False,
        *,
        clean_up_tokenization_spaces: bool | None = None,
    ) -> str:
        """The text of some ids. An id past the vocabulary gives no text."""

    def apply_chat_template(
        self, messages: Sequence[Message], tools: Sequence[Tool] | None = None, **options: Any
    ) -> str | list[int]:
        """A conversation's prompt: a flat list of ids with `tokenize=True`, otherwise a string."""

    @overload
    def convert_tokens_to_ids(self, tokens: str) -> int | None: ...
    @overload
    def convert_tokens_to_ids(self, tokens: list[str]) -> list[int]: ...

    @overload
    def convert_ids_to_tokens(self, ids: int, skip_special_tokens: bool = False) -> str | None: ...
    @overload
    def convert_ids_to_tokens(self, ids: Sequence[int], skip_special_tokens: bool = False) -> list[str]: ...

    def convert_tokens_to_string(self, tokens: list[str]) -> str: ...

    def get_vocab(self) -> dict[str, int]: ...

    def get_added_vocab(self) -> dict[str, int]: ...

    def num_special_tokens_to_add(self) -> int: ...

    @property
    def vocab_size(self) -> int: ...

    @property
    def max_token_id(self) -> int:
        """The highest id that has a token, added tokens included."""

    @property
    def all_special_tokens(self) -> list[str]: ...

    @property
    def all_special_ids(self) -> list[int]: ...

    @property
    def bos_token_id(self) -> int | None: ...

    @property
    def eos_token_id(self) -> int | None: ...

    @property
    def pad_token_id(self) -> int | None: ...

    @property
    def is_fast(self) -> bool: ...
