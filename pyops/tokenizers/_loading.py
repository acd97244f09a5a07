"""From a name and some options to a tokenizer."""

import fnmatch
import os
import warnings
from collections.abc import Collection
from typing import Any

from pyops._utils import hub
from pyops._utils.environment import enabled

from . import _modelscope
from ._memoize import memoize
from ._protocol import TokenizerLike
from ._registry import TokenizerRegistry
from ._source import Source, StrPath

_Resolved = tuple[str, StrPath, tuple[Any, ...], dict[str, Any]]

# A generating model needs the end of its prompt; a pooling one is trained on the start of its document.
_TRUNCATION_SIDES = {"generate": "left", "draft": "left", "pooling": "right"}


def resolve_tokenizer_args(
    tokenizer_name: StrPath, *args: Any, runner_type: str = "generate", tokenizer_mode: str = "auto", **kwargs: Any
) -> _Resolved:
    """Settles the mode, the place and the defaults, and returns `(mode, name, args, kwargs)` for `load_tokenizer`.

    `auto` becomes `mistral` or `hf`, and `slow` becomes `hf` with `use_fast=False`. With `PYOPS_USE_MODELSCOPE=1`, a
    name that is not a local path becomes the folder that it was downloaded to.
    """
    if runner_type not in _TRUNCATION_SIDES:
        raise ValueError(f"runner_type must be one of {', '.join(_TRUNCATION_SIDES)}, got {runner_type!r}")
    if kwargs.get("truncation_side") is None:
        kwargs["truncation_side"] = _TRUNCATION_SIDES[runner_type]

    if tokenizer_mode == "slow":
        if kwargs.get("use_fast"):
            raise ValueError("tokenizer_mode='slow' cannot be combined with use_fast=True")
        tokenizer_mode, kwargs["use_fast"] = "hf", False

    modelscope_id = None
    if enabled("PYOPS_USE_MODELSCOPE") and not os.path.exists(os.path.expanduser(tokenizer_name)):
        if kwargs.get("code_revision") not in (None, kwargs.get("revision")):
            warnings.warn("code_revision is ignored: ModelScope's code comes from `revision`", stacklevel=2)
        modelscope_id = os.fspath(tokenizer_name)
        tokenizer_name = _modelscope.download(modelscope_id, kwargs)

    if tokenizer_mode == "auto":
        tokenizer_mode = "mistral" if _is_mistral(tokenizer_name, modelscope_id, kwargs) else "hf"
    return tokenizer_mode, tokenizer_name, args, kwargs


def _is_mistral(name: StrPath, modelscope_id: str | None, options: dict[str, Any]) -> bool:
    def has(files: Collection[str], *patterns: str) -> bool:
        return any(fnmatch.filter(files, pattern) for pattern in patterns)

    try:
        source = Source(name, options)
    except OSError:
        return False  # loading says what is wrong with the name
    if not has(source.files, "tekken.json", "tokenizer.model.v*"):
        return False
    if has(source.files, "consolidated*.safetensors"):
        return True
    if modelscope_id is not None:
        if (listed := _modelscope.list_files(modelscope_id, options)) is not None:
            return has(listed, "consolidated*.safetensors")
    elif not source.is_partial:
        return False
    # Offline, the weights may never have been fetched. Go by which tokenizer was.
    return not has(source.files, "tokenizer.json", "tokenizer_config.json")


