"""LightLLM's model class, cache, page tables and graphs give transformers' logits."""

import pytest
import torch

from tests.gpt_oss.checkpoints import random_ids, seeded_weights, tiny_config, write_checkpoint
from tests.gpt_oss.support import load_reference, reference_logits

from .support import HAS_GPU, SMALL, TOLERANCES, plan, run_ranks

SIZES = {"vocab_size": 102}  # gloo gathers only equal parts.
TEXTS = [random_ids(80, seed) for seed in range(5)]
# How many tokens each request adds.
PREFILLS = [{0: 30, 1: 3}, {2: 40, 0: 25, 1: 1}, {3: 1, 4: 18}]
DECODES = [[0, 1, 2], [4, 2, 0, 3], [1], [2, 0], [0, 1, 2, 3, 4], *[[4, 0, 1]] * 8, [3, 1], [2]]


@pytest.mark.parametrize("tp, dtype", [(1, "bfloat16"), (1, "float16"), (2, "bfloat16" if HAS_GPU else "float32")])
def test_prefills_and_decodes(tmp_path, tp, dtype):
    if HAS_GPU and tp > torch.cuda.device_count():
        pytest.skip("each rank needs a GPU")
    model, dense = (write_checkpoint(tmp_path / layout, layout, **SIZES) for layout in ("mxfp4", "dense"))
    steps, reference = plan(PREFILLS, DECODES), load_reference(dense)
    ranks = run_ranks(tmp_path, TEXTS, steps, model_dir=str(model), tp=tp, data_type=dtype)
    expected = [reference_logits(reference, text) for text in TEXTS]

    for rank in ranks:
        errors = []
        for (is_prefill, spans), logits, was_replayed in zip(steps, rank["logits"], rank["was_replayed"], strict=True):
            wanted = torch.cat([expected[request][span] for request, span in spans.items()])
            errors.append((logits - wanted).abs().mean(-1))
            longest = max(span.stop for span in spans.values())
            fits = len(spans) <= SMALL["graph_max_batch_size"] and longest <= SMALL["graph_max_len_in_batch"]
            assert was_replayed == (fits and not is_prefill)
        for phase in map(torch.cat, (errors[: len(PREFILLS)], errors[len(PREFILLS) :])):
            print("errors:", phase.median(), phase.quantile(0.8), phase.max())
            assert phase.quantile(1.0 if dtype == "float32" else 0.8) < TOLERANCES[dtype]

    stored = [tensor for name, tensor in seeded_weights(tiny_config()).items() if ".experts." in name]
    width = getattr(torch, dtype).itemsize
    stored_bytes = sum(tensor.numel() * (width if tensor.is_floating_point() else 1) for tensor in stored)
    assert sum(rank["expert_bytes"] for rank in ranks) == stored_bytes
