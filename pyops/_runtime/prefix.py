"""Where a prompt can take up from the keys and values that the last request left.

A full layer has all of a sequence's keys, but a window layer has used most of its pages again. So a sequence can be
taken up only at its marks, whose windows are pinned, and at its end. A chat template that drops the last reply's
reasoning parts from the sequence about where the last prompt ended; after calls of tools, where an earlier one did.
"""

import operator
from bisect import bisect_left
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from pyops._runtime.pages import PAGE_SIZE, pages_seen

_MAX_MARKS = 8
_MARK_RADIUS = 16  # A template's opening of the reply may differ in the next turn, or agree a little further.
_TAIL = PAGE_SIZE // 2  # The ring has a page to spare, and the steps that ran ahead have taken some of it.


class Origin(NamedTuple):
    """How a sequence begins."""

    prompt_length: int
    start: int = 0
    """The first token to run."""
    source: int = 0
    """Which of the last request's sequences has the keys before it."""
    earlier_marks: tuple[range, ...] = ()

    @property
    def marks(self) -> tuple[range, ...]:
        """The positions about the ends of the conversation's last prompts."""
        own = range(max(self.start, self.prompt_length - _MARK_RADIUS), self.prompt_length + _MARK_RADIUS + 1)
        return (*self.earlier_marks, own)[-_MAX_MARKS:]

    @property
    def entrances(self) -> tuple[range, ...]:
        """The positions at which a later prompt can start, however long the reply."""
        return range(self.start, self.start + 1), *self.marks

    def pinned(self, window: int | None) -> set[int]:
        return {entry for positions in self.entrances for entry in pages_seen(positions, window)}


class Past(NamedTuple):
    """A sequence whose request has ended."""

    tokens: list[int]
    """Those that were run."""
    sequence: int
    origin: Origin

    def resume(self, prompt: list[int], num_shared: int) -> Origin:
        origin, end = self.origin, len(self.tokens)
        limit = min(num_shared, len(prompt) - 1)  # The last token must run, for its logits.
        # A prompt that has not grown is no later turn. It starts where it did before, so that a call which is repeated
        # is rounded the same way, and gives the same reply.
        if len(prompt) <= origin.prompt_length:
            limit = min(limit, origin.start)
        entrances = *origin.entrances, range(max(origin.start, end - _TAIL), end + 1)
        start = max((min(limit, each[-1]) for each in entrances if each.start <= limit), default=0)
        marks = tuple(range(each.start, min(each.stop, start + 1)) for each in origin.marks if each.start < start)
        return Origin(len(prompt), start, self.sequence, marks)


def find_origins(prompts: Sequence[list[int]], pasts: Sequence[Past]) -> list[Origin]:
    """Each prompt resumes the sequence with which it shares the most, which in sorted order is beside it."""
    if not pasts:
        return [Origin(len(prompt)) for prompt in prompts]
    pasts, origins = sorted(pasts), []
    for prompt in prompts:
        place = bisect_left(pasts, prompt, key=lambda past: past.tokens)
        neighbours = pasts[max(0, place - 1) : place + 1]
        num_shared, past = max((count_shared(prompt, each.tokens), each) for each in neighbours)
        origins.append(past.resume(prompt, num_shared))
    return origins


def count_shared(first: list[int], second: list[int]) -> int:
    return sum(takewhile(bool, map(operator.eq, first, second)))
