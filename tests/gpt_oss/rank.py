"""What each rank of test_ranks.py runs. It saves what it sees, and the tests judge that."""

import re
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

from pyops._utils import memory
from pyops.gpt_oss import GptOss, GptOssLayer, PagedBatch

from .checkpoints import VOCAB_SIZE, as_dense, random_ids, seeded_weights, tiny_config

WORLD_SIZE = 4
GROUPS = {2: [[0, 2], [1, 3]], 3: [[1, 2, 3]], 4: [[0, 1, 2, 3]]}  # A rank in a group is not its rank in the world.
IDS = list(range(VOCAB_SIZE))  # both ends of every rank's share of the embedding
PROMPTS = [random_ids(23), random_ids(2, seed=1)]


def bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


def load(folder, group, dtype=torch.float32, **options):
    return GptOss.from_pretrained(folder, dtype=dtype, group=group, **options)


def error_of(call, *arguments):
    try:
        call(*arguments)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def first_rows(model, count):
    """A layer's invariant output for the first two of `count` tokens."""
    layer, x = model.layers[0], torch.randn(64, 96, generator=torch.Generator().manual_seed(0))[:count]
    places, offsets = torch.arange(count), torch.tensor([0, count]).int()
    batch = PagedBatch(places, places, torch.zeros(1, 1).int(), offsets[1:], offsets)
    caches = torch.empty(2, 1, 64, layer.num_kv_heads, 64)
    return torch.stack(layer(x, None, batch, *caches, batch_invariant=True))[:, :2]


def results(root, group):
    """With no group, what the ranks must agree with."""
    seen = {name: load(root / name, group).logits(IDS) for name in ("mxfp4", "dense", "original", "many_heads", "tied")}
    seen["bf16"] = load(root / "mxfp4", group, torch.bfloat16).logits(IDS)
    seen["only_biases"] = load(root / "only_biases", group).logits(IDS[:4])
    weights = seeded_weights(tiny_config(), seed=1)
    for name in "mxfp4", "dense":  # Each is given the other's kind of experts.
        model = load(root / name, group, dense_dtype=torch.float8_e4m3fn)
        seen[f"fp8_{name}"] = model.logits(IDS[:30])
        model.load_weights(iter(as_dense(weights).items()) if name == "mxfp4" else weights)
        seen[f"updated_{name}"] = model.logits(IDS[:30])
    seen["invariant"] = [first_rows(load(root / "mxfp4", group), count) for count in (2, 45)]
    for name in "many_heads", "many_heads_original":
        before = bytes_read()
        model = load(root / name, group, torch.bfloat16)
        seen[name, "bytes_read"] = bytes_read() - before
        seen[name, "bytes_held"] = sum(each.untyped_storage().nbytes() for each in model.parameters())

    model = load(root / "dense", group)
    seen["layer"] = GptOssLayer.from_pretrained(root / "dense", 1, dtype=torch.float32, group=group).state_dict()
    seen["models_layer"] = model.layers[1].state_dict()
    scaled = load(root / "scaled", group).layers[0]
    seen["scales"] = scaled.k_scale.tolist(), scaled.v_scale.tolist(), list(scaled._parallel.kv_heads)
    seen["too_many_ranks"] = error_of(load, root / "one_expert", group)
    if group is not None:
        sharded = DTensor.from_local(torch.ones(96 // group.size()), DeviceMesh.from_group(group, "cpu"), [Shard(0)])
        seen["sharded"] = error_of(model.load_weights, {"model.norm.weight": sharded})
    is_short = group is not None and group.rank() == 1
    with mock.patch.object(memory, "available_memory_bytes", lambda: 1000 if is_short else None):
        seen["out_of_memory"] = error_of(model.stream, [1], 2)
    seen["greedy"] = model.generate(PROMPTS, 4, chunk_size=16)
    seen["stopped"] = model.generate(PROMPTS, 3, stop_ids=seen["greedy"][0][:1])
    seen["seeded"] = model.generate(PROMPTS, 3, temperature=1.0, top_p=0.9, seed=0)
    seen["unseeded"] = model.generate(PROMPTS, 3, temperature=2.0)
    return seen


def run(world_rank, root):
    store = dist.FileStore(str(root / "store"), WORLD_SIZE)
    dist.init_process_group("gloo", store=store, rank=world_rank, world_size=WORLD_SIZE, timeout=timedelta(seconds=120))
    for size, ranks in GROUPS.items():
        group, _ = dist.new_subgroups_by_enumeration(ranks)
        if any(world_rank in members for members in ranks):
            torch.save(results(root, group), root / f"{size}-{world_rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    # The ranks inherit this model's RoPE table, and the imports of a first load, which would count as bytes read.
    first = load(Path(sys.argv[1]) / "mxfp4", None)
    torch.multiprocessing.start_processes(run, (Path(sys.argv[1]),), WORLD_SIZE, start_method="fork")
