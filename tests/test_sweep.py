"""The sweep for cliffs. Its search runs on invented times."""

import json

import pytest
import torch

from benchmarks.sweep import inputs
from benchmarks.sweep.__main__ import main
from benchmarks.sweep.axes import FAMILIES
from benchmarks.sweep.search import Point, excess, search

SIZES = range(1, 8193)
AXES = [axis for axes in FAMILIES.values() for axis in axes]


def cliffs_of(time, work=float, sizes=SIZES):
    points, cliffs = search(sizes, lambda size: Point(size, time(size), work(size)))
    assert len(points) < 150 and {point.size for point in points} >= {sizes[0], sizes[-1]}
    return [(smaller.size, larger.size) for smaller, larger in cliffs]


@pytest.mark.parametrize(
    ("times", "limits", "want"),
    [((100, 150), (10, 11), 1.5 / 1.1), ((150, 100), (10, 11), 1.5), ((100, 200), (10, 20), 1), ((9, 9), (1, 2), 1)],
    ids=["up", "down", "explained", "flat"],
)
def test_excess(times, limits, want):
    assert max(excess(*map(Point, (1, 2), times, limits)), 1) == pytest.approx(want)


@pytest.mark.parametrize("power", [0, 1, 2])
def test_time_that_follows_the_work_has_no_cliff(power):
    assert cliffs_of(lambda size: 3 + size**power, lambda size: size**power) == []


@pytest.mark.parametrize("jump", [1.36, 5, 1 / 1.36, 1 / 5])
@pytest.mark.parametrize("grows", [False, True], ids=["flat", "growing"])
def test_a_jump_is_found_wherever_it_is(jump, grows):
    for last in range(40, 8192, 37):

        def time(size, last=last):
            return (size if grows else 1) * (jump if size > last else 1)

        assert cliffs_of(time) == [(last, last + 1)]


def test_a_smaller_jump_is_not_listed():
    assert cliffs_of(lambda size: size * (1.25 if size > 500 else 1)) == []


def test_neighbours_are_a_step_apart():
    assert cliffs_of(lambda size: 1 + (size > 1000) + 2 * (size > 5000), sizes=range(16, 8193, 16)) == [
        (992, 1008),
        (4992, 5008),
    ]


def test_a_time_that_does_not_repeat_is_no_cliff():
    once = {64: 10}
    assert cliffs_of(lambda size: once.pop(size, 1)) == []
    assert not once


def test_every_axis_has_its_own_name_and_work_that_does_not_shrink_with_its_batch():
    assert len({axis.name for axis in AXES}) == len(AXES)
    for axis in AXES:
        first, last = (axis.job(axis.sizes[index]).limit_us for index in (0, -1))
        assert first <= last or "the same" in axis.name, axis.name


def test_each_set_of_a_batch_has_pages_of_its_own(monkeypatch):
    monkeypatch.setattr(inputs.pyops, "paged_sink_attention", lambda q, k, v, table, **_: [table[0, :3], table[1, :1]])
    call = inputs.attention([1, 2], [40, 9]).bind(inputs.Pool(torch.device("cpu"), 1 << 20), 5)
    assert len(torch.cat([pages for index in range(5) for pages in call(index)]).unique()) == 5 * 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "needs a CUDA GPU"),
        (["nrom"], "unknown family 'nrom'"),
        (["norm", "--filter", "decode"], "no axis has 'decode'"),
        (["--filter", "("], "not a regular expression"),
    ],
)
def test_a_mistake_is_named(arguments, message, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err


@pytest.mark.cuda
def test_a_run_writes_every_point(tmp_path):
    main(["norm", "--filter", "^rms_norm N", "--output", str(tmp_path)])
    sizes = [size for size, _, _ in json.loads((tmp_path / "sweep.json").read_text())["rms_norm N"]]
    assert (sizes[0], sizes[-1]) == (1, 16384)
    assert f"among {len(sizes)} sizes" in (tmp_path / "sweep.md").read_text(encoding="utf-8")
