"""The iterators and file filters that inference engines call by name."""

import os
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

import torch

from pyops.loader import _selection
from pyops.loader._checkpoint import Search, Source
from pyops.loader._errors import examples
from pyops.loader._files import StrPath
from pyops.loader._index import read_index
from pyops.loader._places import Folder
from pyops.loader._stream import Device, NamedTensors, Reading, stream_weights

_File = TypeVar("_File", bound=StrPath)


def safetensors_weights_iterator(
    hf_weights_files: Source,
    to_cpu: bool = True,
    use_runai_model_streamer: bool | None = None,
    key_filter: Callable[[str], object] | None = None,
    clone_streamed_tensors: bool = True,
    weight_load_plan: object = None,
) -> NamedTensors:
    """`stream_weights` of these files, to the CPU or with `to_cpu=False` to this rank's device.

    Args:
        use_runai_model_streamer: By default, as PYOPS_USE_RUNAI_MODEL_STREAMER says.
        clone_streamed_tensors: If False, Run:ai may hand out its own buffers, each valid until the next is asked for.
        weight_load_plan: Its `checkpoint_load_device`, unless that is None, overrides `to_cpu`.
    """
    reading = Reading(
        device=_choose_device(to_cpu, weight_load_plan),
        prefer_runai=use_runai_model_streamer,
        borrow=not clone_streamed_tensors,
    )
    return reading.stream(reading.plan(Search(key_filter=key_filter).find(hf_weights_files)))


def pt_weights_iterator(
    hf_weights_files: Source, to_cpu: bool = True, *, allow_pickle: bool = False, weight_load_plan: object = None
) -> NamedTensors:
    """The same for files that torch.save wrote."""
    return stream_weights(hf_weights_files, device=_choose_device(to_cpu, weight_load_plan), allow_pickle=allow_pickle)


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
    names = [name for name, keys in read_index(index).items() if key_filter is None or any(map(key_filter, keys))]
    folder.check_has(names, index.name)
    named = {spell(folder.path / name) for name in names for spell in (_identity, os.path.realpath)}
    given = {os.path.realpath(Path(file)) for file in files}
    if absent := [name for name in names if os.path.realpath(folder.path / name) not in given]:
        warnings.warn(f"{index} names files that are not among those given: {examples(absent)}", stacklevel=2)
    return [file for file in files if _identity(file) in named]


def filter_files_not_needed_for_inference(hf_weights_files: Iterable[_File]) -> list[_File]:
    """Drops a trainer's arguments and its optimizer, scheduler, scaler and random-number states."""
    return [file for file in _listed(hf_weights_files) if not _selection.is_trainer_state(Path(file).name)]


def _listed(files: Iterable[_File]) -> list[_File]:
    if isinstance(files, str | os.PathLike):
        raise TypeError(f"hf_weights_files must be a list of paths, got the one path {files!r}")
    return list(files)


def _identity(file: StrPath) -> str:
    """The same however the folder is spelled. The file itself is not resolved: in the hub's cache, two may be one."""
    folder, name = os.path.split(file)
    return os.path.join(os.path.realpath(folder), name)


def _choose_device(to_cpu: bool, plan: object) -> Device:
    planned: Device | None = getattr(plan, "checkpoint_load_device", None)
    if planned is not None:
        return planned
    if to_cpu or not torch.cuda.is_available():
        return "cpu"
    local_rank = os.environ.get("LOCAL_RANK", "").strip()  # -1 where a launcher means "not distributed"
    # Device 0 is also what a rank is on if it has not chosen one.
    return torch.cuda.current_device() or (int(local_rank) % torch.cuda.device_count() if local_rank.isdecimal() else 0)
