"""The order in which a request's tokens run, and the pages that hold their keys."""

from collections.abc import Sequence
from typing import NamedTuple

PAGE_SIZE = 16


class Span(NamedTuple):
    """Some consecutive tokens of one sequence."""

    sequence: int
    start: int
    stop: int


def cut_prompts(lengths: Sequence[int], chunk_size: int) -> list[list[Span]]:
    """Lays the prompts end to end, and cuts them into chunks of that many tokens."""
    chunks: list[list[Span]] = []
    room = 0
    for sequence, length in enumerate(lengths):
        start = 0
        while start < length:
            if room == 0:
                chunks.append([])
                room = chunk_size
            stop = min(length, start + room)
            chunks[-1].append(Span(sequence, start, stop))
            room -= stop - start
            start = stop
    return chunks


def plan_pages(
    chunks: Sequence[Sequence[Span]], final_lengths: Sequence[int], window: int | None
) -> tuple[list[list[int]], int]:
    """Each sequence's page table, and the number of pages, for prefilling `chunks` and then decoding.

    A page that has left its sequence's window is used again. The whole schedule is known, so the tables never change:
    an entry behind the window just names a page that now holds other keys, which attention ignores.
    """
    tables: list[list[int]] = [[] for _ in final_lengths]
    num_released = [0] * len(tables)
    free: list[int] = []
    num_pages = 0

    def take() -> int:
        nonlocal num_pages
        if free:
            return free.pop()
        num_pages += 1
        return num_pages - 1

    for chunk in chunks:
        for sequence, _, stop in chunk:
            tables[sequence] += [take() for _ in range(len(tables[sequence]), pages_for(stop))]
        if window is not None:
            for sequence, _, stop in chunk:
                first_seen = max(0, stop + 1 - window) // PAGE_SIZE  # by the sequence's next query
                free += tables[sequence][num_released[sequence] : first_seen]
                num_released[sequence] = first_seen

    # While decoding, each sequence goes round a ring of its own: the page being filled, and those seen from its start.
    for table, released, length in zip(tables, num_released, final_lengths, strict=True):
        ring = pages_for(length) if window is None else pages_for(window - 1) + 1
        while len(table) < pages_for(length):
            table.append(take() if len(table) - released < ring else table[-ring])
    return tables, num_pages


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_SIZE)
