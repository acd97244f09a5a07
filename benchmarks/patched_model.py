"""Time to first token and peak memory of transformers' GPT-OSS, before and after `pyops.patch_transformers`.

    python -m benchmarks.patched_model                             # gpt-oss-20b's size: 42 GB of GPU memory in weights
    python -m benchmarks.patched_model --size small --device cpu   # checks the script anywhere

The weights are seeded random bf16. There is room for one copy only, so the model is measured, patched in place and
measured again. Running out of memory is recorded as a result.
"""

import argparse
import gc
import json
import statistics
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
import transformers
from torch import Tensor
from transformers import AutoModelForCausalLM, GptOssConfig, PreTrainedModel

import pyops
from benchmarks.seeded_model import SIZES

DEFAULT_PROMPT_TOKENS = {"20b": [1024, 8192], "small": [64, 256]}


@dataclass
class Result:
    """One model on one prompt. The measurements stay None if memory ran out, and the peak does on the CPU."""

    model: str
    prompt_tokens: int
    out_of_memory: bool = False
    first_token_ms: float | None = None
    first_token_range_ms: tuple[float, float] | None = None
    peak_gb: float | None = None
    generated: list[int] | None = None
    logits_cosine_to_unpatched: float | None = None


def build_model(size: str, device: torch.device) -> PreTrainedModel:
    """Allocates each weight once, on `device`, and fills it there."""
    config = GptOssConfig(head_dim=64, num_experts_per_tok=4, sliding_window=128, **SIZES[size])
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device=device).eval().requires_grad_(False)
    # Its frequencies are buffers, which `to_empty` left uninitialised.
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)

    generator = torch.Generator(device).manual_seed(0)
    for name, parameter in model.named_parameters():
        if name.endswith("norm.weight"):
            parameter.fill_(1.0)
        else:
            parameter.normal_(std=config.initializer_range, generator=generator)
    return model


def generate(model: PreTrainedModel, prompt: Tensor, new_tokens: int) -> tuple[list[int], Tensor]:
    """Greedy tokens and their logits. Both come back on the host, so the GPU has finished."""
    output = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=new_tokens,
        do_sample=False,
        return_dict_in_generate=True,
        output_logits=True,
    )
    return output.sequences[0, prompt.shape[1] :].tolist(), torch.cat(output.logits).cpu()


def measure(
    name: str, model: PreTrainedModel, prompt_tokens: int, new_tokens: int, repeats: int
) -> tuple[Result, Tensor | None]:
    """Returns the measurements and the first token's logits."""
    generator = torch.Generator().manual_seed(prompt_tokens)
    prompt = torch.randint(model.config.vocab_size, (1, prompt_tokens), generator=generator).to(model.device)
    on_gpu = model.device.type == "cuda"
    gc.collect()  # An earlier out-of-memory error's traceback may still hold activations.
    if on_gpu:
        torch.cuda.empty_cache()

    try:
        tokens, logits = generate(model, prompt, new_tokens)  # Also the warm-up.
        if not logits.isfinite().all():
            raise SystemExit(f"the {name} model's logits are not finite after {prompt_tokens} tokens")
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(model.device)
        times_ms = []
        for _ in range(repeats):
            start = time.perf_counter()
            generate(model, prompt, 1)
            times_ms.append((time.perf_counter() - start) * 1e3)
    except torch.OutOfMemoryError:
        return Result(name, prompt_tokens, out_of_memory=True), None

    result = Result(
        name,
        prompt_tokens,
        first_token_ms=statistics.median(times_ms),
        first_token_range_ms=(min(times_ms), max(times_ms)),
        peak_gb=torch.cuda.max_memory_allocated(model.device) / 1e9 if on_gpu else None,
        generated=tokens,
    )
    return result, logits[0]


def table_row(result: Result) -> str:
    def cell(value: float | None, spec: str) -> str:
        return "" if value is None else format(value, spec)

    first_token = "out of memory"
    if result.first_token_range_ms is not None:
        fastest, slowest = result.first_token_range_ms
        first_token = f"{result.first_token_ms:.1f} ({fastest:.1f} to {slowest:.1f})"
    peak, cosine = cell(result.peak_gb, ".1f"), cell(result.logits_cosine_to_unpatched, ".4f")
    return f"| {result.prompt_tokens} | {result.model} | {first_token} | {peak} | {cosine} |"


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=DEFAULT_PROMPT_TOKENS, default="20b")
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--prompt-tokens", type=int, nargs="+", help="default: 1024 8192, or 64 256 for the small size")
    parser.add_argument("--new-tokens", type=int, default=16, help="tokens generated to check the logits")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--json", type=Path, default="build/benchmarks/patched_model.json", help="default: %(default)s")
    args = parser.parse_args()
    args.prompt_tokens = args.prompt_tokens or DEFAULT_PROMPT_TOKENS[args.size]
    if min(*args.prompt_tokens, args.new_tokens, args.repeats) < 1:
        parser.error("--prompt-tokens, --new-tokens and --repeats must be positive")
    if args.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("no CUDA GPU is available: try --size small --device cpu")
    return args


def main() -> None:
    args = parse_args()
    model = build_model(args.size, args.device)
    setup = {
        "size": args.size,
        "weights_gb": round(sum(parameter.nbytes for parameter in model.parameters()) / 1e9, 3),
        "device": torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else args.device.type,
        "unpatched_attention": model.config._attn_implementation,
        "pyops": pyops.__version__,
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }
    print(", ".join(f"{key} {value}" for key, value in setup.items()), end="\n\n")
    print("| Prompt tokens | Model | First token, ms: median (range) | Peak GB | Logits' cosine to unpatched |")
    print("|---|---|---|---|---|")

    results = []
    unpatched_logits = {}
    for name in ("unpatched", "patched"):
        if name == "patched":
            pyops.patch_transformers(model)
        for prompt_tokens in args.prompt_tokens:
            result, logits = measure(name, model, prompt_tokens, args.new_tokens, args.repeats)
            if name == "unpatched":
                unpatched_logits[prompt_tokens] = logits
            elif logits is not None and (expected := unpatched_logits[prompt_tokens]) is not None:
                result.logits_cosine_to_unpatched = torch.cosine_similarity(logits, expected, dim=0).item()
            results.append(result)
            print(table_row(result), flush=True)

    args.json.parent.mkdir(parents=True, exist_ok=True)
    args.json.write_text(json.dumps({**setup, "results": [asdict(result) for result in results]}, indent=2) + "\n")
    print(f"\nEvery run that fitted generated {args.new_tokens} tokens with finite logits. Wrote {args.json}.")


if __name__ == "__main__":
    main()
