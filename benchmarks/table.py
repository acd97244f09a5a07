"""Results as the cells of a table."""

from benchmarks.page import Cells, Page
from benchmarks.results import HOST_BUDGET_US, LIMIT_GPU, OURS, Results, Row


def _us(row: Row, contender: str) -> str:
    median = row.median_us(contender)
    return f"{median:.0f}" if median >= 100 else f"{median:.{1 if median >= 10 else 2}f}"


def _timing(row: Row, contender: str) -> str:
    return f"{_us(row, contender)} ±{row.spread(contender):.1%}" if contender in row.samples_us else "failed"


def _kernel_cells(row: Row, limit_known: bool) -> Cells:
    peers, timed = row.peers, OURS in row.samples_us
    rate = share = ""
    if timed:
        us = row.median_us(OURS)
        rate = f"{row.flops / us / 1e6:.0f} TFLOP/s" if row.compute_bound else f"{row.nbytes / us / 1e3:.1f} GB/s"
        share = f"{row.limit_us / us:.0%}"
    return {
        "Case": row.case,
        "pyops µs": _timing(row, OURS),
        "Best peer": peers[0] if peers else "",
        "Its µs": _timing(row, peers[0]) if peers else "",
        "Ratio": "" if row.ratio is None else f"{row.ratio:.2f}",
        "pyops rate": rate,
        **({"Of limit": share} if limit_known else {}),
        "Other peers' µs": ", ".join(f"{peer} {_us(row, peer)}" for peer in peers[1:]),
    }


def _host_cells(row: Row) -> Cells:
    within = OURS in row.samples_us and row.median_us(OURS) < HOST_BUDGET_US
    return {
        "Eager call": row.case,
        "Host µs": _timing(row, OURS),
        f"Under {HOST_BUDGET_US:.0f} µs": "yes" if within else "no",
        **{f"`{peer}` µs": _timing(row, peer) for peer in row.peers},
    }


def progress(row: Row) -> str:
    """One line, for the terminal."""
    names = sorted(row.samples_us, key=lambda name: (name != OURS, row.median_us(name)))
    times = [f"{name} {_us(row, name)}" for name in names] + [f"{name} FAILED" for name in row.failures]
    ratio = "" if row.ratio is None or row.section == "host" else f"{row.ratio:.2f}x"
    return f"{row.case:38}{ratio:>6}  {', '.join(times)}"


def page(results: Results) -> Page:
    limit_known = LIMIT_GPU in results.gpu
    sections = {
        section: [_host_cells(row) if section == "host" else _kernel_cells(row, limit_known) for row in rows]
        for section, rows in results.sections.items()
    }
    failed = {f"{name} in {row.case}": reason for row in results.rows for name, reason in row.failures.items()}
    return Page(results.gpu, results.versions, sections, results.skipped, failed)
