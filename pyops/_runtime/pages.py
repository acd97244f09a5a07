"""The order in which a request's tokens run, and the pages that hold their keys."""

from collections.abc import Container, Sequence
from typing import NamedTuple

PAGE_SIZE = 16


class Span(NamedTuple):
    """Some consecutive tokens of one sequence."""

    sequence: int
    start: int
    stop: int


def cut_prompts(prompts: Sequence[range], chunk_size: int) -> list[list[Span]]:
    """Lays these positions of each sequence end to end, and cuts them into chunks of that many tokens."""
    chunks: list[list[Span]] = []
    room = 0
    for sequence, positions in enumerate(prompts):
        start = positions.start
        while start < positions.stop:
            if room == 0:
                chunks.append([])
                room = chunk_size
            stop = min(positions.stop, start + room)
            chunks[-1].append(Span(sequence, start, stop))
            room -= stop - start
            start = stop
    return chunks


def plan_pages(
    chunks: Sequence[Sequence[Span]], final_lengths: Sequence[int], window: int | None, pinned: Sequence[Container[int]]
) -> tuple[list[list[int]], int]:
    """Each sequence's page table, and the number of pages, for prefilling `chunks` and then decoding.

    A page that has left its sequence's window is used again, unless its place in the table is `pinned`. The whole
    schedule is known, so the tables never change: an entry behind the window just names a page that now holds other
    keys, which attention ignores. Before a sequence's first token to run, only pinned entries have pages of their own.
    """
    free: list[int] = []
    num_pages = 0

    def take() -> int:
        nonlocal num_pages
        if free:
            return free.pop()
        num_pages += 1
        return num_pages - 1

    starts = {sequence: start for chunk in reversed(chunks) for sequence, start, _ in chunk}
    tables = [
        [take() if window is None or entry in pins else 0 for entry in range(pages_for(starts.get(sequence, 0)))]
        for sequence, pins in enumerate(pinned)
    ]
    num_passed = [len(table) for table in tables]
    for chunk in chunks:
        for sequence, _, stop in chunk:
            tables[sequence] += [take() for _ in range(len(tables[sequence]), pages_for(stop))]
        if window is not None:
            for sequence, _, stop in chunk:
                behind = range(num_passed[sequence], pages_seen(range(stop, stop + 1), window).start)
                free += [tables[sequence][entry] for entry in behind if entry not in pinned[sequence]]
                num_passed[sequence] += len(behind)

    # While decoding, each sequence goes round a ring of its own: the page being filled, those seen from its start, and
    # one more, so that the window is still whole for a query up to a page back.
    for table, passed, length, pins in zip(tables, num_passed, final_lengths, pinned, strict=True):
        ring = pages_for(length) if window is None else pages_for(window - 1) + 2
        while len(table) < pages_for(length):
            oldest = len(table) - ring
            table.append(take() if oldest < passed or oldest in pins else table[oldest])
    return tables, num_pages


def pages_seen(queries: range, window: int | None) -> range:
    """The entries of a table that hold the earlier keys which queries at these positions see."""
    first_key = 0 if window is None else max(0, queries.start + 1 - window)
    return range(first_key // PAGE_SIZE, pages_for(queries[-1]))


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_SIZE)
