"""`stream_weights`: plans the reads of a checked checkpoint, and sees a backend's tensors to the device."""

import ctypes
import itertools
import warnings
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass

import torch

from pyops._utils.environment import enabled
from pyops._utils.messages import quoted
from pyops.loader import _libraries, _native
from pyops.loader._checkpoint import Checkpoint
from pyops.loader._files import CheckpointError, StrPath, TensorInfo
from pyops.loader._places import Source
from pyops.loader._plan import Slicer, Tensors, TensorSlice, slice_of
from pyops.loader._progress import progress_bar

Device = torch.device | str | int
NamedTensors = Generator[tuple[str, torch.Tensor], None, None]

_BACKENDS = ("auto", "native", "safetensors", "runai")

# glibc serves blocks of up to 32 MiB from its heap. If the caller keeps small tensors from among them, as an engine
# keeps scales, the holes between those fit no later block, and untrimmed the heap would grow with the checkpoint.
_LARGEST_HEAP_BLOCK_BYTES = 32 << 20
_TRIM_EVERY_BYTES = 128 << 20
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def stream_weights(
    source: Source,
    *,
    device: Device = "cpu",
    key_filter: Callable[[str], object] | None = None,
    slicer: Slicer | None = None,
    variant: str | None = None,
    revision: str | None = None,
    cache_dir: StrPath | None = None,
    backend: str = "auto",
    allow_pickle: bool = False,
    progress: bool | None = None,
    subfolder: str | None = None,
    token: str | bool | None = None,
    direct_io: bool = False,
) -> NamedTensors:
    """Checks a checkpoint, then gives an iterator of its names and tensors, in the order they are stored.

    Each tensor is contiguous, owns its memory and is ready to use on the current stream. Leaving the loop, or calling
    the iterator's `close`, stops the reading.

    Args:
        source: A folder, a file of weights, an index, a list of files or a hub id.
        key_filter: Takes a name, and says whether to read that tensor.
        slicer: Takes a name and a shape, and returns a tuple of slices to read, or None for the whole tensor.
        variant: Such as "fp16", for `model.fp16.safetensors`.
        revision, cache_dir, token: As for huggingface_hub.
        backend: What reads safetensors: "auto", "native", "safetensors" or "runai". All give the same tensors.
        allow_pickle: Whether to load a file that `torch.load(weights_only=True)` refuses. That can run any code.
        progress: Whether rank 0 shows a progress bar. By default it does once a load has taken a second.
        subfolder: Where in the folder or repository the checkpoint is.
        direct_io: Whether the native backend bypasses the page cache. That is faster from a fast disk, but neither
            another rank nor the next load finds the files in memory.

    Raises:
        CheckpointError: From this call if a file is missing, damaged or at odds with the others; from the iterator only
            if one changes meanwhile.
    """
    streamer = Streamer(device=device, slicer=slicer, backend=backend, progress=progress, direct_io=direct_io)
    checkpoint = Checkpoint(source, key_filter, variant, subfolder, revision, cache_dir, token, allow_pickle)
    return streamer.stream(streamer.plan(checkpoint.find()))


