"""Two CPU ranks of DistributedDataParallel, each with a row of a batch. They save their gradients."""

import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from pyops.integrations.transformers import from_pretrained


def run(rank, source, root):
    store = dist.FileStore(str(root / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=120))
    model = from_pretrained(source, dtype=torch.float32).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    wrapped, ids = DistributedDataParallel(model), torch.load(root / "ids.pt")[rank, None]
    for _ in range(2):  # It is in the second step that DDP reports a parameter which got no gradient.
        model.zero_grad()
        wrapped(ids, labels=ids).loss.backward()
    torch.save({name: each.grad for name, each in model.named_parameters() if each.requires_grad}, root / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run, (sys.argv[1], Path(sys.argv[2])), 2, start_method="fork")
