"""Files that torch.save wrote."""

import dataclasses
import errno
import itertools
import pickle
import re
import tarfile
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import torch

from pyops.loader._errors import CheckpointError, DamagedFileError, quoted
from pyops.loader._files import ZIP_MAGIC, Entry, Shard, open_file, opening_of, refuse_impostor
from pyops.loader._slices import Part, Tensors

_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model", "module")  # where trainers put the weights


class _NeedsCodeError(CheckpointError):
    pass


def read_entries(path: Path, *, allow_pickle: bool) -> list[Entry]:
    """The file's tensors. Only a zip file can list them without being read in full."""
    with open_file(path) as (file, status):
        opening = opening_of(file)
        is_zip = opening.startswith(ZIP_MAGIC)
        is_tar = opening[257:262] == tarfile.POSIX_MAGIC[:5]
        if not (is_zip or is_tar or opening.startswith(pickle.PROTO)):
            refuse_impostor(path, opening)
            raise DamagedFileError(
                f"{path} is neither safetensors nor from torch.save: it begins with {opening[:16]!r}"
            )
        shard = Shard(path, status, is_pickle=True, is_mappable=is_zip and _is_uncompressed(path, file))
    try:
        if is_tar:
            raise _needs_code(path, "is in torch's legacy tar format")
        tensors = _load(shard)
    except _NeedsCodeError:
        if not allow_pickle:
            raise
        shard = dataclasses.replace(shard, runs_code=True)
        tensors = _load(shard)
    return [Entry(name, tensor.dtype, tuple(tensor.shape), shard) for name, tensor in tensors.items()]


def read(parts: Sequence[Part]) -> Tensors:
    """Copies in host memory, from one file at a time."""
    for shard, its_parts in itertools.groupby(parts, lambda part: part.entry.shard):
        shard.check_unchanged()
        tensors = _load(shard)
        for part in its_parts:
            shard.check_unchanged()  # Reading past the end of a mapped file would end the process.
            yield part, part.copy_from(tensors.pop(part.entry.name))
        del tensors


def _load(shard: Shard) -> dict[str, torch.Tensor]:
    """The tensors, which may share memory with each other and with the file."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol")  # What it warns of is an error below.
            value = torch.load(shard.path, map_location="cpu", mmap=shard.is_mappable, weights_only=not shard.runs_code)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        if _is_the_machines_fault(error):
            raise
        if refused := re.search(
            r"Unsupported (?:global: )?(GLOBAL \S+|operand \d+)|TorchScript|but got \S+ \S+", str(error)
        ):
            raise _needs_code(shard.path, f"holds more than torch loads safely ({refused[1] or refused[0]})") from error
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise DamagedFileError(f"{shard.path} is damaged or cut short, and torch cannot load it: {cause}") from error
    return _find_tensors(value, shard.path)


def _needs_code(path: Path, cause: str) -> _NeedsCodeError:
    return _NeedsCodeError(f"{path} {cause}. Loading it can run any code: if you trust it, pass allow_pickle=True")


def _is_the_machines_fault(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno not in (None, errno.EINVAL)  # A damaged archive leads to a seek before its start.
    return isinstance(error, MemoryError) or bool(re.search("allocate memory|Too many open files", str(error)))


def _is_uncompressed(path: Path, file: BinaryIO) -> bool:
    """Mapping a file that someone has zipped again would give its compressed bytes as weights."""
    try:
        with zipfile.ZipFile(file) as archive:
            return all(member.compress_type == zipfile.ZIP_STORED for member in archive.infolist())
    except Exception as error:
        if _is_the_machines_fault(error):
            raise
        raise DamagedFileError(f"{path} is a zip archive that is cut short or damaged: download it again") from error


def _find_tensors(value: object, path: Path) -> dict[str, torch.Tensor]:
    if not isinstance(value, Mapping):
        raise CheckpointError(f"{path} holds a {type(value).__name__}, not a dict of tensors")
    for key in _WRAPPER_KEYS:
        if isinstance(value.get(key), Mapping) and _holds_tensors(value[key]):
            return _find_tensors(value[key], path)

    tensors = {}
    for name, item in value.items():
        if not _holds_tensors(item):
            continue  # a step count, a config
        if not (isinstance(name, str) and isinstance(item, torch.Tensor)):
            raise CheckpointError(f"{path} is not a dict of named tensors: {quoted(name)} is a {type(item).__name__}")
        if item.is_meta or item.is_quantized or item.is_nested or item.layout != torch.strided:
            raise CheckpointError(f"{path}: {quoted(name)} is a meta, quantised or sparse tensor, not a plain one")
        tensors[name] = item.detach()
    if value and not tensors:
        raise CheckpointError(f"{path} holds no tensors")
    return tensors


def _holds_tensors(value: object) -> bool:
    stack, seen = [value], set()  # A pickle's containers may hold themselves.
    while stack:
        item = stack.pop()
        if isinstance(item, torch.Tensor | torch.nn.Module):
            return True
        if isinstance(item, Mapping | list | tuple) and id(item) not in seen:
            seen.add(id(item))
            stack.extend(item.values() if isinstance(item, Mapping) else item)
    return False
