"""`logprobs`."""

import pytest
import torch

from pyops._utils import memory
from pyops.gpt_oss import GptOss
from tests.ops.support import grid

from .checkpoints import VOCAB_SIZE, random_ids, write_checkpoint
from .support import assert_close, load, reference_logits

IDS = random_ids(300)


@pytest.fixture(scope="module")
def model(folders):
    return load(folders["dense"])


def picked(logits, ids):
    return logits.float().log_softmax(1)[range(len(ids) - 1), ids[1:]]


@grid("chunk_size", [37, 4096])
def test_logprobs_are_transformers(model, reference, chunk_size):
    assert_close(model.logprobs(IDS, chunk_size=chunk_size), picked(reference_logits(reference, IDS), IDS))


def test_a_half_precision_model_gives_its_logits_softmax_in_fp32(folders, device):
    model, ids = load(folders["mxfp4"], torch.bfloat16, device=device), IDS[:40]
    with torch.autocast(device, torch.float16):
        logprobs = model.logprobs(torch.tensor(ids))
    assert_close(logprobs, picked(model.logits(ids[:-1]), ids))


def test_the_logits_of_a_long_text_never_exist_together(tmp_path, monkeypatch):
    model = load(write_checkpoint(tmp_path, "dense", vocab_size=8000, num_hidden_layers=1))
    ids, rows, unembed = random_ids(4000), [], GptOss._unembed
    monkeypatch.setattr(GptOss, "_unembed", lambda self, x, *rest: rows.append(len(x)) or unembed(self, x, *rest))
    monkeypatch.setattr(memory, "available_memory_bytes", lambda: 100 * 10**6)
    with pytest.raises(torch.OutOfMemoryError):
        model.logits(ids, chunk_size=1000)
    assert model.logprobs(ids, chunk_size=1000).isfinite().sum() == sum(rows) == 3999
    assert max(rows) == 256


@pytest.mark.cuda
def test_100_000_tokens_of_the_released_vocabulary(tmp_path):
    model = load(write_checkpoint(tmp_path, vocab_size=201_088), torch.bfloat16, device="cuda")
    ids = random_ids(100_000)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    logprobs = model.logprobs(ids)
    assert torch.cuda.max_memory_allocated() - before < 2 * 10**9  # The logits would take 40 GB.
    assert logprobs.isfinite().sum() == 99_999
    assert (logprobs[:299] - picked(model.logits(ids[:300]), ids[:300])).abs().median() < 0.05


def test_one_token_has_nothing_to_score(model):
    assert_close(model.logprobs([1]), torch.empty(0))


@grid(
    ("arguments", "error", "message"),
    [
        ({"token_ids": []}, ValueError, "token_ids is empty"),
        ({"token_ids": [1, VOCAB_SIZE]}, ValueError, "outside the vocabulary"),
        ({"token_ids": [[1, 2]]}, TypeError, "token ids"),
        ({"chunk_size": 0}, ValueError, "chunk_size"),
        ({"batch_invariant": None}, TypeError, "batch_invariant"),
    ],
)
def test_bad_arguments(model, arguments, error, message):
    with pytest.raises(error, match=message):
        model.logprobs(**{"token_ids": [1, 2]} | arguments)
