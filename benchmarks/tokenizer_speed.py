"""Times encoding against transformers, with and without fastokens, and streaming at two lengths.

python -m benchmarks.tokenizer_speed [[MODE:]NAME ...]
"""

import argparse
import importlib.util
import inspect
import os
import platform
import statistics
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any
from unittest import mock

import transformers

from pyops.tokenizers import Detokenizer, get_tokenizer

DEFAULT_NAMES = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "google-t5/t5-small",
    "FacebookAI/xlm-roberta-base",
]
MULTILINGUAL = "Příliš žluťoučký kůň 🌶 潮水在中午转向。 مرحبا بالعالم Съешь же ещё этих мягких булок\n"


def make_corpus() -> str:
    """Code and prose from the standard library, with a line in other scripts every 2,000 characters."""
    text = "".join(inspect.getsource(module) for module in (argparse, inspect, statistics, mock))
    return MULTILINGUAL.join(text[start : start + 2000] for start in range(0, len(text), 2000))


def race(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """CPU seconds per call. The calls take turns, so that a busy spell of the machine slows them alike."""
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for round_ in range(rounds + 1):
        for name in list(calls)[:: 1 if round_ % 2 else -1]:
            start = time.process_time()
            calls[name]()
            seconds[name].append(time.process_time() - start)
    return {name: values[1:] for name, values in seconds.items()}  # the first round warms up


def summary(seconds: list[float], count: int) -> str:
    """The median in microseconds, with half the interquartile range."""
    low, median, high = (value / count * 1e6 for value in statistics.quantiles(seconds, n=4))
    return f"{median:,.1f} ± {(high - low) / 2:,.1f}"


def load(name: str, mode: str, *, fastokens: bool) -> Any:
    with mock.patch.dict(os.environ, PYOPS_USE_FASTOKENS=str(int(fastokens))):
        return get_tokenizer(name, tokenizer_mode=mode)


def time_encoding(name: str, ours: Any, corpus: str, rounds: int) -> None:
    contenders = {"transformers": transformers.AutoTokenizer.from_pretrained(name, truncation_side="left"), "hf": ours}
    if importlib.util.find_spec("fastokens"):
        contenders["fastokens"] = load(name, "hf", fastokens=True)

    def cut(size: int, count: int) -> list[str]:
        return [corpus[start : start + size] for start in range(0, size * count, size)]

    cases: dict[str, tuple[list[Any], Callable[[Any, Any], Any]]] = {
        "encode, 60 characters": (cut(60, 300), lambda t, text: t.encode(text)),
        "encode, 4,000": (cut(4000, 10), lambda t, text: t.encode(text)),
        "encode, 100,000": (cut(100_000, 1), lambda t, text: t.encode(text)),
        "encode, 4,000, truncated": (cut(4000, 10), lambda t, text: t.encode(text, truncation=True, max_length=512)),
        "encode, 60, with stride": (cut(60, 300), lambda t, text: t.encode(text, stride=0)),
        "call, 60 characters": (cut(60, 300), lambda t, text: t(text)["input_ids"]),
        "call, pair of 60": (cut(60, 300), lambda t, text: t(text, text)["input_ids"]),
        "call, 60, with stride": (cut(60, 300), lambda t, text: t(text, stride=0)["input_ids"]),
        "call, batch of 64 x 1,000": ([cut(1000, 64)], lambda t, texts: t(texts)["input_ids"]),
    }
    for case, (inputs, encode) in cases.items():
        calls = {key: lambda t=t, e=encode, i=inputs: [e(t, item) for item in i] for key, t in contenders.items()}
        expected = calls["transformers"]()
        for key, call in calls.items():
            if call() != expected:
                raise SystemExit(f"{name}, {case}: {key} gives other ids than transformers")
        seconds = race(calls, rounds)
        cells = [summary(seconds["transformers"], len(inputs))]
        for key in ("hf", "fastokens"):
            if key in seconds:
                ratio = statistics.median(a / b for a, b in zip(seconds[key], seconds["transformers"], strict=True))
                cells += summary(seconds[key], len(inputs)), f"{ratio:.2f}"
            else:
                cells += "not installed", ""
        print(f"| {name} | {case} | {' | '.join(cells)} |", flush=True)


def time_streaming(name: str, tokenizer: Any, corpus: str, rounds: int) -> None:
    # Both streams get the same 1,000 tokens each round: one is new every time, the other has had 100,000 already.
    block = tokenizer.encode(corpus[:20_000], add_special_tokens=False)[:1000]

    def stream(detokenizer: Detokenizer, ids: list[int]) -> str:
        return "".join(map(detokenizer.push, ids))

    long = Detokenizer(tokenizer)
    if stream(long, block * 100) + long.finish() != tokenizer.decode(block * 100, skip_special_tokens=True):
        raise SystemExit(f"{name}: the streamed text is not that of decode")
    calls = {"short": lambda: stream(Detokenizer(tokenizer), block), "long": lambda: stream(long, block)}
    seconds = race(calls, rounds)
    ratio = statistics.median(a / b for a, b in zip(seconds["long"], seconds["short"], strict=True))
    cells = [summary(seconds[key], len(block)) for key in calls]
    print(f"| {name} | {' | '.join(cells)} | {ratio:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=DEFAULT_NAMES, help="folders or hub ids; the mode defaults to hf")
    parser.add_argument("--rounds", type=int, default=21, help="timed rounds of each case, 2 or more")
    parser.add_argument("--only", choices=["encoding", "streaming"])
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()

    packages = [name for name in ("transformers", "tokenizers", "fastokens") if importlib.util.find_spec(name)]
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}, {versions}")
    corpus = make_corpus()
    targets = [(mode or "hf", name) for mode, _, name in (target.rpartition(":") for target in args.names)]
    loaded = [(mode, name, load(name, mode, fastokens=False)) for mode, name in targets]

    if args.only != "streaming":
        print(
            "\n| Tokenizer | Case | transformers µs | hf µs | ratio | with fastokens µs | ratio |\n" + "|---" * 7 + "|"
        )
        for mode, name, tokenizer in loaded:
            if mode == "hf":
                time_encoding(name, tokenizer, corpus, args.rounds)
    if args.only != "encoding":
        print("\n| Tokenizer | µs a token, first 1,000 | after 100,000 | ratio |\n|---|---|---|---|")
        for mode, name, tokenizer in loaded:
            time_streaming(f"{mode}:{name}", tokenizer, corpus, args.rounds)


if __name__ == "__main__":
    main()
