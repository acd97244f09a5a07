"""Time pyops beside its peers on one GPU, and write a table, JSON and a chart. See docs/benchmarks.md."""

import argparse
import sys
import time
from collections.abc import Sequence
from importlib import util
from pathlib import Path

from benchmarks import table
from benchmarks.results import OURS, Results, merge


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "sections",
        nargs="*",
        metavar="SECTION",
        help="prefill, decode, dense, head128, cliffs, options, norm, route, host; default: all",
    )
    add("--filter", default="", metavar="TEXT", help="only the cases whose names contain this")
    add("--output", type=Path, default=Path("build/benchmarks"), metavar="DIR", help="default: %(default)s")
    add("--render", type=Path, nargs="+", metavar="JSON", help="report on earlier runs instead; needs no GPU")
    args = parser.parse_args(argv)
    if args.render and (args.sections or args.filter):
        parser.error("--render reports on whole runs, so it takes no SECTION or --filter")
    return args


def _measure(sections: Sequence[str], text: str, output: Path) -> tuple[Results, bool]:
    """The results, and whether pyops passed every case asked for."""
    # Imported here, so that --render needs neither torch nor pyops.
    import torch

    from benchmarks import run
    from benchmarks.measure import GpuFault

    rows = run.select(sections, text)
    if not torch.cuda.is_available():
        raise ValueError(f"timing needs a CUDA GPU, and torch {torch.__version__} finds none")
    output.mkdir(parents=True, exist_ok=True)
    results, started = run.start(), time.monotonic()
    print(f"{results.setting}; times in microseconds", flush=True)
    try:
        for row in rows:
            run.run(row, results)
            results.save(output / "results.json")  # After each case, because a peer's C++ can end the process.
            print(table.progress(row), flush=True)
    except GpuFault as fault:
        print(f"Stopped early: {fault}", file=sys.stderr)
    print(f"{len(results.rows)} of {len(rows)} cases in {time.monotonic() - started:.0f} s")
    return results, all(OURS in row.samples_us for row in rows)


def _report(results: Results, output: Path) -> None:
    output.mkdir(parents=True, exist_ok=True)
    written = [output / "results.json", output / "results.md"]
    results.save(written[0])
    written[1].write_text(table.markdown(results), encoding="utf-8")
    if notes := table.notes(results):
        print(f"\n{notes}\n")
    if util.find_spec("matplotlib") is None:
        print("No chart: matplotlib is not installed")
    else:
        from benchmarks import chart

        charts = [output / "results.svg", output / "results.png"]
        if chart.draw(results, *charts):
            written += charts
        else:
            print("No chart: no case of prefill, decode, norm or route was timed beside a peer")
    print(f"Wrote {', '.join(path.name for path in written)} in {output}")


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(argv)
    try:
        if args.render:
            results, passed = merge([Results.load(path) for path in args.render]), True
        else:
            results, passed = _measure(args.sections, args.filter, args.output)
        _report(results, args.output)
    except (OSError, ValueError) as mistake:
        print(f"benchmarks: {mistake}", file=sys.stderr)
        return 2
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
