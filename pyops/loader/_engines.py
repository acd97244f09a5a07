"""The iterators and file filters that SGLang and vLLM call, by the same names and with different parameters."""

import functools
import os
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from pyops._utils.messages import examples
from pyops.loader import _selection
from pyops.loader._checkpoint import Checkpoint
from pyops.loader._files import StrPath, TensorInfo
from pyops.loader._places import Folder, Source
from pyops.loader._stream import Device, NamedTensors, Streamer

_File = TypeVar("_File", bound=StrPath)
_Iterator = Callable[..., NamedTensors]

_SAFETENSORS_KEYWORDS = {
    "safetensors_load_strategy",
    "local_expert_ids",
    "safetensors_prefetch_num_threads",
    "safetensors_prefetch_block_size",
    "shuffle_safetensors_files",
}
_EXPERT_WEIGHT = re.compile(r"\.experts\.(\d+)\.(.+\.)?weight(_packed)?$")


def _or_positionally(
    *names: str, if_: Callable[[Sequence[object], Collection[str]], bool]
) -> Callable[[_Iterator], _Iterator]:
    """In a call that `if_(args, keywords)` finds to be vLLM's, the arguments after the files have these names."""

    def decorate(iterator: _Iterator) -> _Iterator:
        @functools.wraps(iterator)
        def call(hf_weights_files: Any, *args: Any, **kwargs: Any) -> NamedTensors:
            if len(args) <= len(names) and names[0] not in kwargs and if_(args, kwargs):
                return iterator(hf_weights_files, **dict(zip(names, args, strict=False)), **kwargs)
            return iterator(hf_weights_files, *args, **kwargs)

        return call

    return decorate


def _is_safetensors_call(args: Sequence[object], keywords: Collection[str]) -> bool:
    strategy, expert_ids = [*args[1:], None, None][:2]
    has_keyword = not _SAFETENSORS_KEYWORDS.isdisjoint(keywords)
    return has_keyword or isinstance(strategy, str) or (isinstance(expert_ids, Collection) and not callable(expert_ids))


def _is_pt_call(args: Sequence[object], keywords: Collection[str]) -> bool:
    return len(args) == 2 or "pt_load_map_location" in keywords


@_or_positionally("use_tqdm_on_load", "safetensors_load_strategy", "local_expert_ids", if_=_is_safetensors_call)
def safetensors_weights_iterator(
    hf_weights_files: Source,
    to_cpu: bool = True,
    use_runai_model_streamer: bool | None = None,
    key_filter: Callable[[str], object] | None = None,
    clone_streamed_tensors: bool = True,
    weight_load_plan: object = None,
    *,
    use_tqdm_on_load: bool | None = None,
    safetensors_load_strategy: str | None = None,
    local_expert_ids: Collection[int] | None = None,
    safetensors_prefetch_num_threads: int | None = None,
    safetensors_prefetch_block_size: int | None = None,
    shuffle_safetensors_files: bool = False,
) -> NamedTensors:
    """`stream_weights` of these files, to the CPU or with `to_cpu=False` to this rank's device.

    The keyword-only arguments are vLLM's. A call in vLLM's form may also give the first three by position.

    Args:
        use_runai_model_streamer: By default, as PYOPS_USE_RUNAI_MODEL_STREAMER says.
        clone_streamed_tensors: If False, Run:ai may hand out its own buffers, each valid until the next is asked for.
        weight_load_plan: Its `checkpoint_load_device`, unless that is None, overrides `to_cpu`.
        use_tqdm_on_load: `stream_weights`' `progress`.
        local_expert_ids: The weights of other experts are not read. Their scales are.
        safetensors_load_strategy, safetensors_prefetch_num_threads, safetensors_prefetch_block_size,
            shuffle_safetensors_files: These tune vLLM's reading, and have no effect: this loader always reads ahead.
    """
    if safetensors_load_strategy not in (None, "lazy", "eager", "prefetch"):
        raise ValueError(
            f"safetensors_load_strategy must be 'lazy', 'eager' or 'prefetch', got {safetensors_load_strategy!r}"
        )
    streamer = Streamer(
        device=_choose_device(to_cpu, weight_load_plan),
        progress=use_tqdm_on_load,
        prefer_runai=use_runai_model_streamer,
        borrow=not clone_streamed_tensors,
    )
    infos = _find(hf_weights_files, key_filter=key_filter)
    return streamer.stream(streamer.plan(info for info in infos if _is_local(info.name, local_expert_ids)))


