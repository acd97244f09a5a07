"""`python -m benchmarks.gpt_oss`, at its small size."""

import json

import pytest
import torch

from benchmarks import gpt_oss, seeded_model
from pyops.gpt_oss import GptOss
from tests.ops.support import grid

CPU = torch.device("cpu")


def test_every_row_and_the_profile(capsys, tmp_path, device):
    path = tmp_path / "rows.json"
    options = f"--size small --device {device} --batch 1 3 --new-tokens 8 --repeats 1 --profile"
    gpt_oss.main([*options.split(), "--json", str(path)])
    rows, out = json.loads(path.read_text())["rows"], capsys.readouterr().out
    assert [row["name"].split()[0] for row in rows] == ["batch", "batch", "prefill", "batch", "load", "transformers"]
    assert all(f"| small | {row['name']} |" in out for row in rows)
    assert all((row["peak_gb"] is None) == (device == "cpu") for row in rows)
    assert rows[1]["tokens_per_s"] == pytest.approx(3 * 8 / rows[1]["total_s"])
    assert rows[0]["experts_read"] == 4 < rows[1]["experts_read"]
    assert "pyops::" in out.partition("A decode step of small")[2]


def test_routing_that_does_not_change_is_not_timed(monkeypatch, tmp_path):
    model = seeded_model.build("small", CPU)
    for layer in model.layers:
        layer.router_weight.zero_()
    monkeypatch.setattr(seeded_model, "build", lambda *_: model)
    with pytest.raises(SystemExit, match="only 0% of the experts change"):
        gpt_oss.main(["--size", "small", "--device", "cpu", "--json", str(tmp_path / "rows.json")])


def test_a_step_of_gpt_oss_20b_reads_3_7_gb():
    with torch.device("meta"):
        model = GptOss(seeded_model._config("20b"))
    assert seeded_model.step_bytes(model, 1, 0, 4) == pytest.approx(3.71e9, rel=0.002)
    cached = seeded_model.step_bytes(model, 2, 1000, 4) - seeded_model.step_bytes(model, 1, 0, 4)
    assert cached == 2 * 12 * (1000 + 128) * 2048


@grid("option", ["--batch=0", "--new-tokens=1", "--long-tokens=-5", "--device=tpu", "--device=cuda:99", "--rows=all"])
def test_bad_options(capsys, option):
    with pytest.raises(SystemExit):
        gpt_oss.main(["--device=cpu", option])
    assert "error: " in capsys.readouterr().err
