"""Results as a chart: a bar for each case, from a tie to its ratio."""

import math
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.page import Cells, Page
from benchmarks.results import OURS

_TIE = 0.02
_COLOURS = {"pyops is faster": "#2a78c2", f"within {_TIE:.0%}": "#9aa0a6", "pyops is slower": "#e07b1a"}
# The sections that the chart shows. The rest are in the table only.
_TITLES = {
    "prefill": "Paged attention: prefill",
    "decode": "Paged attention: decode",
    "norm": "RMSNorm",
    "route": "Routing",
    "experts": "MXFP4 experts",
}
_LINE_INCHES, _COLUMN_INCHES, _HEADER_INCHES, _FOOTER_INCHES = 0.225, 6.0, 0.95, 0.35

# A section's title, or one of its rows.
_Line = str | Cells


def _columns(sections: dict[str, list[Cells]]) -> list[list[_Line]]:
    """One column, or two of about equal length if one would be long. A section is never split."""
    blocks: list[list[_Line]] = [[_TITLES[section], *rows] for section, rows in sections.items()]
    lines = [line for block in blocks for line in block]
    if len(lines) <= 24 or len(blocks) == 1:
        return [lines]
    starts = [index for index, line in enumerate(lines) if isinstance(line, str)]
    middle = min(starts[1:], key=lambda start: abs(2 * start - len(lines)))
    return [lines[:middle], lines[middle:]]


def _ratio(row: Cells) -> float | None:
    return max(float(row["Ratio"]), 0.01) if row["Ratio"] else None  # A ratio that rounded to 0 has no logarithm.


def _draw_row(axes: Axes, y: int, row: Cells) -> None:
    ratio, end = _ratio(row), 0.0
    if ratio is None:
        label = "no peer ran" if row["pyops rate"] else "pyops failed"
    else:
        faster, tied, slower = _COLOURS.values()
        end, label = math.log2(ratio), f"{ratio:.2f}x {row['Best peer'].split()[0]}"  # The peer, without its setting.
        is_tie = round(abs(ratio - 1), 2) <= _TIE
        axes.barh(y, end, height=0.72, color=tied if is_tie else faster if ratio > 1 else slower)
    axes.annotate(label, (max(end, 0), y), (4, 0), textcoords="offset points", va="center", fontsize=8.5)


def _draw_column(axes: Axes, lines: Sequence[_Line], num_lines: int, log_range: tuple[float, float]) -> None:
    for y, line in enumerate(lines):
        if not isinstance(line, str):
            _draw_row(axes, y, line)
    labels = [line if isinstance(line, str) else line["Case"] for line in lines]
    axes.set_yticks(range(len(lines)), labels, fontsize=9)
    for line, label in zip(lines, axes.get_yticklabels(), strict=True):
        label.set_fontweight("bold" if isinstance(line, str) else "normal")
    powers = range(math.ceil(log_range[0]), math.floor(log_range[1]) + 1)
    axes.set_xticks(powers, [f"{2.0**power:g}x" for power in powers], fontsize=9)
    axes.set(xlim=log_range, ylim=(num_lines - 0.3, -0.5), axisbelow=True, frame_on=False)
    axes.tick_params(length=0)
    axes.grid(axis="x", color="#e4e6e8")
    axes.axvline(0, color="#333333", linewidth=0.8)


def draw(page: Page, *paths: Path) -> bool:
    """Writes the chart in the formats that the paths' suffixes name. False if no case has a ratio to show."""
    sections = {section: rows for section, rows in page.sections.items() if section in _TITLES}
    logs = [math.log2(ratio) for rows in sections.values() for ratio in map(_ratio, rows) if ratio is not None]
    if not logs:
        return False
    # On a log scale, twice as slow is as long a bar as twice as fast. The right side leaves room for labels.
    low, high = min(*logs, -1) - 0.05, max(*logs, 1)
    log_range = low, high + 0.6 * (high - low)

    columns = _columns(sections)
    num_lines = max(map(len, columns))
    width = max(_COLUMN_INCHES * len(columns), 9)
    height = num_lines * _LINE_INCHES + _HEADER_INCHES + _FOOTER_INCHES
    figure = Figure(figsize=(width, height), facecolor="white")
    for index, lines in enumerate(columns):
        left, right, label_inches = width * index / len(columns), width * (index + 1) / len(columns), 2.5
        box = left + label_inches, _FOOTER_INCHES, right - left - label_inches - 0.1, num_lines * _LINE_INCHES
        axes = figure.add_axes((box[0] / width, box[1] / height, box[2] / width, box[3] / height))
        _draw_column(axes, lines, num_lines, log_range)

    inches = figure.dpi_scale_trans
    title = "Speed of pyops against the fastest peer in each case"
    figure.text(0.2, height - 0.3, title, transform=inches, fontsize=13, fontweight="bold")
    figure.text(0.2, height - 0.52, f"{page.setting}; bf16", transform=inches, fontsize=8.5, color="#555555")
    keys = [Patch(color=colour, label=label) for label, colour in _COLOURS.items()]
    corner = 0.1 / width, 1 - 0.55 / height
    figure.legend(handles=keys, loc="upper left", bbox_to_anchor=corner, ncols=3, frameon=False, fontsize=9)
    with matplotlib.rc_context({"svg.hashsalt": OURS}):  # With no date either, the same results give the same file.
        for path in paths:
            figure.savefig(path, dpi=130, metadata={"Date": None})
    return True
