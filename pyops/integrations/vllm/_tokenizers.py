"""`--tokenizer-mode pyops`, which lets pyops choose the mode, and `pyops_MODE` for each of its modes."""

from typing import Any

from vllm.renderers.registry import RENDERER_REGISTRY
from vllm.tokenizers.registry import TokenizerRegistry

from pyops import tokenizers
from pyops.integrations.vllm._support import warn_if_untested


def register_modes() -> None:
    # DeepSeek's renderer knows nothing of DeepSeek: it leaves the whole prompt to the tokenizer, as our modes need.
    renderer = RENDERER_REGISTRY.renderers["deepseek_v32"]
    for name in "pyops", *(f"pyops_{mode}" for mode in tokenizers.TokenizerRegistry.tokenizers):
        TokenizerRegistry.register(name, __name__, name)
        RENDERER_REGISTRY.register(name, *renderer)


class _Mode:
    def __init__(self, mode: str) -> None:
        self._mode = mode

    def from_pretrained(self, name: str, /, *arguments: Any, **options: Any) -> Any:
        warn_if_untested()
        tokenizer: Any = tokenizers.get_tokenizer(name, *arguments, tokenizer_mode=self._mode, **options)
        tokenizer.max_chars_per_token = max(map(len, tokenizer.get_vocab()))  # vLLM refuses long prompts by it
        return tokenizer


def __getattr__(name: str) -> _Mode:
    """vLLM looks a mode's class up in a module, and other packages may add modes to pyops."""
    if name.partition("_")[0] != "pyops":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _Mode(name.partition("_")[2] or "auto")
