"""Resuming from the last request's keys, with a model that checks every key which a query would see."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from pyops._runtime.cache import CacheSpec
from pyops._runtime.graphs import Graphs
from pyops._runtime.model import CausalLM
from pyops._runtime.pages import PAGE_SIZE
from tests.ops.support import grid

VOCAB_SIZE, MODULUS = 5, 1_000_003
SIZES = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2}
CONFIG = SimpleNamespace(vocab_size=VOCAB_SIZE, max_position_embeddings=10**6, stop_ids=(), **SIZES)


def chained(digest, token):
    return (digest * 31 + token + 1) % MODULUS


def reply_to(prompt, count):
    digest, tokens = 0, list(prompt)
    for position in range(len(prompt) + count - 1):
        digest = chained(digest, tokens[position])
        tokens += [digest % VOCAB_SIZE] * (position + 1 == len(tokens))
    return tokens[len(prompt) :]


class Checker(CausalLM):
    """A token's key is a digest of the sequence up to it, which also decides the next token."""

    def __init__(self, window, runs_ahead=False, group=None):
        super().__init__(CONFIG, group)
        self.window, self.runs_ahead, self.num_prefilled = window, runs_ahead, 0

    def _run_layers(self, tokens, batches, caches, batch_invariant):
        full, windowed = batches[None], batches[self.window]
        offsets = range(len(tokens) + 1) if full.q_offsets is None else full.q_offsets.tolist()
        self.num_prefilled += 0 if full.q_offsets is None else len(tokens)
        rows = [(row, slice(*span)) for row, span in enumerate(pairwise(offsets)) if full.kv_lens[row]]
        digests = torch.zeros(len(tokens))

        def read(layer, batch, row, start, stop):
            positions = torch.arange(max(start, 0), stop)
            places = batch.page_table[row, positions // PAGE_SIZE].long(), positions % PAGE_SIZE
            return [cache[places].flatten().tolist() for cache in caches[layer]]

        for row, span in rows:
            first = int(full.positions[span.start])
            digest = int(sum(read(0, full, row, first - 1, first)[0]))
            digests[span] = torch.tensor([digest := chained(digest, token) for token in tokens[span].tolist()])
            for batch, layer in zip((full, windowed), caches, strict=True):
                for cache in layer:
                    cache.view(-1)[batch.slots[span].long()] = digests[span]
        for row, span in rows:
            start, stop = int(full.positions[span.start]) + 1 - self.window, int(full.kv_lens[row])
            keys, values = read(0, full, row, 0, stop)
            assert all((after - 31 * before - 1) % MODULUS < VOCAB_SIZE for before, after in pairwise([0, *keys]))
            assert [values, *read(1, windowed, row, start, stop)] == [keys, *[keys[max(start, 0) :]] * 2]
        return digests, digests

    def _unembed(self, x, residual, batch_invariant):
        return torch.eye(VOCAB_SIZE)[x.long() % VOCAB_SIZE]

    def _cache_spec(self):
        return CacheSpec((None, self.window), 1, 1, torch.float32, torch.device("cpu"), torch.float32)

    def _working_bytes(self, num_tokens):
        return 0

    def _is_graphed(self):
        return self.runs_ahead

    def cost(self, prompt, count=1):
        """How many of its tokens a prompt runs."""
        self.num_prefilled = 0
        assert self.generate([prompt], count) == [reply_to(prompt, count)]
        return self.num_prefilled


def text(length, seed=0):
    return torch.randint(VOCAB_SIZE, [length], generator=torch.Generator().manual_seed(seed)).tolist()


def unlike(tokens, length):
    return [(tokens[0] + 1) % VOCAB_SIZE, *text(length - 1, seed=length)]


@settings(max_examples=25)
@given(st.data(), st.sampled_from([1, 2, 16, 17, 33]), st.booleans())
def test_any_series_of_requests_sees_the_right_keys(data, window, runs_ahead):
    model, earlier = Checker(window, runs_ahead), [([], [])]
    for _ in range(4):
        prompts = []
        for _ in range(data.draw(st.integers(1, 2))):
            prompt, reply = data.draw(st.sampled_from(earlier[::-1]))
            cut = data.draw(st.sampled_from([len(prompt), len(prompt + reply)])) + data.draw(st.integers(-20, 20))
            prompts.append((prompt + reply)[: max(cut, 0)] + text(data.draw(st.integers(1, 70))))
        counts = [data.draw(st.sampled_from([1, 9, 100])) for _ in prompts]
        options = {"chunk_size": data.draw(st.sampled_from([13, 4096]))}
        expected = list(map(reply_to, prompts, counts))
        with mock.patch.object(Graphs, "_capture"):
            if len(prompts) == 1:  # Steps run ahead of an abandoned stream.
                stream = model.stream(prompts[0], 200, **options)
                assert [next(stream) for _ in expected[0]] == expected[0]
                stream.close()
            else:
                assert model.generate(prompts, counts, **options) == expected
        earlier += zip(prompts, expected, strict=True)


@grid("shift", [-16, -1, 0, 1, 16])
def test_a_turn_may_part_from_the_last_about_where_its_prompt_ended(shift):
    model, prompt = Checker(20), text(100)
    whole = prompt + reply_to(prompt, 120)
    assert model.cost(prompt, 120) == 100
    assert model.cost(whole[: 100 + shift] + unlike(whole[100 + shift :], 30)) == 30


@grid("shift", [-9, -1])
def test_a_turn_may_keep_the_reply(shift):
    model, prompt = Checker(20), text(50)
    whole = prompt + reply_to(prompt, 120)
    model.cost(prompt, 120)
    assert model.cost(whole[:shift] + unlike(whole[shift:], 30)) == 30


def test_a_turn_that_parts_elsewhere_starts_at_the_last_mark_before_that():
    model, prompt = Checker(20), text(100)
    whole = prompt + reply_to(prompt, 120)
    model.cost(prompt, 120)
    assert model.cost(whole[:150] + unlike(whole[150:], 10)) == 160 - 116
    assert model.cost(whole[:50] + unlike(whole[50:], 200)) == 250


def test_a_turn_may_drop_the_reasoning_before_seven_calls_of_tools():
    model, first = Checker(20), text(60)
    prompt = first
    for turn in range(8):
        assert model.cost(prompt, 30) == (11 if turn else 60)
        prompt = prompt + reply_to(prompt, 30) + text(10)
    assert model.cost(first + unlike(prompt[60:], 25)) == 25


def test_a_prompt_that_comes_again_runs_as_it_did():
    model, first = Checker(20), text(100)
    second = first + unlike(reply_to(first, 1), 60)
    assert [model.cost(each, 40) for each in (first, first, second, second, second)] == [100, 100, 60, 60, 60]
    assert model.cost(second[:130] + unlike(second[130:], 5)) == 35  # The last message is edited.


def test_conversations_may_change_places_branch_and_be_joined_by_others():
    model, firsts = Checker(20), [text(length, seed=length) for length in (40, 90, 65)]
    replies = model.generate(firsts, 70)
    seconds = [firsts[each] + unlike(replies[each], 5 + place) for place, each in enumerate([2, 0, 2, 1])]
    prompts, model.num_prefilled = [text(50, seed=1), *seconds], 0
    assert model.generate(prompts, 3) == [reply_to(prompt, 3) for prompt in prompts]
    assert model.num_prefilled == 50 + 5 + 6 + 7 + 8


def test_a_window_layers_pages_do_not_grow_with_the_conversation():
    model, prompt, sizes = Checker(20), [], []
    for turn in range(14):
        prompt = prompt + text(160, seed=turn)
        assert model.cost(prompt, 2) <= 160
        sizes.append(model._spare._held[0].shape.num_pages[20])
    assert max(sizes[8:]) <= sizes[8] + 1


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
def test_ranks_start_afresh_if_one_has_lost_its_keys(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store, whole = dist.HashStore(), text(200)

    def costs(rank):
        group = dist.ProcessGroup(store, rank, 2)
        backend = dist.ProcessGroupGloo(store, rank, 2, timedelta(seconds=60))
        group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
        model = Checker(20, group=group)
        seen = [model.cost(whole[:50]), model.cost(whole[:100])]
        if rank == 1:
            model.release_memory()
        return [*seen, model.cost(whole[:150]), model.cost(whole)]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(costs, range(2))) == [[50, 50, 150, 50]] * 2
