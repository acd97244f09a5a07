"""What `pyops generate` and `pyops chat` share: finding and loading a model, and streaming its replies."""

import argparse
import logging
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import huggingface_hub
import torch
import transformers

from pyops.cli import _machine as machine
from pyops.cli import _text as text
from pyops.cli._errors import CommandError, note, reported_as
from pyops.cli._gpt_oss import GptOssModel
from pyops.cli._model import Model, choose_dtype, find_settings
from pyops.cli._prompt import Prompter
from pyops.cli._sampling import Sampling
from pyops.gpt_oss import is_original_layout
from pyops.loader import CheckpointError, Settings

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


def _patched_model(source: str, settings: Settings) -> Model:
    from pyops.cli._patched import PatchedModel  # transformers' models take seconds to import.

    return PatchedModel(source, settings)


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


def _summary(arrivals_s: list[float], device: torch.device, dtype: torch.dtype) -> str:
    count, first, last = len(arrivals_s), arrivals_s[0], arrivals_s[-1]
    rate = (count - 1) / (last - first) if count > 1 else 1 / first
    path = f"CUDA kernels on {torch.cuda.get_device_name(device)}" if device.type == "cuda" else "CPU path"
    tokens = "1 token" if count == 1 else f"{count} tokens"
    return f"{tokens}, {rate:.1f} tokens/s, first after {first:.2f} s ({path}, {str(dtype).removeprefix('torch.')})"


class Session:
    """Until `load`, it has read only the model's settings and tokenizer.

    Attributes:
        generation: the contents of generation_config.json.
        stops: the texts that end an answer.
    """

    def __init__(self, args: argparse.Namespace) -> None:
        _silence_libraries()
        self._device = machine.choose_device(args.device)
        self._source = source = os.path.expanduser(args.model)
        settings = find_settings(source)
        is_original = is_original_layout(settings.config)
        is_gpt_oss = is_original or settings.config.get("model_type") == "gpt_oss"
        with reported_as(f"cannot load {source}"):
            self._model: Model = GptOssModel(source, settings) if is_gpt_oss else _patched_model(source, settings)
        self._tokenizer = text.load_tokenizer(text.tokenizer_of_original(source) if is_original else source, is_gpt_oss)
        self._dtype = choose_dtype(args.dtype, self._device, self._model)
        self._max_new_tokens: int | None = args.max_new_tokens
        self.prompter = Prompter(self._tokenizer, self._model, args)
        # OpenAI's layout has no such file. The one that was released beside it says this.
        self.generation = settings.generation or {"do_sample": is_original}
        self.stops: list[str] = list(args.stop)

    def load(self) -> None:
        with reported_as(f"cannot load the weights of {self._source}"), _running_on(self._device):
            try:
                self._model.load(self._device, self._dtype)
            except CheckpointError as error:
                message = str(error)
                for advice, reworded in _REWORDED_ADVICE.items():
                    message = message.replace(advice, reworded)
                raise CheckpointError(message) from error

    def reply(self, prompt_ids: list[int], sampling: Sampling, is_cancelled: Callable[[], bool] = lambda: False) -> str:
        """Streams a reply, says how fast it came and what computed it, and returns its answer."""
        room = self._model.context - len(prompt_ids)
        limit = min(self._max_new_tokens or room, room)
        reply = text.start_reply(self._tokenizer, prompt_ids, self.stops, is_chat=self.prompter.is_chat)
        # A marker may be left out of the text, where no stop would find it.
        stop_ids = {each for token, each in self._tokenizer.get_added_vocab().items() if token in self.stops}
        arrivals_s: list[float] = []
        start = time.perf_counter()

        def push(token_id: int) -> bool:
            arrivals_s.append(time.perf_counter() - start)
            if token_id in stop_ids:
                return False
            reply.push(token_id)
            return not (reply.is_stopped or is_cancelled())

        with _running_on(self._device):
            self._model.reply(prompt_ids, limit, sampling, push)
        reply.finish()

        print(text.dimmed(f"\n{_summary(arrivals_s, self._device, self._dtype)}"), file=sys.stderr)
        if len(arrivals_s) == limit and not reply.is_stopped:
            cause = "filled the model's context" if limit == room else f"reached --max-new-tokens {limit}"
            note(f"the reply {cause}")
        return reply.answer.rstrip("\n")
