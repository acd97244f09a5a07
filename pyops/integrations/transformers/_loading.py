"""Builds transformers' GPT-OSS on the meta device, and streams a checkpoint into it."""

import copy
import os
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, GenerationConfig, GptOssConfig, GptOssForCausalLM
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssRotaryEmbedding
from transformers.utils.quantization_config import Mxfp4Config

from pyops import gpt_oss
from pyops._runtime.config import stop_ids_of
from pyops.integrations.transformers._experts import PyopsMxfp4Experts
from pyops.integrations.transformers._patch import patch_transformers
from pyops.loader import CheckpointError, StrPath

_UNQUANTISED = ("model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head")


def from_pretrained(
    source: StrPath,
    *,
    device: torch.device | str | int = "cpu",
    dtype: torch.dtype = torch.bfloat16,
    **loader_options: Any,
) -> GptOssForCausalLM:
    """transformers' own GPT-OSS, patched and in eval mode. MXFP4 experts stay packed and frozen.

    Args:
        source: a folder or a hub id, in the Hugging Face layout. Dense experts load into transformers' own module.
        device: "cpu", "cuda", "cuda:N" or a GPU's number. Each tensor goes there as it is read.
        dtype: of the weights that are not MXFP4: bf16, fp16 or, on the CPU, fp32.
        loader_options: `subfolder`, `revision`, `cache_dir`, `token`, `variant`, `allow_pickle`, `backend`, `progress`
            and `direct_io`, as for `stream_weights`.

    Raises:
        CheckpointError: before any weight is read, for another architecture or layout, or a tensor that is missing,
            misshapen or unexpected.
        torch.OutOfMemoryError: as early, if the weights need more memory than is available.
    """
    checkpoint = gpt_oss.Checkpoint(source, device, dtype, loader_options)
    if checkpoint.is_original:
        raise CheckpointError(
            f"{source} is in GPT-OSS's original/ layout, which has no config for transformers: "
            "load the Hugging Face layout, or use pyops.gpt_oss.GptOss"
        )
    values, generation = copy.deepcopy(checkpoint.settings)
    config = GptOssConfig.from_dict(values, name_or_path=os.fspath(source))
    model = checkpoint.prepare(partial(_build, config, dtype))

    head, embedding = model.lm_head, model.model.embed_tokens
    if is_stored_twice := config.tie_word_embeddings and "lm_head.weight" in checkpoint.tensors:
        head.weight = nn.Parameter(torch.empty_like(head.weight))
    checkpoint.fill_by_name(model)
    if is_stored_twice:  # transformers unties matrices that differ.
        model.config.tie_word_embeddings = torch.equal(head.weight, embedding.weight)
        head.weight = embedding.weight if model.config.tie_word_embeddings else head.weight
    model.model.rotary_emb = GptOssRotaryEmbedding(model.config).to(model.device)  # No checkpoint holds its buffers.

    if generation:
        model.generation_config = GenerationConfig.from_dict(generation)
    if stop_ids_of(model.generation_config.to_dict()) != checkpoint.config.stop_ids:
        model.generation_config.eos_token_id = list(checkpoint.config.stop_ids)
    model.eval()
    return model


def _build(config: GptOssConfig, dtype: torch.dtype, stored: gpt_oss.GptOssConfig) -> GptOssForCausalLM:
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)  # The tensors decide.
    model: GptOssForCausalLM = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="eager")
    if stored.mxfp4:
        model.config.quantization_config = Mxfp4Config(modules_to_not_convert=list(_UNQUANTISED))
        for index in range(config.num_hidden_layers):
            model.set_submodule(f"model.layers.{index}.mlp.experts", PyopsMxfp4Experts(config, dtype))
    return patch_transformers(model)
