"""Groups of 2, 3 and 4 CPU ranks over gloo against one rank, from a single launch of rank.py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.ops.support import assert_same_bits, grid

from .checkpoints import LAYOUTS, write_checkpoint
from .rank import GROUPS, results
from .support import assert_close

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")

# The default has 2 KV heads, so 3 and 4 ranks divide their queries, unevenly. With these, ranks take whole ones.
MANY_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4}


def keep_only_biases(weights):
    for name, tensor in weights.items():
        if name.endswith(("o_proj.weight", "down_proj")):
            tensor.zero_()


def add_scales(weights):
    weights["model.layers.0.self_attn.k_scale"] = torch.arange(4.0) + 1
    weights["model.layers.0.self_attn.v_scale"] = torch.tensor(0.5)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    for layout in LAYOUTS:
        write_checkpoint(root / layout, layout)
    write_checkpoint(root / "many_heads", **MANY_HEADS)
    write_checkpoint(root / "many_heads_original", "original", **MANY_HEADS)
    write_checkpoint(root / "tied", tie_word_embeddings=True)
    write_checkpoint(root / "only_biases", "dense", edit=keep_only_biases)
    write_checkpoint(root / "scaled", edit=add_scales, **MANY_HEADS)
    write_checkpoint(root / "one_expert", num_local_experts=1, num_experts_per_tok=1)

    command = [sys.executable, "-m", "tests.gpt_oss.rank", root]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, timeout=300, check=True)
    return root


@pytest.fixture(scope="module")
def alone(root):
    return results(root, None)


@pytest.fixture(params=[members for groups in GROUPS.values() for members in groups], ids=str)
def ranks(root, request):
    return [torch.load(root / f"{len(request.param)}-{rank}.pt") for rank in request.param]


@grid("checkpoint", [*LAYOUTS, "many_heads", "tied"])
def test_every_rank_gets_one_ranks_logits(ranks, alone, checkpoint):
    assert_close(ranks[0][checkpoint], alone[checkpoint])
    for rank in ranks[1:]:
        assert_same_bits(rank[checkpoint], ranks[0][checkpoint])


@grid("name", ["fp8_mxfp4", "fp8_dense", "updated_mxfp4", "updated_dense"])
def test_fp8_projections_and_new_weights_are_shared_out(ranks, alone, name):
    assert_close(ranks[-1][name], alone[name])


def test_a_trainers_shard_is_not_taken_for_the_whole(ranks):
    assert ranks[0]["sharded"] == "TypeError: model.norm.weight is a DTensor: give its full_tensor()"


def test_an_invariant_sum_does_not_depend_on_the_batch(ranks, alone):
    assert_close(ranks[0]["invariant"], alone["invariant"])
    for rank in ranks:
        assert_same_bits(rank["invariant"][1], ranks[0]["invariant"][0])


def test_biases_are_added_once(ranks, alone):
    assert_close(ranks[-1]["only_biases"], alone["only_biases"])


def test_bf16_is_about_as_near_fp32_as_on_one_rank(ranks, alone):
    divided, whole = ((run["bf16"] - alone["mxfp4"]).norm(dim=1).median() for run in (ranks[0], alone))
    assert divided <= 1.5 * whole
    for rank in ranks[1:]:
        assert_same_bits(rank["bf16"], ranks[0]["bf16"])


@grid("kind", ["greedy", "stopped", "seeded"])
def test_every_rank_gets_one_ranks_replies(ranks, alone, kind):
    assert [rank[kind] for rank in ranks] == [alone[kind]] * len(ranks)


def test_ranks_sample_alike_without_a_seed(ranks, alone):
    assert all(rank["unseeded"] == ranks[0]["unseeded"] != alone["unseeded"] for rank in ranks)


@grid("measure", ["bytes_read", "bytes_held"])
@grid("checkpoint", ["many_heads", "many_heads_original"])
def test_a_rank_reads_and_holds_about_its_share(ranks, alone, checkpoint, measure):
    shares = [rank[checkpoint, measure] / alone[checkpoint, "bytes_held"] for rank in ranks]
    assert 1 <= sum(shares) < 1.15  # Every rank also reads the headers, the norms and the routers.
    assert max(shares) < {2: 0.55, 3: 0.5, 4: 0.3}[len(ranks)]  # One of three ranks has two of the four KV heads.


def test_a_layer_loaded_alone_has_the_same_share(ranks):
    for rank in ranks:
        torch.testing.assert_close(rank["layer"], rank["models_layer"], rtol=0, atol=0)


def test_a_rank_has_its_own_heads_scales(ranks):
    for k_scale, v_scale, heads in (rank["scales"] for rank in ranks):
        assert (k_scale, v_scale) == ([head + 1 for head in heads], [0.5] * len(heads))


def test_one_ranks_lack_of_memory_is_raised_on_all(ranks, alone):
    assert alone["out_of_memory"] is None
    assert all(rank["out_of_memory"].startswith("OutOfMemoryError") for rank in ranks)


def test_more_ranks_than_experts(ranks):
    expected = f"ValueError: group has {len(ranks)} ranks, more than the model's num_local_experts, 1"
    assert {rank["too_many_ranks"] for rank in ranks} == {expected}
