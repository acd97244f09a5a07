"""vLLM with its default settings, without and with `--quantization pyops`. See docs/vllm.md.

python -m benchmarks.inside_vllm                               # seeded weights at gpt-oss-20b's size
python -m benchmarks.inside_vllm --model openai/gpt-oss-20b
"""

import argparse
import multiprocessing
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks import seeded_model

BATCHES, PROMPT_TOKENS, LONG_TOKENS, DECODE_STEPS, SERVED_REQUESTS = (1, 16, 64), 1024, 8192, 256, 512


def write_seeded(size: str, folder: Path, device: str = "cuda") -> None:
    from transformers import GptOssConfig

    seeded_model.write_checkpoint(seeded_model.build(size, torch.device(device)), size, folder)
    options = {"architectures": ["GptOssForCausalLM"], "quantization_config": {"quant_method": "mxfp4"}}
    GptOssConfig(**seeded_model.SIZES[size], **options, dtype="bfloat16").save_pretrained(folder)


def time_calls(
    seconds: Callable[[list[list[int]], int], float],
    new_prompts: Callable[..., list[list[int]]],
    *,
    batches: Sequence[int],
    short: int,
    steps: int,
    lengths: Sequence[int],
) -> dict[str, float]:
    """Decoding, as a call for `short + steps` new tokens less one for `short`; and the first token at each length."""
    figures = {}
    for batch in batches:
        prompts = new_prompts(batch)
        seconds(prompts, short)  # From now on they are in the prefix cache, and cost two calls the same.
        steps_s = statistics.median(seconds(prompts, short + steps) - seconds(prompts, short) for _ in range(3))
        figures[f"Decode, batch {batch}, tokens/s"] = batch * steps / steps_s
    for length in lengths:
        times_s = [seconds(new_prompts(1, length), 1) for _ in range(7)]
        figures[f"First token after {length}, ms"] = 1e3 * statistics.median(times_s)
    return figures


def measure(**options: Any) -> dict[str, float]:
    from vllm import LLM, SamplingParams

    llm, ids = LLM(skip_tokenizer_init=True, **options), random.Random(0)
    vocabulary = range(llm.model_config.get_vocab_size())

    def new_prompts(batch: int, length: int = PROMPT_TOKENS) -> list[list[int]]:
        return [ids.choices(vocabulary, k=length) for _ in range(batch)]

    def seconds(prompts: list[list[int]], num_new: int) -> float:
        sampling, start = SamplingParams(max_tokens=num_new, ignore_eos=True, detokenize=False), time.perf_counter()
        llm.generate(prompts, sampling, use_tqdm=False)
        return time.perf_counter() - start

    lengths = PROMPT_TOKENS, LONG_TOKENS
    figures = time_calls(seconds, new_prompts, batches=BATCHES, short=16, steps=DECODE_STEPS, lengths=lengths)
    seconds(new_prompts(SERVED_REQUESTS), 40)  # Triton compiles for each new kind of step.
    name = f"{SERVED_REQUESTS} requests of {PROMPT_TOKENS} + {PROMPT_TOKENS}, new tokens/s"
    figures[name] = SERVED_REQUESTS * PROMPT_TOKENS / seconds(new_prompts(SERVED_REQUESTS), PROMPT_TOKENS)
    llm.llm_engine.engine_core.shutdown()
    return figures


def in_new_process(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Only a process's end frees all of the GPU."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments, **options).result()


def table(stock: dict[str, float], ours: dict[str, float], engine: str = "vLLM") -> str:
    lines = [f"| Case | {engine} | With pyops | Gain |", "|---|---|---|---|"]
    for case, before in stock.items():
        after, is_time = ours[case], case.endswith("ms")
        figures = " | ".join(format(value, ".1f" if is_time else ",.0f") for value in (before, after))
        lines.append(f"| {case} | {figures} | {before / after if is_time else after / before:.2f} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", help="a checkpoint, in place of seeded weights")
    source.add_argument("--size", choices=seeded_model.SIZES, default="20b", help="of the seeded weights")
    parser.add_argument("--kv-cache-gb", type=float, help="by default, vLLM takes most of the free memory")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error(f"timing needs a CUDA GPU, and torch {torch.__version__} finds none")
    import vllm

    with tempfile.TemporaryDirectory() as folder:
        if not args.model:
            in_new_process(write_seeded, args.size, Path(folder))
        cache_bytes = int(args.kv_cache_gb * 1e9) if args.kv_cache_gb else None
        options = {"model": args.model or folder, "kv_cache_memory_bytes": cache_bytes}
        stock, ours = (in_new_process(measure, quantization=each, **options) for each in (None, "pyops"))
    print(f"\n{torch.cuda.get_device_name()}, vLLM {vllm.__version__}, torch {torch.__version__}\n")
    print(table(stock, ours))


if __name__ == "__main__":
    main()
