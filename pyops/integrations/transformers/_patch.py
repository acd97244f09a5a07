"""Patches a model in place."""

import copy
from types import MethodType
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel
from transformers.integrations.mxfp4 import Mxfp4GptOssExperts

from pyops.integrations.transformers._attention import IMPLEMENTATION
from pyops.integrations.transformers._experts import adopt
from pyops.integrations.transformers._modules import REPLACEMENTS
from pyops.integrations.transformers._packing import find_documents
from pyops.integrations.transformers._support import check_model

_Model = TypeVar("_Model", bound=PreTrainedModel)


def patch_transformers(model: _Model) -> _Model:
    """Puts `rms_norm`, `route` and `sink_attention` into a GPT-OSS, Granite MoE or Llama model, in place.

    Experts that transformers loaded in MXFP4 stay packed, run on `mxfp4_experts`, and take their released names in the
    `state_dict`. The rest of it is unchanged, and so is every other model: `model.config` becomes a private copy.
    Patching twice is harmless. On a GPU the patched model needs bf16 or fp16.

    Batches may be padded on the left, or on the right for a single forward pass. Outputs at padded positions are
    finite but meaningless. Rows may be packed, by `position_ids` or `cu_seq_lens_q`. A mask with holes, a 4D mask and
    `output_attentions` raise ValueError when the model is called.

    Returns:
        `model`.

    Raises:
        ValueError: The model is of another family, has shapes that the ops do not cover, or holds modules that would
            bypass them; its MXFP4 experts are offloaded or divided among ranks; or it is Granite MoE before
            transformers 5.13. It is left as it was.
    """
    check_model(model)

    # Layers look up their attention function in the config, an object that other models may share.
    config = copy.deepcopy(model.config)
    config._attn_implementation = IMPLEMENTATION

    for module in model.modules():
        if isinstance(vars(module).get("config"), type(config)):
            vars(module)["config"] = config
        for stock, replacement in REPLACEMENTS.items():
            if isinstance(module, stock):
                _replace_class(module, replacement)
    find_documents(model)
    _adopt_mxfp4_experts(model)
    return model


def _adopt_mxfp4_experts(model: Any) -> None:
    """A layer at a time, so that only one is ever held twice."""
    blocks = [each for each in model.modules() if isinstance(getattr(each, "experts", None), Mxfp4GptOssExperts)]
    for block in blocks:
        block.experts = adopt(block.experts, model.config, model.dtype)
    if blocks:  # What transformers' quantiser left would forbid compiling, and convert tensors as they are saved.
        for name in "hf_quantizer", "is_quantized", "quantization_method", "_weight_conversions":
            vars(model).pop(name, None)


def _replace_class(module: nn.Module, replacement: type[nn.Module]) -> None:
    module.__class__ = replacement
    # accelerate leaves the old method bound to the instance: behind its hook, or as `forward` once that is removed.
    attributes = vars(module)
    if "_old_forward" in attributes:
        attributes["_old_forward"] = MethodType(replacement.forward, module)
    else:
        attributes.pop("forward", None)
