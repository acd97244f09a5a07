"""`generate` and `stream`."""

import re
import resource
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from pyops._utils import memory
from pyops.gpt_oss import GptOssLayer
from tests.ops.support import grid, poisoned_allocations

from .checkpoints import LAYOUTS, VOCAB_SIZE, WINDOW, random_ids, write_checkpoint
from .support import load, up_to

PROMPTS = [random_ids(length, seed=length) for length in (2 * WINDOW + 5, 1, 16, WINDOW - 1)]
SAMPLING = {"temperature": 1.0, "top_p": 0.9}


@pytest.fixture(scope="module")
def model(folders):
    """With dense experts, which are the quicker on a CPU."""
    return load(folders["dense"])


@pytest.fixture(scope="module")
def greedy(reference):
    """transformers' reply to each prompt alone, long enough for the window's pages to be used again."""
    options = {"max_new_tokens": 56, "do_sample": False, "pad_token_id": VOCAB_SIZE}
    replies = [reference.generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist() for ids in PROMPTS]
    assert all(len(set(reply)) > 8 for reply in replies)
    return replies


@pytest.fixture
def steps(monkeypatch):
    """How many tokens each call of a layer gets."""
    sizes, forward = [], GptOssLayer.forward

    def counted(self, x, *rest, **options):
        sizes.append(len(x))
        return forward(self, x, *rest, **options)

    monkeypatch.setattr(GptOssLayer, "forward", counted)
    return sizes


@grid("chunk_size", [5, 46, 4096])
def test_an_uneven_batch_gets_transformers_greedy_replies(model, greedy, chunk_size):
    with poisoned_allocations():  # so the cache starts as NaN
        assert model.generate(PROMPTS, 56, chunk_size=chunk_size) == greedy


@grid("layout", LAYOUTS)
def test_one_prompt_at_a_time(folders, greedy, layout):
    model = load(folders[layout])
    assert [model.generate([prompt], 5)[0] for prompt in PROMPTS] == [reply[:5] for reply in greedy]


def test_prompts_may_be_tensors_arrays_and_tuples(model, greedy):
    prompts = [torch.tensor(PROMPTS[0]), np.array(PROMPTS[1]), tuple(PROMPTS[2])]
    assert model.generate(prompts, np.int64(1)) == [reply[:1] for reply in greedy[:3]]
    assert model.generate(torch.tensor([PROMPTS[2]] * 2), 1) == [greedy[2][:1]] * 2


def test_sequences_leave_the_batch_as_they_stop(model, greedy, steps):
    stop_ids = {greedy[0][2], greedy[2][0], greedy[3][6]}
    expected = [up_to(stop_ids, reply[:12]) for reply in greedy]
    lengths = [len(reply) for reply in expected]
    assert len(set(lengths)) > 2
    assert model.generate(PROMPTS, 12, stop_ids=stop_ids) == expected
    decoded = [sum(length > step for length in lengths) for step in range(1, max(lengths))]
    assert steps[:: len(model.layers)] == [sum(map(len, PROMPTS)), *decoded]


def test_the_checkpoints_own_stop_ids(tmp_path, greedy):
    reply = greedy[0][:8]
    early, middle, late = list(dict.fromkeys(reply))[1:4]
    model = load(write_checkpoint(tmp_path / "both", eos_token_id=early, stop_ids=[late, middle]))
    for given, in_effect in (None, [middle]), ((), []), ([late], [late]):
        assert model.generate(PROMPTS[:1], 8, stop_ids=given) == [up_to(in_effect, reply)]
    model = load(write_checkpoint(tmp_path / "config_alone", eos_token_id=early))
    assert list(model.stream(PROMPTS[0], 8)) == up_to([early], reply)


def test_a_stop_id_in_the_prompt_stops_nothing(model, greedy):
    assert model.generate(PROMPTS[:1], 4, stop_ids=set(PROMPTS[0]) - set(greedy[0][:4])) == [greedy[0][:4]]


