"""How each loader is called. Every one yields tensors that are read in full and stay valid after it has closed."""

import importlib.util
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from benchmarks.loading.checkpoint import Checkpoint, NamedTensors, Slicer

PACKAGES = {
    "safetensors": "safetensors",
    "runai_model_streamer": "runai-model-streamer",
    "fastsafetensors": "fastsafetensors",
    "instanttensor": "instanttensor",
}


@dataclass(frozen=True)
class Contender:
    name: str
    load: Callable[[Checkpoint, torch.device], NamedTensors]
    imports: tuple[str, ...] = ()  # done before the clock starts
    buffered: dict[str, str] = field(default_factory=dict)  # the environment in which it reads through the page cache
    cuda_only: bool = False
    is_ours: bool = False
    slicer: Slicer | None = None  # the slices that `load` gives

    def why_skipped(self, device: torch.device) -> str | None:
        if self.cuda_only and device.type != "cuda":
            return "it loads to CUDA devices only"
        for module in (name.partition(".")[0] for name in self.imports):
            if importlib.util.find_spec(module) is None:
                return f"not installed (`pip install {PACKAGES.get(module, module)}`)"
        return None


def ours(name: str, backend: str = "native", slicer: Slicer | None = None, direct_io: bool = False) -> Contender:
    load = partial(_pyops, backend=backend, slicer=slicer, direct_io=direct_io)
    if backend == "runai":
        return Contender(name, load, ("pyops.loader", *_RUNAI.imports), _RUNAI.buffered, is_ours=True, slicer=slicer)
    return Contender(name, load, ("pyops.loader",), is_ours=True, slicer=slicer)


def everyone(*, cached: bool) -> list[Contender]:
    direct = [] if cached else [ours("pyops native, direct_io", direct_io=True)]
    return [ours("pyops native"), *direct, *PEERS]


def _pyops(checkpoint: Checkpoint, device: torch.device, **options: Any) -> NamedTensors:
    from pyops.loader import stream_weights

    return stream_weights(checkpoint.folder, device=device, progress=False, **options)


def _safetensors(checkpoint: Checkpoint, device: torch.device, *, backend: str) -> NamedTensors:
    from safetensors.torch import load_file

    is_lazy = backend == "mmap" and device.type == "cpu"  # Views of the mapping, of which nothing has been read yet.
    for path in checkpoint.files:
        for name, tensor in load_file(path, device=str(device), backend=backend).items():
            yield name, tensor.clone() if is_lazy else tensor


def _runai(checkpoint: Checkpoint, device: torch.device) -> NamedTensors:
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_files(checkpoint.files, device=str(device), owned=True)
        yield from streamer.get_tensors()


def _fastsafetensors(checkpoint: Checkpoint, device: torch.device) -> NamedTensors:
    from fastsafetensors import ParallelLoader

    loader = ParallelLoader(None, checkpoint.files, device=str(device), nogds=True, use_tqdm_on_load=False)
    with closing(loader):
        yield from loader.iterate_weights()


def _instanttensor(checkpoint: Checkpoint, device: torch.device) -> NamedTensors:
    from instanttensor import safe_open

    with safe_open(checkpoint.files, framework="pt", device=device, copy=True) as files:
        yield from files.tensors()


_RUNAI = Contender("Run:ai", _runai, ("runai_model_streamer",), {"RUNAI_STREAMER_FS_STRATEGY": "sync_buffered"})
PEERS = [
    Contender("safetensors mmap", partial(_safetensors, backend="mmap"), ("safetensors.torch",)),
    Contender("safetensors pread", partial(_safetensors, backend="pread"), ("safetensors.torch",)),
    _RUNAI,
    Contender(
        "fastsafetensors",
        _fastsafetensors,
        ("fastsafetensors", "fastsafetensors.frameworks._torch"),
        {"FASTSAFETENSORS_ODIRECT": "0"},
    ),
    Contender(
        "instanttensor", _instanttensor, ("instanttensor",), {"INSTANTTENSOR_BACKEND": "BUFFERED"}, cuda_only=True
    ),
]
