"""Finds the cliffs along one axis from times alone, so it knows no threshold and misses none when they move."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

CLIFF = 1.3
_RUNGS_PER_DOUBLING = 4  # Close enough for time that grows with the size to rise by less than CLIFF.


@dataclass(frozen=True)
class Point:
    size: int
    us: float
    limit_us: float


def excess(smaller: Point, larger: Point) -> float:
    """How many times its neighbour's time the slower one takes, over how many times the work it has, if it has more."""
    fast, slow = sorted((smaller, larger), key=lambda point: point.us)
    return slow.us / fast.us / max(slow.limit_us / fast.limit_us, 1)


def _may_hide_cliff(smaller: Point, larger: Point) -> bool:
    """Between them the time may grow as much as the work, or not at all. A cliff shows against one or the other."""
    growth = larger.us / smaller.us
    return growth > CLIFF or growth * CLIFF < max(larger.limit_us / smaller.limit_us, 1)


def _ladder(sizes: range) -> list[int]:
    """Indices into `sizes`, of its ends and of a geometric series between them."""
    indices, size = {0, len(sizes) - 1}, float(sizes[0])
    while (size := size * 2 ** (1 / _RUNGS_PER_DOUBLING)) < sizes[-1]:
        indices.add(round((size - sizes[0]) / sizes.step))
    return sorted(indices)


def search(sizes: range, measure: Callable[[int], Point]) -> tuple[list[Point], list[tuple[Point, Point]]]:
    """The points measured, and the pairs of neighbouring sizes whose `excess` is over CLIFF both times it is taken."""
    points: dict[int, Point] = {}

    def at(index: int) -> Point:
        if index not in points:
            points[index] = measure(sizes[index])
        return points[index]

    def bisect(low: int, high: int) -> Iterator[tuple[Point, Point]]:
        if high > low + 1 and _may_hide_cliff(at(low), at(high)):
            yield from bisect(low, (low + high) // 2)
            yield from bisect((low + high) // 2, high)
        elif high == low + 1 and excess(at(low), at(high)) > CLIFF:
            again = measure(sizes[low]), measure(sizes[high])
            if excess(*again) > CLIFF:
                yield again

    cliffs = [cliff for step in pairwise(_ladder(sizes)) for cliff in bisect(*step)]
    return [points[index] for index in sorted(points)], cliffs
