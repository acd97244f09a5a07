"""The sections. Each measures, prints its tables and returns its results."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks.loading import contenders, layouts
from benchmarks.loading.checkpoint import Checkpoint
from benchmarks.loading.measure import Case, Result, pinned_copy_rate, race
from benchmarks.loading.table import UNKNOWN, peak, print_notes, print_table, spread

TENSOR_COUNTS = (1000, 10_000, 100_000)
SHARD_COUNTS = (10, 100, 1000)
_TENSORS_A_SHARD = 10
_MIB = 1 << 20


def throughput(model: Checkpoint, device: torch.device, repeats: int, *, cached: bool) -> list[Result]:
    print(f"\n## From {'the page cache' if cached else 'disk'}", flush=True)
    results = race(contenders.everyone(cached=cached), Case(model, device, cached=cached), repeats)
    best_peer_seconds = min((r.seconds for r in results if r.samples and not r.contender.is_ours), default=None)
    limit = pinned_copy_rate(device) if cached and device.type == "cuda" else None

    def cells(result: Result) -> list[str]:
        row = [spread(result, lambda sample: sample.size_bytes / sample.seconds / 1e9, ".2f"), f"{result.seconds:.2f}"]
        if result.contender.is_ours:
            row.append(f"{best_peer_seconds / result.seconds:.2f}" if best_peer_seconds else "no peer ran")
            if limit:
                row.append(f"{model.size_bytes / result.seconds / limit:.0%}")
        return row

    columns = ["Loader", "GB/s: median (range)", "Seconds", "Ratio to the best peer"]
    if limit:
        columns.append(f"Of the pinned copy's {limit / 1e9:.1f} GB/s")
    print_table(columns, results, cells)
    print_notes(doubts(results, cached=cached))
    return results


def doubts(results: list[Result], *, cached: bool) -> Iterator[str]:
    """A note for each contender whose bytes did not come from where the section says."""
    for result in results:
        name = result.contender.name
        shares = [s.disk_bytes / s.size_bytes for s in result.samples if s.disk_bytes is not None]
        if len(shares) < len(result.samples):
            yield f"{name} may have read from anywhere: this kernel does not count reads from disk"
        elif cached and max(shares, default=0) > 0.01:
            yield f"{name} is not a cached figure: one load read {max(shares):.0%} of its bytes from disk"
        elif not cached and min(shares, default=1) < 0.95:
            yield f"{name} is not a disk figure: one load read only {min(shares):.0%} of its bytes from disk"


def scaling(model: Checkpoint, device: torch.device, repeats: int) -> list[Result]:
    print("\n## Scaling\n\nEach tensor is dropped as it comes. Memory is the peak resident, above that after imports.")
    print(f"The first two tables are of the native backend, on tensors of 1 KiB; a shard holds {_TENSORS_A_SHARD}.")

    def series(unit: str, counts: tuple[int, ...], sizes: Callable[[int], tuple[int, int]]) -> list[Result]:
        results, count_of = [], {f"{count:,}": count for count in counts}
        for name, count in count_of.items():
            num_tensors, num_shards = sizes(count)
            with tempfile.TemporaryDirectory(dir=model.folder.parent) as folder:
                checkpoint = Checkpoint(Path(folder), partial(layouts.small_tensors, num_tensors), num_shards)
                checkpoint.write()
                results += race([contenders.ours(name)], Case(checkpoint, device, keep=False), repeats)

        def cells(result: Result) -> list[str]:
            count = count_of[result.contender.name]
            total = spread(result, lambda sample: sample.seconds * 1e3, ",.1f")
            return [total, f"{result.seconds / count * 1e6:,.1f}", peak(result, _MIB), peak(result, 1024 * count)]

        columns = [f"{unit.title()}s", "ms: median (range)", f"µs a {unit}", "Peak MiB", f"KiB a {unit}"]
        print_table(columns, results, cells)
        return results

    by_tensors = series("tensor", TENSOR_COUNTS, lambda count: (count, 1))
    by_shards = series("shard", SHARD_COUNTS, lambda count: (count * _TENSORS_A_SHARD, count))

    backends = ["native", "safetensors", "runai"]
    by_backend = race([contenders.ours(name, name) for name in backends], Case(model, device, keep=False), repeats)
    largest = f"{max(spec.size_bytes for spec in model.layout()) / _MIB:,.1f}"
    print_table(
        ["Backend, on the model", "Seconds: median (range)", "Peak MiB", "Largest tensor, MiB"],
        by_backend,
        lambda result: [spread(result, lambda sample: sample.seconds, ".2f"), peak(result, _MIB), largest],
    )
    return by_tensors + by_shards + by_backend


def share(model: Checkpoint, device: torch.device, repeats: int) -> list[Result]:
    print(f"\n## One rank of {layouts.NUM_RANKS}\n\nThe native backend, from the page cache.", flush=True)
    slicers = {"whole": None, "by rows": layouts.by_rows, "by columns": layouts.by_columns}
    results = race([contenders.ours(name, slicer=each) for name, each in slicers.items()], Case(model, device), repeats)

    def cells(result: Result) -> list[str]:
        wanted, read = result.samples[0].size_bytes, result.samples[0].read_bytes
        row = [spread(result, lambda sample: sample.seconds, ".3f"), f"{wanted / 1e9:.3f}"]
        return [*row, UNKNOWN if read is None else f"{read / wanted:.2f}"]

    print_table(["Slice", "Seconds: median (range)", "GB wanted", "Bytes read over wanted"], results, cells)
    return results


SECTIONS: dict[str, Callable[[Checkpoint, torch.device, int], list[Result]]] = {
    "cached": partial(throughput, cached=True),
    "disk": partial(throughput, cached=False),
    "scaling": scaling,
    "share": share,
}
