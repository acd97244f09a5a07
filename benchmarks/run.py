"""Choose the cases and run them on the current GPU."""

import contextlib
import platform
from collections.abc import Callable, Sequence
from importlib import metadata

import torch

import pyops
from benchmarks import attention, cliffs, host, norm, options, rope, routing
from benchmarks.cases import Case
from benchmarks.measure import measure, record_failure
from benchmarks.peers import TESTED_VERSIONS
from benchmarks.results import OURS, Results, Row

CASES: dict[str, Sequence[Case]] = {
    "prefill": attention.PREFILL,
    "decode": attention.DECODE,
    "dense": attention.DENSE,
    "head128": attention.HEAD_128,
    "cliffs": cliffs.CLIFFS,
    "options": [*options.OPTIONS, *rope.ROPE],
    "norm": norm.NORM,
    "route": routing.ROUTE,
}
SECTIONS = [*CASES, "host"]


def select(sections: Sequence[str], text: str) -> list[Row]:
    """Empty rows for the cases in `sections`, or in all, whose names contain `text`."""
    if unknown := [section for section in sections if section not in SECTIONS]:
        raise ValueError(f"unknown section '{unknown[0]}'; expected any of {', '.join(SECTIONS)}")
    names = {section: [case.name for case in cases] for section, cases in CASES.items()}
    names["host"] = list(host.eager_calls(torch.device("cpu")))
    rows = [Row(section, name) for section in dict.fromkeys(sections or SECTIONS) for name in names[section]]
    if not (chosen := [row for row in rows if text in row.case]):
        raise ValueError(f"no case in {', '.join(sections or SECTIONS)} has '{text}' in its name")
    return chosen


def start() -> Results:
    versions = {OURS: pyops.__version__, "torch": str(torch.__version__), "Python": platform.python_version()}
    for distribution in "triton", *TESTED_VERSIONS:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[distribution] = metadata.version(distribution)
    return Results(torch.cuda.get_device_name(), versions)


def _measure_host(row: Row, device: torch.device) -> None:
    calls: dict[str, Callable[[], object]] = {"torch.add": host.yardstick(device)}
    calls[OURS] = host.eager_calls(device)[row.case]
    for name, call in calls.items():
        try:
            row.samples_us[name] = host.host_samples_us(call)
        except Exception as failure:
            record_failure(row, name, failure, device)


@torch.no_grad()
def run(row: Row, results: Results) -> None:
    """Measures one of `select`'s rows into `results`."""
    device = torch.device("cuda")
    results.rows.append(row)
    if row.section == "host":
        _measure_host(row, device)
        return
    case = next(case for case in CASES[row.section] if case.name == row.case)
    try:
        measure(case, row, results.skipped, device)
    except torch.OutOfMemoryError as failure:
        record_failure(row, "inputs", failure, device)
    torch.cuda.empty_cache()
