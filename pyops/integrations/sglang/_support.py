"""Which versions and options of SGLang the plug-in serves."""

from functools import partial
from typing import Any

import sglang

from pyops.integrations._support import check_version, refuse

# Its interfaces change from one patch release to the next.
warn_if_untested = partial(check_version, "SGLang", sglang.__version__, "0.5.17", "1.0.1")

# Each option, and the values other than None that leave it off. Some exist in only one release.
_Options = dict[str, tuple[object, ...]]
_OFF, _ONE = (False,), (1,)
_REFUSED_BY_ATTENTION: _Options = {
    "speculative_algorithm": (),
    "dllm_algorithm": (),
    "kv_cache_dtype": ("auto", "bf16", "bfloat16", "fp8_e4m3"),
    "attn_cp_size": _ONE,
    "dcp_size": _ONE,
    "attn_dp_size": _ONE,
    "enable_dp_attention": _OFF,
    "enable_prefill_cp": _OFF,
    "enable_prefill_context_parallel": _OFF,
    "enable_kv_cache_sharding": _OFF,
    "enable_unified_memory": _OFF,
    "enable_page_major_kv_layout": _OFF,
    "prefill_only_disable_kv_cache": _OFF,
    "enable_two_batch_overlap": _OFF,
    "enable_pdmux": _OFF,
    "enable_mis": _OFF,
    "enable_deterministic_inference": _OFF,
    "rl_on_policy_target": (),
    "enable_torch_compile": _OFF,
}
_REFUSED_BY_MODEL: _Options = {
    **_REFUSED_BY_ATTENTION,
    "attention_backend": ("pyops",),
    "prefill_attention_backend": (),
    "decode_attention_backend": (),
    "model_impl": ("auto", "sglang"),
    "dtype": ("auto", "bfloat16"),
    "moe_runner_backend": ("auto",),
    "moe_a2a_backend": ("none",),
    "pp_size": _ONE,
    "moe_dp_size": _ONE,
    "dwdp_size": _ONE,
    "enable_layernorm_sp": _OFF,
    "enable_eplb": _OFF,
    "ep_num_redundant_experts": (0,),
    "init_expert_location": ("trivial",),
    "expert_distribution_recorder_mode": (),
    "elastic_ep_backend": (),
    "enable_paged_experts": _OFF,
    "kt_weight_path": (),
    "enable_return_routed_experts": _OFF,
    "enable_return_aux_hidden_states": _OFF,
    "enable_lora": _OFF,
    "lora_paths": ([],),
    "quantization_param_path": (),
    "cpu_offload_gb": (0,),
    "offload_group_size": (-1,),
}


def check_attention_options(server_args: Any) -> None:
    _check("--attention-backend pyops", server_args, _REFUSED_BY_ATTENTION)


def check_model_options(server_args: Any) -> None:
    _check("--quantization pyops", server_args, _REFUSED_BY_MODEL)


def _check(what: str, server_args: Any, options: _Options) -> None:
    warn_if_untested()
    unsupported: dict[str, object] = {}
    for name, off in options.items():
        value, flag = getattr(server_args, name, None), f"--{name.replace('_', '-')}"
        unsupported[flag if value is True else f"{flag} {value}"] = value not in (None, *off)
    refuse(what, unsupported)
