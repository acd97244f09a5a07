"""`pyops generate`: streams a reply, then says how fast it came and what computed it."""

import argparse
import logging
import os
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import huggingface_hub
import torch
import transformers

from pyops._utils import hub
from pyops.cli import _machine as machine
from pyops.cli import _prompt as prompt
from pyops.cli import _text as text
from pyops.cli._errors import CommandError, note, reported_as
from pyops.cli._gpt_oss import GptOssModel
from pyops.cli._model import Model, choose_dtype, find_settings
from pyops.cli._patched import PatchedModel
from pyops.gpt_oss import is_original_layout
from pyops.loader import CheckpointError
from pyops.tokenizers import TokenizerLike

# The loader's advice names options that this command does not have.
_REWORDED_ADVICE = {
    ": if you trust it, pass allow_pickle=True": ", so convert it to safetensors first",
    "for `variant`, it has": "it has only the variants",
    "for `subfolder`, it has": "MODEL may have to be a folder inside it:",
}


def _silence_libraries() -> None:
    """Leaves only progress bars, and those only on a terminal. The problems that matter become one-line errors."""
    transformers.logging.set_verbosity(logging.CRITICAL)
    huggingface_hub.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", module="transformers|huggingface_hub")
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()


def _find_model(source: str) -> tuple[Model, TokenizerLike]:
    settings = find_settings(source)
    is_original = is_original_layout(settings.config)
    is_gpt_oss = is_original or settings.config.get("model_type") == "gpt_oss"
    with reported_as(f"cannot load {source}"):
        model = (GptOssModel if is_gpt_oss else PatchedModel)(source, settings)
    return model, text.load_tokenizer(text.tokenizer_of_original(source) if is_original else source, is_gpt_oss)


@contextmanager
def _running_on(device: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        advice = f"{device} ran out of memory: try a smaller model or prompt, or --device cpu"
        # torch's own message is about tuning its allocator.
        raise CommandError(advice if str(error).startswith("CUDA out of memory") else str(error)) from None
    except FloatingPointError as error:
        raise CommandError(str(error)) from None


def _load(model: Model, source: str, device: torch.device, dtype: torch.dtype) -> None:
    with reported_as(f"cannot load the weights of {source}"), _running_on(device):
        try:
            model.load(device, dtype)
        except CheckpointError as error:
            message = str(error)
            for advice, reworded in _REWORDED_ADVICE.items():
                message = message.replace(advice, reworded)
            raise CheckpointError(message) from error


def _summary(arrivals_s: list[float], device: torch.device, dtype: torch.dtype) -> str:
    count, first, last = len(arrivals_s), arrivals_s[0], arrivals_s[-1]
    rate = (count - 1) / (last - first) if count > 1 else 1 / first
    path = f"CUDA kernels on {torch.cuda.get_device_name(device)}" if device.type == "cuda" else "CPU path"
    tokens = "1 token" if count == 1 else f"{count} tokens"
    return f"{tokens}, {rate:.1f} tokens/s, first after {first:.2f} s ({path}, {str(dtype).removeprefix('torch.')})"


@hub.listing_once()
def run(args: argparse.Namespace) -> None:
    # Whatever can be refused without the weights comes first: they may take minutes to download.
    _silence_libraries()
    device = machine.choose_device(args.device)
    source = os.path.expanduser(args.model)
    model, tokenizer = _find_model(source)
    dtype = choose_dtype(args.dtype, device, model)
    prompt_ids = prompt.prompt_ids(args.prompt, tokenizer, model, raw=args.raw)
    room = model.context - len(prompt_ids)
    limit = min(args.max_new_tokens, room)
    reply = text.start_reply(tokenizer, prompt_ids, raw=args.raw)
    _load(model, source, device, dtype)

    arrivals_s: list[float] = []
    start = time.perf_counter()

    def push(token_id: int) -> None:
        arrivals_s.append(time.perf_counter() - start)
        reply.push(token_id)

    with _running_on(device):
        model.reply(prompt_ids, limit, args, push)
    reply.finish()

    print(f"\n{_summary(arrivals_s, device, dtype)}", file=sys.stderr)
    if len(arrivals_s) == limit:
        note("the reply filled the model's context" if limit == room else f"the reply reached --max-new-tokens {limit}")
