"""TRL's trainer and its chunked loss, on GPT-OSS in MXFP4."""

import pytest
import torch

from pyops.integrations.transformers import from_pretrained
from tests.cli.support import byte_tokenizer
from tests.gpt_oss.checkpoints import VOCAB_SIZE, write_checkpoint
from tests.gpt_oss.support import load_reference

datasets, peft, trl = map(pytest.importorskip, ("datasets", "peft", "trl"))
LENGTHS = 21, 3, 12, 7, 9


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


def train(model, folder, **options):
    """The losses of three steps, each over every document."""
    ids = torch.randint(VOCAB_SIZE, (sum(LENGTHS),), generator=torch.Generator().manual_seed(0))
    dataset = datasets.Dataset.from_dict({"input_ids": [each.tolist() for each in ids.split(LENGTHS)]})
    tokenizer = byte_tokenizer()
    tokenizer.eos_token = tokenizer.pad_token = "!"
    settings = {"max_steps": 3, "learning_rate": 1e-2, "per_device_train_batch_size": len(LENGTHS), "logging_steps": 1}
    config = trl.SFTConfig(folder, use_cpu=True, bf16=False, save_strategy="no", **settings, **options)
    torch.manual_seed(0)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    trainer = trl.SFTTrainer(model, config, train_dataset=dataset, processing_class=tokenizer, peft_config=lora)
    trainer.train()
    return [each["loss"] for each in trainer.state.log_history if "loss" in each]


@pytest.mark.parametrize(
    ("layout", "balance"),
    [({}, 0.5), ({"padding_free": True, "max_length": None}, 0.5), ({"packing": True, "max_length": 24}, 0)],
    ids=["padded", "padding_free", "packing"],
)
def test_sft_follows_the_dequantised_model_on_padded_rows(tmp_path, layout, balance):
    """With `packing`, TRL gives the load-balancing loss no mask for the ends of rows."""
    mxfp4, dense = (write_checkpoint(tmp_path / each, each, num_hidden_layers=2) for each in ("mxfp4", "dense"))
    want = train(load_reference(dense), tmp_path, router_aux_loss_coef=balance)
    got = train(from_pretrained(mxfp4, dtype=torch.float32), tmp_path, router_aux_loss_coef=balance, **layout)
    assert got == pytest.approx(want, abs=1e-3)
    assert got[2] < got[0] - 0.1


def test_the_benchmarks_two_models_learn_alike(tmp_path):
    from benchmarks import lora_step

    lora_step.write_seeded("small", tmp_path, "cpu")
    rows = [lora_step.measure(str(tmp_path), attention, "cpu", 140) for attention in ("pyops", "eager")]
    got, want = ([float(each) for each in row.split("|")[-1].split("to")] for row in rows)
    assert got == pytest.approx(want, abs=0.02)
    assert got[1] < got[0] - 0.05
