"""The table of tokenizer modes."""

import importlib
import warnings
from functools import cached_property
from importlib.metadata import entry_points
from typing import Any

from ._protocol import TokenizerLike

_ENTRY_POINT_GROUP = "pyops.tokenizers"
# `resolve_tokenizer_args` turns these into other modes, so a class registered under one would never load.
_ALIASES = ("auto", "slow")
_BUILT_IN = {
    "deepseek_v32": ("pyops.tokenizers._deepseek_v32", "DeepseekV32Tokenizer"),
    "deepseek_v4": ("pyops.tokenizers._deepseek_v4", "DeepseekV4Tokenizer"),
    "harmony": ("pyops.tokenizers._harmony", "HarmonyTokenizer"),
    "hf": ("pyops.tokenizers._hf", "HfTokenizer"),
    "kimi_audio": ("pyops.tokenizers._kimi_audio", "KimiAudioTokenizer"),
    "mistral": ("pyops.tokenizers._mistral", "MistralTokenizer"),
}


class _Registry:
    """Maps each mode to a module and a class name, which are imported on first use.

    Installed packages add modes through the entry point group `pyops.tokenizers`, as `mode = "module:Class"`.
    """

    def __init__(self) -> None:
        self._modes = dict(_BUILT_IN)

    @cached_property
    def tokenizers(self) -> dict[str, tuple[str, str]]:
        """The table itself, `{mode: (module, class_name)}`, with the installed packages' modes."""
        # Threads that race here add the same entries, and none overwrites, so no lock is needed.
        for point in entry_points(group=_ENTRY_POINT_GROUP):
            module, _, class_name = (part.strip() for part in point.value.partition(":"))
            target = (module, class_name)
            if not class_name:
                warnings.warn(f"ignoring the tokenizer plugin {point.value!r}: expected 'module:Class'", stacklevel=3)
            elif point.name in _ALIASES or self._modes.setdefault(point.name, target) != target:
                warnings.warn(f"ignoring the tokenizer plugin {point.value!r}: {point.name!r} is taken", stacklevel=3)
        return self._modes

    def register(self, tokenizer_mode: str, module: str, class_name: str) -> None:
        """Adds a mode, or replaces one with a warning."""
        for name, value in (("tokenizer_mode", tokenizer_mode), ("module", module), ("class_name", class_name)):
            if not isinstance(value, str):
                raise TypeError(f"{name} must be a string, got {value!r}")
        if tokenizer_mode in _ALIASES:
            raise ValueError(f"the tokenizer mode {tokenizer_mode!r} is reserved; choose another name")
        if tokenizer_mode in self.tokenizers:
            old = ".".join(self.tokenizers[tokenizer_mode])
            warnings.warn(
                f"the tokenizer mode {tokenizer_mode!r} is already registered; {module}.{class_name} replaces {old}",
                stacklevel=2,
            )
        self.tokenizers[tokenizer_mode] = (module, class_name)

    def load_tokenizer_cls(self, tokenizer_mode: str) -> type[TokenizerLike]:
        """Imports and returns a mode's class."""
        if tokenizer_mode not in (modes := self.tokenizers):
            raise ValueError(
                f"unknown tokenizer mode {tokenizer_mode!r}; the registered modes are {', '.join(sorted(modes))}"
                f" (get_tokenizer also takes {' and '.join(_ALIASES)})"
            )
        module, class_name = modes[tokenizer_mode]
        found: type[TokenizerLike] | None = getattr(importlib.import_module(module), class_name, None)
        if found is None:
            raise ImportError(f"the tokenizer mode {tokenizer_mode!r} names {class_name!r}, which {module} lacks")
        return found

    def load_tokenizer(self, tokenizer_mode: str, *args: Any, **kwargs: Any) -> TokenizerLike:
        """Calls `from_pretrained` on a mode's class."""
        return self.load_tokenizer_cls(tokenizer_mode).from_pretrained(*args, **kwargs)


TokenizerRegistry = _Registry()
