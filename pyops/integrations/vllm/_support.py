"""Which versions and options of vLLM the plug-in serves."""

from functools import partial

import vllm
from vllm import envs
from vllm.config import VllmConfig
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from pyops.integrations._support import check_version, refuse

_LORA_TARGETS = "qkv_proj", "o_proj"
_REFUSED_FLAGS = "enable_eplb", "enable_dbo", "enable_return_routed_experts", "calculate_kv_scales", "enable_sp"

warn_if_untested = partial(check_version, "vLLM", vllm.__version__, "0.26", "0.36")


def check_model_options(config: VllmConfig) -> None:
    parallel, lora, attention = config.parallel_config, config.lora_config, config.attention_config
    parts = *vars(config).values(), config.compilation_config.pass_config  # Flags move between them, and come and go.
    unsupported: dict[str, object] = {
        f"LoRA beyond attention, as on the experts: add --lora-target-modules {' '.join(_LORA_TARGETS)}": (
            lora and not (lora.target_modules and set(lora.target_modules) <= set(_LORA_TARGETS))
        ),
        "--enable-expert-parallel across data-parallel ranks: use it with --tensor-parallel-size": (
            parallel.enable_expert_parallel and parallel.data_parallel_size > 1
        ),
        "--offload-group-size, whose graphs write the weights": config.offload_config.prefetch.offload_group_size,
        "--moe-backend": config.kernel_config.moe_backend != "auto",
        "another --attention-backend": attention.backend_per_kind
        or attention.backend not in (None, AttentionBackendEnum.CUSTOM),
        **{flag: any(getattr(part, flag, False) for part in parts) for flag in _REFUSED_FLAGS},
        "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
    }
    refuse("--quantization pyops", unsupported)
