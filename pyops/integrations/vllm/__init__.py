"""The vLLM plug-in. See docs/vllm.md.

vLLM calls `register` in each of its processes. That only adds names, so nothing changes until a flag chooses one.
"""

import warnings

_ARCHITECTURE = "PyopsGptOssForCausalLM"
_BACKEND = f"{__name__}._attention.PyopsBackend"


def register() -> None:
    """Adds `--quantization pyops`, `--attention-backend CUSTOM`, `--load-format pyops` and the tokenizer modes."""
    try:
        _register()
    except Exception as error:  # Being installed must not stop a vLLM that pyops does not know.
        warnings.warn(f"pyops cannot plug into this vLLM, which will run without it: {error!r}", stacklevel=2)


def _register() -> None:
    from vllm import ModelRegistry
    from vllm.model_executor.layers.quantization import register_quantization_config
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    from pyops.integrations.vllm._loading import PyopsLoader
    from pyops.integrations.vllm._switch import PyopsConfig
    from pyops.integrations.vllm._tokenizers import register_modes

    register_quantization_config("pyops")(PyopsConfig)
    ModelRegistry.register_model(_ARCHITECTURE, f"{__name__}._model:{_ARCHITECTURE}")
    if not AttentionBackendEnum.CUSTOM.is_overridden():  # vLLM has one such name, which another plug-in may own.
        register_backend(AttentionBackendEnum.CUSTOM, _BACKEND)
    register_model_loader("pyops")(PyopsLoader)
    register_modes()
