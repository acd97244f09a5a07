"""The benchmark starts two servers in turn on its checkpoint, and each row gets figures."""

import re

import pytest

from benchmarks import inside_server

from .support import ENVIRONMENT, HAS_GPU, SMALL

ENGINE = inside_server.ENGINES["lightllm"]


def test_a_small_run(monkeypatch, capfd):
    """LightLLM's own GPT-OSS needs a GPU, so without one both servers are pyops'."""
    engine, first = (ENGINE, "lightllm") if HAS_GPU else (ENGINE._replace(stock=ENGINE.ours), "pyops")
    monkeypatch.setenv("PYTHONPATH", ENVIRONMENT["PYTHONPATH"])
    for name, value in {"BATCHES": (1, 3), "PROMPT_TOKENS": 8, "SHORT_TOKENS": 1, "DECODE_STEPS": 2}.items():
        monkeypatch.setattr(inside_server, name, value)
    table = inside_server.compare(engine, "small", [f"--{name}={value}" for name, value in SMALL.items()], "cpu")
    header, _, *rows = table.splitlines()
    assert header == "| Case | LightLLM | With pyops | Gain |"
    cases = [row.split("|")[1].strip() for row in rows]
    assert cases == ["Decode, batch 1, tokens/s", "Decode, batch 3, tokens/s", "First token after 8, ms"]
    assert re.findall(r"loaded model class <class '(\w+)\.", capfd.readouterr().err) == [first, "pyops"]


def test_what_both_lengths_cost_is_not_counted(monkeypatch):
    monkeypatch.setattr(inside_server, "seconds", lambda engine, url, prompts, num_new: 5 + num_new / 100)
    expected = {"Decode, batch 1, tokens/s": 100, "Decode, batch 64, tokens/s": 6400}
    expected["First token after 1024, ms"] = 5010
    assert inside_server.measure(ENGINE, "", "small") == pytest.approx(expected)
