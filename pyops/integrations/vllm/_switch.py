"""`--quantization pyops`, which gives a GPT-OSS checkpoint pyops' model class."""

from typing import Any

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from pyops.integrations.vllm import _ARCHITECTURE

_MXFP4 = "mxfp4", "gpt_oss_mxfp4"  # vLLM renames the first to the second


class PyopsConfig(QuantizationConfig):
    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        return "pyops" if user_quant == "pyops" else None

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        method = (getattr(hf_config, "quantization_config", None) or {}).get("quant_method")
        if hf_config.model_type != "gpt_oss" or method not in _MXFP4:
            raise ValueError(
                f"--quantization pyops is for GPT-OSS in MXFP4, but {model_name} has the model_type "
                f"{hf_config.model_type!r} and the quant_method {method!r}. "
                "For pyops' attention alone, use --attention-backend CUSTOM."
            )
        hf_config.architectures = [_ARCHITECTURE]

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        # Imported late, since every vLLM process loads this module.
        from vllm.model_executor.layers.attention import Attention
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
        from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

        if isinstance(layer, Attention):
            return BaseKVCacheMethod(self)  # It loads the checkpoint's k_scale and v_scale.
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "PyopsConfig":
        return cls()

    def get_name(self) -> str:
        return "pyops"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []
