"""Runs LightLLM, which knows only CUDA, on the CPU. With this folder on PYTHONPATH, each process imports it first.

Tensors go to the CPU, Triton interprets its kernels, gloo stands in for NCCL, and graphs are recordings.
"""

import contextlib
import functools
import os
import sys
from unittest.mock import MagicMock

os.environ["TRITON_INTERPRET"] = "1"

import torch
import torch.distributed as dist
from lightllm.utils import tensor_utils
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode
from triton.runtime.interpreter import InterpretedFunction

from tests.simulated_graph import Graph


def run_kernel(*arguments, run=InterpretedFunction.run, **options):
    launch, graph = functools.partial(run, *arguments, **options), _get_current_dispatch_mode()
    with _disable_current_modes():
        result = launch()
    if graph is not None:
        graph.launches.append((launch, result))


def on_cpu(function):
    def call(*arguments, pin_memory=False, **options):
        if isinstance(device := options.get("device"), int) or str(device).startswith("cuda"):
            options["device"] = "cpu"
        return function(*arguments, **options)

    return call


def to(tensor, *arguments, move=torch.Tensor.to, **options):
    is_gpu = arguments and (isinstance(arguments[0], int) or str(arguments[0]).startswith("cuda"))
    return tensor.clone() if is_gpu else move(tensor, *arguments, **options)


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)


for name in "arange", "empty", "full", "ones", "randint", "tensor", "zeros":
    setattr(torch, name, on_cpu(getattr(torch, name)))
torch.Generator, torch.Tensor.to = Generator, to
torch.Tensor.cuda = torch.Tensor.cpu = lambda tensor, *arguments, **options: tensor.clone()
# LightLLM asserts it, and pyops then calls the ops that it would on a GPU.
torch.Tensor.is_cuda = property(lambda _: sys._getframe(1).f_globals["__name__"].startswith(("lightllm", "pyops.ops")))

for name in "current_stream", "set_device", "synchronize":
    setattr(torch.cuda, name, MagicMock())
for name in "Event", "Stream":
    setattr(torch.cuda, name, type(name, (MagicMock,), {}))
torch.cuda.stream = contextlib.nullcontext
torch.cuda.CUDAGraph, torch.cuda.graph = Graph, lambda graph, pool: graph
InterpretedFunction.run = run_kernel
tensor_utils.tensor_to_no_ref_tensor = lambda tensor: tensor

init_process_group, new_group = dist.init_process_group, dist.new_group
dist.init_process_group = lambda backend, **options: init_process_group("gloo", **options)
dist.new_group = lambda ranks, backend: new_group(ranks, backend="gloo")
