"""A patched model's loss and gradients are the unpatched one's."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from transformers import DataCollatorWithFlattening, StaticCache

import pyops
from pyops.integrations.transformers import from_pretrained
from tests.gpt_oss.checkpoints import write_checkpoint
from tests.gpt_oss.support import load_reference
from tests.integrations.tiny_models import FAMILIES, GRANITE_MOE, WINDOW, padding_mask, random_ids, tiny_model

LENGTH = WINDOW + 5
IDS = random_ids(2, LENGTH)
DOCUMENTS = [random_ids(1, length, seed=length) for length in (LENGTH, 2, 7, 4)]  # two rows of LENGTH


def pair(family):
    """Patched and unpatched, in training mode."""
    theirs = tiny_model(family, attn_implementation="eager", experts_implementation="eager").train()
    return pyops.patch_transformers(copy.deepcopy(theirs)), theirs


def step(model, loss):
    """The loss, and every parameter's gradient."""
    model.zero_grad()
    loss.backward()
    return {"loss": loss.detach()} | {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


def assert_same_step(got, want, share=1e-4):
    assert got.keys() == want.keys()
    floor = 1e-3 * max(each.abs().max() for name, each in want.items() if name != "loss")  # Some cancel to nothing.
    for name, value in want.items():
        atol = share * float(value.abs().max().clamp(min=floor))
        torch.testing.assert_close(got[name], value, rtol=0, atol=atol, msg=lambda text, name=name: f"{name}: {text}")


def packed(marks, rows=1):
    """DOCUMENTS as transformers' collator packs them, or with only its offsets to tell them apart."""
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=marks != "position_ids")
    batch = collate([{"input_ids": each[0]} for each in DOCUMENTS])
    if marks == "cu_seq_lens_q":  # RoPE sees only differences of positions.
        batch = {name: batch[name] for name in ("input_ids", "labels", "cu_seq_lens_q")}
    return {name: each.view(rows, -1) if name.endswith(("ids", "labels")) else each for name, each in batch.items()}


def one_by_one(model):
    count = sum(each.numel() - 1 for each in DOCUMENTS)
    return step(model, sum(model(each, labels=each).loss * (each.numel() - 1) for each in DOCUMENTS) / count)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "spans", [None, [(0, LENGTH), (4, LENGTH)], [(0, 6), (0, LENGTH)]], ids=["full", "left", "right"]
)
def test_padded_batches(family, spans):
    mask = spans and padding_mask(LENGTH, spans)
    labels = IDS if mask is None else IDS.masked_fill(mask * mask.roll(1, 1) == 0, -100)
    assert_same_step(*(step(each, each(IDS, attention_mask=mask, labels=labels).loss) for each in pair(family)))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("marks, rows", [("position_ids", 1), ("position_ids", 2), ("cu_seq_lens_q", 2), ("both", 1)])
def test_packed_rows(family, marks, rows):
    ours, theirs = pair(family)
    assert_same_step(step(ours, ours(**packed(marks, rows)).loss), one_by_one(theirs))


@pytest.mark.parametrize("marks", ["position_ids", "both"])
@torch.no_grad()
def test_packed_rows_in_eval_mode(device, marks):
    model = pyops.patch_transformers(tiny_model("llama").to(device, torch.float16))
    batch = {name: each.to(device) if torch.is_tensor(each) else each for name, each in packed(marks).items()}
    want = torch.cat([model(each.to(device)).logits for each in DOCUMENTS], 1)
    torch.testing.assert_close(model(**batch, use_cache=False).logits, want, rtol=0, atol=0.03)
    hidden = model.model(batch["input_ids"], None, batch["position_ids"], use_cache=False).last_hidden_state
    torch.testing.assert_close(model.lm_head(hidden), want, rtol=0, atol=0.03)


