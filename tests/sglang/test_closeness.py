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

    reference = load_exact(model)

    def beside_exact(replies):
        exact = [reference_logits(reference, reply["tokens"][:-1])[-NUM_NEW:] for reply in replies]
        return torch.cat([reply["logprobs"] for reply in replies]), torch.cat(exact).log_softmax(-1).cpu()

    mine, theirs = beside_exact(ours["replies"]), beside_exact(stock["replies"])
    pairs = zip(ours["replies"], stock["replies"], strict=True)  # After a near tie, their greedy texts differ.
    agree = torch.tensor([a["tokens"][:-1] == b["tokens"][:-1] for a, b in pairs]).repeat_interleave(NUM_NEW)
    assert agree.float().mean() > 0.75
    assert_as_close(mine, theirs, (mine[0][agree], theirs[0][agree]))
