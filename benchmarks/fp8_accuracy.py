"""What `dense_dtype=torch.float8_e4m3fn` costs in accuracy, on trained models whose projections are rounded that way.

python -m benchmarks.fp8_accuracy                                  # SmolLM2 and Granite, on the CPU
python -m benchmarks.fp8_accuracy --model FOLDER --text book.txt --device cuda
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from pyops.gpt_oss._formats import from_fp8, to_fp8

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"]

_ATTENTION, _VOCABULARY = ("q_proj", "k_proj", "v_proj", "o_proj"), ("lm_head",)
# The activations' dtype, and the projections that are rounded. The first is what the others are compared with.
VARIANTS = {
    "fp32": (torch.float32, ()),
    "bf16": (torch.bfloat16, ()),
    "bf16, both in FP8": (torch.bfloat16, _ATTENTION + _VOCABULARY),
    "fp32, attention in FP8": (torch.float32, _ATTENTION),
    "fp32, vocabulary in FP8": (torch.float32, _VOCABULARY),
}


class Row(NamedTuple):
    variant: str
    mean_kl: float  # of this variant's distribution from fp32's, in nats a token
    p99_kl: float
    top_1: float  # the share of tokens after which both find the same one likeliest
    perplexity: float


def round_to_fp8(model: nn.Module, names: Sequence[str]) -> None:
    """Each gets a new parameter, so that a tied embedding keeps its values, as in `GptOss`."""
    modules = [(path.rpartition(".")[2], module) for path, module in model.named_modules()]
    for name in names:
        if not (found := [module for last, module in modules if last == name]):
            raise SystemExit(f"{type(model).__name__} has no projection named {name}")
        for module in found:
            [rounded] = from_fp8(*to_fp8(module.weight))
            module.weight = nn.Parameter(rounded.to(module.weight.dtype))


@torch.no_grad()
def compare(source: str, passages: Tensor) -> Iterator[Row]:
    exact = None
    for variant, (dtype, rounded) in VARIANTS.items():
        model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype).to(passages.device)
        round_to_fp8(model, rounded)
        logprobs = torch.cat([model(ids[None, :-1]).logits[0].float().log_softmax(1) for ids in passages])
        del model
        exact = logprobs if exact is None else exact
        kl = (exact.exp() * (exact - logprobs)).sum(1)
        top_1 = (logprobs.argmax(1) == exact.argmax(1)).float().mean()
        perplexity = logprobs.gather(1, passages[:, 1:].reshape(-1, 1)).mean().neg().exp()
        yield Row(variant, *(each.item() for each in (kl.mean(), kl.quantile(0.99), top_1, perplexity)))


def cut_passages(ids: Sequence[int], count: int, length: int) -> Tensor:
    """Evenly spread over the text. Each has one more token, which is only predicted."""
    if (step := len(ids) // count) <= length:
        raise SystemExit(f"the text has {len(ids)} tokens, too few for {count} passages of {length}")
    return torch.tensor(ids).unfold(0, length + 1, step)[:count]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", nargs="+", default=MODELS, help="folders or hub ids; default: SmolLM2 and Granite")
    add("--text", type=Path, help="a UTF-8 file; default: the Python language reference that pydoc carries")
    add("--passages", type=int, default=8, help="default: %(default)s")
    add("--tokens", type=int, default=512, help="in each passage; default: %(default)s")
    add("--device", default="cpu", help="default: %(default)s")
    args = parser.parse_args(argv)
    if min(args.passages, args.tokens) < 1:
        parser.error("--passages and --tokens must be positive")
    text = args.text.read_text("utf-8-sig") if args.text else "\n".join(topics.values())

    print(f"| Model | Run as | Mean KL | 99th percentile | Top-1 agreement | Perplexity |\n{'|---' * 6}|")
    for source in args.model:
        ids = AutoTokenizer.from_pretrained(source).encode(text, verbose=False)
        for row in compare(source, cut_passages(ids, args.passages, args.tokens).to(args.device)):
            figures = f"{row.mean_kl:.4f} | {row.p99_kl:.3f} | {row.top_1:.1%} | {row.perplexity:.2f}"
            print(f"| {Path(source).name} | {row.variant} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
