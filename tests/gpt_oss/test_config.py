"""The spellings of config.json, and the RoPE table that they lead to."""

import dataclasses
import math

import pytest
import torch
import transformers

from pyops.gpt_oss import GptOssConfig, Rope
from pyops.gpt_oss._rope import cos_sin_table
from tests.ops.support import grid

from .checkpoints import (
    ABSENT,
    FULL_LAYER,
    WINDOW_LAYER,
    YARN,
    original_config,
    random_ids,
    tiny_config,
    write_checkpoint,
)
from .support import assert_close, load, load_reference, reference_logits

IDS = random_ids(50)
NO_ROPE = {"rope_scaling": ABSENT, "rope_theta": ABSENT}


def yarn(**changes):
    return {key: value for key, value in (YARN | changes).items() if value is not ABSENT}


SAME_MODEL = {
    "rope_parameters": NO_ROPE | {"rope_parameters": yarn(rope_theta=150_000.0)},
    "type_for_rope_type": {"rope_scaling": yarn(rope_type=ABSENT, type="yarn")},
    "no_betas": {"rope_scaling": yarn(beta_fast=ABSENT, beta_slow=ABSENT)},
    "no_rope": NO_ROPE,
    "null_rope_scaling": {"rope_scaling": None},
    "no_layer_types": {"layer_types": ABSENT},
    "no_swiglu_limit": {"swiglu_limit": ABSENT},
    "null_factor": {"rope_scaling": yarn(factor=None)},
    "null_truncate": {"rope_scaling": yarn(truncate=None)},
    "null_and_zero_betas": {"rope_scaling": yarn(beta_fast=None, beta_slow=0)},
    "null_attention_factor": {"rope_scaling": yarn(attention_factor=None, mscale=0, mscale_all_dim=1.0)},
    "empty_rope_scaling": {"rope_scaling": {}},
    "rope_scaling_wins": {"rope_parameters": {"rope_type": "default", "rope_theta": 10.0}},
    "num_experts_too": {"num_experts": 8},
    "only_experts_per_token": {"num_experts_per_tok": ABSENT},
    "stale_experts_per_token": {"experts_per_token": 2},
}
ANOTHER_MODEL = {
    "truncate": {"rope_scaling": yarn(truncate=True)},
    "no_truncate": {"rope_scaling": yarn(truncate=ABSENT)},
    "rope_theta": {"rope_theta": 10_000.0},
    "theta_in_rope_parameters": NO_ROPE | {"rope_parameters": yarn(rope_theta=10_000.0)},
    "null_factor_of_another_context": {"rope_scaling": yarn(factor=None), "max_position_embeddings": 8192},
    "outer_original_length_wins": {"original_max_position_embeddings": 256},
    "no_original_length": {"rope_scaling": yarn(original_max_position_embeddings=ABSENT)},
    "empty_rope_parameters": NO_ROPE | {"rope_parameters": {}},
    "plain_rope": {"rope_scaling": {"rope_type": "default"}},
    "attention_factor": {"rope_scaling": yarn(attention_factor=1.1)},
    "another_yarn": {
        "rope_scaling": yarn(factor=4.0, original_max_position_embeddings=64, beta_fast=8.0, beta_slow=2.0),
        "max_position_embeddings": 256,
    },
    "odd_layers_have_the_window": {"layer_types": [FULL_LAYER, WINDOW_LAYER, FULL_LAYER]},
    "every_layer_has_the_window": {"layer_types": [WINDOW_LAYER] * 3},
    "no_layer_has_the_window": {"layer_types": [FULL_LAYER] * 3},
    "window_of_2": {"sliding_window": 2},
    "head_dim_128": {"head_dim": 128},
    "one_query_per_kv_head": {"num_key_value_heads": 6},
    "one_expert_per_token": {"num_experts_per_tok": 1, "experts_per_token": 1},
    "rms_norm_eps": {"rms_norm_eps": 0.1},
    "tied_embeddings": {"tie_word_embeddings": True},
}


@grid("name", SAME_MODEL | ANOTHER_MODEL)
def test_a_config_means_what_it_does_to_transformers(tmp_path, model, name):
    folder = write_checkpoint(tmp_path, "dense", **(SAME_MODEL | ANOTHER_MODEL)[name])
    ours, theirs = load(folder), load_reference(folder)
    logits = ours.logits(IDS)
    assert_close(logits, reference_logits(theirs, IDS))
    assert torch.allclose(logits, model.logits(IDS), atol=1e-3) == (name in SAME_MODEL)
    assert GptOssConfig.from_dict(theirs.config.to_dict()) == dataclasses.replace(
        ours.config, layer_types=tuple(theirs.config.layer_types)
    )


def test_whole_numbers_may_be_written_as_floats():
    config = GptOssConfig.from_dict(tiny_config(eos_token_id=2.0, head_dim=64.0, sliding_window=20.0))
    assert repr(config) == repr(GptOssConfig.from_dict(tiny_config(eos_token_id=2)))


def test_the_last_of_a_repeated_key_counts(tmp_path):
    path = write_checkpoint(tmp_path, "dense") / "config.json"
    path.write_text(path.read_text().replace('"sliding_window": 20', '"sliding_window": 20, "sliding_window": 3'))
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 1, "eos_token_id": [2.0, 3]}')
    model = load(tmp_path)
    assert (model.config.sliding_window, model.config.stop_ids) == (3, (2, 3))
    assert_close(model.logits(IDS), reference_logits(load_reference(tmp_path), IDS))


