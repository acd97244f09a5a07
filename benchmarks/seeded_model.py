"""GPT-OSS with seeded weights: making it on a device, writing it as a checkpoint, and watching its routing."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file

from pyops.gpt_oss import GptOss, _names

_RELEASED = {
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 201_088,
}
SIZES = {
    "20b": {"num_hidden_layers": 24, "num_local_experts": 32, **_RELEASED},
    "120b": {"num_hidden_layers": 36, "num_local_experts": 128, **_RELEASED},
    "small": {
        "num_hidden_layers": 2,
        "num_local_experts": 8,
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "vocab_size": 1024,
    },
}

_FP4_RMS = 2.93  # of uniformly random nibbles
_WATCHED_STEPS = 16


def _config(size: str) -> dict[str, Any]:
    return {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}, **SIZES[size]}


def build(size: str, device: torch.device, dense_dtype: torch.dtype | None = None) -> GptOss:
    """Each projection about keeps its input's size, so that no constant swamps a token and decides its routing."""
    with device:
        model = GptOss(_config(size))
    generator = torch.Generator(device).manual_seed(0)
    for name, tensor in model.state_dict().items():
        if name.endswith("_blocks"):
            tensor.random_(0, 256, generator=generator)
        elif name.endswith("_scales"):  # At the released sizes, 119 to 121 and then 118 to 120.
            unit = 127 - round(math.log2(_FP4_RMS * math.sqrt(32 * tensor.shape[-1])))
            least = unit - (1 if "gate_up" in name else 2)
            tensor.random_(least, least + 3, generator=generator)
        elif name.endswith("norm"):
            tensor.fill_(1)
        elif name.endswith("_bias"):
            tensor.normal_(std=0.02, generator=generator)
        else:
            is_projection = name.endswith(("_weight", "unembedding"))
            tensor.normal_(std=tensor.shape[1] ** -0.5 if is_projection else 1, generator=generator)
    if dense_dtype is None:
        return model
    with torch.device("meta"):
        quantised = GptOss(model.config, dense_dtype=dense_dtype)
    quantised.load_state_dict(model.state_dict(), assign=True)
    return quantised


def write_checkpoint(model: GptOss, size: str, folder: Path) -> None:
    """In the Hugging Face layout, with a file for each layer, so that the host holds little at a time."""
    weights = model.state_dict()
    shards: dict[str, dict[str, torch.Tensor]] = {}
    for name, pieces in _names.model_recipes(model.config, model._parallel, is_original=False).items():
        file = f"model-{name.split('.')[1] if name.startswith('layers.') else name}.safetensors"
        parts = weights[name].split([piece.shape[0] for piece in pieces])
        shards.setdefault(file, {}).update({piece.name: part for piece, part in zip(pieces, parts, strict=True)})
    for file, tensors in shards.items():
        save_file({name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}, folder / file)
    weight_map = {name: file for file, tensors in shards.items() for name in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(_config(size)))


class Traffic(NamedTuple):
    """Means over the layers and some decode steps."""

    changed: float
    """The share of a token's experts that the token before it did not choose."""
    experts_read: float
    """How many different experts the batch chooses."""


def watch_routing(model: GptOss, prompts: list[list[int]]) -> Traffic:
    """Samples a few tokens at temperature 1. Hooks make those steps eager."""
    seen: list[torch.Tensor] = []
    hooks = [
        layer.experts.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[1].ids))
        for layer in model.layers
    ]
    try:
        model.generate(prompts, _WATCHED_STEPS + 1, temperature=1.0, seed=0, stop_ids=())
    finally:
        for hook in hooks:
            hook.remove()
    ids = torch.stack(seen[-_WATCHED_STEPS * len(hooks) :]).cpu().unflatten(0, (_WATCHED_STEPS, -1))
    is_kept = (ids[1:, ..., None] == ids[:-1, ..., None, :]).any(dim=-1)
    counts = [len(step.unique()) for step in ids.flatten(0, 1)]
    return Traffic(1 - is_kept.float().mean().item(), sum(counts) / len(counts))


def step_bytes(model: GptOss, batch: int, context: float, experts_read: float) -> float:
    """What a decode step must read: the chosen experts, every other weight but the embedding, and keys and values."""
    config, total = model.config, 0.0
    for name, tensor in model.state_dict().items():
        if name != "embedding":
            total += tensor.nbytes * (experts_read / config.num_local_experts if ".experts." in name else 1)
    num_keys = sum(min(context, layer.window or context) for layer in model.layers)
    return total + batch * num_keys * 2 * config.num_key_value_heads * config.head_dim * model.norm.itemsize
