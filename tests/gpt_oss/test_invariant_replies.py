"""With `batch_invariant=True`, nothing around a prompt changes a bit of its logits, from which its reply is drawn."""

import pytest
import torch

from pyops._runtime import runner
from tests.ops.support import assert_same_bits

from .checkpoints import random_ids
from .support import load

PROMPT = random_ids(37)
INVARIANT = {"batch_invariant": True}
SAMPLING = {"temperature": 1.0, "top_p": 0.95, "seed": 0, **INVARIANT}


@pytest.fixture
def model(folders, device):
    return load(folders["mxfp4" if device == "cuda" else "dense"], torch.bfloat16, device=device)


def test_a_reply_does_not_depend_on_the_batch_the_chunks_or_the_cache(model, device):
    count, num_others = (200, 70) if device == "cuda" else (8, 2)
    others = [random_ids(3 + 5 * index, seed=index + 1) for index in range(num_others)]
    [expected] = model.generate([PROMPT], count, **SAMPLING)

    model.release_memory()
    limits = [1 + 7 * index % count for index in range(num_others)]  # The batch shrinks through many sizes.
    assert model.generate([*others, PROMPT], [*limits, count], chunk_size=23, **SAMPLING)[-1] == expected
    for earlier in INVARIANT, {}:
        model.release_memory()
        model.generate([PROMPT[:30]], 3, **earlier)
        assert list(model.stream(PROMPT, count, **SAMPLING)) == expected


def test_a_token_is_scored_with_the_logits_that_it_was_drawn_from(model, monkeypatch):
    seen, sample = [], runner.sample
    monkeypatch.setattr(type(model), "_is_graphed", lambda _: False)
    monkeypatch.setattr(
        runner, "sample", lambda logits, *rest, out: (seen.append(logits[0]), sample(logits, *rest, out))
    )
    model.generate([PROMPT[:30]], 1, **INVARIANT)
    seen.clear()
    reply, _ = model.generate([PROMPT, [1, 2]], 6, **SAMPLING)
    assert_same_bits(model.logits(PROMPT + reply[:-1], chunk_size=16, **INVARIANT)[-6:], torch.stack(seen))

    whole = model.logprobs(PROMPT + reply, **INVARIANT)
    assert_same_bits(model.logprobs(PROMPT, chunk_size=5, **INVARIANT), whole[:-6])
