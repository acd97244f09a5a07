"""`pyops generate`: streams a reply, then says how fast it came and what computed it."""

import argparse
import logging
import sys
import time
import warnings
from typing import Any

import huggingface_hub
import torch
import transformers
from transformers import PreTrainedConfig
from transformers.generation.streamers import BaseStreamer

from pyops._commands import CommandError, loading, machine, note, text


class _Printer(BaseStreamer):
    """Prints each token as `generate` hands it over, and notes when."""

    def __init__(self, reply: text.Reply) -> None:
        self._reply = reply
        self._start: float | None = None
        self.arrivals_s: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        if self._start is None:  # The first call brings the prompt.
            self._start = time.perf_counter()
            return
        for token_id in value.flatten().tolist():
            self.arrivals_s.append(time.perf_counter() - self._start)
            self._reply.push(token_id)

    def end(self) -> None:
        self._reply.finish()


def _silence_libraries() -> None:
    """Leaves only progress bars, and those only on a terminal. The problems that matter become one-line errors."""
    transformers.logging.set_verbosity(logging.CRITICAL)
    huggingface_hub.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", module="transformers|huggingface_hub")
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()


def _read_prompt(argument: str) -> str:
    try:
        prompt = sys.stdin.read().removesuffix("\n") if argument == "-" else argument
        prompt.encode()
    except UnicodeError:
        raise CommandError("PROMPT is not valid UTF-8") from None
    if not prompt.strip():
        raise CommandError("PROMPT is empty")
    return prompt


def _room_for_reply(prompt_ids: list[int], config: PreTrainedConfig) -> int:
    """The number of tokens that fit after the prompt, which must be one that the model can read."""
    if not prompt_ids:
        raise CommandError("the tokenizer made no tokens of PROMPT")
    if (largest := max(prompt_ids)) >= config.vocab_size:
        raise CommandError(
            f"the tokenizer made id {largest}, but the model's vocabulary has {config.vocab_size} tokens"
        )
    context: int = config.max_position_embeddings
    if len(prompt_ids) >= context:
        raise CommandError(f"PROMPT has {len(prompt_ids)} tokens, which leaves no room in a context of {context}")
    return context - len(prompt_ids)


def _sampling_options(args: argparse.Namespace) -> dict[str, Any]:
    if args.temperature < 1e-5:  # Dividing by less can overflow the logits, and would pick the likeliest token anyway.
        return {"do_sample": False}
    return {"do_sample": True, "temperature": args.temperature, "top_p": args.top_p, "top_k": 0}


def _summary(arrivals_s: list[float], device: torch.device, dtype: torch.dtype) -> str:
    count, first, last = len(arrivals_s), arrivals_s[0], arrivals_s[-1]
    rate = (count - 1) / (last - first) if count > 1 else 1 / first
    path = f"CUDA kernels on {torch.cuda.get_device_name(device)}" if device.type == "cuda" else "CPU path"
    tokens = "1 token" if count == 1 else f"{count} tokens"
    return f"{tokens}, {rate:.1f} tokens/s, first after {first:.2f} s ({path}, {str(dtype).removeprefix('torch.')})"


def run(args: argparse.Namespace) -> None:
    # Whatever can be refused without the weights comes first: they may take minutes to download.
    _silence_libraries()
    prompt = _read_prompt(args.prompt)
    device = machine.choose_device(args.device)
    config = loading.load_config(args.model)
    dtype = loading.choose_dtype(args.dtype, device, config)
    tokenizer = text.load_tokenizer(args.model)
    prompt_ids = text.encode_prompt(tokenizer, prompt, raw=args.raw)
    room = _room_for_reply(prompt_ids, config)
    limit = min(args.max_new_tokens, room)

    printer = _Printer(text.start_reply(tokenizer, prompt_ids, raw=args.raw))
    try:
        model = loading.load_model(args.model, config, device, dtype)
        input_ids = torch.tensor([prompt_ids], device=device)
        if args.seed is None:
            torch.seed()
        else:
            torch.manual_seed(args.seed)
        model.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            max_new_tokens=limit,
            num_beams=1,
            streamer=printer,
            **_sampling_options(args),
        )
    except torch.OutOfMemoryError:
        raise CommandError(f"{device} ran out of memory: try a smaller model or prompt, or --device cpu") from None

    print(f"\n{_summary(printer.arrivals_s, device, dtype)}", flush=True)
    if len(printer.arrivals_s) == limit:
        note("the reply filled the model's context" if limit == room else f"the reply reached --max-new-tokens {limit}")
