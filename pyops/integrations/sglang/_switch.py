"""`--quantization pyops`, which gives a GPT-OSS checkpoint pyops' model class and attention."""

from typing import Any

import torch
from sglang.srt.layers.quantization.base_config import QuantizationConfig
from sglang.srt.runtime_context import get_context

from pyops.integrations.sglang import _NAME
from pyops.integrations.sglang._support import check_attention_options, check_model_options


def resolve_options(server_args: Any, hf_config: Any) -> dict[str, str]:
    """Runs before SGLang starts its workers, and returns the options that the switch decides."""
    if server_args.quantization != _NAME:
        if _NAME in (getattr(server_args, f"{phase}attention_backend", None) for phase in ("", "prefill_", "decode_")):
            check_attention_options(server_args)
        return {}
    method = (getattr(hf_config, "quantization_config", None) or {}).get("quant_method")
    if hf_config.model_type != "gpt_oss" or method != "mxfp4":
        raise ValueError(
            f"--quantization pyops is for GPT-OSS in MXFP4, but {server_args.model_path} has the model_type "
            f"{hf_config.model_type!r} and the quant_method {method!r}"
        )
    check_model_options(server_args)
    # SGLang is about to check GPT-OSS's backend against a fixed list, so one that brings no settings of its own stands
    # in until `choose_attention`. The MoE runner that it picked would be tuned and never used.
    return {"attention_backend": "triton", "moe_runner_backend": "auto"}


def choose_attention() -> None:
    context = get_context()
    context.override(_NAME, attention_backend=_NAME)
    if hasattr(context.server_args, "override"):  # 0.5.17 builds the backend from this copy.
        context.server_args.override(_NAME, attention_backend=_NAME)


class PyopsConfig(QuantizationConfig):
    @classmethod
    def override_quantization_method(cls, hf_quant_cfg: dict[str, Any], user_quant: str | None) -> str | None:
        return _NAME if user_quant == _NAME else None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "PyopsConfig":
        """A worker calls this just before it looks up its model's class.

        The architecture keeps its name, by which SGLang gives the window layers a small cache of their own.
        """
        from sglang.srt.models.registry import ModelRegistry  # It imports every model.

        from pyops.integrations.sglang._model import PyopsGptOssForCausalLM

        ModelRegistry.models["GptOssForCausalLM"] = PyopsGptOssForCausalLM
        return cls()

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> None:
        return None

    def get_name(self) -> str:
        return _NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16]

    def get_scaled_act_names(self) -> list[str]:
        return []

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []
