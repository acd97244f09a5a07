"""The benchmark's checkpoint loads in vLLM, and each of its rows gets a figure."""

import math

from benchmarks import inside_vllm

from .support import SMALL


def measure_little(**options):
    vars(inside_vllm).update(BATCHES=(2,), PROMPT_TOKENS=8, LONG_TOKENS=70, DECODE_STEPS=4, SERVED_REQUESTS=2)
    return inside_vllm.measure(**SMALL | options)


def test_a_small_run(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    inside_vllm.write_seeded("small", tmp_path, "cpu")
    figures = inside_vllm.in_new_process(measure_little, model=str(tmp_path), quantization="pyops", enforce_eager=True)
    assert len(figures) == 4 and all(map(math.isfinite, figures.values()))


def test_a_gain_is_less_time_or_more_tokens():
    table = inside_vllm.table({"a, ms": 3, "b, tokens/s": 1000}, {"a, ms": 2, "b, tokens/s": 1250})
    assert table.splitlines()[2:] == ["| a, ms | 3.0 | 2.0 | 1.50 |", "| b, tokens/s | 1,000 | 1,250 | 1.25 |"]
