"""The speed and memory of `pyops.gpt_oss.GptOss`, with seeded weights made on the device. See docs/gpt-oss.md.

python -m benchmarks.gpt_oss                              # every row, at both released sizes
python -m benchmarks.gpt_oss --size 20b --batch 1 --rows decode fp8 --profile
python -m benchmarks.gpt_oss --size small --device cpu    # checks the script anywhere
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

import pyops
from benchmarks import seeded_model
from benchmarks.results import LIMIT_BYTES_PER_US
from pyops.gpt_oss import GptOss

ROWS = ["decode", "invariant", "prefill", "long", "load", "fp8", "transformers"]
SAMPLING = {"temperature": 1.0, "seed": 0, "stop_ids": ()}
# The defaults of these options at the released sizes, and at the small one.
LENGTHS = {
    "prompt_tokens": (1024, 24),
    "new_tokens": (256, 16),
    "prefill_tokens": (8192, 64),
    "long_tokens": (100_000, 200),
}

_TRANSFORMERS_NEW_TOKENS = 32
_PROFILED_STEPS = 16
_LEAST_CHANGE = 0.7  # of the change that experts chosen at random would show


@dataclass
class Row:
    """Times are medians. What a row does not measure is None."""

    size: str
    name: str
    total_s: float
    total_range_s: tuple[float, float]
    tokens_per_s: float | None = None  # new tokens over the whole call's time; for a prefill, the prompt's
    first_token_ms: float | None = None
    step_us: float | None = None
    decode_tokens_per_s: float | None = None  # after the first token
    step_gb: float | None = None
    share_of_limit: float | None = None
    experts_changed: float | None = None
    experts_read: float | None = None
    peak_gb: float | None = None
    reserved_gb: float | None = None


_COLUMNS = {
    "tokens_per_s": ("Tokens/s, whole call", ".1f"),
    "decode_tokens_per_s": ("After the first", ".1f"),
    "first_token_ms": ("First, ms", ".1f"),
    "step_us": ("Step, µs", ".0f"),
    "step_gb": ("GB a step", ".2f"),
    "share_of_limit": ("Of 3.0 TB/s", ".0%"),
    "experts_changed": ("Experts changed", ".0%"),
    "experts_read": ("Experts read", ".1f"),
    "peak_gb": ("Peak GB", ".2f"),
    "reserved_gb": ("Reserved GB", ".2f"),
}


def timed(call: Callable[[], object], repeats: int) -> list[float]:
    """After one call that is not timed, which captures any graphs. A call must wait for its results."""
    times_s = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        call()
        times_s.append(time.perf_counter() - start)
    return times_s[1:]


class Bench:
    """The rows of one size."""

    def __init__(self, size: str, args: argparse.Namespace) -> None:
        self.size, self.args, self.device = size, args, args.device
        self.lengths = {name: getattr(args, name) or both[size == "small"] for name, both in LENGTHS.items()}

    def rows(self) -> Iterator[Row]:
        chosen, has_room_twice = self.args.rows, self.size != "120b"
        if set(chosen) - {"fp8", "transformers"} or (self.args.profile and "fp8" not in chosen):
            self._reset_memory()
            model = seeded_model.build(self.size, self.device)
            for batch in self.args.batch if "decode" in chosen else ():
                yield self.decode(model, batch)
            for batch in self.args.batch if "invariant" in chosen else ():
                yield self.decode(model, batch, "invariant ", batch_invariant=True)
            if "prefill" in chosen:
                yield self.prefill(model)
            if "long" in chosen:
                yield self.long(model)
            if "load" in chosen and has_room_twice:
                yield self.load(model)
            if self.args.profile:
                self.print_profile(model)
            del model
        if "fp8" in chosen:
            self._reset_memory()
            model = seeded_model.build(self.size, self.device, torch.float8_e4m3fn)
            for batch in self.args.batch:
                yield self.decode(model, batch, "fp8 ")
            if self.args.profile:
                self.print_profile(model, " with FP8 projections")
            del model
        if "transformers" in chosen and has_room_twice:
            yield self.transformers()

    def decode(self, model: GptOss, batch: int, kind: str = "", **options: bool) -> Row:
        length, count = self.lengths["prompt_tokens"], self.lengths["new_tokens"]
        prompts = self._prompts(batch, length)
        self._reset_memory(model)
        traffic = self._checked_routing(model, prompts)
        first_s = timed(lambda: model.generate(prompts, 1, **SAMPLING, **options), self.args.repeats)
        total_s = timed(lambda: model.generate(prompts, count, **SAMPLING, **options), self.args.repeats)
        row = self._decode_row(f"{kind}batch {batch}, {length} + {count} tokens", batch, count, first_s, total_s)
        return self._with_traffic(row, model, batch, length + count / 2, traffic)

    def prefill(self, model: GptOss) -> Row:
        length = self.lengths["prefill_tokens"]
        prompts = self._prompts(1, length)
        self._reset_memory(model)
        row = self._row(f"prefill {length}", timed(lambda: model.generate(prompts, 1, **SAMPLING), self.args.repeats))
        row.tokens_per_s, row.first_token_ms = length / row.total_s, row.total_s * 1e3
        return row

    def long(self, model: GptOss) -> Row:
        """Through `stream`, since the difference of two calls would drown in the prefill's noise."""
        length, count = self.lengths["long_tokens"], self.lengths["new_tokens"]
        [prompt], first_s = self._prompts(1, length), []
        self._reset_memory(model)
        traffic = self._checked_routing(model, [prompt])

        def call() -> list[int]:
            start = time.perf_counter()
            tokens = model.stream(prompt, count, **SAMPLING)
            next(tokens)
            first_s.append(time.perf_counter() - start)
            return list(tokens)

        total_s = timed(call, self.args.repeats)
        row = self._decode_row(f"batch 1, {length} + {count} tokens", 1, count, first_s[1:], total_s)
        return self._with_traffic(row, model, 1, length + count / 2, traffic)

    def load(self, model: GptOss) -> Row:
        """From the page cache. The seeded model stays, to check each load against, and is left out of the peak."""
        weights, times_s = model.state_dict(), []
        with tempfile.TemporaryDirectory() as folder:
            seeded_model.write_checkpoint(model, self.size, Path(folder))
            for _ in range(self.args.repeats):
                self._reset_memory(model)
                held = self._peaks_gb()
                start = time.perf_counter()
                loaded = GptOss.from_pretrained(folder, device=self.device, backend=self.args.backend, progress=False)
                self._synchronize()
                times_s.append(time.perf_counter() - start)
                peaks = {name: peak - held[name] for name, peak in self._peaks_gb().items()}
                if not all(torch.equal(tensor, weights[name]) for name, tensor in loaded.state_dict().items()):
                    raise SystemExit("the loaded weights differ from those written")
                del loaded
        size_gb = sum(tensor.nbytes for tensor in weights.values()) / 1e9
        return self._row(f"load {size_gb:.1f} GB, backend {self.args.backend}", times_s, peaks)

    def transformers(self) -> Row:
        """Unpatched, with seeded bf16 experts, and fewer new tokens."""
        import transformers  # It takes seconds.

        from benchmarks.patched_model import build_model

        length, count = self.lengths["prompt_tokens"], min(self.lengths["new_tokens"], _TRANSFORMERS_NEW_TOKENS)
        self._reset_memory()
        model, prompt = build_model(self.size, self.device), torch.tensor(self._prompts(1, length), device=self.device)
        options = {"attention_mask": torch.ones_like(prompt), "do_sample": True, "temperature": 1.0, "top_k": 0}

        def times_s(new_tokens: int) -> list[float]:
            lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
            return timed(lambda: model.generate(prompt, **lengths, **options).tolist(), self.args.repeats)

        name = f"transformers {transformers.__version__}, batch 1, {length} + {count} tokens"
        return self._decode_row(name, 1, count, times_s(1), times_s(count))

    def print_profile(self, model: GptOss, kind: str = "") -> None:
        """Kernels overlap under dependent launch, and count their waits, so their times add up to more than a step."""
        [prompt], on_gpu = self._prompts(1, self.lengths["prompt_tokens"]), self.device.type == "cuda"
        tokens = model.stream(prompt, 3 * _PROFILED_STEPS, **SAMPLING)
        list(islice(tokens, _PROFILED_STEPS))
        self._synchronize()
        with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
            list(islice(tokens, _PROFILED_STEPS))
            self._synchronize()
        kernels = [
            (event.self_device_time_total if on_gpu else event.self_cpu_time_total, event.count, event.key)
            for event in profiler.key_averages()
            if event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU)
        ]
        print(f"\nA decode step of {self.size}{kind} at batch 1, averaged over {_PROFILED_STEPS}:\n")
        print("| µs a step | Calls | µs each | Kernel |\n|---|---|---|---|")
        for us, calls, name in sorted(kernels, reverse=True):
            short = name.removeprefix("void ").replace("(anonymous namespace)::", "").replace("at::native::", "")[:110]
            print(f"| {us / _PROFILED_STEPS:.1f} | {calls / _PROFILED_STEPS:g} | {us / calls:.1f} | `{short}` |")
        us, calls = (sum(kernel[column] for kernel in kernels) / _PROFILED_STEPS for column in (0, 1))
        print(f"| {us:.1f} | {calls:g} | | All |\n", flush=True)

    def _prompts(self, batch: int, length: int) -> list[list[int]]:
        vocab_size = seeded_model.SIZES[self.size]["vocab_size"]
        return torch.randint(vocab_size, (batch, length), generator=torch.Generator().manual_seed(0)).tolist()

    def _checked_routing(self, model: GptOss, prompts: list[list[int]]) -> seeded_model.Traffic:
        traffic = seeded_model.watch_routing(model, prompts)
        at_random = 1 - model.config.num_experts_per_tok / model.config.num_local_experts
        if traffic.changed < _LEAST_CHANGE * at_random:
            raise SystemExit(f"only {traffic.changed:.0%} of the experts change between tokens, not {at_random:.0%}")
        return traffic

    def _row(self, name: str, times_s: list[float], peaks: dict[str, float] | None = None) -> Row:
        spread = min(times_s), max(times_s)
        return Row(self.size, name, statistics.median(times_s), spread, **(peaks or self._peaks_gb()))

    def _decode_row(self, name: str, batch: int, count: int, first_s: list[float], total_s: list[float]) -> Row:
        row, first = self._row(name, total_s), statistics.median(first_s)
        row.tokens_per_s, row.first_token_ms = batch * count / row.total_s, first * 1e3
        row.step_us = (row.total_s - first) / (count - 1) * 1e6
        row.decode_tokens_per_s = batch * 1e6 / row.step_us
        return row

    def _with_traffic(self, row: Row, model: GptOss, batch: int, context: float, traffic: seeded_model.Traffic) -> Row:
        size_bytes = seeded_model.step_bytes(model, batch, context, traffic.experts_read)
        row.step_gb, row.share_of_limit = size_bytes / 1e9, size_bytes / LIMIT_BYTES_PER_US / row.step_us
        row.experts_changed, row.experts_read = traffic
        return row

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def _reset_memory(self, model: GptOss | None = None) -> None:
        if model is not None:
            model.release_memory()
        if self.device.type == "cuda":
            self._synchronize()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self.device)

    def _peaks_gb(self) -> dict[str, float]:
        if self.device.type != "cuda":
            return {}
        peaks = {"peak_gb": torch.cuda.max_memory_allocated, "reserved_gb": torch.cuda.max_memory_reserved}
        return {name: peak(self.device) / 1e9 for name, peak in peaks.items()}


