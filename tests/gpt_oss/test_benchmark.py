"""`benchmarks.gpt_oss` and `benchmarks.fp8_accuracy`, at small sizes."""

import json

import pytest
import torch

from benchmarks import fp8_accuracy, gpt_oss, seeded_model
from pyops.gpt_oss import GptOss
from tests.ops.support import FP8, grid

from .checkpoints import random_ids
from .support import load

CPU = torch.device("cpu")


def test_every_row_and_the_profile(capsys, tmp_path, device, monkeypatch):
    if device == "cpu":  # where a step is thousands of events
        monkeypatch.setattr(gpt_oss, "_PROFILED_STEPS", 2)
    path = tmp_path / "rows.json"
    options = f"--size small --device {device} --batch 1 3 --new-tokens 8 --repeats 1 --profile"
    gpt_oss.main([*options.split(), "--json", str(path)])
    rows, out = json.loads(path.read_text())["rows"], capsys.readouterr().out
    kinds = "batch batch invariant invariant prefill batch load fp8 fp8 transformers"
    assert [row["name"].split()[0] for row in rows] == kinds.split()
    assert rows[7]["step_gb"] < rows[0]["step_gb"]
    assert all(f"| small | {row['name']} |" in out for row in rows)
    assert all((row["peak_gb"] is None) == (device == "cpu") for row in rows)
    assert rows[1]["tokens_per_s"] == pytest.approx(3 * 8 / rows[1]["total_s"])
    assert rows[0]["experts_read"] == 4 < rows[1]["experts_read"]
    assert "pyops::" in out.partition("A decode step of small")[2]


@grid("row", ["decode", "prefill", "long"])
def test_every_timed_call_prefills_its_whole_prompt(monkeypatch, tmp_path, row):
    sizes, embed = [], GptOss._embed
    monkeypatch.setattr(GptOss, "_embed", lambda self, tokens: sizes.append(len(tokens)) or embed(self, tokens))
    lengths = "--prompt-tokens 70 --prefill-tokens 70 --long-tokens 70 --new-tokens 2"
    options = f"--size small --device cpu --batch 1 --repeats 2 --rows {row} {lengths}"
    gpt_oss.main([*options.split(), "--json", str(tmp_path / "rows.json")])
    assert set(sizes) <= {1, 70}
    assert sizes.count(70) == {"decode": 7, "prefill": 3, "long": 4}[row]  # with the untimed ones


def test_routing_that_does_not_change_is_not_timed(monkeypatch, tmp_path):
    model = seeded_model.build("small", CPU)
    for layer in model.layers:
        layer.router_weight.zero_()
    monkeypatch.setattr(seeded_model, "build", lambda *_: model)
    with pytest.raises(SystemExit, match="only 0% of the experts change"):
        gpt_oss.main(["--size", "small", "--device", "cpu", "--json", str(tmp_path / "rows.json")])


@grid(("dense_dtype", "size"), [(None, 3.71e9), (FP8, 2.495e9)])
def test_what_a_step_of_gpt_oss_20b_reads(dense_dtype, size):
    with torch.device("meta"):
        model = GptOss(seeded_model._config("20b"), dense_dtype=dense_dtype)
    assert seeded_model.step_bytes(model, 1, 0, 4) == pytest.approx(size, rel=0.002)
    cached = seeded_model.step_bytes(model, 2, 1000, 4) - seeded_model.step_bytes(model, 1, 0, 4)
    assert cached == 2 * 12 * (1000 + 128) * 2048


@grid("option", ["--batch=0", "--new-tokens=1", "--long-tokens=-5", "--device=tpu", "--device=cuda:99", "--rows=all"])
def test_bad_options(capsys, option):
    with pytest.raises(SystemExit):
        gpt_oss.main(["--device=cpu", option])
    assert "error: " in capsys.readouterr().err


def test_the_accuracy_benchmark_rounds_what_dense_dtype_does(folders, model, monkeypatch):
    monkeypatch.setitem(fp8_accuracy.VARIANTS, "both", (torch.float32, fp8_accuracy.VARIANTS["bf16, both in FP8"][1]))
    passages = fp8_accuracy.cut_passages(random_ids(100), 2, 20)
    exact, *_, both = fp8_accuracy.compare(folders["dense"], passages)
    assert (exact.mean_kl, exact.top_1) == (0, 1)

    p, q = (
        torch.distributions.Categorical(logits=torch.cat([each.logits(ids[:-1]) for ids in passages]))
        for each in (model, load(folders["dense"], dense_dtype=FP8))
    )
    assert both.mean_kl == pytest.approx(torch.distributions.kl_divergence(p, q).mean().item(), rel=0.01)
    assert both.top_1 == (p.mode == q.mode).float().mean()
    assert both.perplexity == pytest.approx(q.log_prob(passages[:, 1:].flatten()).mean().neg().exp().item(), rel=1e-3)
