"""What a command needs of a model, and how it finds one."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import torch

from pyops._utils import hub, memory
from pyops.cli._errors import CommandError, note, reported_as
from pyops.cli._sampling import Sampling
from pyops.loader import Checkpoint, Settings

# Beside fp32 weights there must be room for the checkpoint being converted, and then for activations.
_FLOAT32_HEADROOM = 1.5


class Model(Protocol):
    """Until `load`, it knows only its config."""

    vocab_size: int
    context: int

    def float32_bytes(self) -> int: ...

    def load(self, device: torch.device, dtype: torch.dtype) -> None: ...

    def reply(self, prompt_ids: list[int], limit: int, sampling: Sampling, push: Callable[[int], bool]) -> None:
        """Pushes each id as it comes, until `push` returns False. What the last call ran is not run again."""


def find_settings(source: str) -> Settings:
    with reported_as(f"cannot load {source}"):
        if not (source and Path(source).exists()) and not hub.is_repository_id(source):
            raise CommandError(f"{source!r} is neither a folder nor a hub id such as owner/name")
        return Checkpoint(source).read_settings()


def choose_dtype(requested: str, device: torch.device, model: Model) -> torch.dtype:
    if requested == "float32" and device.type == "cuda":
        raise CommandError("attention on a GPU needs --dtype bfloat16 or float16; float32 runs with --device cpu")
    if requested != "auto":
        dtype: torch.dtype = getattr(torch, requested)
        return dtype
    if device.type == "cuda":
        return torch.bfloat16

    # Most CPUs have no bf16 arithmetic, and are several times faster in fp32.
    with reported_as("the model's config is not usable"), torch.device("meta"):
        weight_bytes = model.float32_bytes()
    available = memory.available_memory_bytes()
    if available is None or _FLOAT32_HEADROOM * weight_bytes <= available:
        return torch.float32
    note(
        f"using bfloat16, which is slower on a CPU: float32 weights take {weight_bytes / 1e9:.1f} GB, "
        f"and {available / 1e9:.1f} GB is available"
    )
    return torch.bfloat16
