"""One set of seeded weights, written in each layout that GPT-OSS was released in. Nothing here uses pyops."""

import json
import re

import torch
from safetensors.torch import save_file

LAYOUTS = ["mxfp4", "dense", "original"]  # The first two are Hugging Face's.
WINDOW_LAYER, FULL_LAYER = "sliding_attention", "full_attention"
ABSENT = ...  # as an override, leaves the key out of config.json

VOCAB_SIZE, WINDOW, NUM_LAYERS, NUM_EXPERTS = 101, 20, 3, 8
YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": False,
}

_ORIGINAL_NAMES = {
    r"model\.embed_tokens": "embedding",
    r"model\.norm\.weight": "norm.scale",
    r"lm_head": "unembedding",
    r"model\.layers": "block",
    r"input_layernorm\.weight": "attn.norm.scale",
    r"post_attention_layernorm\.weight": "mlp.norm.scale",
    r"self_attn": "attn",
    r"q_proj": "qkv",
    r"o_proj": "out",
    r"router": "gate",
    r"experts\.gate_up_proj": "mlp1",
    r"experts\.down_proj": "mlp2",
    r"_(blocks|scales)": r"_weight.\1",
}


def tiny_config(**overrides):
    """config.json of the Hugging Face layout, without `quantization_config`. Sizes differ, so that a mix-up shows."""
    num_layers = overrides.get("num_hidden_layers", NUM_LAYERS)
    config = {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 96,
        "intermediate_size": 64,
        "num_hidden_layers": num_layers,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "attention_bias": True,
        "num_local_experts": NUM_EXPERTS,
        "num_experts_per_tok": 4,
        "experts_per_token": 4,
        "hidden_act": "silu",
        "swiglu_limit": 7.0,
        "rms_norm_eps": 1e-5,
        "sliding_window": WINDOW,
        "layer_types": [(WINDOW_LAYER, FULL_LAYER)[index % 2] for index in range(num_layers)],
        "initial_context_length": 4096,
        "max_position_embeddings": 131_072,
        "rope_theta": 150_000,
        "rope_scaling": dict(YARN),
        "tie_word_embeddings": False,
        "eos_token_id": None,
    }
    return {key: value for key, value in (config | overrides).items() if value is not ABSENT}


