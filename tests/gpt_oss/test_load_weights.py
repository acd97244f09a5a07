"""Updating a model in place from a trainer's tensors."""

import copy
import math
import re

import pytest
import torch

from pyops import stream_weights
from pyops._runtime.graphs import Graphs
from pyops.gpt_oss import GptOss
from tests.loader.support import assert_same
from tests.ops.support import FP8, assert_same_bits, grid, laid_out

from .checkpoints import as_dense, random_ids, seeded_weights, tiny_config, write_checkpoint
from .support import assert_close, load, load_reference, reference_logits
from .test_scales import scales_of

IDS = random_ids(40)
OLD, NEW = seeded_weights(tiny_config()), seeded_weights(tiny_config(), seed=1)
DOWN, NORM, K_SCALE = "model.layers.1.mlp.experts.down_proj", "model.norm.weight", "model.layers.0.self_attn.k_scale"


@pytest.fixture(scope="module")
def updated(tmp_path_factory):
    """Checkpoints of the new weights, by layout."""
    return {
        layout: write_checkpoint(tmp_path_factory.mktemp(layout), layout, edit=lambda old, new=new: old.update(new))
        for layout, new in (("mxfp4", NEW), ("dense", as_dense(NEW)))
    }


def addresses(model):
    return {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("kind", [dict, list, iter])
@grid("dense_dtype", [None, FP8])
@grid(("given", "held"), [("mxfp4", "mxfp4"), ("dense", "dense"), ("mxfp4", "dense"), ("dense", "mxfp4")])
def test_it_gives_what_loading_those_weights_does(folders, updated, device, given, held, dense_dtype, kind):
    options = {"dtype": torch.bfloat16, "device": device, "dense_dtype": dense_dtype}
    model, expected = load(folders[held], **options), load(updated[held], **options)
    before = addresses(model)
    model.load_weights(kind((NEW if given == "mxfp4" else as_dense(NEW)).items()))
    assert addresses(model) == before
    assert_same_bits(model.logits(IDS[:5]), expected.logits(IDS[:5]))
    if (given, held) != ("dense", "mxfp4"):  # whose equal values may have other scales
        assert_same(model.state_dict(), expected.state_dict())


def test_a_trainers_parameters_after_a_step(folders, reference):
    trainer, model = load_reference(folders["dense"]).requires_grad_(), load(folders["dense"])
    trainer(torch.tensor([IDS]), labels=torch.tensor([IDS])).loss.backward()
    torch.optim.SGD(trainer.parameters(), lr=0.1).step()
    before = model.logits(IDS)
    model.load_weights(torch.compile(trainer, backend="eager").named_parameters())
    assert_close(model.logits(IDS), reference_logits(trainer, IDS))
    assert (model.logits(IDS) - before).abs().max() > 0.1
    assert not any(tensor.requires_grad for tensor in model.state_dict(keep_vars=True).values())
    model.load_weights(reference.state_dict())
    assert_same_bits(model.logits(IDS), before)


@grid("dense_dtype", [None, FP8])
def test_any_subset_changes_only_itself(folders, tmp_path, dense_dtype):
    ends = "1.self_attn.k_proj.weight", "2.self_attn.v_proj.bias", "0.mlp.experts.down_proj_scales"
    subset = {name: tensor for name, tensor in NEW.items() if name.endswith(ends)}
    write_checkpoint(tmp_path, edit=lambda weights: weights.update(subset))
    model = load(folders["mxfp4"], dense_dtype=dense_dtype)
    model.load_weights([])
    model.load_weights(subset)
    assert_same(model.state_dict(), load(tmp_path, dense_dtype=dense_dtype).state_dict())


@grid("dtype", [torch.float32, torch.float64])
def test_any_dtype_device_and_strides(folders, updated, device, dtype):
    model = load(folders["dense"], torch.bfloat16, dense_dtype=FP8)
    model.load_weights({name: laid_out(x.to(device, dtype), "reversed_dims") for name, x in as_dense(NEW).items()})
    assert_same(model.state_dict(), load(updated["dense"], torch.bfloat16, dense_dtype=FP8).state_dict())


@grid("layout", ["mxfp4", "dense"])
def test_a_generator_may_reuse_its_memory(folders, updated, layout):
    def received():
        buffer = torch.empty(max(tensor.nbytes for tensor in NEW.values()), dtype=torch.uint8)
        for name, tensor in NEW.items():
            yield name, buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)

    model = load(folders[layout], torch.bfloat16)
    model.load_weights(received())
    assert_same(model.state_dict(), load(updated[layout], torch.bfloat16).state_dict())


