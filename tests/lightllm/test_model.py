"""LightLLM's model class, cache, page tables and graphs give transformers' logits."""

import subprocess
import sys

import pytest
import torch

from tests.engines import free_port
from tests.gpt_oss.checkpoints import random_ids, seeded_weights, tiny_config, write_checkpoint
from tests.gpt_oss.support import load_reference, reference_logits

from .support import ENVIRONMENT, HAS_GPU, SMALL, TOLERANCES

SIZES = {"vocab_size": 102}  # gloo gathers only equal parts.
TEXTS = [random_ids(80, seed) for seed in range(5)]
# How many tokens each request adds.
PREFILLS = [{0: 30, 1: 3}, {2: 40, 0: 25, 1: 1}, {3: 1, 4: 18}]
DECODES = [[0, 1, 2], [4, 2, 0, 3], [1], [2, 0], [0, 1, 2, 3, 4], *[[4, 0, 1]] * 8, [3, 1], [2]]


def plan():
    lengths, steps = [0] * len(TEXTS), []
    for step in PREFILLS + DECODES:
        counts = step if step in PREFILLS else dict.fromkeys(step, 1)
        steps.append((step in PREFILLS, {i: range(lengths[i], lengths[i] + count) for i, count in counts.items()}))
        lengths = [length + counts.get(i, 0) for i, length in enumerate(lengths)]
    return steps


def run_ranks(folder, steps, **options):
    options |= {"nccl_port": free_port(), "disable_symm_mem_allreduce": True, "disable_flashinfer_allreduce": True}
    torch.save((SMALL | options, TEXTS, steps), folder / "job.pt")
    command = [sys.executable, "-m", "tests.lightllm.rank", folder]
    ranks = [subprocess.Popen([*command, str(rank)], env=ENVIRONMENT) for rank in range(options["tp"])]
    try:
        assert not any(rank.wait(600) for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(len(ranks))]


@pytest.mark.parametrize("tp, dtype", [(1, "bfloat16"), (1, "float16"), (2, "bfloat16" if HAS_GPU else "float32")])
def test_prefills_and_decodes(tmp_path, tp, dtype):
    if HAS_GPU and tp > torch.cuda.device_count():
        pytest.skip("each rank needs a GPU")
    model, dense = (write_checkpoint(tmp_path / layout, layout, **SIZES) for layout in ("mxfp4", "dense"))
    steps, reference = plan(), load_reference(dense)
    ranks = run_ranks(tmp_path, steps, model_dir=str(model), tp=tp, data_type=dtype)
    expected = [reference_logits(reference, text) for text in TEXTS]

    for results, _ in ranks:
        errors = []
        for (is_prefill, spans), result in zip(steps, results, strict=True):
            wanted = torch.cat([expected[request][span] for request, span in spans.items()])
            errors.append((result["logits"] - wanted).abs().mean(-1))
            longest = max(span.stop for span in spans.values())
            fits = len(spans) <= SMALL["graph_max_batch_size"] and longest <= SMALL["graph_max_len_in_batch"]
            assert result["was_replayed"] == (fits and not is_prefill)
        for phase in map(torch.cat, (errors[: len(PREFILLS)], errors[len(PREFILLS) :])):
            print("errors:", phase.median(), phase.quantile(0.8), phase.max())
            assert phase.quantile(1.0 if dtype == "float32" else 0.8) < TOLERANCES[dtype]

    stored = [tensor for name, tensor in seeded_weights(tiny_config()).items() if ".experts." in name]
    width = getattr(torch, dtype).itemsize
    assert sum(size for _, size in ranks) == sum(t.numel() * (width if t.is_floating_point() else 1) for t in stored)
