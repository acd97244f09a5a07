"""The iterators and file filters that inference engines call by name."""

import os
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import TypeVar

import torch

from pyops.loader import _selection, _vllm
from pyops.loader._checkpoint import Search, Source
from pyops.loader._errors import examples
from pyops.loader._files import Entry, StrPath
from pyops.loader._index import read_index
from pyops.loader._places import Folder
from pyops.loader._stream import Device, NamedTensors, Reading

_File = TypeVar("_File", bound=StrPath)


@_vllm.or_positionally(
    "use_tqdm_on_load", "safetensors_load_strategy", "local_expert_ids", if_=_vllm.is_safetensors_call
)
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
    reading = Reading(
        device=_choose_device(to_cpu, weight_load_plan),
        progress=use_tqdm_on_load,
        prefer_runai=use_runai_model_streamer,
        borrow=not clone_streamed_tensors,
    )
    entries = _find(hf_weights_files, Search(key_filter=key_filter))
    return reading.stream(reading.plan([each for each in entries if _vllm.is_local(each.name, local_expert_ids)]))


@_vllm.or_positionally("use_tqdm_on_load", "pt_load_map_location", if_=_vllm.is_pt_call)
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
    device = _choose_device(to_cpu, weight_load_plan, _vllm.destination(pt_load_map_location))
    reading = Reading(device=device, progress=use_tqdm_on_load)
    return reading.stream(reading.plan(_find(hf_weights_files, Search(allow_pickle=allow_pickle))))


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
    shards = read_index(index)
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


def _find(files: Source, search: Search) -> list[Entry]:
    """An engine's rank may have no files to read."""
    if isinstance(files, Iterable) and not isinstance(files, str | bytes) and not (files := list(files)):
        return []
    return search.find(files)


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