def test_a_seed_decides_the_sample(model):
    prompts, state = [PROMPTS[2]] * 2, torch.get_rng_state()
    first, again, other, unseeded, unseeded_again = (
        model.generate(prompts, 8, seed=seed, **SAMPLING) for seed in (0, 0, 2**70, None, None)
    )
    assert first == again
    assert len({tuple(reply) for reply in first + other + unseeded + unseeded_again}) == 8
    assert list(model.stream(PROMPTS[2], 5, seed=0, chunk_size=7, **SAMPLING)) == first[0][:5]
    assert torch.equal(torch.get_rng_state(), state)


def test_a_sample_does_not_depend_on_when_the_others_stop(model):
    whole = model.generate(PROMPTS, 8, seed=1, **SAMPLING)
    stop_ids = {whole[0][1], whole[2][3]}
    assert model.generate(PROMPTS, 8, seed=1, stop_ids=stop_ids, **SAMPLING) == [up_to(stop_ids, r) for r in whole]


def test_samples_follow_the_logits(model):
    probabilities, ids = (model.logits([3])[0] / 0.7).softmax(0).sort(descending=True)
    kept = probabilities.cumsum(0) - probabilities < 0.5
    expected = probabilities * kept / probabilities[kept].sum()
    replies = model.generate([[3]] * 400, 1, temperature=0.7, top_p=0.5, seed=0)
    shares = torch.tensor(replies)[:, 0].bincount(minlength=VOCAB_SIZE)[ids] / 400
    assert ((shares - expected).abs() <= 4 * (expected / 400).sqrt()).all()


@grid("option", [{"top_k": 3}, {"min_p": 0.4}])
def test_top_k_and_min_p_keep_the_likeliest(model, option):
    probabilities = model.logits([3])[0].softmax(0)
    least = probabilities.topk(3).values[-1] if "top_k" in option else 0.4 * probabilities.max()
    expected = set((probabilities >= least).nonzero()[:, 0].tolist())
    assert 1 < len(expected) < 20
    assert {token for [token] in model.generate([[3]] * 150, 1, temperature=1.0, seed=0, **option)} == expected
    assert next(model.stream([3], 1, temperature=1.0, **option)) in expected


def test_each_prompt_may_have_its_own_options(model, greedy, steps):
    options = {
        "max_new_tokens": [9, 0, 4, 7, 7],
        "temperature": torch.tensor([0.0, 1.0, 2.0, 0.5, 1.5]),
        "top_k": (0, 0, 5, 2**40, 0),
        "top_p": [1.0, 1.0, 1.0, 0.8, 1],
        "min_p": np.array([0, 0, 0, 0, 0.3]),
        "seed": [None, 1, 2, 3, 2**70],
        "stop_ids": [{greedy[0][5]}, None, (), [], None],
    }
    prompts = [*PROMPTS, PROMPTS[2]]
    replies = model.generate(prompts, **options)
    lengths = [len(up_to({greedy[0][5]}, greedy[0])), 0, 4, 7, 7]
    assert list(map(len, replies)) == lengths
    decoded = [sum(length > step for length in lengths) for step in range(1, 7)]
    assert steps[:: len(model.layers)] == [sum(map(len, prompts)) - len(PROMPTS[1]), *decoded]
    for place, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
        assert list(model.stream(prompt, **{name: values[place] for name, values in options.items()})) == reply


def test_a_prompt_without_a_reply_keeps_its_place(model):
    whole = model.generate(PROMPTS[1:], 4, seed=0, **SAMPLING)
    assert model.generate(PROMPTS[1:], [0, 4, 2], seed=0, **SAMPLING) == [[], whole[1], whole[2][:2]]


@grid(
    ("options", "error", "message"),
    [
        ({"temperature": [1.0]}, ValueError, "temperature must be one value or one for each prompt, got 1 for 2"),
        ({"max_new_tokens": [1, 2, 3]}, ValueError, "max_new_tokens must be one value or .* got 3 for 2"),
        ({"max_new_tokens": [1, 131_072]}, ValueError, "context"),
        ({"top_p": [1.0, 2.0]}, ValueError, r"top_p\[1\] must be at most 1"),
        ({"top_k": {1, 2}}, ValueError, "top_k must be an integer"),
        ({"seed": [[1], [2]]}, ValueError, r"seed\[0\] must be an integer"),
        ({"stop_ids": [[1]]}, ValueError, "stop_ids must be one value or .* got 1 for 2"),
        ({"stop_ids": [[1], 2]}, TypeError, r"stop_ids\[1\] must be a list"),
        ({"stop_ids": [[1], [VOCAB_SIZE]]}, ValueError, r"stop_ids\[1\] holds the id"),
    ],
)
def test_bad_options_for_each_prompt(model, steps, options, error, message):
    with pytest.raises(error, match=message):
        model.generate([[1], [2]], **{"max_new_tokens": 2} | options)
    assert not steps