def table_line(row: Row) -> str:
    values = asdict(row)
    seconds = "{:.3f} ({:.3f} to {:.3f})".format(row.total_s, *row.total_range_s)
    cells = ["" if values[name] is None else format(values[name], spec) for name, (_, spec) in _COLUMNS.items()]
    return f"| {' | '.join([row.size, row.name, seconds, *cells])} |"


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--size", nargs="+", choices=seeded_model.SIZES, default=["20b", "120b"], help="default: 20b 120b")
    add("--rows", nargs="*", choices=ROWS, default=ROWS, help="default: all. 120b skips load and transformers")
    add("--batch", nargs="+", type=int, default=[1, 16, 64], help="of decode, invariant and fp8; default: 1 16 64")
    for name, (released, _) in LENGTHS.items():
        add(f"--{name.replace('_', '-')}", type=int, metavar="N", help=f"default: {released}, or fewer if small")
    add("--repeats", type=int, default=3, help="timed calls; default: %(default)s")
    add("--backend", choices=["auto", "native", "safetensors", "runai"], default="auto", help="of the load row")
    add("--profile", action="store_true", help="list a decode step's kernels by time, after the rows")
    add("--device", default="cuda", help="default: %(default)s")
    add("--json", type=Path, default="build/benchmarks/gpt_oss.json", help="default: %(default)s")
    args = parser.parse_args(argv)

    lengths = [length for name in LENGTHS if (length := getattr(args, name)) is not None]
    if min(*args.batch, *lengths, args.repeats) < 1 or args.new_tokens == 1:
        parser.error("--batch, --repeats and the numbers of tokens must be positive, and --new-tokens at least 2")
    kind, _, index = args.device.partition(":")
    if kind not in ("cpu", "cuda") or (index and not index.isdecimal()):
        parser.error(f"--device must be cpu, cuda or cuda:N, got {args.device!r}")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        parser.error(f"there is no GPU {args.device}: try --size small --device cpu")
    args.device = torch.device(kind, int(index or 0)) if kind == "cuda" else torch.device("cpu")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    setup = {
        "device": torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else "cpu",
        "pyops": pyops.__version__,
        "torch": torch.__version__,
    }
    print(", ".join(f"{key} {value}" for key, value in setup.items()), end="; bf16, temperature 1\n\n")
    titles = ["Size", "Row", "Seconds: median (range)", *(title for title, _ in _COLUMNS.values())]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|", flush=True)

    rows = []
    args.json.parent.mkdir(parents=True, exist_ok=True)
    for size in args.size:
        for row in Bench(size, args).rows():
            print(table_line(row), flush=True)
            rows.append(asdict(row))
            args.json.write_text(json.dumps({**setup, "rows": rows}, indent=2) + "\n")


if __name__ == "__main__":
    main()