@grid(("made_there", "updated_there"), [(True, False), (False, True)])
def test_inference_mode(folders, updated, made_there, updated_there):
    with torch.inference_mode(made_there):
        model = load(folders["mxfp4"], dense_dtype=FP8)
    with torch.inference_mode(updated_there):
        model.load_weights(stream_weights(updated["mxfp4"], progress=False))
    assert_same(model.state_dict(), load(updated["mxfp4"], dense_dtype=FP8).state_dict())


FAULTS = {
    "name": (
        ("model.layers.3.self_attn.sinks", torch.ones(6)),
        ValueError,
        "no weight 'model.layers.3.self_attn.sinks'",
    ),
    "our_name": (("norm", torch.ones(96)), ValueError, "transformers'"),
    "shape": ((NORM, torch.ones(1)), ValueError, f"{NORM} has shape [1], expected [96]"),
    "transposed": ((DOWN, torch.ones(8, 96, 64)), ValueError, f"{DOWN} has shape"),
    "integers": ((NORM, torch.ones(96).long()), ValueError, f"{NORM} has dtype torch.int64"),
    "bare_fp8": (("lm_head.weight", NEW["lm_head.weight"].to(FP8)), ValueError, "lm_head.weight has dtype"),
    "float_scales": ((f"{DOWN}_scales", NEW[f"{DOWN}_scales"].float()), ValueError, "expected torch.uint8"),
    "twice": (("_orig_mod.model.embed_tokens.weight", torch.ones(101, 96)), ValueError, "twice"),
    "dense_and_packed": (("model.layers.0.mlp.experts.down_proj", torch.ones(8, 64, 96)), ValueError, "twice"),
    "meta": ((NORM, torch.ones(96, device="meta")), ValueError, "on meta"),
    "sparse": ((NORM, torch.ones(96).to_sparse()), ValueError, "sparse"),
    "cache_scale": ((K_SCALE, torch.tensor([1, math.inf])), ValueError, f"{K_SCALE} must be positive and finite"),
    "tiny_scale": ((K_SCALE, torch.tensor(1e-60, dtype=torch.float64)), ValueError, "must be positive and finite"),
    "scale_twice": (("model.layers.1.self_attn.kv_scale", torch.ones(2)), ValueError, "twice"),
    "cache_scales": ((K_SCALE, torch.ones(3)), ValueError, f"{K_SCALE} has shape"),
    "array": ((NORM, torch.ones(96).numpy()), TypeError, NORM),
    "no_name": (torch.ones(2), TypeError, "pairs"),
}


@pytest.mark.parametrize("kind", [list, iter])
@grid("fault", FAULTS)
def test_a_refusal_writes_nothing(folders, fault, kind):
    pair, error, cause = FAULTS[fault]
    model = load(folders["mxfp4"], dense_dtype=FP8)
    before = copy.deepcopy(model.state_dict())
    good = [(name, tensor) for name, tensor in NEW.items() if ".0." in name or "embed" in name]
    with pytest.raises(error, match=re.escape(cause)):
        model.load_weights(kind([*good, ("model.layers.1.self_attn.v_scale", torch.tensor(2.0)), pair]))
    assert_same(model.state_dict(), before)


def test_a_generator_that_fails_writes_nothing(folders, model):
    def received():
        yield from NEW.items()
        raise ConnectionError

    target = load(folders["mxfp4"])
    with pytest.raises(ConnectionError):
        target.load_weights(received())
    assert_same(target.state_dict(), model.state_dict())


def test_dense_experts_refuse_blocks_without_their_scales(folders):
    with pytest.raises(ValueError, match=f"{DOWN}_blocks came alone"):
        load(folders["dense"]).load_weights({f"{DOWN}_blocks": NEW[f"{DOWN}_blocks"]})


def test_what_is_not_named_tensors_and_a_model_without_memory(model):
    for argument in None, "checkpoint", model:
        with pytest.raises(TypeError, match="named_tensors must be"):
            model.load_weights(argument)
    with torch.device("meta"):
        outline = GptOss(model.config)
    with pytest.raises(ValueError, match="meta"):
        outline.load_weights(OLD)
    outline.to_empty(device="cpu").float().load_weights(OLD)
    assert_same_bits(outline.logits(IDS), model.logits(IDS))


