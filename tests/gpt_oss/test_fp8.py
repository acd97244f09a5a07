"""`dense_dtype` and `cache_dtype`."""

import copy
from itertools import accumulate

import pytest
import torch

from pyops._utils import memory
from pyops.gpt_oss import GptOss, GptOssLayer
from pyops.gpt_oss._formats import from_fp8, to_fp8
from pyops.loader import CheckpointError, Streamer
from tests.loader.support import assert_same
from tests.ops.support import FP8, HALF_DTYPES, assert_same_bits, grid

from .checkpoints import LAYOUTS, NUM_LAYERS, random_ids, tiny_config, write_checkpoint
from .support import assert_close, load, load_reference, reference_logits
from .test_scales import K_SCALE, write_scales

IDS = random_ids(30)
PROJECTIONS = ["unembedding", *(f"layers.{i}.{kind}_weight" for i in range(NUM_LAYERS) for kind in ("qkv", "out"))]


def round_projections(weights):
    for name in weights:
        if name.endswith(("_proj.weight", "lm_head.weight")):
            weights[name] = from_fp8(*to_fp8(weights[name]))[0].bfloat16()


def distance(actual, expected):
    return ((actual.float() - expected.float()).norm(dim=1) / expected.float().norm(dim=1)).median()


@pytest.fixture(scope="module")
def rounded(tmp_path_factory):
    """A checkpoint in bf16 with the values that FP8 holds."""
    return write_checkpoint(tmp_path_factory.mktemp("rounded"), "dense", edit=round_projections)


@pytest.fixture(scope="module")
def fp8(folders):
    return load(folders["dense"], dense_dtype=FP8)


@grid("layout", LAYOUTS)
def test_logits_are_transformers_for_the_rounded_weights(folders, rounded, model, layout):
    logits = load(folders[layout], dense_dtype=FP8).logits(IDS)
    assert_close(logits, reference_logits(load_reference(rounded), IDS))
    assert distance(logits, model.logits(IDS)) > 0.01


@grid("dtype", HALF_DTYPES)
def test_16_bits_are_about_as_near_fp32_as_without_it(folders, rounded, fp8, device, dtype):
    ours, plain = load(folders["dense"], dtype, device=device, dense_dtype=FP8), load(rounded, dtype, device=device)
    for chunk_size in 1, 8, len(IDS):
        errors = [distance(each.logits(IDS, chunk_size=chunk_size).cpu(), fp8.logits(IDS)) for each in (ours, plain)]
        assert errors[0] < 1.5 * errors[1]


def test_only_the_projections_change(folders, fp8):
    plain, state = load(folders["dense"]).state_dict(), fp8.state_dict()
    for name in PROJECTIONS:
        plain[name], plain[f"{name}_scale"] = to_fp8(plain[name])
    assert_same(state, plain)
    layer = GptOssLayer.from_pretrained(folders["dense"], 1, dtype=torch.float32, dense_dtype=FP8)
    assert_same(layer.state_dict(), fp8.layers[1].state_dict())


@pytest.mark.cuda
@grid("layout", LAYOUTS)
def test_a_gpu_quantises_as_the_cpu_does(folders, layout):
    on_gpu, on_cpu = (load(folders[layout], torch.bfloat16, device=each, dense_dtype=FP8) for each in ("cuda", "cpu"))
    assert_same(on_gpu.state_dict(), on_cpu.state_dict())
    assert on_gpu.generate([IDS], 8) == on_cpu.cuda().generate([IDS], 8)


def test_a_tied_embedding_keeps_its_dtype(tmp_path):
    write_checkpoint(tmp_path, tie_word_embeddings=True)
    model, plain = load(tmp_path, dense_dtype=FP8), load(tmp_path)
    assert_same_bits((model.embedding, model.unembedding), (plain.embedding, to_fp8(plain.embedding)[0]))


def test_loading_in_inference_mode(folders, fp8):
    with torch.inference_mode():
        model = load(folders["dense"], dense_dtype=FP8)
    assert_same_bits(model.logits(IDS), fp8.logits(IDS))


def test_casts_and_copies_keep_fp8_and_its_scales(folders, fp8, device, tmp_path):
    expected = load(folders["dense"], torch.float16, dense_dtype=FP8).state_dict()
    torch.save(fp8, tmp_path / "model.pt")
    saved = torch.load(tmp_path / "model.pt", weights_only=False)
    for model in copy.deepcopy(fp8).to(device, torch.float16), saved.half().to(device):
        assert_same(model.state_dict(), expected)
        assert {tensor.device.type for tensor in model.state_dict().values()} == {device}
    assert_same_bits(copy.deepcopy(fp8).bfloat16().float().logits(IDS), fp8.logits(IDS))


