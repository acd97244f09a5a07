"""A page of results: written as Markdown, read back, and brought up to date by a later run.

A page holds the table's text, not samples, so rows that are not measured again keep every character.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

# A row of a table, by column. The first cell names the case.
Cells = dict[str, str]

_TITLE = "# Benchmark results"
_SETTING_END = "; bf16."
_SKIPPED, _FAILED = "Skipped", "Failed"
_LEGEND = "Times are medians, ± half the interquartile range. Ratio is the best peer's time over ours: under 1 we lose."


@dataclass
class Page:
    """`skipped` holds reasons by peer, and `failed` by `<contender> in <case>`."""

    gpu: str
    versions: dict[str, str]
    sections: dict[str, list[Cells]] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    legend: str = _LEGEND

    @property
    def setting(self) -> str:
        return ", ".join([self.gpu, *(f"{name} {version}" for name, version in self.versions.items())])

    @property
    def notes(self) -> str:
        """Who was skipped and who failed, and why."""
        lists = {_SKIPPED: self.skipped, _FAILED: self.failed}
        return "\n\n".join(f"## {title}\n\n{_grouped(reasons)}" for title, reasons in lists.items() if reasons)

    def markdown(self) -> str:
        tables = [f"## {section}\n\n{markdown_table(rows)}" for section, rows in self.sections.items()]
        return "\n\n".join(filter(None, [_TITLE, self.setting + _SETTING_END, self.legend, *tables, self.notes])) + "\n"

    @classmethod
    def parse(cls, text: str) -> "Page":
        """Raises ValueError for text that `markdown` would not write back as it is."""
        try:
            head, *parts = text.rstrip("\n").split("\n\n## ")
            _, setting, legend = head.split("\n\n", 2)
            gpu, *versions = setting.removesuffix(_SETTING_END).split(", ")
            page = cls(gpu, dict(each.split(" ", 1) for each in versions), legend=legend)
            for part in parts:
                title, _, *lines = part.split("\n")
                if title in (_SKIPPED, _FAILED):
                    (page.skipped if title == _SKIPPED else page.failed).update(_ungrouped(lines))
                else:
                    columns, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
                    page.sections[title] = [dict(zip(columns, row, strict=True)) for row in rows]
            if page.markdown() == text:
                return page
        except ValueError:
            pass
        raise ValueError("expected a page of results as the benchmarks write it, with any added text above the tables")

    def updated(self, newer: "Page") -> "Page":
        """With `newer`'s rows in place of the same cases' rows. New cases end their section."""
        if newer.gpu != self.gpu:
            raise ValueError(f"expected runs on one kind of GPU, got {self.gpu} and {newer.gpu}")
        sections = {
            section: list(_by_case([*self.sections.get(section, []), *newer.sections.get(section, [])]).values())
            for section in sorted(self.sections | newer.sections, key=lambda section: section == "host")
        }
        versions = dict(self.versions)
        for name, version in newer.versions.items():
            both = f"{versions.get(name, version)} and {version}"
            versions[name] = " and ".join(dict.fromkeys(both.split(" and ")))

        new_rows = _by_case([row for rows in newer.sections.values() for row in rows])
        timed = {word for row in new_rows.values() for word in re.findall(r"\w+", _peers_of(row))}
        skipped = {peer: reason for peer, reason in self.skipped.items() if peer not in timed}
        failed = {who: reason for who, reason in self.failed.items() if who.partition(" in ")[2] not in new_rows}
        return Page(self.gpu, versions, sections, skipped | newer.skipped, failed | newer.failed, self.legend)


def _by_case(rows: Sequence[Cells]) -> dict[str, Cells]:
    return {next(iter(row.values())): row for row in rows}


def _peers_of(row: Cells) -> str:
    return " ".join(cell for column, cell in row.items() if "peer" in column)


def markdown_table(rows: Sequence[Cells]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([row.get(column, "") for column in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _grouped(reasons: Mapping[str, str]) -> str:
    """A list of `subject: reason`, with the subjects that share a reason on one line."""
    subjects: dict[str, list[str]] = {}
    for subject, reason in reasons.items():
        subjects.setdefault(reason, []).append(subject)
    return "\n".join(f"- {', '.join(names)}: {reason}" for reason, names in subjects.items())


def _ungrouped(lines: Sequence[str]) -> dict[str, str]:
    items = (line.removeprefix("- ").split(": ", 1) for line in lines)
    return {subject: reason for subjects, reason in items for subject in subjects.split(", ")}