def test_a_module_that_was_replaced_does_not_hinder_the_other_weights(folders):
    model = load(folders["mxfp4"], torch.bfloat16)
    model.layers[0].experts = torch.nn.Sequential(model.layers[0].experts)
    model.load_weights({NORM: NEW[NORM]})
    assert_same_bits(model.norm, NEW[NORM])


def test_a_caches_scales(folders):
    model = load(folders["mxfp4"])
    model.load_weights({"model.layers.0.self_attn.kv_scale": torch.tensor(0.5)})
    before = addresses(model)
    model.load_weights({K_SCALE: torch.tensor([2.0, 3.0])})
    assert (scales_of(model.layers[0]), addresses(model)) == ([[2, 3], [0.5, 0.5]], before)


@grid("dense_dtype", [None, FP8])
@grid("name", ["model.embed_tokens.weight", "lm_head.weight"])
@grid("stored_head", ["absent", "equal", "different"])
def test_tied_embeddings_change_together_as_in_transformers(tmp_path, stored_head, name, dense_dtype):
    def add_head(weights):
        if stored_head != "absent":
            weights["lm_head.weight"] = weights["model.embed_tokens.weight"] * (1 if stored_head == "equal" else 2)

    write_checkpoint(tmp_path, "dense", tie_word_embeddings=True, edit=add_head)
    model = copy.deepcopy(load(tmp_path, dense_dtype=dense_dtype))  # A copy holds the two apart.
    model.load_weights({name: torch.zeros(101, 96)})
    is_kept = [bool(matrix.float().any()) for matrix in (model.embedding, model.unembedding)]
    assert is_kept == [stored_head == "different" and word not in name for word in ("embed", "head")]


def test_keys_from_the_old_weights_are_not_used(folders, updated):
    model = load(folders["dense"])
    [reply] = model.generate([IDS], 4)
    paused = model.stream(IDS, 4)
    next(paused)
    model.load_weights(NEW)
    list(paused)
    assert model.generate([IDS + reply], 6) == load(updated["dense"]).generate([IDS + reply], 6)


@pytest.mark.cuda
@grid("dense_dtype", [None, FP8])
@grid("stream_kind", ["same", "side"])
@grid("is_graphed", [False, True])
def test_updates_fall_between_steps_with_no_synchronisation(folders, monkeypatch, is_graphed, stream_kind, dense_dtype):
    """Each step follows an update of every weight, and must give what it does when the host waits after each call."""
    captures, capture = [], Graphs._capture
    monkeypatch.setattr(Graphs, "_capture", lambda *arguments: captures.append(capture(*arguments)))
    monkeypatch.setattr(GptOss, "_is_graphed", lambda self: is_graphed)
    versions = [{name: tensor.cuda() for name, tensor in weights.items()} for weights in (OLD, NEW, as_dense(NEW))]
    writer = torch.cuda.Stream() if stream_kind == "side" else torch.cuda.current_stream()

    def run(wait, num_versions=3):
        model = load(folders["mxfp4"], torch.bfloat16, device="cuda", dense_dtype=dense_dtype)
        tokens, seen = model.stream(IDS, 18, stop_ids=()), []
        torch.cuda.synchronize()
        for step in range(18):
            torch.cuda._sleep(40_000_000 * (step % 2))  # so that the host runs ahead, of steps and of updates
            seen.append(next(tokens))
            wait()
            with torch.cuda.stream(writer):
                torch.cuda._sleep(40_000_000 * (step % 3 == 0))
                model.load_weights(versions[step % num_versions])
            wait()
        return seen

    expected, unchanged = run(torch.cuda.synchronize), run(torch.cuda.synchronize, num_versions=1)
    assert run(lambda: None) == expected != unchanged
    assert len(captures) == 3 * is_graphed


@pytest.mark.cuda
def test_tensors_on_the_gpu_do_not_make_the_host_wait(folders):
    model = load(folders["mxfp4"], torch.bfloat16, device="cuda", dense_dtype=FP8)
    weights = {name: tensor.cuda() for name, tensor in as_dense(NEW).items()}
    model.generate([IDS], 4)
    torch.cuda.set_sync_debug_mode("error")
    try:
        model.load_weights(iter(weights.items()))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(model.norm, weights[NORM])
