"""Cutting prompts into chunks, and planning which page holds which keys."""

from hypothesis import given, settings
from hypothesis import strategies as st

from pyops._runtime.pages import PAGE_SIZE, Span, cut_prompts, plan_pages
from tests.ops.support import grid

LENGTHS = st.lists(st.integers(1, 150), min_size=1, max_size=4)
CHUNK_SIZES = st.integers(1, 200)
WINDOWS = st.none() | st.integers(1, 70) | st.sampled_from([15, 16, 17, 18, 32, 33, 128])


def cut(lengths, chunk_size):
    return cut_prompts(list(map(range, lengths)), chunk_size)


def plan(chunks, final_lengths, window):
    return plan_pages(chunks, final_lengths, window, [()] * len(final_lengths))


@given(LENGTHS, CHUNK_SIZES)
def test_chunks_are_full_and_hold_every_token_in_order(lengths, chunk_size):
    chunks = [[(s, p) for s, start, stop in chunk for p in range(start, stop)] for chunk in cut(lengths, chunk_size)]
    tokens = [(sequence, position) for sequence, length in enumerate(lengths) for position in range(length)]
    assert chunks == [tokens[start : start + chunk_size] for start in range(0, len(tokens), chunk_size)]


@settings(max_examples=200)
@given(LENGTHS, CHUNK_SIZES, WINDOWS, st.integers(0, 120))
def test_no_key_is_overwritten_while_a_query_can_see_it(lengths, chunk_size, window, num_decodes):
    chunks = cut(lengths, chunk_size)
    tables, num_pages = plan(chunks, [length + num_decodes for length in lengths], window)
    assert {page for table in tables for page in table} == set(range(num_pages))

    def slots(sequence, start, stop):
        return {(sequence, p): (tables[sequence][p // PAGE_SIZE], p % PAGE_SIZE) for p in range(start, stop)}

    decodes = [[Span(s, n + step, n + step + 1) for s, n in enumerate(lengths)] for step in range(num_decodes)]
    held = {}
    for step in chunks + decodes:  # A step writes all its keys before it reads any.
        held |= {slot: token for span in step for token, slot in slots(*span).items()}
        for sequence, start, stop in step:
            seen = slots(sequence, max(0, start + 1 - window) if window else 0, stop)
            assert [held[slot] for slot in seen.values()] == list(seen)


@given(LENGTHS, CHUNK_SIZES)
def test_full_layers_take_the_pages_that_their_tokens_fill(lengths, chunk_size):
    _, num_pages = plan(cut(lengths, chunk_size), [length + 9 for length in lengths], None)
    assert num_pages == sum(len(range(0, length + 9, PAGE_SIZE)) for length in lengths)


@grid("chunk_size", [7, 100, 512])
@grid("window", [1, 20, 128])
def test_window_layers_pages_do_not_grow_with_length(window, chunk_size):
    for length in 10, 1000, 30_000:
        _, num_pages = plan(cut([length] * 3, chunk_size), [2 * length] * 3, window)
        assert num_pages * PAGE_SIZE <= chunk_size + 3 * (window + 3 * PAGE_SIZE)
