"""Finds a checkpoint, picks its dtype and loads it patched."""

import copy
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.utils.quantization_config import Mxfp4Config

from pyops import _hub, _memory
from pyops._commands import CommandError, note, reported_as
from pyops.integrations.transformers import patch_transformers
from pyops.integrations.transformers._support import check_config

# Beside fp32 weights there must be room for the checkpoint being converted, and then for activations.
_FLOAT32_HEADROOM = 1.5


def load_config(source: str) -> PreTrainedConfig:
    """Reads the config alone, so that an unsupported model is refused before its weights are downloaded."""
    path = Path(source)
    with reported_as(f"cannot load {source}"):
        if path.is_file():
            raise CommandError(f"{source} is a file: MODEL is a hub id, or the folder that holds config.json")
        if source and path.is_dir():
            if not (path / "config.json").is_file():
                raise CommandError(f"{source} has no config.json")
        elif not _hub.is_repository_id(source):
            raise CommandError(f"{source!r} is neither a folder nor a hub id such as owner/name")
        config: PreTrainedConfig = AutoConfig.from_pretrained(source, trust_remote_code=False)
        check_config(config)
    return config


def choose_dtype(requested: str, device: torch.device, config: PreTrainedConfig) -> torch.dtype:
    if requested == "float32" and device.type == "cuda":
        raise CommandError("attention on a GPU needs --dtype bfloat16 or float16; float32 runs with --device cpu")
    if requested != "auto":
        dtype: torch.dtype = getattr(torch, requested)
        return dtype
    if device.type == "cuda":
        return torch.bfloat16

    # Most CPUs have no bf16 arithmetic, and are several times faster in fp32.
    with reported_as("the model's config is not usable"), torch.device("meta"):
        weight_bytes = 4 * AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    available = _memory.available_memory_bytes()
    if available is None or _FLOAT32_HEADROOM * weight_bytes <= available:
        return torch.float32
    note(
        f"using bfloat16, which is slower on a CPU: float32 weights take {weight_bytes / 1e9:.1f} GB, "
        f"and {available / 1e9:.1f} GB is available"
    )
    return torch.bfloat16


def load_model(source: str, config: PreTrainedConfig, device: torch.device, dtype: torch.dtype) -> Any:
    options = {}
    if (getattr(config, "quantization_config", None) or {}).get("quant_method") == "mxfp4":
        options["quantization_config"] = Mxfp4Config(dequantize=True)
    with reported_as(f"cannot load the weights of {source}"):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            source,
            dtype=dtype,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
        model, report = loaded
        # transformers fills these with random numbers, and carries on.
        if unloaded := sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]):
            others = f" and {len(unloaded) - 1} more" if len(unloaded) > 1 else ""
            raise CommandError(f"{source} does not match its config: missing or misshapen {unloaded[0]}{others}")
        patch_transformers(model)
    return model.to(device)
