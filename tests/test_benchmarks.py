"""The benchmarks' cases, checks and reports. Every timing here is invented; none is measured."""

import json
import math
import os
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import pytest
import torch
from torch.nn.attention import SDPBackend

import pyops
from benchmarks import experts, host, peers, run, table
from benchmarks.__main__ import main
from benchmarks.attention import Attention
from benchmarks.cases import Workload, count_sets, row_error
from benchmarks.experts import Dense, Experts
from benchmarks.linear import Linear
from benchmarks.measure import TOLERANCE, GpuFault, GraphTimer, measure
from benchmarks.merge import MergeAttention
from benchmarks.norm import AddRmsNorm, RmsNorm
from benchmarks.options import BatchInvariant, Fp8, Tree
from benchmarks.page import Page
from benchmarks.results import Results, Row, merge
from benchmarks.rope import RopeAppendKv
from benchmarks.router import AddNormRoute, Route, SortedTopk
from benchmarks.routing import SigmoidTopk, TopkRoute
from benchmarks.sampling import SAMPLE
from benchmarks.training import Training
from benchmarks.uneven import Crowded, Mix, OddScale

CPU = torch.device("cpu")
ROOT = Path(__file__).parents[1]
HEADS = {"num_q_heads": 8, "num_kv_heads": 2}
MIXED = Attention("mixed", [40, 1, 4], [70, 33, 4], window=16, **HEADS)
TRAINING = Training(Attention("window training", [70], [70], window=16, **HEADS))
NARROW = {"hidden": 128, "width": 64}
SMALL_CASES = [
    MIXED,
    replace(MIXED, name="full", window=None),
    replace(MIXED, name="page 1", page_size=1),
    replace(MIXED, name="head size 128", head_dim=128),
    Attention("decode", [1, 1], [200, 17], window=128, **HEADS),
    Attention("dense", [5, 5], [40, 40], window=16, page_size=None, **HEADS),
    TRAINING,
    Training(replace(TRAINING.forward, name="full training", window=None)),
    RopeAppendKv(17),
    MergeAttention(3),
    *(Experts(8, 20, skew, **NARROW) for skew in ("", "zipf", "same")),
    Dense(8, 20, **NARROW),
    *(Linear("small", 40, 64, 3, is_fp8) for is_fp8 in (False, True)),
    RmsNorm(3),
    AddRmsNorm(3),
    TopkRoute(32, 500),  # Enough bf16 rows for some to tie.
    SigmoidTopk(500, 160),
    SigmoidTopk(500, 256, 8, 4),
    SortedTopk(32, 500),
    Route(32, 500, width=256),
    AddNormRoute(32, 500, width=256),
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def error_of(case, contender="pyops"):
    workload = case.workload(CPU)
    return workload.error(workload.contenders[contender]())


# Cases and their checks


@pytest.mark.parametrize("case", SMALL_CASES, ids=lambda case: case.name)
def test_pyops_passes_the_check(case):
    assert error_of(case) < TOLERANCE / 2


@pytest.mark.parametrize("case", SMALL_CASES[-6:], ids=lambda case: case.name)
def test_torch_passes_the_check_again_after_timed_calls(case):
    workload = case.workload(CPU)
    call = workload.contenders["torch"]()
    for index in range(workload.num_sets):
        call(index)
    assert workload.error(call) < TOLERANCE / 2


@pytest.mark.parametrize(
    "mistake",
    [
        lambda op, args, options: op(*args, **options | {"sinks": None}),
        lambda op, args, options: op(*args, **options | {"window": 129}),
        lambda op, args, options: op(*args, **options | {"window": 127}),
        lambda op, args, options: op(*args, **options | {"out": None}),
    ],
    ids=["no sinks", "one key more", "one key fewer", "output not written"],
)
def test_the_check_notices_wrong_attention(monkeypatch, mistake):
    op = pyops.paged_sink_attention
    monkeypatch.setattr(pyops, "paged_sink_attention", lambda *args, **options: mistake(op, args, options))
    assert error_of(Attention("decode", [1], [1000], window=128)) > 2 * TOLERANCE


@pytest.mark.parametrize(
    ("option", "has_option"),
    [
        (Fp8, lambda k_cache, options: k_cache.dtype == torch.float8_e4m3fn),
        (BatchInvariant, lambda k_cache, options: options.get("batch_invariant", False)),
        (Tree, lambda k_cache, options: "tree_mask" in options),
    ],
    ids=["fp8", "batch invariant", "tree"],
)
def test_only_pyops_has_the_option_and_all_pass_the_check(monkeypatch, option, has_option):
    spy = mock.Mock(wraps=pyops.paged_sink_attention)
    monkeypatch.setattr(pyops, "paged_sink_attention", spy)
    workload = option("mixed", MIXED.q_lens, MIXED.kv_lens, **HEADS).workload(CPU)
    for name, prepare in workload.contenders.items():
        assert workload.error(prepare()) < TOLERANCE / 2
        assert has_option(spy.call_args.args[1], spy.call_args.kwargs) == (name == "pyops")


@pytest.mark.parametrize(
    "case",
    [
        Mix("mix", [1, 2, 9], [70, 33, 200], **HEADS),
        Crowded(8, 20, "same", **NARROW),
        OddScale(8, 20, scale_byte=136, dtype=torch.float16, **NARROW),
    ],
    ids=lambda case: case.name,
)
def test_uneven_inputs_and_their_yardsticks_pass_the_check(case):
    workload = case.workload(CPU)
    errors = [workload.error(prepare()) for prepare in workload.contenders.values()]
    assert len(errors) == 2 and max(errors) < TOLERANCE / 2


def test_only_pyops_has_the_odd_scale(monkeypatch):
    experts.shared_weights.cache_clear()
    monkeypatch.setattr(pyops, "Mxfp4Experts", mock.Mock(wraps=pyops.Mxfp4Experts))
    assert list(OddScale(8, 1, **NARROW).workload(CPU).contenders) == ["usual scales", "pyops"]
    counts = [(call.args[1] == 20).sum((1, 2)).tolist() for call in pyops.Mxfp4Experts.call_args_list]
    assert counts == [[0] * 8, [1] * 8]


@pytest.mark.parametrize("case", SAMPLE[:6], ids=lambda case: case.label)
def test_only_the_right_tokens_pass_the_check(monkeypatch, case):
    case, op = replace(case, num_rows=8, vocab=1000), pyops.sample
    assert error_of(case) == error_of(case, "torch") == 0
    monkeypatch.setattr(pyops, "sample", lambda logits, uniforms, **_: op(logits, uniforms, temperature=2.0))
    assert error_of(case) > TOLERANCE


@pytest.mark.parametrize("index", range(4), ids=["q", "k", "v", "sinks"])
def test_the_check_notices_each_wrong_gradient(monkeypatch, index):
    def attention(*inputs, right=pyops.sink_attention, **options):
        inputs[index].register_hook(lambda gradient: 1.05 * gradient)
        return right(*inputs, **options)

    monkeypatch.setattr(pyops, "sink_attention", attention)
    assert error_of(TRAINING) > TOLERANCE


def test_a_peer_without_sinks_is_checked_without_them(monkeypatch):
    monkeypatch.setattr("benchmarks.training.SDPBackend", mock.Mock(CUDNN_ATTENTION=SDPBackend.FLASH_ATTENTION))
    assert error_of(Training(replace(TRAINING.forward, window=None)), "cudnn") < TOLERANCE / 2


def test_the_check_notices_keys_that_were_not_appended(monkeypatch):
    op = pyops.rope_append_kv
    monkeypatch.setattr(pyops, "rope_append_kv", lambda *args: op(*args[:5], args[5].clone(), *args[6:]))
    assert error_of(RopeAppendKv(3)) == math.inf


def test_the_check_notices_a_residual_that_was_not_updated(monkeypatch):
    monkeypatch.setattr(pyops, "add_rms_norm", lambda x, res, weight, eps, out: pyops.rms_norm(x + res, weight, eps))
    assert error_of(AddRmsNorm(3)) > TOLERANCE


@pytest.mark.parametrize("mistake", [lambda ids: ids.flip(-1), lambda ids: ids + 32, lambda ids: ids[:, [0, 0, 2, 3]]])
def test_the_check_notices_wrong_ids(mistake):
    workload = TopkRoute(32, 8).workload(CPU)
    weights, ids = workload.contenders["torch"]()(0)
    assert workload.error(lambda _: (weights, mistake(ids))) == math.inf


@pytest.mark.parametrize("mistake", [{"selection_bias": None}, {"top_groups": 8}, {"scale": 1}, {"renormalize": False}])
def test_the_check_notices_an_ignored_routing_option(monkeypatch, mistake):
    op = pyops.topk_route
    monkeypatch.setattr(pyops, "topk_route", lambda *args, **options: op(*args, **options | mistake))
    assert error_of(SigmoidTopk(64, 256, 8, 4)) > TOLERANCE


def swap_within_an_expert(routing):
    routing.order[:2] = routing.order[:2].flip(0)
    return routing


@pytest.mark.parametrize(
    "mistake",
    [
        lambda routing: routing._replace(order=None),
        lambda routing: routing._replace(order=routing.order.flip(0)),
        lambda routing: routing._replace(order=routing.order + 1),
        swap_within_an_expert,
        lambda routing: routing._replace(expert_offsets=routing.expert_offsets.roll(1)),
        lambda routing: routing._replace(weights=routing.weights.flip(1)),
        lambda routing: pyops.sort_routing(routing.weights, (routing.ids + 1) % 8, 8),
        lambda routing: pyops.sort_routing(routing.weights, routing.ids + 8, 8),
    ],
    ids=["unsorted", "descending", "slot out of range", "unstable", "offsets", "weights", "choices", "id out of range"],
)
def test_the_check_notices_wrong_routing(monkeypatch, mistake):
    op = pyops.route
    monkeypatch.setattr(pyops, "route", lambda *args, **options: mistake(op(*args, **options)))
    assert error_of(Route(8, 100, width=64)) > 2 * TOLERANCE


@pytest.mark.parametrize(
    "mistake",
    [lambda args: {1: args[1].clone()}, lambda args: {2: torch.ones_like(args[2])}, lambda args: {5: None}],
    ids=["residual not updated", "no norm weight", "no bias"],
)
def test_the_check_notices_a_wrong_fused_router(monkeypatch, mistake):
    op = pyops.add_norm_route

    def wrong(*args, **options):
        return op(*(dict(enumerate(args)) | mistake(args)).values(), **options)

    monkeypatch.setattr(pyops, "add_norm_route", wrong)
    assert error_of(AddNormRoute(8, 20, width=64)) > 2 * TOLERANCE


def test_the_check_notices_one_dropped_expert(monkeypatch):
    op = pyops.sort_routing

    def drop(weights, ids, num_experts):
        ids = ids.clone()
        ids[7, 0] = -1
        return op(weights, ids, num_experts)

    monkeypatch.setattr(pyops, "sort_routing", drop)
    assert error_of(Experts(8, 20, **NARROW)) > 2 * TOLERANCE


@pytest.mark.parametrize(("skew", "low", "high"), [("", 0.12, 0.16), ("zipf", 0.6, 0.8), ("same", 1, 1)])
def test_share_of_tokens_on_the_busiest_expert(skew, low, high):
    counts = torch.stack([ids.flatten().bincount(minlength=32) for ids in Experts(32, 4096, skew).choices()[1]])
    assert all(low <= most / 4096 <= high for most in counts.amax(1))
    assert len(counts.argmax(1).unique()) > 2


def test_expert_cases_share_their_weights(monkeypatch):
    experts.shared_weights.cache_clear()
    monkeypatch.setattr(pyops, "Mxfp4Experts", mock.Mock(wraps=pyops.Mxfp4Experts))
    for case in Experts(8, 1, **NARROW), Experts(8, 5, "zipf", **NARROW):
        assert error_of(case) < TOLERANCE
    assert pyops.Mxfp4Experts.call_count == 1


def test_one_bad_row_is_not_averaged_away():
    want = torch.ones(1000, 64)
    got = want.clone()
    got[7] = 1.5
    assert row_error(got, want) == pytest.approx(0.5)
    got[8, 0] = math.nan
    assert row_error(got, want) == math.inf


def test_work_is_counted_over_visible_keys():
    case = Attention("", [3, 1], [4, 10], window=3, num_q_heads=2, num_kv_heads=1)
    assert case.flops == (2 + 3 + 3 + 3) * 2 * 64 * 4
    assert case.nbytes == ((4 + 3) * 1 + 4 * 2) * 64 * 2 * 2


@pytest.mark.parametrize(
    ("name", "limit_us", "compute_bound"),
    [
        ("window prefill 1x8192", 50.3, False),
        ("full prefill 1x8192", 696, True),
        ("fp8 full decode 1x131072", 44.7, False),
        ("window training 1x16384", 302, False),
        ("full training 1x16384", 9743, True),
        ("rope_append_kv 8192", 56.6, False),
        ("add_rms_norm 8192", 62.9, False),
        ("topk E128 8192", 0.786, False),
        ("rms_norm 1", 0.5, False),
        ("route E128 8192", 16.1, False),
        ("add_norm_route E32 8192", 63.1, False),
        ("experts E128 1", 17.65, False),
        ("experts E128 16 same", 17.7, False),
        ("experts E32 64", 141.4, False),
        ("experts E32 8192", 2064, True),
        ("dense experts E32 1", 66.4, False),
    ],
)
def test_limits(name, limit_us, compute_bound):
    case = next(case for cases in run.CASES.values() for case in cases if case.name == name)
    row = Row("", name, case.nbytes, case.flops)
    assert (row.limit_us, row.compute_bound) == (pytest.approx(limit_us, rel=0.002), compute_bound)


@pytest.mark.parametrize(("nbytes", "num_sets"), [(1, 48), (20_000_000, 16), (10**9, 2)])
def test_input_sets_outgrow_the_cache(nbytes, num_sets):
    assert count_sets(nbytes) == num_sets


def test_host_calls_are_valid_and_use_their_out():
    calls = host.eager_calls(CPU)
    assert len(calls) == 23
    for name, call in calls.items():
        result = call()[0] if name.startswith("add_norm_route") else call()
        assert name.endswith("out=") == (result is call.keywords.get("out", ...))


# Running a case


@dataclass
class Scripted:
    """A case in which a contender's call returns its own error."""

    contenders: dict
    name = "scripted"
    nbytes = flops = 1

    def workload(self, device):
        return Workload(2, self.contenders, lambda call: call(0))


def raises(failure):
    def function(*_):
        raise failure

    return function


def test_only_correct_contenders_are_timed_and_they_take_turns():
    turns = []

    def make_timer(call, num_sets):
        return lambda: turns.append(call(1)) or 1.0

    unloadable = OSError("cannot load")
    unloadable.__cause__ = OSError("undefined\nsymbol")
    case = Scripted(
        {
            "unwanted": raises(AssertionError()),
            "absent": raises(peers.Unavailable("not installed")),
            "unloadable": raises(unloadable),
            "crashes": lambda: raises(RuntimeError("no kernel")),
            "wrong": lambda: lambda i: 0.5,
            "nan": lambda: lambda i: math.nan,
            "crashes when timed": lambda: lambda i: 0 / (1 - i),
            "peer": lambda: lambda i: 0.001,
            "pyops": lambda: lambda i: 0.002,
        }
    )
    row, skipped = Row("section", case.name), {}
    measure(case, row, skipped, CPU, make_timer, without=["unwanted"])
    assert turns == [0.001, 0.002] * 9
    assert list(row.samples_us) == ["peer", "pyops"]
    assert skipped == {"unwanted": "left out with --without", "absent": "not installed"}
    assert list(row.failures) == ["unloadable", "crashes", "wrong", "nan", "crashes when timed"]
    assert row.failures["unloadable"] == "OSError: cannot load (undefined symbol)"
    assert "wrong result: 0.5" in row.failures["wrong"]


@pytest.mark.cuda
def test_the_graph_rotates_through_the_input_sets():
    uses = torch.zeros(3, device="cuda")
    timer = GraphTimer(lambda i: uses[i].add_(1), num_sets=3)
    uses.zero_()
    timer()
    assert uses.tolist() == [6, 6, 4]  # Two replays of eight calls.


def test_a_missing_package_or_file_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(peers.Unavailable, match="pip install --no-deps vllm=="):
        peers.installed_path("vllm", "vllm/kernel.py")

    site = tmp_path / "site"
    (site / "vllm-9.0.dist-info").mkdir(parents=True)
    (site / "vllm-9.0.dist-info/METADATA").write_text("Name: vllm\nVersion: 9.0\n")
    (site / "vllm").mkdir()
    (site / "vllm/__init__.py").write_text("raise SystemExit('imported')")
    sys.path.append(str(site))
    assert peers.installed_path("vllm", "vllm/__init__.py") == site / "vllm/__init__.py"
    with pytest.raises(peers.Unavailable, match=r"vllm 9\.0 has no vllm/kernel\.py"):
        peers.installed_path("vllm", "vllm/kernel.py")


def test_a_folder_of_files_stands_in_for_a_package(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [])
    monkeypatch.setattr(peers, "_folder", None)
    (tmp_path / "kernel.py").touch()
    peers.use_folder(tmp_path)
    assert peers.installed_path("vllm", "vllm/ops/kernel.py") == tmp_path.resolve() / "kernel.py"
    with pytest.raises(peers.Unavailable, match="vllm is not installed"):
        peers.installed_path("vllm", "vllm/ops/other.py")


def test_a_failed_load_is_not_retried():
    attempts = []

    @peers.once
    def load(name):
        attempts.append(name)
        raise RuntimeError(f"cannot build {name}")

    for name in "aab":
        with pytest.raises(RuntimeError, match=f"cannot build {name}"):
            load(name)
    assert attempts == ["a", "b"]


# Reports, from invented timings


@pytest.fixture
def results():
    return Results(
        "NVIDIA H100 80GB HBM3",
        {"torch": "2.11"},
        [
            Row("norm", "win", 15_000_000, 0, {"slow": [40, 40], "fast": [20, 20], "pyops": [9, 10, 11]}),
            Row("prefill", "loss", 1, 79_000_000_000, {"fa3": [200, 200], "pyops": [400, 400]}),
            Row("prefill", "alone", 1, 0, {"pyops": [1, 1]}, failures={"fa3": "RuntimeError: no kernel"}),
            Row("prefill", "broken", 1, 0, {"fa3": [2, 2]}, failures={"pyops": "ArithmeticError: wrong"}),
            Row("cliffs", "uncharted", 1, 0, {"fa3": [3, 3], "pyops": [1, 1]}),
            Row("host", "quick", samples_us={"torch.add": [4, 4], "pyops": [12, 12]}),
            Row("host", "tardy", samples_us={"torch.add": [4, 4], "pyops": [16, 16]}),
        ],
        {"vllm": "not installed", "triton": "not installed"},
    )


def test_table(results):
    assert set(table.page(results).markdown().splitlines()) >= {
        "NVIDIA H100 80GB HBM3, torch 2.11; bf16.",
        "| win | 10.0 ±5.0% | fast | 20.0 ±0.0% | 2.00 | 1500.0 GB/s | 50% | slow 40.0 |",
        "| loss | 400 ±0.0% | fa3 | 200 ±0.0% | 0.50 | 198 TFLOP/s | 25% |  |",
        "| broken | failed | fa3 | 2.00 ±0.0% |  |  |  |  |",
        "| quick | 12.0 ±0.0% | yes | 4.00 ±0.0% |",
        "| tardy | 16.0 ±0.0% | no | 4.00 ±0.0% |",
        "- vllm, triton: not installed",
        "- fa3 in alone: RuntimeError: no kernel",
    }


def test_another_gpu_is_not_held_to_the_h100s_limit(results):
    assert "Of limit" in table.page(results).markdown()
    assert "Of limit" not in table.page(replace(results, gpu="NVIDIA A100")).markdown()


def test_a_later_run_replaces_whole_rows(results):
    again = Row("prefill", "loss", samples_us={"pyops": [100, 100]})
    merged = merge([results, Results(results.gpu, {"torch": "2.12"}, [again])])
    assert merged.rows == [results.rows[0], again, *results.rows[2:]]
    assert merged.versions == {"torch": "2.11 and 2.12"}
    with pytest.raises(ValueError, match="one kind of GPU"):
        merge([results, replace(results, gpu="NVIDIA A100")])


def test_a_page_is_read_back_as_written(results):
    page = table.page(results)
    assert Page.parse(page.markdown()) == page
    published = (ROOT / "docs/results.md").read_text(encoding="utf-8")
    assert Page.parse(published).markdown() == published


def test_updating_a_page_keeps_what_was_not_measured_again(results, tmp_path):
    pytest.importorskip("matplotlib")
    path, before = tmp_path / "page.md", replace(table.page(results), legend="Our own\n\nwords.").markdown()
    path.write_text(before, encoding="utf-8")
    rows = [
        Row("prefill", "broken", 1, 0, {"triton": [3, 3], "pyops": [1, 1]}),
        Row("experts", "new", 1, 0, {"peer": [5, 5], "pyops": [1, 1]}),
    ]
    Results(results.gpu, {"torch": "2.12"}, rows).save(tmp_path / "run.json")
    for _ in range(2):
        assert main(["--render", str(tmp_path / "run.json"), "--update", str(path)]) == 0

    after = path.read_text(encoding="utf-8")
    assert set(before.splitlines()) - set(after.splitlines()) == {
        "NVIDIA H100 80GB HBM3, torch 2.11; bf16.",
        "| broken | failed | fa3 | 2.00 ±0.0% |  |  |  |  |",
        "- vllm, triton: not installed",
        "- pyops in broken: ArithmeticError: wrong",
    }
    page = Page.parse(after)
    assert (page.versions, page.skipped) == ({"torch": "2.11 and 2.12"}, {"vllm": "not installed"})
    assert list(page.sections) == ["norm", "prefill", "cliffs", "experts", "host"]
    assert [row["Ratio"] for row in page.sections["prefill"]] == ["0.50", "", "3.00"]
    assert chart_labels(tmp_path / "page.svg") >= {"2.00x fast", "3.00x triton", "5.00x peer"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace("H100", "A100"), "one kind of GPU"),
        (lambda text: text.replace("## cliffs", "A remark.\n\n## cliffs"), "expected a page of results"),
        (lambda text: "", "expected a page of results"),
    ],
    ids=["another GPU", "text between tables", "empty"],
)
def test_a_page_that_cannot_be_updated_is_left_alone(results, tmp_path, capsys, change, message):
    path, text = tmp_path / "page.md", change(table.page(results).markdown())
    path.write_text(text, encoding="utf-8")
    results.save(tmp_path / "run.json")
    assert main(["--render", str(tmp_path / "run.json"), "--update", str(path)]) == 2
    assert message in capsys.readouterr().err
    assert path.read_text(encoding="utf-8") == text


