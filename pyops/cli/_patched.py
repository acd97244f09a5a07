"""`pyops generate` with one of transformers' models, patched."""

import argparse
import copy
from collections.abc import Callable
from typing import Any

import torch
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, GenerationConfig
from transformers.generation.logits_process import LogitsProcessorList
from transformers.generation.streamers import BaseStreamer

from pyops._runtime.config import stop_ids_of
from pyops.cli._errors import CommandError
from pyops.integrations.transformers import check_config, patch_transformers
from pyops.loader import Settings, stream_weights, unwrapped


class PatchedModel:
    def __init__(self, source: str, settings: Settings) -> None:
        self._source = source
        if (model_type := settings.config.get("model_type", "")) not in CONFIG_MAPPING:
            raise ValueError(f"config.json has the model_type {model_type!r}, which transformers does not know")
        self._config = CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(settings.config))
        check_config(self._config)
        self._stop_ids = stop_ids_of(settings.generation) or stop_ids_of(settings.config)
        self.vocab_size: int = self._config.vocab_size
        self.context: int = self._config.max_position_embeddings

    def float32_bytes(self) -> int:
        return 4 * int(AutoModelForCausalLM.from_config(copy.deepcopy(self._config)).num_parameters())

    def load(self, device: torch.device, dtype: torch.dtype) -> None:
        # Our loader finds, checks and reads the tensors, and transformers renames them as its release expects.
        # Widening each as it comes spares holding both copies of all.
        widened = (torch.bfloat16, torch.float16) if dtype == torch.float32 else ()
        weights = {
            unwrapped(name): tensor.float() if tensor.dtype in widened else tensor
            for name, tensor in stream_weights(self._source)
        }
        # The command line alone decides how to sample, whatever penalties or filters the checkpoint suggests.
        generation_config = GenerationConfig(eos_token_id=list(self._stop_ids) or None)
        model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(self._config)]
        model, report = model_class.from_pretrained(
            None,
            config=self._config,
            state_dict=weights,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            generation_config=generation_config,
        )
        # transformers fills these with random numbers, and carries on.
        if unloaded := sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]):
            others = f" and {len(unloaded) - 1} more" if len(unloaded) > 1 else ""
            raise CommandError(f"{self._source} does not match its config: missing or misshapen {unloaded[0]}{others}")
        self._model = patch_transformers(model).to(device)

    def reply(self, prompt_ids: list[int], limit: int, args: argparse.Namespace, push: Callable[[int], None]) -> None:
        input_ids = torch.tensor([prompt_ids], device=self._model.device)
        if args.seed is None:
            torch.seed()
        else:
            torch.manual_seed(args.seed)
        self._model.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            max_new_tokens=limit,
            logits_processor=LogitsProcessorList([_expect_finite]),
            streamer=_Streamer(push),
            **_sampling_options(args),
        )


class _Streamer(BaseStreamer):
    def __init__(self, push: Callable[[int], None]) -> None:
        self._push = push
        self._has_prompt = False

    def put(self, value: torch.Tensor) -> None:
        if self._has_prompt:  # The first call brings the prompt.
            for token_id in value.flatten().tolist():
                self._push(token_id)
        self._has_prompt = True

    def end(self) -> None:
        pass


def _expect_finite(_ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    if not logits.isfinite().all():
        raise FloatingPointError("the logits are not finite: the weights hold NaN, or the activations overflow --dtype")
    return logits


def _sampling_options(args: argparse.Namespace) -> dict[str, Any]:
    if args.temperature < 1e-5:  # Dividing by less can overflow the logits, and would pick the likeliest token anyway.
        return {"do_sample": False}
    return {"do_sample": True, "temperature": args.temperature, "top_p": args.top_p, "top_k": 0}
