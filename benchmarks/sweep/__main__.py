"""Sweep each op's sizes on one GPU, and list the steps that cost more than their work. See docs/benchmarks.md."""

import argparse
import json
import re
import sys
import time
from collections.abc import Sequence
from dataclasses import astuple
from functools import partial
from pathlib import Path

import torch

from benchmarks import run, table
from benchmarks.page import Cells, markdown_table
from benchmarks.sweep.axes import FAMILIES, Axis
from benchmarks.sweep.inputs import Pool
from benchmarks.sweep.search import CLIFF, Point, excess, search
from benchmarks.sweep.timer import ColdTimer

_LEGEND = """\
From `python -m benchmarks.sweep`. N is the size that varies, and `32x2048 q4` is 32 sequences of 2048 keys with four
queries each. Work is the larger size's over the smaller's, and excess the change in time that it does not explain."""


def _parse(argv: Sequence[str]) -> tuple[list[Axis], Path]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    add = parser.add_argument
    add("families", nargs="*", metavar="FAMILY", help=f"{', '.join(FAMILIES)}; default: all")
    add("--filter", default="", metavar="REGEX", help="only the axes whose names contain a match")
    add("--output", type=Path, default=Path("build/benchmarks"), metavar="DIR", help="default: %(default)s")
    args = parser.parse_args(argv)
    if unknown := [family for family in args.families if family not in FAMILIES]:
        parser.error(f"unknown family '{unknown[0]}'; expected any of {', '.join(FAMILIES)}")
    try:
        matches = re.compile(args.filter).search
    except re.error as mistake:
        parser.error(f"'{args.filter}' is not a regular expression: {mistake}")
    axes = [axis for family in dict.fromkeys(args.families or FAMILIES) for axis in FAMILIES[family]]
    if not (chosen := [axis for axis in axes if matches(axis.name)]):
        parser.error(f"no axis has '{args.filter}' in its name")
    if not torch.cuda.is_available():
        parser.error(f"timing needs a CUDA GPU, and torch {torch.__version__} finds none")
    return chosen, args.output


def _measure(axis: Axis, pool: Pool, timer: ColdTimer, size: int) -> Point:
    job = axis.job(size)
    return Point(size, round(timer(job.bind(pool, job.num_calls), job.num_calls), 2), round(job.limit_us, 2))


def _cells(name: str, smaller: Point, larger: Point) -> Cells:
    return {
        "Axis": name,
        "N": f"{smaller.size} → {larger.size}",
        "µs": f"{smaller.us:.1f} → {larger.us:.1f}",
        "Work": f"{larger.limit_us / smaller.limit_us:.2f}",
        "Excess": f"{excess(smaller, larger):.2f}",
    }


@torch.no_grad()
def main(argv: Sequence[str]) -> None:
    axes, output = _parse(argv)
    output.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    started, pool, timer = time.monotonic(), Pool(torch.device("cuda")), ColdTimer()
    curves, rows = {}, []
    for axis in axes:
        points, cliffs = search(axis.sizes, partial(_measure, axis, pool, timer))
        curves[axis.name] = [astuple(point) for point in points]
        rows += [_cells(axis.name, *cliff) for cliff in cliffs]
        steps = ", ".join(f"{pair[0].size} → {pair[1].size}: {excess(*pair):.2f}" for pair in cliffs)
        print(f"{axis.name:40}{steps or 'no cliff'}", flush=True)

    num_points = sum(map(len, curves.values()))
    summary = f"Steps with an excess over {CLIFF}: {len(rows)}, among {num_points} sizes on {len(axes)} axes."
    setting = f"{table.page(run.start()).setting}; bf16."
    parts = ["# Cliffs", setting, _LEGEND, summary, *([markdown_table(rows)] if rows else [])]
    (output / "sweep.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    (output / "sweep.json").write_text(json.dumps(curves) + "\n")
    print(f"{summary} Wrote sweep.md and sweep.json in {output} after {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main(sys.argv[1:])