def seeded_weights(config, seed=0):
    """The tensors of the Hugging Face layout with MXFP4 experts.

    Attention is far from uniform, sinks compete with the best keys, and about one activation in ten is clamped.
    """
    generator = torch.Generator().manual_seed(seed)
    hidden, width, experts = config["hidden_size"], config["intermediate_size"], config["num_local_experts"]
    q_size, kv_size = (config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value"))

    def normal(*shape, mean=0.0, std=1.0):
        return (mean + std * torch.randn(shape, generator=generator)).bfloat16()

    def integers(low, high, *shape):
        return torch.randint(low, high, shape, generator=generator, dtype=torch.uint8)

    def linear(name, outputs, inputs):
        return {f"{name}.weight": normal(outputs, inputs, std=inputs**-0.5), f"{name}.bias": normal(outputs, std=0.3)}

    def packed(name, outputs, inputs, least_scale):
        return {
            f"{name}_blocks": integers(0, 256, experts, outputs, inputs // 32, 16),
            f"{name}_scales": integers(least_scale, least_scale + 3, experts, outputs, inputs // 32),
            f"{name}_bias": normal(experts, outputs, std=0.3),
        }

    weights = {
        "model.embed_tokens.weight": normal(config["vocab_size"], hidden),
        "model.norm.weight": normal(hidden, mean=1, std=0.2),
        "lm_head.weight": normal(config["vocab_size"], hidden, std=hidden**-0.5),
    }
    for index in range(config["num_hidden_layers"]):
        layer = {
            "input_layernorm.weight": normal(hidden, mean=1, std=0.2),
            **linear("self_attn.q_proj", q_size, hidden),
            **linear("self_attn.k_proj", kv_size, hidden),
            **linear("self_attn.v_proj", kv_size, hidden),
            **linear("self_attn.o_proj", hidden, q_size),
            "self_attn.sinks": normal(config["num_attention_heads"], mean=3, std=1.5),
            "post_attention_layernorm.weight": normal(hidden, mean=1, std=0.2),
            **linear("mlp.router", experts, hidden),
            **packed("mlp.experts.gate_up_proj", 2 * width, hidden, least_scale=123),
            **packed("mlp.experts.down_proj", hidden, width, least_scale=118),
        }
        weights |= {f"model.layers.{index}.{name}": tensor for name, tensor in layer.items()}
    if config.get("tie_word_embeddings"):
        weights["model.embed_tokens.weight"] = weights.pop("lm_head.weight")
    return weights


def as_dense(weights):
    """With the experts in bf16, which holds every MXFP4 value exactly."""
    dense = {name: tensor for name, tensor in weights.items() if not name.endswith(("_blocks", "_scales"))}
    for name in [name.removesuffix("_blocks") for name in weights if name.endswith("_blocks")]:
        blocks, scales = weights[f"{name}_blocks"].long(), weights[f"{name}_scales"].float()
        codes = torch.stack([blocks % 16, blocks // 16], dim=-1).flatten(-2)
        values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * torch.where(codes < 8, 1, -1)
        dense[name] = (values * 2 ** (scales[..., None] - 127)).flatten(-2).mT.contiguous().bfloat16()
    return dense


def as_original(weights):
    original = {}
    for name, tensor in weights.items():
        if "q_proj" in name:
            tensor = torch.cat([weights[name.replace("q_proj", f"{letter}_proj")] for letter in "qkv"])
        elif "k_proj" in name or "v_proj" in name:
            continue
        for pattern, replacement in _ORIGINAL_NAMES.items():
            name = re.sub(pattern, replacement, name)
        original[name] = tensor
    return original


def original_config(config):
    shared = "num_hidden_layers vocab_size hidden_size intermediate_size swiglu_limit head_dim num_attention_heads"
    shared += " num_key_value_heads sliding_window rope_theta"
    yarn = config["rope_scaling"]
    return {key: config[key] for key in shared.split()} | {
        "num_experts": config["num_local_experts"],
        "experts_per_token": config["num_experts_per_tok"],
        "initial_context_length": yarn["original_max_position_embeddings"],
        "rope_scaling_factor": yarn["factor"],
        "rope_ntk_alpha": yarn["beta_slow"],
        "rope_ntk_beta": yarn["beta_fast"],
    }


def write_checkpoint(folder, layout="mxfp4", *, edit=None, stop_ids=None, **overrides):
    """Returns `folder`. `overrides` go to `tiny_config`, and `edit` may change the layout's dict of tensors in place.

    The Hugging Face layouts have two shards and an index, and a generation_config.json if there are `stop_ids`.
    """
    config = tiny_config(**overrides)
    weights = {"mxfp4": dict, "dense": as_dense, "original": as_original}[layout](seeded_weights(config))
    if edit:
        edit(weights)
    folder.mkdir(parents=True, exist_ok=True)
    if layout == "original":
        write_json(folder / "config.json", original_config(config))
        save_file(weights, folder / "model.safetensors")
        return folder

    if layout == "mxfp4":
        kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
        config.setdefault("quantization_config", {"modules_to_not_convert": kept, "quant_method": "mxfp4"})
    write_json(folder / "config.json", config)
    if stop_ids is not None:
        write_json(folder / "generation_config.json", {"do_sample": True, "eos_token_id": stop_ids})
    files = {name: f"model-0000{1 + 2 * i // len(weights)}-of-00002.safetensors" for i, name in enumerate(weights)}
    for file in set(files.values()):
        save_file({name: weights[name] for name in files if files[name] == file}, folder / file, {"format": "pt"})
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": files})
    return folder


def write_json(path, value):
    path.write_text(json.dumps(value, indent=2))


def random_ids(length, seed=0):
    return torch.randint(VOCAB_SIZE, (length,), generator=torch.Generator().manual_seed(seed)).tolist()
