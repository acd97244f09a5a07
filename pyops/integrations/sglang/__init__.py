"""The SGLang plug-in. See docs/sglang.md.

SGLang calls `register` in its processes, and logs an error from it and goes on. That only adds names, so nothing
changes until a flag chooses one.
"""

from importlib.util import find_spec
from typing import Any

_NAME = "pyops"


def register() -> None:
    """Adds `--quantization pyops`, `--attention-backend pyops` and `--load-format pyops`."""
    from sglang.srt import server_args
    from sglang.srt.arg_groups.overrides import register_model_override_predicate
    from sglang.srt.layers.attention.attention_registry import register_attention_backend
    from sglang.srt.layers.quantization import QUANTIZATION_METHODS

    from pyops.integrations.sglang._switch import PyopsConfig, resolve_options

    register_model_override_predicate(lambda architecture: True)(resolve_options)
    register_attention_backend(_NAME)(_create_backend)
    server_args.add_attention_backend_choices([_NAME])
    QUANTIZATION_METHODS[_NAME] = PyopsConfig
    server_args.add_quantization_method_choices([_NAME])
    if find_spec("sglang.srt.arg_groups.resolution_hooks"):  # 0.5.17 has no way to add a load format.
        _register_load_format()


def _register_load_format() -> None:
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
    from sglang.srt.server_args import add_load_format_choices

    from pyops.integrations.sglang._loading import resolve_load_format

    register_resolution_hook("handle_load_format")(resolve_load_format)
    add_load_format_choices([_NAME])


def _create_backend(runner: Any) -> Any:
    from pyops.integrations.sglang._attention import PyopsBackend

    return PyopsBackend(runner)
