"""Prints results as Markdown."""

import statistics
from collections.abc import Callable, Iterable

from benchmarks.loading.measure import Result, Sample

UNKNOWN = "unknown"


def print_table(columns: list[str], results: list[Result], cells: Callable[[Result], list[str]]) -> None:
    """A row for each result: its name, then `cells` if it has samples. Below them, why any has none."""
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for result in results:
        row = [result.contender.name, *(cells(result) if result.samples else [_status(result)])]
        print(f"| {' | '.join(row + [''] * (len(columns) - len(row)))} |", flush=True)
    print_notes(f"{r.contender.name} {_status(r)}: {r.skipped or r.failure}" for r in results if not r.samples)


def print_notes(notes: Iterable[str]) -> None:
    if lines := [f"- {note}" for note in notes]:
        print("", *lines, sep="\n", flush=True)


def spread(result: Result, figure: Callable[[Sample], float], spec: str) -> str:
    """The median, with the range."""
    values = [figure(sample) for sample in result.samples]
    return f"{statistics.median(values):{spec}} ({min(values):{spec}} to {max(values):{spec}})"


def peak(result: Result, unit_bytes: float) -> str:
    """The highest of all the loads."""
    peaks = [sample.peak_bytes for sample in result.samples if sample.peak_bytes is not None]
    return f"{max(peaks) / unit_bytes:,.1f}" if peaks else UNKNOWN


def _status(result: Result) -> str:
    return "skipped" if result.skipped else "failed"
