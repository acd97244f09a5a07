"""What a later turn costs, counted in the tokens that run through the layers, and what drops the cached keys."""

import copy

import pytest
import torch

from pyops._runtime.graphs import Graphs
from pyops._utils import memory
from pyops.gpt_oss import GptOss
from pyops.tokenizers import get_tokenizer
from tests.cli.support import harmony_tokenizer
from tests.ops.support import grid, poisoned_allocations
from tests.tokenizers.checkpoints import released_template

from .checkpoints import random_ids, write_checkpoint
from .support import load

FIRST = random_ids(45)
SECOND = FIRST + random_ids(9, seed=1)


@pytest.fixture
def prefilled(monkeypatch):
    """The size of each chunk. A hook would turn the reuse off."""
    sizes, run_layers = [], GptOss._run_layers

    def counted(self, tokens, batches, *rest):
        sizes.extend([len(tokens)] * (batches[None].q_offsets is not None))
        return run_layers(self, tokens, batches, *rest)

    monkeypatch.setattr(GptOss, "_run_layers", counted)
    return sizes


@pytest.fixture
def model(folders):
    return load(folders["dense"])


def afresh(model, *arguments, **options):
    return copy.deepcopy(model).generate(*arguments, **options)


def assert_likeliest(model, prompt, reply):
    logits = model.logits(prompt + reply[:-1])[len(prompt) - 1 :].float()
    gaps = logits.amax(1) - logits[range(len(reply)), reply]
    assert (gaps < 0.15).float().mean() > 0.9 if logits.is_cuda else gaps.max() < 1e-4, gaps


def test_a_turn_costs_its_new_tokens_when_the_template_drops_the_reasoning(tmp_path, device, prefilled):
    harmony_tokenizer(released_template()).save_pretrained(tmp_path)
    tokenizer = get_tokenizer(tmp_path, tokenizer_mode="harmony")
    layout, dtype = ("mxfp4", torch.bfloat16) if device == "cuda" else ("dense", torch.float32)
    model = load(write_checkpoint(tmp_path, layout, vocab_size=len(tokenizer)), dtype, device=device)
    messages, last = [], []
    for question in "When is high water?", "And low?", "Thanks.":
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        prefilled.clear()
        with poisoned_allocations():
            [reply] = model.generate([prompt], 120)  # long enough to go round the window's pages
        shared = next(count for count in range(len(prompt)) if prompt[count : count + 1] != last[count : count + 1])
        assert prefilled == [len(prompt) - shared]
        assert prefilled[0] < 70 < len(prompt) or not last
        assert_likeliest(model, prompt, reply)
        assert "Hm" not in tokenizer.decode(prompt)
        messages.append({"role": "assistant", "thinking": "Hm" + tokenizer.decode(reply, True), "content": "At six."})
        last = prompt + reply[:-1]


def test_a_turn_that_keeps_an_interrupted_reply(model, prefilled):
    stream = model.stream(FIRST, 500)
    prompt = FIRST + [next(stream) for _ in range(100)] + [1, 2, 3]
    stream.close()
    assert model.generate([prompt], 5) == afresh(model, [prompt], 5)
    assert prefilled == [len(FIRST), 4, len(prompt)]


@pytest.mark.cuda
def test_a_batch_of_conversations_keeps_its_graph(folders, prefilled, monkeypatch):
    model, captures, capture = load(folders["mxfp4"], torch.bfloat16, device="cuda"), [], Graphs._capture
    monkeypatch.setattr(Graphs, "_capture", lambda *arguments: captures.append(capture(*arguments)))
    prompts = [random_ids(length, seed=length) for length in (300, 45, 700)]
    replies = model.generate(prompts, 150)
    for keeps_reply in False, True, False:  # The order changes, so pages move within the one cache.
        pairs = zip(prompts, replies, strict=True)
        prompts = [prompt + reply * keeps_reply + random_ids(30) for prompt, reply in pairs][::-1]
        prefilled.clear()
        replies = model.generate(prompts, 150)
        assert sum(prefilled) <= 3 * 31
        for prompt, reply in zip(prompts, replies, strict=True):
            assert_likeliest(model, prompt, reply)
    assert len(captures) == 1


def twice_replaced(model):
    """The second tensor may get the address that the first had."""
    for _ in range(2):
        model.layers[0].qkv_weight.data = model.layers[0].qkv_weight * 2


CHANGES = {
    "in_place": lambda model: model.layers[0].qkv_weight.neg_(),
    "in_inference_mode": torch.inference_mode()(lambda model: model.layers[0].qkv_weight.neg_()),
    "state_dict": lambda model: model.load_state_dict({"embedding": -model.embedding}, strict=False),
    "layers_state_dict": lambda model: model.layers[0].load_state_dict(model.layers[2].state_dict()),
    "replaced": twice_replaced,
    "module": lambda model: setattr(model.layers[0], "experts", model.layers[1].experts),
    "cast": lambda model: model.bfloat16().float(),
    "unseen": lambda model: (model.embedding.data.neg_(), model.release_memory()),
    "hook": lambda model: model.layers[0].experts.register_forward_hook(lambda _, __, result: -result),
}


@grid("is_under_way", [False, True])
@grid("change", CHANGES)
def test_new_weights_drop_the_keys(model, prefilled, change, is_under_way):
    stream = model.stream(FIRST, 3)
    next(stream)
    if not is_under_way:
        list(stream)
    CHANGES[change](model)
    list(stream)
    assert model.generate([SECOND], 4) == afresh(model, [SECOND], 4)
    assert prefilled == [len(FIRST), len(SECOND), len(SECOND)]


@torch.inference_mode()
def test_weights_made_in_inference_mode(folders, prefilled):
    model = load(folders["dense"])
    model.generate([FIRST], 1)
    model.generate([SECOND], 1)
    model.load_state_dict({"embedding": -model.embedding}, strict=False)
    model.generate([[*SECOND, 1]], 1)
    assert prefilled == [45, 9, 55]


def test_a_model_that_was_moved_keeps_its_first_turn(model, device, prefilled):
    with torch.device("meta"):
        moved = GptOss(model.config).to_empty(device=device)
    for name, weight in moved.state_dict().items():
        weight.copy_(model.state_dict()[name])
    moved.generate([FIRST], 1)
    moved.generate([SECOND], 1)
    assert prefilled == [45, 9]


def test_only_invariant_keys_serve_an_invariant_request(model, prefilled):
    model.generate([FIRST], 1)
    for prompt in SECOND, [*SECOND, 1]:
        model.generate([prompt], 1, batch_invariant=True)
    assert prefilled == [45, 54, 1]


def test_scoring_between_turns_leaves_the_keys(model, prefilled):
    model.generate([FIRST], 1)
    model.logprobs([1, 2, 3])
    model.generate([SECOND], 1)
    assert prefilled == [45, 2, 9]


def test_a_prefill_that_fails_leaves_no_keys(model, prefilled, monkeypatch):
    model.generate([FIRST], 1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(model.layers[1], "forward", lambda *_, **__: 1 / 0)
        model.generate([SECOND], 1)
    model.generate([[*SECOND, 1]], 1)
    assert prefilled == [45, 9, 55]


def test_the_old_cache_gives_way_if_both_do_not_fit(model, prefilled, monkeypatch):
    model.generate([FIRST], 1)
    monkeypatch.setattr(memory, "available_memory_bytes", lambda: 12 * 10**6)
    assert list(zip(range(3), model.stream(SECOND, 10_000), strict=False))
    assert prefilled == [45, 54]