def chart_labels(path):
    """Matplotlib draws text as paths, and repeats it in comments."""
    parser = ElementTree.XMLParser(target=ElementTree.TreeBuilder(insert_comments=True))
    return {node.text.strip() for node in ElementTree.parse(path, parser).iter(ElementTree.Comment)}


def test_rendering_needs_no_torch(results, tmp_path):
    pytest.importorskip("matplotlib")
    results.save(tmp_path / "run.json")
    script = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('benchmarks', run_name='__main__')"
    output = tmp_path / "new/folder"
    arguments = ["--render", tmp_path / "run.json", "--output", output]
    subprocess.run([sys.executable, "-c", script, *arguments], cwd=ROOT, check=True)
    assert Results.load(output / "results.json") == results
    assert (output / "results.md").read_text(encoding="utf-8") == table.page(results).markdown()
    assert (output / "results.png").read_bytes().startswith(b"\x89PNG")
    labels = chart_labels(output / "results.svg")
    assert labels >= {"2.00x fast", "0.50x fa3", "no peer ran", "pyops failed"}
    assert labels.isdisjoint({"uncharted", "quick"})


# The command


def test_selection():
    everything = run.select([], "")
    assert len({row.case for row in everything}) == len(everything)
    assert [row.case for row in run.select(["norm", "norm", "route"], "(norm|topk)( E.*)? 64$")] == [
        "rms_norm 64",
        "add_rms_norm 64",
        "topk E32 64",
        "topk E128 64",
    ]