@hub.listing_once()
def get_tokenizer(
    tokenizer_name: StrPath,
    *args: Any,
    tokenizer_mode: str = "auto",
    runner_type: str = "generate",
    tokenizer_cls: type | None = None,
    trust_remote_code: bool = False,
    revision: str | None = None,
    download_dir: StrPath | None = None,
    **kwargs: Any,
) -> TokenizerLike:
    """Loads a tokenizer that threads can share.

    Args:
        tokenizer_name: A folder or a hub id.
        tokenizer_mode: `auto`, `slow` or a registered mode.
        runner_type: `generate` and `draft` truncate on the left, `pooling` on the right.
        tokenizer_cls: A class with `from_pretrained`, to use whatever the mode. `TokenizerLike` means None.
        trust_remote_code: Whether Python code that comes with the checkpoint may run.
        revision: A branch, tag or commit on the hub.
        download_dir: Where downloads go, instead of the hub's cache.
        *args, **kwargs: Passed on to `from_pretrained`. One is `code_revision`, for the checkpoint's own code.
    """
    if not isinstance(trust_remote_code, bool | None):  # the string "false" must not run anybody's code
        raise TypeError(f"trust_remote_code must be True or False, got {trust_remote_code!r}")
    if tokenizer_cls is TokenizerLike:
        tokenizer_cls = None
    if tokenizer_cls is not None and not hasattr(tokenizer_cls, "from_pretrained"):
        raise TypeError(f"tokenizer_cls must be a class with from_pretrained, got {tokenizer_cls!r}")
    mode, name, args, kwargs = resolve_tokenizer_args(
        tokenizer_name,
        *args,
        runner_type=runner_type,
        tokenizer_mode="hf" if tokenizer_cls is not None and tokenizer_mode == "auto" else tokenizer_mode,
        trust_remote_code=bool(trust_remote_code),
        revision=revision,
        download_dir=download_dir,
        **kwargs,
    )
    cls: Any = tokenizer_cls or TokenizerRegistry.load_tokenizer_cls(mode)
    if str(getattr(cls.from_pretrained, "__module__", "")).startswith("transformers."):  # not yet safe to share
        from ._hf import HfTokenizer

        cls, kwargs = HfTokenizer, {**kwargs, "tokenizer_cls": cls}
    tokenizer: TokenizerLike = cls.from_pretrained(name, *args, **kwargs)
    if not getattr(tokenizer, "is_fast", True):
        warnings.warn(f"{type(tokenizer).__name__} is a slow tokenizer, which may limit throughput", stacklevel=2)
    return tokenizer


cached_resolve_tokenizer_args = memoize(resolve_tokenizer_args)
cached_get_tokenizer = memoize(get_tokenizer)


def tokenizer_args_from_config(config: Any, **kwargs: Any) -> _Resolved:
    """`cached_resolve_tokenizer_args` for an engine's model config.

    `config` has `tokenizer`, `runner_type`, `tokenizer_mode`, `tokenizer_revision` and `trust_remote_code`. Its
    `code_revision`, if any, applies unless its `model` is another repository.
    """
    return cached_resolve_tokenizer_args(config.tokenizer, **(_options_of(config) | kwargs))


def cached_tokenizer_from_config(model_config: Any, **kwargs: Any) -> TokenizerLike | None:
    """`cached_get_tokenizer` for an engine's model config, or None if that has `skip_tokenizer_init` set.

    If its `hf_config` is of a class that transformers does not ship, that class is registered first.
    """
    if getattr(model_config, "skip_tokenizer_init", False):
        return None
    if (hf_config := getattr(model_config, "hf_config", None)) is not None:
        _register_config(hf_config)
    return cached_get_tokenizer(model_config.tokenizer, **(_options_of(model_config) | kwargs))


def _options_of(config: Any) -> dict[str, Any]:
    options = {
        "runner_type": config.runner_type,
        "tokenizer_mode": config.tokenizer_mode,
        "revision": config.tokenizer_revision,
        "trust_remote_code": config.trust_remote_code,
    }
    # It is a revision of the model's code, which another repository's tokenizer does not have.
    if getattr(config, "code_revision", None) and config.tokenizer == getattr(config, "model", config.tokenizer):
        options["code_revision"] = config.code_revision
    return options


def _register_config(hf_config: object) -> None:
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    is_custom = not type(hf_config).__module__.startswith("transformers.")
    if is_custom and isinstance(hf_config, PreTrainedConfig) and hf_config.model_type:
        CONFIG_MAPPING.register(hf_config.model_type, type(hf_config), exist_ok=True)