@dataclass(kw_only=True)
class Streamer:
    """The options of `stream_weights` that decide how tensors are read. They are checked before anything is fetched."""

    device: Device = "cpu"
    slicer: Slicer | None = None
    backend: str = "auto"
    progress: bool | None = None
    direct_io: bool = False
    prefer_runai: bool | None = None  # whether "auto" means "runai"; by default, as the environment says
    borrow: bool = False  # whether Run:ai may hand out its own buffers

    def __post_init__(self) -> None:
        if self.backend not in _BACKENDS:
            raise ValueError(f"backend must be one of {', '.join(_BACKENDS)}, got {self.backend!r}")
        if self.slicer is not None and not callable(self.slicer):
            raise TypeError(f"slicer must be a function of a tensor's name and shape, got {quoted(self.slicer)}")
        self.torch_device = _resolve(self.device)
        if self.backend == "auto":
            self.backend = "native" if self.direct_io else _choose_backend(self.prefer_runai)
        if self.direct_io and self.backend != "native":
            raise ValueError(f"direct_io needs the native backend, got {self.backend!r}")
        if self.backend == "runai":
            _libraries.import_streamer()
        if self.backend == "safetensors":
            _libraries.check_safetensors()
        if self.backend == "native" and _native.WHY_MISSING:
            raise ImportError(_native.WHY_MISSING)

    def plan(self, infos: Iterable[TensorInfo]) -> list[TensorSlice]:
        return [slice_of(info, None if self.slicer is None else self.slicer(info.name, info.shape)) for info in infos]

    def stream(self, parts: Sequence[TensorSlice]) -> NamedTensors:
        with closing(self.read(parts)) as tensors:
            yield from itertools.starmap(lambda part, tensor: (part.info.name, tensor), tensors)

    def read(self, parts: Sequence[TensorSlice]) -> Tensors:
        """Each slice with its values. No variable here or in `stream` keeps a tensor alive."""
        untrimmed_bytes = 0

        def deliver(part: TensorSlice, tensor: torch.Tensor) -> tuple[TensorSlice, torch.Tensor]:
            nonlocal untrimmed_bytes
            part.info.shard.check_unchanged()
            bar.update(part.size_bytes)
            if tensor.is_cpu and part.size_bytes <= _LARGEST_HEAP_BLOCK_BYTES:
                untrimmed_bytes += part.size_bytes
            if _malloc_trim and untrimmed_bytes >= _TRIM_EVERY_BYTES:
                _malloc_trim(ctypes.c_size_t(0))
                untrimmed_bytes = 0
            return part, tensor.to(self.torch_device)

        with closing(progress_bar(sum(part.size_bytes for part in parts), self.progress)) as bar:
            for is_pickle, group in itertools.groupby(parts, lambda part: part.info.shard.is_pickle):
                run = list(group)
                with closing(_libraries.read_pickles(run) if is_pickle else self._read_safetensors(run)) as tensors:
                    try:
                        yield from itertools.starmap(deliver, tensors)
                    except CheckpointError:
                        raise
                    except Exception:
                        _diagnose(run)
                        raise

    def _read_safetensors(self, parts: Sequence[TensorSlice]) -> Tensors:
        if self.backend == "runai":
            return _libraries.read_runai(parts, borrow=self.borrow)
        if self.backend == "safetensors":
            return _libraries.read_safetensors(parts)
        device = self.torch_device if self.torch_device.type == "cuda" else torch.device("cpu")
        return _native.read(parts, device, direct_io=bool(self.direct_io))


def _diagnose(parts: Sequence[TensorSlice]) -> None:
    """Raises the cause of a failure if it lies with a file. Libraries call it "not found" or "access error"."""
    for shard in dict.fromkeys(part.info.shard for part in parts):
        shard.check_unchanged()
        shard.path.open("rb").close()


def _choose_backend(prefer_runai: bool | None) -> str:
    if enabled("PYOPS_USE_RUNAI_MODEL_STREAMER") if prefer_runai is None else prefer_runai:
        return "runai"
    if _native.WHY_MISSING:
        warnings.warn(f"{_native.WHY_MISSING}. Reading with the slower safetensors backend.", stacklevel=2)
        return "safetensors"
    return "native"


def _resolve(device: Device) -> torch.device:
    """With an index for CUDA, since the current device may change while tensors are read."""
    try:
        resolved = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f"device must be such as 'cpu', 'cuda' or 'cuda:1', got {quoted(device)}") from None
    if resolved.type != "cuda":
        return resolved
    if (resolved.index or 0) >= (num_gpus := torch.cuda.device_count()):
        raise ValueError(f"device is {resolved}, and torch {torch.__version__} sees {num_gpus} GPUs")
    return torch.device("cuda", torch.cuda.current_device()) if resolved.index is None else resolved
