"""Which versions, options and checkpoints of LightLLM the launcher serves."""

from argparse import ArgumentParser, Namespace
from importlib import metadata

from lightllm.utils.config_utils import auto_set_max_req_total_len, get_config_json

from pyops.gpt_oss import GptOssConfig, is_original_layout
from pyops.integrations._support import check_version, refuse

_MUST_KEEP_DEFAULTS = (
    # formats
    "load_way",
    "quant_type",
    "quant_cfg",
    "expert_dtype",
    "llm_kv_type",
    # LightLLM's own kernels
    "hardware_platform",
    "llm_prefill_att_backend",
    "llm_decode_att_backend",
    "enable_fused_shared_experts",
    "enable_return_routed_experts",
    "enable_prefill_cudagraph",
    # other ways to divide the work
    "enable_ep_moe",
    "ep_redundancy_expert_config_path",
    "auto_update_redundancy_expert",
    "enable_tpsp_mix_mode",
    "enable_dp_prefill_balance",
    "enable_prefill_microbatch_overlap",
    "enable_decode_microbatch_overlap",
    # other models, and weights that change
    "mtp_mode",
    "use_reward_model",
    "enable_rl",
    "enable_torch_memory_saver",
    "enable_weight_cpu_backup",
)


def warn_if_untested() -> None:
    found = next((each.version for each in metadata.distributions(name="lightllm")), "a copy with no version")
    check_version("LightLLM", found, "1.2.0")


def check_options(args: Namespace, parser: ArgumentParser) -> None:
    unsupported: dict[str, object] = {
        **{f"--{name}": getattr(args, name, None) != parser.get_default(name) for name in _MUST_KEEP_DEFAULTS},
        f"--data_type {args.data_type}": args.data_type in ("fp32", "float32"),
    }
    refuse("GPT-OSS on pyops", unsupported)


def check_model(args: Namespace) -> None:
    if args.model_dir is None:
        raise ValueError("--model_dir is required")
    try:
        if not isinstance(values := get_config_json(args.model_dir), dict):
            raise ValueError("config.json is not an object")
        config = GptOssConfig.from_dict(values)
        if is_original_layout(values):
            raise ValueError("it has the original/ layout, and LightLLM reads only Hugging Face's")
        if not config.mxfp4:
            raise ValueError("config.json has no quantization_config")
    except (OSError, ValueError) as error:
        raise ValueError(f"--model_dir {args.model_dir} is not a folder with GPT-OSS in MXFP4: {error}") from None
    auto_set_max_req_total_len(args)
    if args.max_req_total_len > config.max_position_embeddings:  # RoPE's table ends there.
        raise ValueError(
            f"--max_req_total_len is {args.max_req_total_len}, "
            f"and must be at most the model's max_position_embeddings, {config.max_position_embeddings}"
        )
