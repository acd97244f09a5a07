"""The loading benchmark's checkpoints, checks and tables, at a tiny size. No time is asserted."""

import os
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.loading import contenders, layouts, sections
from benchmarks.loading.__main__ import main
from benchmarks.loading.checkpoint import Checkpoint, WrongResult
from benchmarks.loading.contenders import Contender
from benchmarks.loading.layouts import Spec
from benchmarks.loading.measure import Result, Sample

CPU = torch.device("cpu")


def tiny_model(num_layers):
    kinds = [("blocks", (8, 16, 10, 16), torch.uint8), ("weight", (64, 48)), ("bias", (64,))]
    return [Spec(f"{layer}.{name}", *rest) for layer in range(3 * num_layers) for name, *rest in kinds]


@pytest.fixture
def model(tmp_path):
    checkpoint = Checkpoint(tmp_path, partial(tiny_model, 1), num_shards=3)
    checkpoint.write()
    return checkpoint


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the command on a tiny model, and gives its status and output."""
    monkeypatch.setattr(layouts, "gpt_oss", tiny_model)
    monkeypatch.setattr(sections, "TENSOR_COUNTS", (5, 50))
    monkeypatch.setattr(sections, "SHARD_COUNTS", (2,))

    def command(*arguments):
        status = main(["--device", "cpu", "--layers", "1", "--repeats", "1", "--folder", str(tmp_path), *arguments])
        assert not list(tmp_path.iterdir())
        return status, capsys.readouterr().out

    return command


def rows_of(output):
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines() if line.startswith("| ")]
    return {name: cells for name, *cells in rows}


def read_all(checkpoint, device=CPU):
    return [pair for path in checkpoint.files for pair in load_file(path, backend="pread").items()]


def flips_a_bit(checkpoint, device):
    tensors = read_all(checkpoint)
    dict(tensors)["1.blocks"].view(-1)[-1] ^= 1
    return tensors


def dies(checkpoint, device):
    os._exit(7)


def test_the_full_size_is_gpt_oss_20b():
    specs = layouts.gpt_oss(layouts.NUM_LAYERS)
    assert len({spec.name for spec in specs}) == 459
    assert round(sum(spec.size_bytes for spec in specs) / 1e9, 2) == 13.76


def test_a_shard_is_what_safetensors_would_write(model, tmp_path):
    save_file(load_file(model.files[0]), tmp_path / "again", metadata={"format": "pt"})
    assert (tmp_path / "again").read_bytes() == (tmp_path / model.files[0]).read_bytes()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda pairs: pairs[1:], "is missing"),
        (lambda pairs: pairs + pairs[:1], "came twice"),
        (lambda pairs: [(name, tensor.flatten()) for name, tensor in pairs], r"\[\d+\] on cpu, not"),
        (lambda pairs: [(name, dict(pairs)[f"0{name[1:]}"]) for name, _ in pairs], "other bytes"),
    ],
    ids=["missing", "repeated", "reshaped", "another layer's"],
)
def test_the_check_notices(model, mistake, message):
    assert model.check(read_all(model), CPU) == model.size_bytes
    with pytest.raises(WrongResult, match=message):
        model.check(mistake(read_all(model)), CPU)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_every_section_runs(run, device):
    status, output = run("--device", device)
    assert (status, output.count("\n## ")) == (0, len(sections.SECTIONS)), output
    rows = rows_of(output)
    for name in ("pyops native", "5", "50", "2", "native", "safetensors", "whole", "by rows", "by columns"):
        assert " to " in rows[name][0], output
    assert {peer.name for peer in contenders.PEERS} <= rows.keys()
    assert "failed" not in output


def test_only_correct_loaders_are_timed(run, monkeypatch):
    peers = [
        Contender("right", read_all),
        Contender("wrong", flips_a_bit),
        Contender("dead", dies),
        Contender("absent", read_all, imports=("no_such_loader",)),
        Contender("gpu", read_all, cuda_only=True),
    ]
    monkeypatch.setattr(contenders, "PEERS", peers)
    status, output = run("cached")
    rows = rows_of(output)
    assert status == 0
    assert " to " in rows["right"][0]
    assert rows["wrong"] == rows["dead"] == ["failed", "", ""]
    assert rows["absent"] == rows["gpu"] == ["skipped", "", ""]
    assert set(output.splitlines()) >= {
        "- wrong failed: WrongResult: 1.blocks has other bytes than were written",
        "- dead failed: its process ended with status 7",
        "- absent skipped: not installed (`pip install no_such_loader`)",
        "- gpu skipped: it loads to CUDA devices only",
    }


def test_a_failure_of_ours_fails_the_run(run, monkeypatch):
    monkeypatch.setattr(contenders, "everyone", lambda cached: [Contender("pyops", flips_a_bit, is_ours=True)])
    assert run("disk")[0] == 1


@pytest.mark.parametrize(
    ("cached", "disk_bytes", "note"),
    [
        (True, 0, None),
        (True, 40, "not a cached figure: one load read 40%"),
        (False, 100, None),
        (False, 40, "not a disk figure: one load read only 40%"),
        (False, None, "does not count"),
    ],
)
def test_bytes_from_the_wrong_place_are_noted(cached, disk_bytes, note):
    result = Result(Contender("loader", read_all), samples=[Sample(1.0, 100, None, None, disk_bytes)])
    assert [note in each for each in sections.doubts([result], cached=cached)] == ([True] if note else [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cachd"], "unknown section 'cachd'"),
        (["--device", "cuda:99"], "--device must be one of"),
        (["--repeats", "0"], "must be positive"),
        (["--folder", "no/such/folder"], "a folder that exists"),
    ],
)
def test_a_bad_argument_is_named(run, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        run(*arguments)
    assert message in capsys.readouterr().err
