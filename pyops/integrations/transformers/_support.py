"""Which models can be patched. These checks change nothing, so a refused model stays as it was."""

import transformers
from torch import nn
from transformers import GptOssPreTrainedModel, GraniteMoePreTrainedModel, LlamaPreTrainedModel, PreTrainedConfig
from transformers.integrations.mxfp4 import Mxfp4GptOssExperts
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssAttention
from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeAttention
from transformers.models.llama.modeling_llama import LlamaAttention

from pyops._utils.limits import HEAD_DIMS, MAX_EXPERTS, MAX_TOP_K
from pyops.integrations.transformers._experts import why_not_adoptable
from pyops.integrations.transformers._modules import MXFP4_FORWARD, REPLACEMENTS, SUPPORTS_GRANITE

_MODEL_TYPES = ("gpt_oss", "granitemoe", "llama")
_FAMILY_NAMES = "GPT-OSS, Granite MoE and Llama"

# The modules that are replaced, and those that must call the attention interface.
_ON_THE_PATH: tuple[type[nn.Module], ...] = (*REPLACEMENTS, GptOssAttention, GraniteMoeAttention, LlamaAttention)


def check_non_causal(layer: nn.Module) -> None:
    """Any model can name our attention, but others may use it for cross-attention, or with biases that it ignores."""
    model_type = getattr(getattr(layer, "config", None), "model_type", None)
    if model_type not in _MODEL_TYPES:
        raise ValueError(
            f"pyops supports non-causal attention only in {_FAMILY_NAMES} models, got {type(layer).__name__}"
        )


def check_config(config: PreTrainedConfig) -> None:
    """Raises ValueError unless the ops cover a model with this config. Needs no weights."""
    if config.model_type not in _MODEL_TYPES:
        raise ValueError(f"pyops supports {_FAMILY_NAMES} models, got model type {config.model_type!r}")
    if config.model_type == "granitemoe" and not SUPPORTS_GRANITE:
        raise ValueError(f"Granite MoE needs transformers 5.13 or later, and {transformers.__version__} is installed")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if head_dim not in HEAD_DIMS:
        raise ValueError(f"pyops attention needs a head_dim of 64 or 128, got {head_dim}")
    if config.model_type != "llama":
        if config.num_local_experts > MAX_EXPERTS:
            raise ValueError(f"num_local_experts must be at most {MAX_EXPERTS}, got {config.num_local_experts}")
        if config.num_experts_per_tok > MAX_TOP_K:
            raise ValueError(f"num_experts_per_tok must be at most {MAX_TOP_K}, got {config.num_experts_per_tok}")
    if config.output_attentions:
        raise ValueError("config.output_attentions is set, but pyops attention never forms the attention weights")
    if getattr(config, "is_causal", None) is False and "sliding_attention" in getattr(config, "layer_types", ()):
        raise ValueError("the config has is_causal=False, which pyops attention does not support with a sliding window")


def check_model(model: object) -> None:
    """Raises unless patching would put every norm, router and attention layer of `model` on our ops."""
    if not isinstance(model, (GptOssPreTrainedModel, GraniteMoePreTrainedModel, LlamaPreTrainedModel)):
        raise ValueError(
            f"patch_transformers supports transformers' {_FAMILY_NAMES} models, got {type(model).__name__}"
        )
    check_config(model.config)

    is_inner = model.base_model is model and not hasattr(model, "hf_quantizer")
    for name, module in model.named_modules():
        if isinstance(module, Mxfp4GptOssExperts) and is_inner:  # The outer one would save without its experts.
            raise ValueError(f"{name} is in MXFP4: patch the whole model that transformers loaded, not `.model`")
        if isinstance(module, Mxfp4GptOssExperts) and (problem := why_not_adoptable(module, model.config)):
            raise ValueError(
                f"{name} (Mxfp4GptOssExperts) {problem}: load the model with "
                "pyops.integrations.transformers.from_pretrained, or quantization_config=Mxfp4Config(dequantize=True)"
            )
        if _has_foreign_forward(module):
            raise ValueError(
                f"{name} ({type(module).__name__}) has had its forward replaced, by hub kernels or another library: "
                "load the model without them"
            )


def _has_foreign_forward(module: nn.Module) -> bool:
    stock = next((cls for cls in _ON_THE_PATH if isinstance(module, cls)), None)
    if stock is None:
        return False
    # accelerate's hooks wrap `forward`, and keep the method that they wrap as `_old_forward`.
    method = getattr(module, "_old_forward", module.forward)
    return getattr(method, "__func__", None) not in (
        stock.forward,
        REPLACEMENTS.get(stock, stock).forward,
        MXFP4_FORWARD,
    )
