"""At GPT-OSS's own widths, pyops gives SGLang's log-probabilities, and is no further from the exact ones."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.engines import assert_as_close, load_exact, write_wide
from tests.gpt_oss.checkpoints import random_ids
from tests.gpt_oss.support import reference_logits

from .support import run_engine

TEXT, NUM_NEW = random_ids(1500), 4
# A long prefill, short ones on top of its cache, and then batches of decodes.
ROUNDS = [[(TEXT[:1000], NUM_NEW)], [(TEXT[:end], NUM_NEW) for end in range(16, 1500, 16)]]
OPTIONS = {"max_total_tokens": 65536, "max_running_requests": 24, "chunked_prefill_size": 1024}
OPTIONS |= {"cuda_graph_bs_decode": [1, 16, 24], "cuda_graph_bs_prefill": [64, 1024]}


@pytest.mark.cuda
def test_log_probabilities(tmp_path):
    model = write_wide(tmp_path / "model")

    def run(quantization):
        return run_engine(tmp_path / str(quantization), model, rounds=ROUNDS, quantization=quantization, **OPTIONS)

    with ThreadPoolExecutor() as pool:
        ours, stock = pool.map(run, ["pyops", None])
    assert (ours["model"], stock["model"]) == ("PyopsGptOssForCausalLM", "GptOssForCausalLM")
    assert set(ours["replays"]) == set(stock["replays"]) == {"prefill", "decode"}

    reference, rows = load_exact(model), []
    for mine, theirs in zip(ours["replies"], stock["replies"], strict=True):
        if (text := mine["tokens"][:-1]) == theirs["tokens"][:-1]:  # After a near tie, the two texts differ.
            exact = reference_logits(reference, text)[-NUM_NEW:].log_softmax(-1).cpu()
            rows.append((mine["logprobs"], theirs["logprobs"], exact))
    assert len(rows) > 0.75 * len(ours["replies"])
    assert_as_close(*map(torch.cat, zip(*rows, strict=True)))