@pytest.mark.parametrize(
    "options",
    [{"use_cache": True}, {"attention_mask": torch.ones(1, 2 * LENGTH)}, {"is_causal": False}],
    ids=["cache", "mask", "bidirectional"],
)
@torch.no_grad()
def test_positions_mark_nothing_where_transformers_ignores_them(options):
    ours, theirs = (each.eval()(**packed("position_ids"), **{"use_cache": False} | options) for each in pair("llama"))
    torch.testing.assert_close(ours.logits, theirs.logits)


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"cu_seq_lens_q": [0, 26]}, "cu_seq_lens_q must be an int32 or int64 tensor"),
        ({"cu_seq_lens_q": torch.tensor([0, 20, 9, 26])}, "must ascend"),
        ({"cu_seq_lens_q": torch.tensor([0, 27])}, "must ascend from 0 to at most"),
        ({"cu_seq_lens_k": torch.tensor([0, 26])}, "cu_seq_lens_k must equal"),
        ({"max_length_q": 12}, "must bound every sequence"),
        ({"attention_mask": padding_mask(26, [(0, 22)])}, "attention_mask that hides tokens"),
        ({"attention_mask": torch.ones(1, 1, 26, 26)}, "attention_mask that hides tokens"),
        ({"is_causal": False}, "is_causal=False"),
    ],
)
def test_packing_that_is_refused(options, match):
    with pytest.raises(ValueError, match=match):
        pair("llama")[0](**packed("cu_seq_lens_q") | options)


def test_the_offsets_of_one_row_are_refused_for_two():
    with pytest.raises(ValueError, match="cu_seq_lens_q must run on through the rows"):
        pair("llama")[0](IDS, cu_seq_lens_q=torch.tensor([0, 4, LENGTH]))