@grid(
    ("stated", "expected"),
    [
        ({"stop_ids": [200_002, 199_999]}, (200_002, 199_999, 200_012)),
        ({"stop_ids": [200_002, 199_999, 200_012]}, (200_002, 199_999, 200_012)),
        ({"stop_ids": 199_999}, (199_999, 200_002, 200_012)),
        ({"eos_token_id": 200_002}, (200_002, 200_012)),
        ({"stop_ids": [5]}, (5,)),
    ],
)
def test_a_harmony_model_stops_at_a_tool_call(tmp_path, stated, expected):
    assert load(write_checkpoint(tmp_path, **stated)).config.stop_ids == expected


def test_tied_embeddings_are_held_once(tmp_path):
    model = load(write_checkpoint(tmp_path, tie_word_embeddings=True))
    assert model.embedding.data_ptr() == model.unembedding.data_ptr()


def test_swiglu_alpha_and_limit(tmp_path):
    folder = write_checkpoint(tmp_path, "dense", swiglu_alpha=1.0, swiglu_limit=3.0)
    reference = load_reference(folder)
    for layer in reference.model.layers:  # Older versions of transformers ignore both keys.
        layer.mlp.experts.alpha, layer.mlp.experts.limit = 1.0, 3.0
    assert_close(load(folder).logits(IDS), reference_logits(reference, IDS))


def test_both_layouts_spell_the_same_config():
    rope = yarn(factor=8.0, original_max_position_embeddings=512, beta_fast=16.0, beta_slow=2.0)
    values = tiny_config(rope_scaling=rope, rope_theta=5e4, max_position_embeddings=4096, layer_types=ABSENT)
    expected = dataclasses.replace(GptOssConfig.from_dict(values), mxfp4=True, stop_ids=(199_999, 200_002, 200_012))
    assert GptOssConfig.from_dict(original_config(values)) == expected


def test_the_defaults_are_transformers():
    theirs = GptOssConfig.from_dict(transformers.GptOssConfig().to_dict())
    assert dataclasses.replace(theirs, layer_types=None, mxfp4=True) == GptOssConfig()
    assert [GptOssConfig().window_of(index) for index in range(36)] == [128, None] * 18


@grid(("truncate", "start", "stop"), [(False, 8.093, 17.398), (True, 8, 18)])
def test_the_rope_tables_known_figures(truncate, start, stop):
    table = cos_sin_table(Rope(truncate=truncate), 64, 2, torch.device("cpu"))
    turns = torch.complex(*table.double().chunk(2, dim=1))
    assert table.dtype == torch.float32
    assert (turns.abs() - 1.34657).abs().max() < 1e-5
    assert not turns[0].angle().any()
    pairs = torch.arange(32, dtype=torch.float64)
    slowed = ((pairs - start) / (stop - start)).clamp(0, 1)
    assert_close(turns[1].angle() * 150_000 ** (pairs / 32), 1 - slowed + slowed / 32)


def test_the_last_positions_turn_as_in_transformers(reference):
    table = cos_sin_table(Rope(), 64, 131_072, torch.device("cpu"))
    cos, sin = reference.model.rotary_emb(table, torch.arange(131_000, 131_072)[None])
    assert_close(table[131_000:], torch.cat([cos[0], sin[0]], dim=1))


@grid(
    ("overrides", "named"),
    [
        ({"head_dim": 80}, "head_dim"),
        ({"hidden_size": 100}, "hidden_size"),
        ({"intermediate_size": 48}, "intermediate_size"),
        ({"vocab_size": "101"}, "vocab_size"),
        ({"num_key_value_heads": 4}, "num_attention_heads"),
        ({"num_key_value_heads": 0}, "num_key_value_heads"),
        ({"num_local_experts": 513}, "num_local_experts"),
        ({"num_experts_per_tok": 9}, "num_experts_per_tok"),
        ({"layer_types": [FULL_LAYER]}, "layer_types"),
        ({"layer_types": ["linear_attention"] * 3}, "layer_types"),
        ({"sliding_window": None}, "sliding_window"),
        ({"rms_norm_eps": math.nan}, "rms_norm_eps"),
        ({"swiglu_limit": -1}, "swiglu_limit"),
        ({"attention_bias": False}, "attention_bias"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        ({"rope_theta": 1}, "rope_theta"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"rope_scaling": yarn(rope_type="llama3")}, "llama3"),
        ({"rope_scaling": yarn(factor=ABSENT)}, "factor"),
        ({"rope_scaling": yarn(truncate="false")}, "truncate"),
        ({"rope_scaling": yarn(mscale=1.0, mscale_all_dim=0.5)}, "mscale"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (NO_ROPE | {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": yarn(rope_type=None)}, "rope_type"),
        ({"rope_scaling": yarn(rope_type=ABSENT, type=None)}, "rope_type"),
        (NO_ROPE | {"rope_parameters": {FULL_LAYER: yarn(), WINDOW_LAYER: yarn()}}, "each type of layer"),
        ({"per_layer_config": {"0": {"sliding_window": 4}}}, "per_layer_config"),
        ({"configuration_files": ["config.4.0.0.json"]}, "configuration_files"),
        ({"is_causal": None}, "is_causal"),
        ({"num_experts_per_tok": ABSENT, "experts_per_token": 2}, "experts_per_token"),
        ({"eos_token_id": 2.5}, "eos_token_id"),
        ({"head_dim": 64.5}, "head_dim"),
    ],
)
def test_a_config_that_cannot_be_computed_is_refused_by_name(overrides, named):
    with pytest.raises(ValueError, match=named):
        GptOssConfig.from_dict(tiny_config(**overrides))