@pytest.mark.parametrize(("culprit", "status", "num_timed"), [("peer", 0, 4), ("pyops", 1, 1)])
def test_a_run_goes_on_without_a_peer_that_faults_the_gpu(culprit, status, num_timed, tmp_path, monkeypatch):
    finished = []

    def run_row(row, results, without):
        results.rows.append(row)
        if finished and culprit not in without:
            raise GpuFault(culprit, row.case, "illegal address")
        row.samples_us["pyops"] = [1, 1]
        finished.append(row.case)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(run, "start", lambda: Results("GPU", {}))
    monkeypatch.setattr(run, "run", run_row)
    monkeypatch.setattr(os, "execv", lambda _, command: sys.exit(main(command[3:])))
    with pytest.raises(SystemExit) as ending:
        sys.exit(main(["norm", "--filter", "^rms", "--output", str(tmp_path)]))
    results = Results.load(tmp_path / "results.json")
    assert (ending.value.code, len(finished)) == (status, num_timed)
    assert [row.case for row in results.rows if row.samples_us] == finished
    assert list(results.skipped) == ["peer"] * (culprit == "peer")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "needs a CUDA GPU"),
        (["nrom"], "unknown section 'nrom'"),
        (["norm", "--filter", "decode"], "no case in norm has 'decode'"),
        (["--filter", "("], "not a regular expression"),
        (["--peers", "nowhere"], "nowhere is not one"),
        (["--render", "absent.json"], "absent.json"),
        (["--render", "other.json"], "other.json is not the JSON of a benchmark run"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.chdir(tmp_path)
    Path("other.json").write_text(json.dumps([1, 2]))
    assert main(arguments) == 2
    out, err = capsys.readouterr()
    assert message in err
    assert (out, err.count("\n")) == ("", 1)
    assert [path.name for path in tmp_path.iterdir()] == ["other.json"]
