"""The functions that inference engines call by name."""

import itertools
import os
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tqdm.contrib.concurrent import thread_map

import pyops
from pyops.loader import (
    CheckpointError,
    DisabledTqdm,
    _engines,
    _matching,
    default_weight_loader,
    filter_duplicate_safetensors_files,
    filter_files_not_needed_for_inference,
    maybe_remap_kv_scale_name,
    pt_weights_iterator,
    safetensors_weights_iterator,
)
from tests.loader.support import DTYPES, assert_same, needs_runai, random_tensor, save, save_index

TENSORS = {name: random_tensor((4, 8), seed=seed) for seed, name in enumerate("abc")}
INDEX = "model.safetensors.index.json"
RUNAI = "PYOPS_USE_RUNAI_MODEL_STREAMER"


def save_shards(folder, suffix=".safetensors"):
    return [str(save(folder / f"{names}{suffix}", {name: TENSORS[name] for name in names})) for names in ("ab", "c")]


def plan(device):
    return SimpleNamespace(checkpoint_load_device=device)


@pytest.fixture(
    params=[(safetensors_weights_iterator, ".safetensors"), (pt_weights_iterator, ".bin")], ids=["st", "pt"]
)
def iterate(request, tmp_path):
    iterator, suffix = request.param
    files = save_shards(tmp_path, suffix)
    return lambda *args, **options: dict(iterator(files, *args, **options))


def devices_of(tensors):
    return {tensor.device for tensor in tensors.values()}


def test_iterators_load_to_the_cpu_by_default(iterate):
    tensors = iterate()
    assert_same(tensors, TENSORS)
    assert devices_of(tensors) == {torch.device("cpu")}


@pytest.mark.parametrize("to_cpu", [True, False])
@pytest.mark.parametrize("kind", [str, torch.device])
def test_a_plan_overrides_to_cpu(iterate, to_cpu, kind, device):
    tensors = iterate(to_cpu, weight_load_plan=plan(kind(device)))
    assert_same(tensors, TENSORS)
    assert {each.type for each in devices_of(tensors)} == {device}
    assert devices_of(iterate(to_cpu, weight_load_plan=plan(kind("meta")))) == {torch.device("meta")}


