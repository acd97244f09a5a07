"""Time pyops beside its peers on one GPU, and write a table, JSON and a chart. See docs/benchmarks.md."""

import argparse
import os
import sys
import time
from collections.abc import Sequence
from importlib import util
from pathlib import Path

from benchmarks import peers, table
from benchmarks.page import Page
from benchmarks.results import OURS, Results, merge


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "sections",
        nargs="*",
        metavar="SECTION",
        help="prefill, decode, dense, head128, cliffs, options, training, norm, route, route_cliffs, experts, "
        "expert_cliffs, dense_experts, uneven, linear, sample, host; default: all",
    )
    add("--filter", default="", metavar="REGEX", help="only the cases whose names contain a match")
    add("--peers", type=Path, metavar="DIR", help="look for the peers' files here first")
    add("--without", action="append", default=[], metavar="PEER", help="leave this peer out; may be repeated")
    add("--output", type=Path, default=Path("build/benchmarks"), metavar="DIR", help="default: %(default)s")
    add("--resume", action="store_true", help="keep the rows in the output folder, and run only the cases it lacks")
    add("--render", type=Path, nargs="+", metavar="JSON", help="report on earlier runs instead; needs no GPU")
    add("--update", type=Path, metavar="PAGE", help="with --render: put the rows into this page and its chart")
    args = parser.parse_args(argv)
    if args.render and (args.sections or args.filter or args.peers or args.without or args.resume):
        parser.error("--render reports on whole runs, so it takes only --output or --update")
    if args.update and not args.render:
        parser.error("--update needs --render")
    if OURS in args.without:
        parser.error(f"--without takes a peer, not {OURS}")
    return args


def _measure(args: argparse.Namespace, argv: Sequence[str]) -> tuple[Results, bool]:
    """The results, and whether pyops passed every case asked for."""
    # Imported here, so that --render needs neither torch nor pyops.
    import torch

    from benchmarks import run
    from benchmarks.measure import GpuFault

    rows = run.select(args.sections, args.filter)
    peers.use_folder(args.peers)
    if not torch.cuda.is_available():
        raise ValueError(f"timing needs a CUDA GPU, and torch {torch.__version__} finds none")
    args.output.mkdir(parents=True, exist_ok=True)
    results, saved, started = run.start(), args.output / "results.json", time.monotonic()
    if args.resume and saved.exists():
        results = merge([Results.load(saved), results])
        results.rows = [row for row in results.rows if OURS in row.samples_us]
        done = {row.case for row in results.rows}
        rows = [row for row in rows if row.case not in done]
    print(f"{table.page(results).setting}; times in microseconds", flush=True)
    num_kept = len(results.rows)
    try:
        for row in rows:
            run.run(row, results, args.without)
            results.save(saved)  # After each case, because a peer's C++ can end the process.
            print(table.progress(row), flush=True)
    except GpuFault as fault:
        if fault.contender not in (OURS, run.INPUTS, *args.without):
            results.skipped[fault.contender] = str(fault)
            results.save(saved)
            print(f"Going on in a new process: {fault}", file=sys.stderr, flush=True)
            command = [sys.executable, "-m", "benchmarks", *argv, "--resume", "--without", fault.contender]
            os.execv(sys.executable, command)
        print(f"Stopped early: {fault}", file=sys.stderr)
    print(f"{len(results.rows) - num_kept} of {len(rows)} cases in {time.monotonic() - started:.0f} s")
    return results, all(OURS in row.samples_us for row in rows)


def _publish(page: Page, path: Path, *chart_suffixes: str) -> list[Path]:
    """Writes the page, and its chart beside it. Returns the files."""
    path.write_text(page.markdown(), encoding="utf-8")
    if page.notes:
        print(f"\n{page.notes}\n")
    if util.find_spec("matplotlib") is None:
        print("No chart: matplotlib is not installed")
        return [path]
    from benchmarks import chart

    charts = [path.with_suffix(suffix) for suffix in chart_suffixes]
    if not chart.draw(page, *charts):
        print("No chart: no case of prefill, decode, norm, route or experts was timed beside a peer")
        return [path]
    return [path, *charts]


def _report(results: Results, output: Path, update: Path | None) -> None:
    page = table.page(results)
    if update:
        written = _publish(Page.parse(update.read_text(encoding="utf-8")).updated(page), update, ".svg")
    else:
        output.mkdir(parents=True, exist_ok=True)
        results.save(output / "results.json")
        written = [output / "results.json", *_publish(page, output / "results.md", ".svg", ".png")]
    print(f"Wrote {', '.join(path.name for path in written)} in {written[0].parent}")


def main(argv: Sequence[str]) -> int:
    args = _parse(argv)
    try:
        if args.render:
            results, passed = merge([Results.load(path) for path in args.render]), True
        else:
            results, passed = _measure(args, argv)
        _report(results, args.output, args.update)
    except (OSError, ValueError) as mistake:
        print(f"benchmarks: {mistake}", file=sys.stderr)
        return 2
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
