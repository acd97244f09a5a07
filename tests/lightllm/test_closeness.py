"""At GPT-OSS's own widths, pyops gives LightLLM's log-probabilities, and is no further from the exact ones."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.engines import assert_as_close, load_exact, write_wide
from tests.gpt_oss.checkpoints import YARN, random_ids
from tests.gpt_oss.support import reference_logits

from .support import plan, run_ranks

TEXTS = [random_ids(1500, seed) for seed in range(4)]
PREFILLS, DECODES = [{0: 1000, 1: 20}, {0: 400, 2: 300, 3: 120}], [[0], [0, 1, 2], [3, 2, 1, 0]] * 24
OPTIONS = {"max_total_token_num": 4096, "max_req_total_len": 2048, "graph_max_len_in_batch": 2048}
OPTIONS |= {"batch_max_tokens": 1024, "chunked_prefill_size": 1024, "data_type": "bfloat16"}


@pytest.mark.cuda
def test_log_probabilities(tmp_path):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("LightLLM's own model needs FlashAttention 3 for its sinks")
    model = write_wide(tmp_path / "model", rope_scaling=YARN | {"truncate": True})  # LightLLM's YaRN always does.
    steps = plan(PREFILLS, DECODES)

    def run(is_stock):
        return run_ranks(tmp_path / str(is_stock), TEXTS, steps, is_stock, model_dir=str(model), **OPTIONS)[0]

    with ThreadPoolExecutor() as pool:
        ours, stock = pool.map(run, [False, True])
    assert (ours["model"], stock["model"]) == ("PyopsGptOssModel", "GptOssTpPartModel")
    assert ours["was_replayed"] == stock["was_replayed"] == [not is_prefill for is_prefill, _ in steps]

    reference = load_exact(model)
    whole = [reference_logits(reference, text).cpu() for text in TEXTS]
    exact = [torch.cat([whole[request][span] for request, span in spans.items()]) for _, spans in steps]
    logits = ours["logits"], stock["logits"], exact
    for phase in slice(len(PREFILLS)), slice(len(PREFILLS), None):
        mine, theirs, fp32 = (torch.cat(each[phase]).log_softmax(-1) for each in logits)
        assert_as_close((mine, fp32), (theirs, fp32), (mine, theirs))