@torch.no_grad()
def test_packed_rows_refuse_cached_tokens_and_a_way_round_the_hook():
    model, batch = pair("llama")[0].eval(), packed("cu_seq_lens_q")
    for cache in model(IDS[:1]).past_key_values, StaticCache(config=model.config, max_cache_len=40):
        with pytest.raises(ValueError, match="cannot follow cached tokens"):
            model(**batch, past_key_values=cache)
    with pytest.raises(ValueError, match="attention_mask that hides tokens"):
        model.model.forward(**batch, attention_mask=padding_mask(26, [(3, 26)]))
    with pytest.raises(ValueError, match="packed sequences need cu_seq_lens_q"):
        model.model.forward(**packed("position_ids"), use_cache=False)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_compiled_inference_does_not_count_documents(family):
    model, graphs = pyops.patch_transformers(tiny_model(family, experts_implementation="batched_mm")), []
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    row = {"input_ids": IDS.view(1, -1), "use_cache": False}
    positions = torch.arange(2 * LENGTH)[None]
    torch.testing.assert_close(compiled(**row, position_ids=positions).logits, model(**row).logits)
    [graph] = graphs
    assert "nonzero" not in graph.code and "packed_sink_attention" not in graph.code
    with pytest.raises(RuntimeError, match="packed sequences need cu_seq_lens_q"):
        compiled(**row, position_ids=positions % LENGTH)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_positions_that_do_not_restart_are_read_once(family):
    model = pyops.patch_transformers(tiny_model(family, experts_implementation="batched_mm"))
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as profiler:
        got = model.model(IDS, position_ids=torch.arange(LENGTH)[None], use_cache=False).last_hidden_state
    names = [event.name for event in profiler.events()]
    assert names.count("aten::diff") == 1
    assert torch.equal(got, model.model(IDS).last_hidden_state)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_capture_refuses_positions_that_restart(family, monkeypatch):
    """Older GPT-OSS would ignore them."""
    model = pyops.patch_transformers(tiny_model(family))
    monkeypatch.setattr("transformers.utils.import_utils.is_cuda_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="packed sequences need cu_seq_lens_q"):
        model(**packed("position_ids"), use_cache=False)


@pytest.mark.parametrize("family", ["gpt_oss", GRANITE_MOE])
@pytest.mark.parametrize("checkpoints", [False, True])
def test_load_balancing_loss(family, checkpoints):
    models = pair(family)
    if not models[1](IDS, output_router_logits=True).router_logits:
        pytest.skip("this transformers records no router logits for the family")
    for model in models * checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    outputs = [each(IDS, labels=IDS, output_router_logits=True) for each in models]
    assert_same_step(*(step(model, each.loss + each.aux_loss) for model, each in zip(models, outputs, strict=True)))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(family, reentrant):
    ours, theirs = pair(family)
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(step(ours, ours(**packed("position_ids")).loss), one_by_one(theirs))


@pytest.mark.parametrize("family", FAMILIES)
def test_autocast_is_as_close_as_transformers_own(family):
    """Every expert is chosen, so that rounding cannot flip a choice."""
    theirs = tiny_model(family, top_k=6, attn_implementation="eager", experts_implementation="eager").train()
    exact, errors = step(theirs, theirs(IDS, labels=IDS).loss), []
    for model in pyops.patch_transformers(copy.deepcopy(theirs)), theirs:
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(IDS, labels=IDS).loss
        errors.append(torch.cat([(each - exact[name]).flatten() for name, each in step(model, loss).items()]).norm())
    assert 0 < errors[0] <= 1.5 * errors[1]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [write_checkpoint(tmp_path_factory.mktemp(each), each, num_hidden_layers=2) for each in ("mxfp4", "dense")]


def packed_experts(folder):
    """With every float tensor learned."""
    model = from_pretrained(folder, dtype=torch.float32).train()
    for each in model.parameters():
        each.requires_grad_(each.is_floating_point())
    return model


@pytest.fixture(scope="module")
def dequantised_step(folders):
    want = one_by_one(load_reference(folders[1]).requires_grad_().train())
    return {name: each for name, each in want.items() if not name.endswith("_proj")}


def test_mxfp4_experts_give_the_dequantised_models_gradients(folders, dequantised_step):
    assert_same_step(one_by_one(packed_experts(folders[0])), dequantised_step)


@pytest.mark.parametrize("marks", ["position_ids", "both"])
def test_compiled(folders, dequantised_step, marks):
    torch.compiler.reset()
    model = packed_experts(folders[0])
    loss = torch.compile(model, fullgraph=True, backend="aot_eager")(**packed(marks), use_cache=False).loss
    assert_same_step(step(model, loss), dequantised_step)


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_two_ranks_of_ddp(folders, tmp_path):
    torch.save(IDS, tmp_path / "ids.pt")
    command = [sys.executable, "-m", "tests.integrations.ddp_rank", folders[0], tmp_path]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, timeout=300, check=True)

    model = from_pretrained(folders[0], dtype=torch.float32).train()
    want = step(model, model(IDS, labels=IDS).loss)
    for rank in range(2):
        assert_same_step({"loss": want["loss"]} | torch.load(tmp_path / f"{rank}.pt"), want)


@pytest.mark.parametrize("checkpoints", [False, True])
def test_16_bit_gradients_are_as_close_as_transformers_own(tmp_path, device, checkpoints):
    """Every expert is chosen, so that rounding cannot flip a choice."""
    mxfp4, dense = (write_checkpoint(tmp_path / each, each, num_local_experts=4) for each in ("mxfp4", "dense"))
    ours = from_pretrained(mxfp4, device=device).train()
    if checkpoints:
        ours.gradient_checkpointing_enable({"use_reentrant": False})
    got = step(ours, ours(**{name: each.to(device) for name, each in packed("position_ids").items()}).loss)
    exact, theirs = (
        one_by_one(load_reference(dense, each).requires_grad_()) for each in (torch.float32, torch.bfloat16)
    )
    errors = [torch.cat([(each[name].cpu() - exact[name]).flatten() for name in got]).norm() for each in (got, theirs)]
    assert 0 < errors[0] <= 1.5 * errors[1]
