"""Decoding ahead of the host from CUDA graphs. On the CPU, a stand-in for a graph calls the step that it was given."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from pyops._runtime.decoding import _STEPS_AHEAD
from pyops._runtime.graphs import Graphs
from pyops._runtime.runner import ModelRunner
from pyops._utils import memory
from pyops.gpt_oss import GptOss
from tests.ops.support import grid

from .checkpoints import LAYOUTS, VOCAB_SIZE, WINDOW, random_ids, write_checkpoint
from .support import load, up_to

PROMPTS = [random_ids(length, seed=length) for length in (2 * WINDOW + 5, 1, 16, WINDOW - 1, 7)]
PROMPT = PROMPTS[0]
SAMPLING = {"temperature": 1.0, "seed": 0}


@pytest.fixture
def captures(monkeypatch, device):
    """The number of rows in each graph that is captured."""
    sizes, capture = [], Graphs._capture

    def counted(self, size, step):
        sizes.append(size)
        if device == "cuda":
            return capture(self, size, step)
        self._graphs[size] = SimpleNamespace(replay=step)

    monkeypatch.setattr(Graphs, "_capture", counted)
    if device == "cpu":
        monkeypatch.setattr(GptOss, "_is_graphed", lambda self: True)
    return sizes


@pytest.fixture
def graphed(folders, device, captures):
    """A model of its own for each test, with the experts that are quicker there."""
    return load_on(device, folders["mxfp4" if device == "cuda" else "dense"])


def load_on(device, folder):
    return load(folder, torch.bfloat16 if device == "cuda" else torch.float32, device=device)


def eagerly(model, *arguments, **options):
    """With a hook, which must then see every step."""
    calls = []
    with model.layers[0].register_forward_hook(lambda *_: calls.append(None)):
        replies = model.generate(*arguments, **options)
    assert len(calls) >= max(map(len, replies))
    return replies


def assert_greedy(reference, device, prompts, replies):
    """Each token is the likeliest after those before it. In bf16, near ties and changes of expert spoil a few."""
    gaps = []
    for prompt, reply in zip(prompts, replies, strict=True):
        logits = reference(torch.tensor([prompt + reply[:-1]])).logits[0, len(prompt) - 1 :]
        gaps.append(logits.amax(1) - logits[range(len(reply)), reply])
    if device == "cpu":
        assert torch.cat(gaps).max() < 1e-4
    else:
        assert (torch.cat(gaps) < 0.15).float().mean() > 0.9, gaps
        assert max(each.median() for each in gaps) < 0.5, gaps


@grid("layout", LAYOUTS)
def test_an_uneven_batch_follows_transformers_logits(folders, reference, device, captures, layout):
    count = 56 if device == "cuda" or layout == "dense" else 4  # 56 go round the window's pages
    replies = load_on(device, folders[layout]).generate(PROMPTS, count, chunk_size=33)
    assert [len(reply) for reply in replies] == [count] * len(PROMPTS)
    assert captures == [len(PROMPTS)]
    assert_greedy(reference, device, PROMPTS, replies)


@grid("options", [{}, SAMPLING, SAMPLING | {"temperature": 0.7, "top_p": 0.9}])
@grid("count", [1, 3])
def test_graphs_give_what_eager_steps_do(graphed, captures, count, options):
    expected = eagerly(graphed, PROMPTS[:count], 12, **options)
    assert not captures
    assert [graphed.generate(PROMPTS[:count], 12, **options) for _ in range(2)] == [expected] * 2
    assert captures == [count]


def test_seeds_differ_and_leave_torchs_generators_alone(graphed, device):
    get_state = torch.cuda.get_rng_state if device == "cuda" else torch.get_rng_state
    state = get_state()
    replies = [graphed.generate([PROMPT] * 2, 8, temperature=1.0, seed=seed) for seed in (0, 1, None, None)]
    assert len({tuple(reply) for pair in replies for reply in pair}) == 8
    assert torch.equal(get_state(), state)


@grid("count", [1, 2, 3, 4])
def test_replies_about_as_short_as_the_hosts_lead(graphed, count):
    assert graphed.generate([PROMPT], count, **SAMPLING) == [eagerly(graphed, [PROMPT], 6, **SAMPLING)[0][:count]]


@grid("place", [0, 1, 5, 7])
def test_a_stop_id_hides_the_steps_that_ran_ahead(graphed, place):
    [whole] = graphed.generate([PROMPT], 8, **SAMPLING)
    assert list(graphed.stream(PROMPT, 8, stop_ids=[whole[place]], **SAMPLING)) == up_to([whole[place]], whole)


def test_a_shrinking_batch_is_padded_to_few_sizes(graphed, reference, device, captures):
    prompts = [random_ids(length, seed=length) for length in range(3, 47, 4)]
    stop_ids = set(range(0, VOCAB_SIZE, 11))
    replies = graphed.generate(prompts, 40, stop_ids=stop_ids)
    assert all(reply == up_to(stop_ids, reply) and (reply[-1] in stop_ids or len(reply) == 40) for reply in replies)
    assert_greedy(reference, device, prompts, replies)
    assert 1 < len(captures) == len(set(captures) & {1, 2, 4, 8, len(prompts)})
    assert graphed.generate(prompts, 40, stop_ids=stop_ids) == replies
    assert eagerly(graphed, prompts, 40, stop_ids=stop_ids) == replies


def test_steps_write_only_their_own_slots(graphed, monkeypatch, device):
    """Three sequences are padded to four. None may run past `max_new_tokens`, where its pages end."""
    monkeypatch.setattr(torch, "empty", lambda *shape, **options: torch.zeros(*shape, **options))
    whole = graphed.generate(PROMPTS, 12, **SAMPLING)
    graphed.release_memory()
    replies = graphed.generate(PROMPTS, 12, stop_ids=[whole[0][0], whole[3][1]], **SAMPLING)
    assert device == "cuda" or sum(len(reply) == 12 for reply in replies) == 3  # bf16 may sample others
    num_run = [min(len(reply) + _STEPS_AHEAD, 12) - 1 for reply in replies]
    for cache in graphed._spare._held[0].caches[1]:  # the full layer's
        assert cache.flatten(2).any(dim=2).sum() == sum(map(len, PROMPTS)) + sum(num_run)


def test_a_request_of_like_shape_reuses_the_graph(graphed, captures):
    expected = [eagerly(graphed, [prompt], len(prompt) % 5 + 4) for prompt in PROMPTS]
    assert [graphed.generate([prompt], len(prompt) % 5 + 4) for prompt in PROMPTS] == expected
    assert captures == [1]
    graphed.generate(PROMPTS[:2], 4)
    assert captures == [1, 2]


def test_one_graph_serves_every_way_of_sampling(graphed, captures):
    settings = [{}, SAMPLING | {"top_k": 3}, SAMPLING | {"min_p": [0.3, 0.0]}, SAMPLING | {"temperature": [0.0, 2.0]}]
    expected = [eagerly(graphed, PROMPTS[1:3], 10, **options) for options in settings]
    assert len(set(map(str, expected))) == len(settings)
    assert [graphed.generate(PROMPTS[1:3], 10, **options) for options in settings] == expected
    assert captures == [2]


def test_options_follow_their_prompts_as_the_batch_shrinks(graphed):
    limits, options = [3, 14, 1, 9, 14], {"temperature": [2.0, 0.0, 2.0, 2.0, 2.0], "top_k": [0, 0, 0, 2, 0], "seed": 0}
    replies = graphed.generate(PROMPTS, limits, **options)
    assert list(map(len, replies)) == limits
    assert eagerly(graphed, PROMPTS, limits, **options) == replies
    assert graphed.generate(PROMPTS, limits, **options | {"seed": 1})[1][:3] == replies[1][:3]


def test_abandoned_and_interleaved_streams(graphed):
    expected = [eagerly(graphed, [prompt], 9)[0] for prompt in PROMPTS[:3]]
    paused, never_started = graphed.stream(PROMPT, 9), graphed.stream(PROMPTS[3], 9)
    first = [next(paused) for _ in range(3)]
    for count in 1, 4:
        abandoned = graphed.stream(PROMPTS[4], 100)
        assert len([next(abandoned) for _ in range(count)]) == count
        del abandoned
    streams = [graphed.stream(prompt, 9) for prompt in PROMPTS[1:3]]
    assert list(zip(*streams, strict=True)) == list(zip(*expected[1:], strict=True))
    never_started.close()
    graphed.release_memory()
    assert [*first, *paused] == expected[0]


def test_threads_may_share_a_model(graphed):
    expected = [eagerly(graphed, [prompt], 8) for prompt in PROMPTS]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda prompt: graphed.generate([prompt], 8), PROMPTS)) == expected


@grid("change", ["in_place", "assign", "data", "experts"])
def test_changed_weights_are_used(graphed, captures, change):
    before = graphed.generate([PROMPT], 8)
    layer = graphed.layers[1]
    if change == "in_place":
        layer.out_weight.neg_()
    elif change == "assign":
        layer.load_state_dict(layer.state_dict() | {"out_weight": -layer.out_weight}, assign=True)
    elif change == "data":
        layer.out_weight.data = -layer.out_weight
    else:
        layer.experts = graphed.layers[0].experts
    after = graphed.generate([PROMPT], 8)
    assert len(captures) == (1 if change == "in_place" else 2)
    assert before != after == eagerly(graphed, [PROMPT], 8)


def test_weights_may_move_while_a_stream_is_paused(graphed):
    [expected] = graphed.generate([PROMPT], 12)
    stream = graphed.stream(PROMPT, 12)
    first = [next(stream) for _ in range(3)]
    old = graphed.state_dict()
    graphed.load_state_dict({name: tensor.clone() for name, tensor in old.items()}, assign=True)
    for tensor in old.values():
        tensor.zero_()
    assert [*first, *stream] == expected


def test_copies_start_without_graphs(graphed, captures):
    expected = graphed.generate([PROMPT], 5)
    for twin in copy.deepcopy(graphed), pickle.loads(pickle.dumps(graphed)):
        assert twin.generate([PROMPT], 5) == expected
    assert captures == [1] * 3


def test_releasing_memory_or_moving_the_model_drops_the_graph(graphed, captures, device):
    expected = graphed.generate([PROMPT], 5)
    for release in graphed.release_memory, lambda: graphed.to(device):
        release()
        assert graphed.generate([PROMPT], 5) == expected
    assert captures == [1] * 3


@grid("options", [{}, SAMPLING, SAMPLING | {"top_p": 0.9}])
def test_logits_that_are_not_finite_raise_at_their_token(graphed, options):
    [whole] = graphed.generate([[1]], 16, **options)
    place = next(place for place in range(3, 16) if whole[place] not in [1, *whole[:place]])
    kept = graphed.embedding[whole[place]].clone()
    graphed.embedding[whole[place]] = torch.nan

    seen = []
    with pytest.raises(FloatingPointError, match=f"new token {place + 1} of prompt 0 are not finite"):
        seen.extend(graphed.stream([1], 20, **options))
    assert seen == whole[: place + 1]
    assert graphed.generate([[1]], 20, stop_ids=[whole[place]], **options) == [seen]  # NaN only in the steps ahead

    graphed.embedding[whole[place]] = kept
    assert graphed.generate([[1]], 16, **options) == [whole]  # over a cache that now holds NaN


def test_the_whole_context_can_be_used(tmp_path, reference, device, captures):
    model = load_on(device, write_checkpoint(tmp_path, "dense", max_position_embeddings=48))
    replies = model.generate([PROMPTS[2]], 32)
    assert len(replies[0]) == 32
    assert_greedy(reference, device, [PROMPTS[2]], replies)


def test_memory_that_is_reused_is_not_asked_for_again(graphed, monkeypatch):
    expected = graphed.generate([[1]], 4)
    for name in "available_memory_bytes", "available_gpu_memory_bytes":
        monkeypatch.setattr(memory, name, lambda *_: 10**6)
    assert graphed.generate([[1]], 4) == expected
    monkeypatch.delattr(ModelRunner, "__init__")
    with pytest.raises(torch.OutOfMemoryError, match=f"more than is available on {graphed.norm.device}"):
        graphed.stream([1], 20_000)