@grid("place", ["cpu", "meta"])
@grid(("source", "target"), [(None, FP8), (FP8, FP8), (FP8, None)])
def test_either_kind_of_state_dict_loads_strictly_into_either(folders, rounded, fp8, source, target, place):
    state = load(folders["dense"], dense_dtype=source).state_dict()
    before = copy.deepcopy(state)
    with torch.device(place):
        model = GptOss(fp8.config, dtype=torch.float32, dense_dtype=target)
    model.load_state_dict(state, assign=place == "meta")
    assert_same(model.state_dict(), (fp8 if target else load(rounded)).state_dict())
    assert_same(state, before)
    assert not any(tensor.is_inference() for tensor in model.state_dict().values())


@grid("target", [None, FP8])
@grid("fault", ["no_scale", "short_scale", "cast"])
def test_fp8_values_are_never_taken_without_their_scales(folders, fp8, target, fault):
    state = fp8.layers[0].state_dict()
    if fault == "no_scale":
        del state["out_weight_scale"]
    elif fault == "short_scale":
        state["out_weight_scale"] = state["out_weight_scale"][1:]
    else:
        state["out_weight"] = state["out_weight"].half()
    layer = GptOssLayer(fp8.config, 0, dense_dtype=target)
    with pytest.raises(RuntimeError, match=r"takes a out_weight_scale of \[96\]"):
        layer.load_state_dict(state, strict=False)
    assert not layer.out_weight.float().any()


def test_a_checkpoints_fp8_values_are_refused_too(tmp_path):
    name = "lm_head.weight"
    write_checkpoint(tmp_path, edit=lambda weights: weights.update({name: weights[name].to(FP8)}))
    with pytest.raises(CheckpointError, match=rf"{name} \(has dtype"):
        load(tmp_path, dense_dtype=FP8)


def test_the_memory_check_counts_fp8(folders, fp8, monkeypatch):
    size = sum(tensor.nbytes for tensor in fp8.state_dict().values())
    monkeypatch.setattr(memory, "available_memory_bytes", lambda: size)
    load(folders["dense"], dense_dtype=FP8)
    monkeypatch.setattr(memory, "available_memory_bytes", lambda: size - 1)
    with pytest.raises(torch.OutOfMemoryError):
        load(folders["dense"], dense_dtype=FP8)


@grid("dtype", [torch.bfloat16, torch.float32])
def test_the_memory_check_counts_the_weights_that_are_widened(monkeypatch, dtype):
    model = GptOss(tiny_config(vocab_size=40_000, num_hidden_layers=1), dtype=dtype, dense_dtype=FP8)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        model.logits([1])
    changes = sorted((each.start_ns(), each.nbytes()) for each in profile.kineto_results.events())
    peak = max(accumulate(nbytes for _, nbytes in changes))
    monkeypatch.setattr(memory, "available_memory_bytes", lambda: 2 * peak)
    model.logits([1])
    monkeypatch.setattr(memory, "available_memory_bytes", lambda: peak - 1)
    for call in lambda: model.logits([1]), lambda: model.stream([1], 1):
        with pytest.raises(torch.OutOfMemoryError):
            call()


def test_an_fp8_cache_uses_the_layers_scales(tmp_path, folders, device):
    def logits(folder, **options):
        return load(folder, torch.bfloat16, device=device, **options).logits(IDS, chunk_size=7)

    scaled = write_scales(tmp_path / "scaled", {"k_scale": K_SCALE, "v_scale": 0.25})
    clipped = write_scales(tmp_path / "clipped", {"kv_scale": 1e-4})
    exact, seen = logits(scaled), []
    for folder in folders["mxfp4"], scaled, clipped:
        result = logits(folder, cache_dtype=FP8)
        assert result.dtype == torch.bfloat16
        seen.append(distance(result, exact))
    assert 0 < min(seen[:2]) < max(seen[:2]) < 0.3 < seen[2]


def test_generating_with_both(folders, device):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    model, dtypes = load(folders["dense"], dtype, device=device, dense_dtype=FP8, cache_dtype=FP8), set()
    prompt = IDS + model.generate([IDS], 6)[0] + IDS  # a second turn
    [reply] = model.generate([prompt], 12)
    with model.layers[0].register_forward_pre_hook(lambda _, arguments: dtypes.add(arguments[3].dtype)):
        logits = model.logits(prompt + reply[:-1])[len(prompt) - 1 :].float()
    assert dtypes == {FP8}
    assert (logits.amax(1) - logits[range(12), reply]).median() < 0.05


@grid("value", [torch.float8_e5m2, torch.bfloat16, "fp8"])
@grid("option", ["dense_dtype", "cache_dtype"])
def test_other_dtypes_are_refused(folders, monkeypatch, option, value):
    monkeypatch.delattr(Streamer, "read")
    for call, source in (GptOss, tiny_config()), (GptOss.from_pretrained, folders["mxfp4"]):
        with pytest.raises(ValueError, match=rf"{option} must be torch\.float8_e4m3fn"):
            call(source, **{option: value})
