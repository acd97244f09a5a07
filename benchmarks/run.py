"""Choose the cases and run them on the current GPU."""

import contextlib
import platform
import re
from collections.abc import Callable, Collection, Sequence
from importlib import metadata

import torch

import pyops
from benchmarks import (
    attention,
    cliffs,
    experts,
    host,
    linear,
    merge,
    norm,
    options,
    rope,
    router,
    routing,
    sampling,
    training,
    uneven,
)
from benchmarks.cases import Case
from benchmarks.measure import GpuFault, measure, record_failure
from benchmarks.peers import TESTED_VERSIONS
from benchmarks.results import OURS, Results, Row

CASES: dict[str, Sequence[Case]] = {
    "prefill": attention.PREFILL,
    "decode": attention.DECODE,
    "dense": attention.DENSE,
    "head128": attention.HEAD_128,
    "cliffs": cliffs.CLIFFS,
    "options": [*options.OPTIONS, *rope.ROPE, *merge.MERGE],
    "training": training.TRAINING,
    "norm": norm.NORM,
    "route": [*routing.ROUTE, *router.ROUTER],
    "route_cliffs": router.ROUTER_CLIFFS,
    "experts": experts.EXPERTS,
    "expert_cliffs": experts.EXPERT_CLIFFS,
    "dense_experts": experts.DENSE_EXPERTS,
    "uneven": uneven.UNEVEN,
    "linear": linear.LINEAR,
    "sample": sampling.SAMPLE,
}
SECTIONS = [*CASES, "host"]
INPUTS = "inputs"  # Stands for the contender when a case cannot be set up.


def select(sections: Sequence[str], pattern: str) -> list[Row]:
    """Empty rows for the cases in `sections`, or in all, whose names contain a match of `pattern`."""
    try:
        matches = re.compile(pattern).search
    except re.error as mistake:
        raise ValueError(f"'{pattern}' is not a regular expression: {mistake}") from None
    if unknown := [section for section in sections if section not in SECTIONS]:
        raise ValueError(f"unknown section '{unknown[0]}'; expected any of {', '.join(SECTIONS)}")
    names = {section: [case.name for case in cases] for section, cases in CASES.items()}
    names["host"] = list(host.eager_calls(torch.device("cpu")))
    rows = [Row(section, name) for section in dict.fromkeys(sections or SECTIONS) for name in names[section]]
    if not (chosen := [row for row in rows if matches(row.case)]):
        raise ValueError(f"no case in {', '.join(sections or SECTIONS)} has '{pattern}' in its name")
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
def run(row: Row, results: Results, without: Collection[str]) -> None:
    """Measures one of `select`'s rows into `results`, leaving out the peers in `without`."""
    device = torch.device("cuda")
    results.rows.append(row)
    try:
        if row.section == "host":
            _measure_host(row, device)
        else:
            case = next(case for case in CASES[row.section] if case.name == row.case)
            measure(case, row, results.skipped, device, without=without)
    except GpuFault:
        raise
    except Exception as failure:
        record_failure(row, INPUTS, failure, device)
    torch.cuda.empty_cache()
