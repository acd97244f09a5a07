"""At GPT-OSS's own widths, pyops is as close to vLLM's default kernels as vLLM's other kernels are."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.engines import write_wide

from .support import run_engine

VOCAB_SIZE = 1024
ENGINES = {
    "default": {},
    "marlin": {"moe_backend": "marlin"},
    "marlin and triton attention": {"moe_backend": "marlin", "attention_backend": "TRITON_ATTN"},
    "pyops": {"quantization": "pyops"},
}


@pytest.mark.cuda
def test_log_probabilities(tmp_path):
    model = write_wide(tmp_path / "model", vocab_size=VOCAB_SIZE)
    text = torch.randint(VOCAB_SIZE, (1500,), generator=torch.Generator().manual_seed(0)).tolist()
    # With the prefix cache, a prefill gives one row, short chunks the next hundred, and single tokens the rest.
    rounds = [[text[:end]] for end in range(1000, 1500, 5)] + [[text[: end + 1] for end in range(16, 1500, 16)]]

    def logprobs(name):
        options = {"rounds": rounds, "num_new": 1, "max_num_batched_tokens": 1024, "max_num_seqs": 16}
        options["compilation_config"] = {"cudagraph_capture_sizes": [1, 16]}
        replies = run_engine(tmp_path / name, model, **options, **ENGINES[name])["replies"]
        return torch.cat([reply["logprobs"] for reply in replies])

    with ThreadPoolExecutor() as pool:
        default, *others = pool.map(logprobs, ENGINES)
    # A row in which a router's near tie fell the other way is far off, so the mean counts those and the median not.
    gaps = {name: (rows - default).abs().mean(-1) for name, rows in zip(list(ENGINES)[1:], others, strict=True)}
    print({name: {"median": gap.median().item(), "mean": gap.mean().item()} for name, gap in gaps.items()})
    ours = gaps.pop("pyops")
    assert ours.median() <= 1.1 * max(gap.median() for gap in gaps.values())
    assert ours.mean() <= 1.5 * max(gap.mean() for gap in gaps.values())
