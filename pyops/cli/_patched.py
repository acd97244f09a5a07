"""Replies from one of transformers' models, patched."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    DynamicCache,
    GenerationConfig,
)
from transformers.generation.logits_process import LogitsProcessorList
from transformers.generation.stopping_criteria import StoppingCriteriaList

from pyops._runtime.config import stop_ids_of
from pyops._runtime.prefix import count_shared
from pyops.cli._errors import CommandError
from pyops.cli._sampling import Sampling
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
        self._cache = DynamicCache()
        self._cached_ids: list[int] = []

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
        # The command alone decides how to sample, whatever penalties or filters the checkpoint suggests.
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

    def reply(self, prompt_ids: list[int], limit: int, sampling: Sampling, push: Callable[[int], bool]) -> None:
        input_ids = torch.tensor([prompt_ids], device=self._model.device)
        if sampling.seed is None:
            torch.seed()
        else:
            torch.manual_seed(sampling.seed)
        num_shared = count_shared(prompt_ids[:-1], self._cached_ids)
        self._cached_ids = []  # An error may leave the cache half written.
        if not num_shared:
            self._cache = DynamicCache()
        elif excess := self._cache.get_seq_length() - num_shared:
            self._cache.crop(-excess)

        def is_done(ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
            return ids.new_full([1], not push(int(ids[0, -1])), dtype=torch.bool)

        # Newer transformers has renamed it.
        keyword = "cache" if "cache" in inspect.signature(self._model.forward).parameters else "past_key_values"
        ids = self._model.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            use_cache=True,
            max_new_tokens=limit,
            logits_processor=LogitsProcessorList([_expect_finite]),
            stopping_criteria=StoppingCriteriaList([is_done]),
            **{keyword: self._cache} | _sampling_options(sampling),
        )
        if getattr(self._config, "is_causal", None) is not False:  # Otherwise the next turn changes these keys.
            self._cached_ids = ids[0, :-1].tolist()


def _expect_finite(_ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    if not logits.isfinite().all():
        raise FloatingPointError("the logits are not finite: the weights hold NaN, or the activations overflow --dtype")
    return logits


def _sampling_options(sampling: Sampling) -> dict[str, Any]:
    temperature, top_k, top_p, min_p, _ = sampling
    if temperature < 1e-5:  # Dividing by less can overflow the logits, and would pick the likeliest token anyway.
        return {"do_sample": False}
    return {"do_sample": True, "temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p or None}