@_or_positionally("use_tqdm_on_load", "pt_load_map_location", if_=_is_pt_call)
def pt_weights_iterator(
    hf_weights_files: Source,
    to_cpu: bool = True,
    *,
    allow_pickle: bool = False,
    weight_load_plan: object = None,
    use_tqdm_on_load: bool | None = None,
    pt_load_map_location: Device | Mapping[str, str] | None = None,
) -> NamedTensors:
    """The same for files that torch.save wrote. A call in vLLM's form may give its two arguments by position.

    Args:
        pt_load_map_location: A device, or a mapping to one device, which overrides `to_cpu`.
    """
    device = _choose_device(to_cpu, weight_load_plan, _destination(pt_load_map_location))
    streamer = Streamer(device=device, progress=use_tqdm_on_load)
    return streamer.stream(streamer.plan(_find(hf_weights_files, allow_pickle=allow_pickle)))


def filter_duplicate_safetensors_files(
    hf_weights_files: Iterable[_File],
    hf_folder: StrPath,
    index_file: StrPath,
    key_filter: Callable[[str], object] | None = None,
) -> list[_File]:
    """The files that the index in `hf_folder` names, or all of them if there is no such index.

    With `key_filter`, only the files in which the index puts a wanted tensor count.

    Raises:
        CheckpointError: If the index names a file that is not in the folder.
    """
    files = _listed(hf_weights_files)
    index = Path(hf_folder, index_file).absolute()
    if not os.path.lexists(index):
        return files
    folder = Folder(index.parent)
    shards = _selection.read_index(index)
    if whole := _selection.replacement_for(index.name, shards, folder):
        names = [whole]
    else:
        names = [name for name, keys in shards.items() if key_filter is None or any(map(key_filter, keys))]
    folder.check_has(names, index.name)
    named = {spell(folder.path / name) for name in names for spell in (_identity, os.path.realpath)}
    given = {os.path.realpath(Path(file)) for file in files}
    if absent := [name for name in names if os.path.realpath(folder.path / name) not in given]:
        warnings.warn(f"{index} names files that are not among those given: {examples(absent)}", stacklevel=2)
    return [file for file in files if _identity(file) in named]


def filter_files_not_needed_for_inference(hf_weights_files: Iterable[_File]) -> list[_File]:
    """Drops a trainer's arguments and its optimizer, scheduler, scaler and random-number states."""
    return [file for file in _listed(hf_weights_files) if not _is_trainer_state(Path(file).name)]


def _is_trainer_state(name: str) -> bool:
    """As in vLLM, a pickle's name may have any words in front, as discriminator_optimizer.pt has."""
    words = [name] if name.endswith(".safetensors") else re.split(r"(?<=[-_.])", name)
    return any(_selection.is_trainer_state("".join(words[first:])) for first in range(len(words)))


def _find(files: Source, **options: Any) -> list[TensorInfo]:
    """An engine's rank may have no files to read."""
    if isinstance(files, Iterable) and not isinstance(files, str | bytes) and not (files := list(files)):
        return []
    return Checkpoint(files, **options).find()


def _is_local(name: str, expert_ids: Collection[int] | None) -> bool:
    """Whether a rank with these experts needs a tensor. Some of vLLM's backends want every expert's scales."""
    return expert_ids is None or not (weight := _EXPERT_WEIGHT.search(name)) or int(weight[1]) in expert_ids


def _destination(map_location: Device | Mapping[str, str] | None) -> Device | None:
    if not isinstance(map_location, Mapping):
        return map_location
    if len(devices := set(map_location.values())) > 1:
        raise ValueError(f"pt_load_map_location must send all tensors to one device, got {map_location!r}")
    return next(iter(devices), None)


def _listed(files: Iterable[_File]) -> list[_File]:
    if isinstance(files, str | os.PathLike):
        raise TypeError(f"hf_weights_files must be a list of paths, got the one path {files!r}")
    return list(files)


def _identity(file: StrPath) -> str:
    """The same however the folder is spelled. The file itself is not resolved: in the hub's cache, two may be one."""
    folder, name = os.path.split(file)
    return os.path.join(os.path.realpath(folder), name)


def _choose_device(to_cpu: bool, plan: object, asked: Device | None = None) -> Device:
    for device in (getattr(plan, "checkpoint_load_device", None), asked):
        if device is not None:
            return device
    if to_cpu or not torch.cuda.is_available():
        return "cpu"
    local_rank = os.environ.get("LOCAL_RANK", "").strip()  # -1 where a launcher means "not distributed"
    # Device 0 is also what a rank is on if it has not chosen one.
    return torch.cuda.current_device() or (int(local_rank) % torch.cuda.device_count() if local_rank.isdecimal() else 0)