def test_without_a_gpu_the_ranks_device_is_the_cpu(iterate, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert devices_of(iterate(False)) == {torch.device("cpu")}


@pytest.mark.cuda
def test_iterators_load_to_the_current_gpu(iterate, monkeypatch):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    with torch.cuda.device(last):
        tensors = iterate(False)
    assert_same(tensors, TENSORS)
    assert devices_of(tensors) == {last}


@pytest.mark.parametrize(
    ("current", "local_rank", "num_gpus", "expected"),
    [(0, None, 4, 0), (0, "2", 4, 2), (3, "2", 4, 3), (0, "2", 1, 0), (0, "-1", 4, 0), (0, "", 4, 0)],
)
def test_the_ranks_gpu_is_the_one_it_chose_or_its_local_rank(current, local_rank, num_gpus, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: num_gpus)
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    if local_rank is not None:
        monkeypatch.setenv("LOCAL_RANK", local_rank)
    assert _engines._choose_device(False, None) == _engines._choose_device(False, plan(None)) == expected
    assert _engines._choose_device(True, None) == _engines._choose_device(False, plan("cpu")) == "cpu"
    assert _engines._choose_device(True, plan(0)) == 0


@pytest.fixture
def runai_buffers(monkeypatch):
    """The addresses of every buffer that the real streamer has handed out."""
    streamer_class = pytest.importorskip("runai_model_streamer", reason="needs the runai extra").FileStreamer
    spans, get_chunks = [], streamer_class.get_chunks

    def watch(streamer):
        for *place, buffer in get_chunks(streamer):
            spans.append(range(buffer.data_ptr(), buffer.data_ptr() + buffer.nbytes))
            yield *place, buffer

    monkeypatch.setattr(streamer_class, "get_chunks", watch)
    return spans


@pytest.mark.parametrize(
    ("argument", "variable", "used"), [(None, "", False), (None, "1", True), (True, "", True), (False, "1", False)]
)
def test_runai_is_chosen_by_argument_then_by_environment(
    argument, variable, used, runai_buffers, tmp_path, monkeypatch
):
    monkeypatch.setenv(RUNAI, variable)
    assert_same(safetensors_weights_iterator(save_shards(tmp_path), True, argument), TENSORS)
    assert bool(runai_buffers) == used


@pytest.mark.parametrize("clone", [True, False])
def test_runai_hands_out_its_own_buffers_only_without_cloning(clone, runai_buffers, tmp_path):
    copies = {}
    for name, tensor in safetensors_weights_iterator(save_shards(tmp_path), True, True, None, clone):
        assert any(tensor.data_ptr() in span for span in runai_buffers) != clone
        copies[name] = tensor.clone()
    assert_same(copies, TENSORS)


@pytest.mark.parametrize("runai", [False, pytest.param(True, marks=[pytest.mark.cuda, needs_runai])])
def test_tensors_that_are_not_runais_own_can_be_kept_without_cloning(runai, tmp_path):
    options = {"use_runai_model_streamer": runai, "weight_load_plan": plan("cuda" if runai else "cpu")}
    assert_same(safetensors_weights_iterator(save_shards(tmp_path), clone_streamed_tensors=False, **options), TENSORS)


@pytest.mark.parametrize("runai", [False, pytest.param(True, marks=needs_runai)])
@pytest.mark.parametrize("wanted", ["ac", ""])
def test_key_filter_picks_tensors(wanted, runai, tmp_path):
    tensors = safetensors_weights_iterator(save_shards(tmp_path), True, runai, lambda name: name in wanted)
    assert_same(tensors, {name: TENSORS[name] for name in wanted})


@pytest.fixture
def meta_rank(monkeypatch):
    """Makes the meta device this rank's, so that `to_cpu=False` shows without a GPU."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: "meta")


# What vLLM 0.36's default loader passes by name. 0.26 lacks the last.
VLLM_KEYWORDS = {
    "local_expert_ids": None,
    "safetensors_prefetch_num_threads": 8,
    "safetensors_prefetch_block_size": 1 << 24,
    "shuffle_safetensors_files": True,
}


@pytest.mark.parametrize("shown", [False, True])
@pytest.mark.parametrize(
    ("iterator", "args", "options"),
    [
        *[(safetensors_weights_iterator, [strategy], {}) for strategy in ("lazy", "eager", "prefetch")],
        (safetensors_weights_iterator, [None], VLLM_KEYWORDS),
        (safetensors_weights_iterator, [None, {0}], {}),
        (safetensors_weights_iterator, [], {"safetensors_load_strategy": None}),
        (pt_weights_iterator, ["cpu"], {}),
        (pt_weights_iterator, [], {"pt_load_map_location": {"cuda:1": "cpu"}}),
    ],
)
def test_in_vllms_calls_the_second_argument_is_the_progress_bar(
    iterator, args, options, shown, meta_rank, runai_buffers, tmp_path, capsys
):
    files = save_shards(tmp_path, ".bin" if iterator is pt_weights_iterator else ".safetensors")
    assert_same(iterator(files, shown, *args, **options), TENSORS)
    assert ("Loading weights" in capsys.readouterr().err) == shown
    assert not runai_buffers


def test_otherwise_the_second_argument_is_to_cpu(iterate, meta_rank, capsys):
    assert devices_of(iterate(False)) == devices_of(iterate(False, use_tqdm_on_load=False)) == {torch.device("meta")}
    assert_same(iterate(use_tqdm_on_load=False), TENSORS)
    assert capsys.readouterr().err == ""


def test_both_forms_mix_by_name(meta_rank, tmp_path):
    files = save_shards(tmp_path)
    by_position = dict(safetensors_weights_iterator(files, False, None, "a".__eq__))
    by_name = dict(
        safetensors_weights_iterator(hf_weights_files=files, to_cpu=False, key_filter="a".__eq__, **VLLM_KEYWORDS)
    )
    assert list(by_position) == list(by_name) == ["a"]
    assert devices_of(by_position) == devices_of(by_name) == {torch.device("meta")}


@pytest.mark.parametrize(("ids", "others"), [({1}, ["0", "10"]), (set(), ["0", "1", "10"]), (None, [])])
def test_only_the_weights_of_other_ranks_experts_are_skipped(ids, others, tmp_path):
    weights, scales = ("w1.weight", "w2.weight_packed"), ("w1.weight_scale", "w1.input_scale")
    names = {f"mlp.experts.{expert}.{kind}" for expert in (0, 1, 10) for kind in weights + scales}
    names |= {"mlp.experts.down_proj.weight", "mlp.shared_experts.0.w1.weight"}
    files = [save(tmp_path / "model.safetensors", {name: torch.ones(1) for name in names})]
    read = dict(safetensors_weights_iterator(files, False, "lazy", ids))
    assert names - read.keys() == {f"mlp.experts.{expert}.{kind}" for expert in others for kind in weights}


@pytest.mark.parametrize("location", ["meta", torch.device("meta"), {"": "meta"}])
def test_a_map_location_chooses_the_device(location, tmp_path):
    tensors = dict(pt_weights_iterator(save_shards(tmp_path, ".bin"), False, location))
    assert devices_of(tensors) == {torch.device("meta")}


def test_what_cannot_be_done_of_vllms_options_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match=r"safetensors_load_strategy .*'torchao'"):
        safetensors_weights_iterator(save_shards(tmp_path), False, "torchao")
    with pytest.raises(ValueError, match=r"pt_load_map_location .*one device"):
        pt_weights_iterator(save_shards(tmp_path, ".bin"), False, {"cuda:0": "cpu", "cuda:1": "meta"})


@pytest.mark.parametrize("iterator", [safetensors_weights_iterator, pt_weights_iterator])
def test_no_files_give_no_tensors(iterator, tmp_path):
    for files in ([], (), tmp_path.glob("*")):
        assert list(iterator(files)) == []
    assert_same(iterator(Path(file) for file in save_shards(tmp_path)), TENSORS)


def test_disabled_tqdm_shows_nothing(capsys):
    assert list(DisabledTqdm("ab", desc="letters", disable=False)) == ["a", "b"]
    assert thread_map(str.upper, "ab", tqdm_class=DisabledTqdm) == ["A", "B"]  # as `snapshot_download` uses it
    assert capsys.readouterr().err == ""


def test_a_name_in_two_listed_files_is_refused(tmp_path):
    files = [*save_shards(tmp_path), save(tmp_path / "again.safetensors", {"c": TENSORS["c"]})]
    with pytest.raises(CheckpointError, match=r"'c' \(in .*c.safetensors, .*again.safetensors"):
        next(safetensors_weights_iterator(files))


def test_an_index_among_listed_files_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match=f"{INDEX} is not a file of weights: give an index alone"):
        next(safetensors_weights_iterator([*save_shards(tmp_path), tmp_path / INDEX]))


def test_a_pickle_that_needs_code_loads_only_if_allowed(tmp_path):
    files = [save(tmp_path / "model.pt", {**TENSORS, "arguments": SimpleNamespace(rate=1)})]
    with pytest.raises(CheckpointError, match="allow_pickle=True"):
        next(pt_weights_iterator(files))
    assert_same(pt_weights_iterator(files, allow_pickle=True), TENSORS)


@pytest.fixture
def snapshot(tmp_path):
    """As in the hub's cache, where two files with the same bytes link to one blob."""
    folder = tmp_path / "snapshot"
    (folder / "sub").mkdir(parents=True)
    for name, blob in [("a", "1"), ("sub/b", "2"), ("b", "3"), ("consolidated", "1")]:
        (tmp_path / blob).touch()
        (folder / f"{name}.safetensors").symlink_to(tmp_path / blob)
    save_index(folder / INDEX, {"x": "./a.safetensors", "y": "sub/b.safetensors"})
    (tmp_path / "link").symlink_to(folder)
    return folder


@pytest.mark.parametrize("kind", [str, Path])
def test_the_index_picks_files_however_their_folder_is_spelled(kind, snapshot, monkeypatch):
    monkeypatch.chdir(snapshot)
    for listed, folder in itertools.product([snapshot, f"{snapshot}/", "", ".", "sub/..", "../link"], repeat=2):
        files = [kind(os.path.join(listed, f"{name}.safetensors")) for name in ("sub/b", "a", "b", "consolidated")]
        assert filter_duplicate_safetensors_files(iter(files), kind(folder), kind(INDEX)) == files[:2]


def test_the_index_picks_files_whose_links_were_resolved(snapshot):
    blobs = [snapshot.parent / blob for blob in "123"]
    assert filter_duplicate_safetensors_files(blobs, snapshot, INDEX) == blobs[:2]


def test_without_an_index_every_file_stays(tmp_path):
    assert filter_duplicate_safetensors_files(iter(["b", "a"]), tmp_path, INDEX) == ["b", "a"]


def test_an_index_whose_shards_are_all_gone_gives_the_whole_file(tmp_path):
    save_index(tmp_path / INDEX, {"a": "model-00001-of-00001.safetensors"})
    files = [save(tmp_path / f"{name}.safetensors", TENSORS) for name in ("model", "consolidated")]
    with pytest.warns(UserWarning, match="reading model.safetensors"):
        assert filter_duplicate_safetensors_files(files, tmp_path, INDEX) == files[:1]


def test_a_missing_shard_is_refused_unless_nothing_in_it_is_wanted(snapshot):
    (snapshot / "sub/b.safetensors").unlink()
    files = list(snapshot.glob("*.safetensors"))
    with pytest.raises(CheckpointError, match=r"sub/b\.safetensors"):
        filter_duplicate_safetensors_files(files, snapshot, INDEX)
    assert filter_duplicate_safetensors_files(files, snapshot, INDEX, "x".__eq__) == [snapshot / "a.safetensors"]


@pytest.mark.parametrize("kind", [str, Path])
@pytest.mark.parametrize("folder", ["", "run/optimizer.pt/", "/models/scheduler/"])
def test_trainer_state_is_dropped(folder, kind):
    kept = ["pytorch_model.bin", "model.pt", "upscaler.pt", "optimizer_head.bin", "latent_scaler.safetensors"]
    dropped = ["training_args.bin", "optimizer.pt", "optimizer.bin", "scheduler.pt", "scaler.pt", "rng_state_0.pth"]
    dropped += ["ema_optimizer.pt", "lr_scheduler.pt", "grad_scaler.pt", "gradscaler.pt", "discriminator-optimizer.bin"]
    dropped += ["mp_rank_00_optim_states.pt", "random_states_0.pkl", "last.scheduler.pt"]
    files = [kind(folder + name) for name in [*dropped, *kept, "rng_state.pth"]]
    assert filter_files_not_needed_for_inference(iter(files)) == [kind(folder + name) for name in kept]


def test_the_filters_refuse_one_path_in_place_of_a_list(tmp_path):
    with pytest.raises(TypeError, match="list of paths"):
        filter_files_not_needed_for_inference("model.bin")
    with pytest.raises(TypeError, match="list of paths"):
        filter_duplicate_safetensors_files("model.safetensors", tmp_path, INDEX)


@pytest.mark.parametrize(("wanted", "stored"), [((2, 3), (2, 3)), ((0,), (0,)), ((), (1,)), ((1,), ()), ((1, 1), (1,))])
def test_default_loader_copies_equal_shapes_and_single_elements(wanted, stored, device):
    param = torch.nn.Parameter(torch.zeros(wanted, device=device))
    address, loaded = param.data_ptr(), torch.rand(stored, requires_grad=True)
    default_weight_loader(param, loaded)
    assert_same({"w": param}, {"w": loaded.reshape(wanted)})
    assert (param.data_ptr(), param.grad_fn) == (address, None)


@pytest.mark.parametrize(("wanted", "stored"), [([2, 3], [3, 2]), ([2, 3], [3]), ([2], []), ([1], [2]), ([0], [0, 1])])
def test_default_loader_raises_with_both_shapes(wanted, stored):
    param = torch.zeros(wanted)
    with pytest.raises(CheckpointError) as raised:
        default_weight_loader(param, torch.ones(stored))
    assert f"shape {stored} into a parameter of shape {wanted}" in str(raised.value)
    assert not param.any()


def test_default_loader_writes_through_a_view():
    param = torch.nn.Parameter(torch.zeros(2, 3))
    default_weight_loader(param[:, 1], torch.ones(2))
    assert param.tolist() == [[0, 1, 0]] * 2


def test_default_loader_does_not_lose_a_copy_to_the_meta_device():
    with pytest.raises(ValueError, match="meta device"):
        default_weight_loader(torch.empty(2, device="meta"), torch.ones(2))


COMPLEX = "complex64 complex128"
FLOATS = f"float16 bfloat16 float32 float64 {COMPLEX}"
INTEGERS = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64"
CASTS = {
    "bool": f"{INTEGERS} {FLOATS}",
    "uint8": INTEGERS.replace(" int8", ""),
    "int8": INTEGERS.replace(" uint8", ""),
    **dict.fromkeys(["uint16", "uint32", "uint64", "int16", "int32", "int64"], f"{INTEGERS} float32 float64 {COMPLEX}"),
    **dict.fromkeys(["float16", "bfloat16", "float32", "float64", "float8_e8m0fnu"], FLOATS),
    **dict.fromkeys(COMPLEX.split(), COMPLEX),
}


@pytest.mark.parametrize("stored", DTYPES, ids=str)
@pytest.mark.parametrize("length", [1, 2])
def test_only_casts_that_keep_the_meaning_are_made(stored, length, device):
    allowed = [getattr(torch, name) for name in CASTS.get(str(stored).removeprefix("torch."), "").split()]
    for wanted in [*DTYPES, torch.int4]:
        param = torch.empty(length, dtype=wanted, device=device)
        if wanted == stored:
            default_weight_loader(param, loaded := random_tensor([length], stored))
            assert_same({"w": param}, {"w": loaded})
        elif wanted in allowed:
            default_weight_loader(param, torch.ones(length).to(stored))
            assert param.tolist() == [1] * length
        else:
            with pytest.raises(CheckpointError, match=f"{stored} into a parameter of {wanted}"):
                default_weight_loader(param, random_tensor([length], stored))


@pytest.mark.parametrize(
    ("stored", "wanted", "fits", "beyond"),
    [
        (torch.int64, torch.int32, 2**31 - 1, 2**31),
        (torch.int16, torch.int8, -128, -129),
        (torch.int32, torch.uint64, 0, -1),
        (torch.uint64, torch.int64, 2**63 - 1, 2**63),
        (torch.uint8, torch.bool, 1, 2),
    ],
)
def test_integers_are_narrowed_only_if_they_fit(tmp_path, stored, wanted, fits, beyond):
    param = torch.zeros(2, dtype=wanted)
    default_weight_loader(param, torch.tensor([1, fits], dtype=stored))
    too_wide = torch.tensor([0, beyond], dtype=stored)
    with pytest.raises(CheckpointError, match=f"cannot load {beyond}, .* {wanted}"):
        default_weight_loader(param, too_wide)
    assert param.tolist() == [1, fits]
    module = torch.nn.Module()
    module.register_buffer("w", param.to("meta"))
    with pytest.raises(CheckpointError, match=f"cannot load {beyond}"):
        pyops.load_weights(module, save(tmp_path / "model.safetensors", {"w": too_wide}))


def test_the_index_filter_warns_of_a_shard_that_was_not_given(tmp_path):
    files = [save(tmp_path / name, {name: torch.ones(1)}) for name in ["a.safetensors", "sub/b.safetensors"]]
    save_index(tmp_path / "index.json", {name: name for name in ["a.safetensors", "sub/b.safetensors"]})
    with pytest.warns(UserWarning, match="not among those given: sub/b.safetensors"):
        assert filter_duplicate_safetensors_files(files[:1], tmp_path, "index.json") == files[:1]


PARAMS = dict.fromkeys(["0.self_attn.attn.k_scale", "0.self_attn.attn.v_scale", "own.k_scale", "own.kv_scale"])


@pytest.mark.parametrize(
    ("name", "expected", "categories"),
    [
        ("0.self_attn.k_scale", "0.self_attn.attn.k_scale", []),
        ("0.self_attn.v_scale", "0.self_attn.attn.v_scale", []),
        ("0.self_attn.k_proj.k_scale", "0.self_attn.attn.k_scale", []),
        ("0.self_attn.v_proj.v_scale", "0.self_attn.attn.v_scale", []),
        ("0.self_attn.kv_scale", "0.self_attn.attn.k_scale", [DeprecationWarning]),
        *((name, name, []) for name in [*PARAMS, "0.weight_scale", "0.qk_scale", "0.k_scale.bias", "k_scale", ""]),
        ("1.self_attn.k_scale", None, [UserWarning]),
        ("1.self_attn.v_proj.v_scale", None, [UserWarning]),
        ("0.self_attn.k_proj.v_scale", None, [UserWarning]),
        ("1.self_attn.kv_scale", None, [DeprecationWarning, UserWarning]),
    ],
)
def test_scale_names_are_remapped(name, expected, categories, monkeypatch):
    monkeypatch.setattr(_matching, "_reported", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert maybe_remap_kv_scale_name(name, PARAMS) == expected
        assert [(each.category, each.filename) for each in caught] == [(each, __file__) for each in categories]
        assert maybe_remap_kv_scale_name(name, PARAMS) == expected
    assert sum(each.category is UserWarning for each in caught) == (expected is None)