def test_an_invariant_sample_does_not_depend_on_its_place(model):
    options = {"seed": 0, "batch_invariant": True, **SAMPLING}
    first, second = PROMPTS[1:3]
    a, b, a_again = model.generate([first, second, first], 6, **options)
    assert a != a_again
    assert model.generate([second, PROMPTS[3], first, first], 6, **options)[2:] == [a, a_again]
    assert list(model.stream(second, 6, **options)) == b
    assert model.generate([first, first], 6, **options | {"seed": [1, 0]})[1] == a


def test_a_model_may_refuse_invariance(model, steps, monkeypatch):
    monkeypatch.setattr(type(model), "_expect_invariance", mock.Mock(side_effect=ValueError("cannot")))
    for call in partial(model.stream, [1], 2), partial(model.generate, [], 2), partial(model.logprobs, [1, 2]):
        with pytest.raises(ValueError, match="cannot"):
            call(batch_invariant=True)
    assert not steps


def test_streams_run_a_step_at_a_time_and_apart(model, greedy, steps):
    streams = [model.stream(prompt, 6) for prompt in PROMPTS[:2]]
    assert not steps
    assert next(model.stream(PROMPTS[2], 6)) == greedy[2][0]
    assert len(steps) == len(model.layers)
    assert list(zip(*streams, strict=True)) == list(zip(greedy[0][:6], greedy[1][:6], strict=True))


def test_a_paused_stream_leaves_grad_mode_alone(model):
    stream = model.stream(PROMPTS[1], 3)
    for is_enabled in True, False:
        with torch.set_grad_enabled(is_enabled):
            next(stream)
            assert torch.is_grad_enabled() == is_enabled
    stream.close()
    assert torch.is_grad_enabled()


def test_autocast_changes_nothing(folders, device):
    model = load(folders["mxfp4"], torch.bfloat16, device=device)
    with torch.autocast(device, torch.float16):
        logits, replies = model.logits(PROMPTS[2]), model.generate(PROMPTS[2:3], 3)
    assert torch.equal(logits, model.logits(PROMPTS[2]))
    assert replies == model.generate(PROMPTS[2:3], 3)


def test_a_layers_experts_may_be_wrapped(folders, device):
    class Wrapper(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, *arguments):
            return self.inner(*arguments)

    model = load(folders["dense"], torch.bfloat16, device=device)
    expected = model.generate(PROMPTS[2:3], 4)
    model.layers[0].experts = Wrapper(model.layers[0].experts)
    assert model.generate(PROMPTS[2:3], 4) == expected


def test_a_stream_may_outlive_inference_mode(model, greedy):
    with torch.inference_mode():
        stream = model.stream(PROMPTS[2], 3)
        first = next(stream)
    assert [first, *stream] == greedy[2][:3]


def test_nothing_to_generate(model, steps):
    assert model.generate(PROMPTS[:2], 0) == [[], []]
    assert model.generate([], 5) == []
    assert list(model.stream([1], 0)) == []
    assert not steps


@grid("options", [{}, {"temperature": 1.0}, SAMPLING])
def test_logits_that_are_not_finite_raise(folders, options):
    model = load(folders["mxfp4"])
    model.embedding[PROMPTS[1][0]] = torch.nan
    with pytest.raises(FloatingPointError, match="new token 0 of prompt 1 are not finite"):
        model.generate([[PROMPTS[1][0] ^ 1], PROMPTS[1]], 2, **options)


def test_the_whole_context_can_be_used_and_no_more(tmp_path, greedy):
    model, prompt = load(write_checkpoint(tmp_path, max_position_embeddings=24)), PROMPTS[2]
    assert model.generate([prompt], 8) == [greedy[2][:8]]
    assert model.logits([1] * 24).isfinite().all()
    with pytest.raises(ValueError, match=r"16 tokens and max_new_tokens of 9 .* context of 24"):
        model.generate([[1], prompt], 9)
    with pytest.raises(ValueError, match=r"25 tokens.* context of 24"):
        model.logits([1] * 25)


