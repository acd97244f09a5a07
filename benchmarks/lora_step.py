"""A step of LoRA on GPT-OSS: transformers' dequantised model, and pyops' with its experts in MXFP4.

python -m benchmarks.lora_step    # gpt-oss-20b's size; transformers' weights take 42 GB
python -m benchmarks.lora_step --size small --device cpu --attention eager --tokens 256    # checks the script anywhere
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Mxfp4Config, PreTrainedModel
from trl.trainer import add_fused_lm_head

from benchmarks.inside_vllm import in_new_process, write_seeded
from benchmarks.seeded_model import SIZES
from pyops.integrations.transformers import from_pretrained

_OURS, _WARM_STEPS, _TIMED_STEPS = "pyops", 2, 3


def load(source: str, attention: str, device: str) -> PreTrainedModel:
    if attention == _OURS:
        return from_pretrained(source, device=device)
    options = {"quantization_config": Mxfp4Config(dequantize=True), "dtype": torch.bfloat16, "device_map": device}
    return AutoModelForCausalLM.from_pretrained(source, attn_implementation=attention, **options)


def measure(source: str, attention: str, device: str, length: int) -> str:
    """The table's cells for one model on one sequence."""
    model = load(source, attention, device)
    add_fused_lm_head(model)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    torch.manual_seed(0)  # The same adapters for every model, so that their losses compare.
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-3)
    ids = torch.randint(model.config.vocab_size, (1, length), generator=torch.Generator().manual_seed(0)).to(device)
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()

    losses, times_s = [], []
    for _ in range(_WARM_STEPS + _TIMED_STEPS):
        start = time.perf_counter()
        loss = model(input_ids=ids, labels=ids, fused_lm_head=True).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # Waits for the whole step.
        times_s.append(time.perf_counter() - start)
    peak = f"{torch.cuda.max_memory_allocated() / 1e9:.1f}" if device == "cuda" else ""
    return f"{length / statistics.median(times_s[_WARM_STEPS:]):,.0f} | {peak} | {losses[0]:.3f} to {losses[-1]:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", help="a checkpoint in MXFP4, in place of seeded weights")
    source.add_argument("--size", choices=SIZES, default="20b", help="of the seeded weights")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tokens", type=int, nargs="+", default=[4096, 32768], help="default: %(default)s")
    parser.add_argument(
        "--attention", nargs="*", default=["flex_attention", "eager"], help="transformers' own; default: %(default)s"
    )
    args = parser.parse_args()
    if min(args.tokens) < 2:
        parser.error("--tokens must be at least 2, for one token to predict another")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("no CUDA GPU is available: try --size small --device cpu --attention eager --tokens 256")

    machine = torch.cuda.get_device_name() if args.device == "cuda" else "CPU"
    print(f"{machine}, torch {torch.__version__}, transformers {transformers.__version__}\n")
    print("| Tokens | Model | Tokens/s | Peak GB | Loss, first step to last |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        if not args.model:
            in_new_process(write_seeded, args.size, Path(folder), args.device)
        for attention in _OURS, *args.attention:
            for length in args.tokens:
                try:
                    cells = in_new_process(measure, args.model or folder, attention, args.device, length)
                except Exception as failure:  # Most often, it does not fit.
                    cells = f"{failure!r:.160} | |"
                name = attention if attention == _OURS else f"transformers, {attention}"
                print(f"| {length} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
