"""The benchmark's server loads its checkpoint, and answers its requests in full or stops it."""

import math

import pytest
import requests

from benchmarks import inside_server

from .support import HAS_GPU, SMALL, flags

ENGINE = inside_server.ENGINES["sglang"]
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="SGLang's own MXFP4 experts need a GPU")


@pytest.mark.parametrize(
    "launcher", [pytest.param(ENGINE.stock, marks=needs_gpu, id="stock"), pytest.param(ENGINE.ours, id="pyops")]
)
def test_a_small_run(tmp_path, monkeypatch, launcher):
    for name, value in {"BATCHES": (1, 3), "PROMPT_TOKENS": 8, "SHORT_TOKENS": 2, "DECODE_STEPS": 4}.items():
        monkeypatch.setattr(inside_server, name, value)
    inside_server.write_model("small", tmp_path, "cpu")
    with inside_server.serve(ENGINE, launcher, tmp_path, flags(SMALL)) as url:
        quantization = requests.get(f"{url}/server_info", timeout=300).json()["quantization"]
        assert (quantization == "pyops") == (launcher == ENGINE.ours)
        figures = inside_server.measure(ENGINE, url, "small")
        with pytest.raises(RuntimeError, match=r"SGLang did not generate 2 tokens: .*context length"):
            inside_server.seconds(ENGINE, url, [[1] * SMALL["context_length"]], 2)
    assert len(figures) == 3 and all(map(math.isfinite, figures.values()))
    with pytest.raises(requests.ConnectionError):
        requests.get(url, timeout=300)
