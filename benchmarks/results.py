"""What a run measured, the figures derived from it, and its JSON form."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

OURS = "pyops"
HOST_BUDGET_US = 15.0

# What an H100 SXM sustains, and what an empty kernel costs it with programmatic dependent launch.
LIMIT_GPU = "H100 80GB HBM3"
LIMIT_BYTES_PER_US = 3.0e6
LIMIT_FLOPS_PER_US = 790e6
LIMIT_LAUNCH_US = 0.5


@dataclass
class Row:
    """One case. A contender is in `samples_us` or in `failures`, or it did not take part."""

    section: str
    case: str
    nbytes: int = 0
    flops: int = 0
    samples_us: dict[str, list[float]] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    def median_us(self, contender: str) -> float:
        return statistics.median(self.samples_us[contender])

    def spread(self, contender: str) -> float:
        """Half the interquartile range, as a share of the median."""
        low, median, high = statistics.quantiles(self.samples_us[contender], method="inclusive")
        return (high - low) / 2 / median

    @property
    def peers(self) -> list[str]:
        """The peers that were timed, fastest first."""
        return sorted((name for name in self.samples_us if name != OURS), key=self.median_us)

    @property
    def ratio(self) -> float | None:
        """The best peer's time over ours."""
        if OURS not in self.samples_us or not self.peers:
            return None
        return self.median_us(self.peers[0]) / self.median_us(OURS)

    @property
    def compute_bound(self) -> bool:
        return self.flops / LIMIT_FLOPS_PER_US > self.nbytes / LIMIT_BYTES_PER_US

    @property
    def limit_us(self) -> float:
        return max(self.nbytes / LIMIT_BYTES_PER_US, self.flops / LIMIT_FLOPS_PER_US, LIMIT_LAUNCH_US)


@dataclass
class Results:
    gpu: str
    versions: dict[str, str]
    rows: list[Row] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    @property
    def sections(self) -> dict[str, list[Row]]:
        sections: dict[str, list[Row]] = {}
        for row in self.rows:
            sections.setdefault(row.section, []).append(row)
        return sections

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            fields = json.loads(path.read_text())
            return cls(**{**fields, "rows": [Row(**row) for row in fields["rows"]]})
        except (KeyError, TypeError, ValueError) as failure:
            raise ValueError(f"{path} is not the JSON of a benchmark run ({describe(failure)})") from None


def merge(runs: Sequence[Results]) -> Results:
    """Runs on one kind of GPU as one. A later run's row replaces an earlier one's, so no ratio mixes two runs."""
    gpus = sorted({run.gpu for run in runs})
    if len(gpus) != 1:
        raise ValueError(f"expected runs on one kind of GPU, got {' and '.join(gpus)}")
    rows = {(row.section, row.case): row for run in runs for row in run.rows}
    versions = {
        name: " and ".join(dict.fromkeys(run.versions[name] for run in runs if name in run.versions))
        for each in runs
        for name in each.versions
    }
    skipped = {name: reason for run in runs for name, reason in run.skipped.items()}
    return Results(gpus[0], versions, list(rows.values()), skipped)


def describe(failure: BaseException) -> str:
    """An exception in one line, with its cause: that is where torch says why a library did not load."""
    message = f"{failure} ({failure.__cause__})" if failure.__cause__ else str(failure)
    return f"{type(failure).__name__}: {' '.join(message.split())}"[:600]