@grid(
    ("arguments", "error", "message"),
    [
        ({"prompt": []}, ValueError, "is empty"),
        ({"prompt": [1, VOCAB_SIZE]}, ValueError, f"the id {VOCAB_SIZE}, outside"),
        ({"prompt": [-1]}, ValueError, "the id -1, outside"),
        ({"prompt": [1.0]}, TypeError, "token ids"),
        ({"prompt": [True]}, TypeError, "token ids"),
        ({"prompt": [[1]]}, TypeError, "token ids"),
        ({"prompt": "text"}, TypeError, "token ids"),
        ({"prompt": 1}, TypeError, "token ids"),
        ({"max_new_tokens": 131_072}, ValueError, "context"),
        ({"max_new_tokens": -1}, ValueError, "max_new_tokens"),
        ({"max_new_tokens": 2.0}, ValueError, "max_new_tokens"),
        ({"temperature": -0.1}, ValueError, "temperature"),
        ({"temperature": 10**400}, ValueError, "temperature"),
        ({"temperature": torch.nan}, ValueError, "temperature"),
        ({"temperature": torch.inf}, ValueError, "temperature"),
        ({"top_p": 0}, ValueError, "top_p"),
        ({"top_p": 1.01}, ValueError, "top_p"),
        ({"top_p": None}, ValueError, "top_p"),
        ({"top_k": -1}, ValueError, "top_k"),
        ({"top_k": 2.0}, ValueError, "top_k"),
        ({"min_p": -0.1}, ValueError, "min_p"),
        ({"min_p": 1.01}, ValueError, "min_p"),
        ({"batch_invariant": "no"}, TypeError, "batch_invariant"),
        ({"seed": -1}, ValueError, "seed"),
        ({"stop_ids": 5}, TypeError, "stop_ids"),
        ({"stop_ids": [VOCAB_SIZE]}, ValueError, "stop_ids"),
        ({"chunk_size": 0}, ValueError, "chunk_size"),
    ],
)
def test_a_bad_request_is_refused_by_the_call(model, steps, arguments, error, message):
    arguments = {"prompt": [1], "max_new_tokens": 2} | arguments
    with pytest.raises(error, match=message):
        model.stream(**arguments)
    with pytest.raises(error, match=message):
        model.generate([[1], arguments.pop("prompt")], **arguments)
    assert not steps


def test_a_request_beyond_the_memory_is_refused_by_the_call(model, greedy, steps, monkeypatch):
    monkeypatch.setattr(memory, "available_memory_bytes", lambda: 10**7)
    for call in (
        lambda: model.generate([[1]], 20_000),
        lambda: model.generate([[1]] * 500, 1),
        lambda: model.stream([1], 20_000),
        lambda: model.logits([1] * 5000),
    ):
        with pytest.raises(torch.OutOfMemoryError, match="more than is available"):
            call()
    assert not steps
    # The one full layer takes 1 kB a token. The window layers would triple that if they kept every page.
    assert next(model.stream(PROMPTS[1], 8000)) == greedy[1][0]


def test_unknown_memory_refuses_nothing(model, greedy, monkeypatch):
    monkeypatch.setattr(memory, "available_memory_bytes", lambda: None)
    assert model.generate(PROMPTS[:1], 1) == [greedy[0][:1]]


@contextmanager
def memory_limit(kind, usage, spare_bytes):
    used_bytes = 1024 * int(re.search(rf"{usage}:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    limits = resource.getrlimit(kind)
    resource.setrlimit(kind, (used_bytes + spare_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, limits)


@grid(("kind", "usage"), [(resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")])
def test_a_cache_beyond_a_ulimit(model, monkeypatch, kind, usage):
    with memory_limit(kind, usage, 500 << 20):
        with pytest.raises(torch.OutOfMemoryError, match="more than is available"):
            model.generate([[1]] * 8, 130_000)
        monkeypatch.setattr(memory, "available_memory_bytes", lambda: None)
        with pytest.raises(torch.OutOfMemoryError, match=r"cannot allocate 1\.06 GB"):
            model.generate([[1]] * 8, 130_000)
