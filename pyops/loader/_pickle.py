"""Checks and loads the files that torch.save wrote."""

import dataclasses
import errno
import os
import pickle
import re
import tarfile
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch

from pyops._utils.messages import examples, quoted
from pyops.loader._files import CheckpointError, DamagedFileError, Shard, TensorInfo

_ZIP_MAGIC = b"PK\x03\x04"
_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model", "module")  # where trainers put the weights
_TRAINER_KEYS = re.compile("optim|schedul|scaler|rng|random|loop|callback|loss|step", re.IGNORECASE)
_MAX_WRAPPERS = 8
_MAX_DEFLATE_RATIO = 1032


def list_tensors(shard: Shard, *, allow_pickle: bool) -> list[TensorInfo]:
    """The file's tensors. Only a zip file can list them without being read in full."""
    path, opening = shard.path, shard.opening
    members = _check_zip(shard) if opening.startswith(_ZIP_MAGIC) else {}
    is_tar = not members and opening[257:262] == tarfile.POSIX_MAGIC[:5]
    if not (members or is_tar or opening.startswith(pickle.PROTO)):
        shard.refuse_impostor()
        raise DamagedFileError(f"{path} is neither safetensors nor from torch.save: it begins {opening[:16]!r}")
    if (is_tar or "constants.pkl" in members) and not allow_pickle:
        raise _needs_code(path, "is in torch's legacy tar format" if is_tar else "is a TorchScript archive")

    # Mapping a file that someone has zipped again would give its compressed bytes as weights.
    is_stored = {member.compress_type for member in members.values()} == {zipfile.ZIP_STORED}
    shard = dataclasses.replace(shard, is_pickle=True, is_mappable=is_stored, runs_code=bool(allow_pickle))
    tensors, left_out = load(shard)
    if shard.is_mappable and not _fit(tensors.values(), members):
        shard = dataclasses.replace(shard, is_mappable=False)  # Only then does torch check each member's size.
        tensors, left_out = load(shard)
    if left_out:
        warnings.warn(f"{path}: the tensors in {examples(left_out)} are beside the weights, and not read", stacklevel=1)
    return [TensorInfo(name, tensor.dtype, tuple(tensor.shape), shard) for name, tensor in tensors.items()]


def _fit(tensors: Iterable[torch.Tensor], members: Mapping[str, zipfile.ZipInfo]) -> bool:
    """Whether the archive has a member of the right size for each storage."""
    storages = {storage.data_ptr(): storage.nbytes() for tensor in tensors if (storage := tensor.untyped_storage())}
    sizes = Counter(member.file_size for name, member in members.items() if name.startswith("data/"))
    return Counter(storages.values()) <= sizes


def load(shard: Shard) -> tuple[dict[str, torch.Tensor], list[str]]:
    """What `_find_tensors` does. The tensors may share memory with each other and with the file."""
    with _blaming(shard), open(shard.path, "rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected pickle protocol|.* TorchScript archive")  # Both are dealt with.
        try:
            source = shard.path if shard.is_mappable else file
            value = torch.load(source, map_location="cpu", mmap=shard.is_mappable, weights_only=not shard.runs_code)
        except pickle.UnpicklingError as error:
            if shard.runs_code:
                raise
            if file.tell() == shard.status.st_size:  # What torch declined is half of a name.
                raise EOFError("it ends inside a pickle") from error
            # Only the detail depends on torch's wording.
            detail = re.search(r"GLOBAL [\w.]{1,200}|operand \d+", str(error))
            cause = "holds more than torch loads safely" + (f" ({detail[0]})" if detail else "")
            if "not in the zipfile format" in str(error):
                cause = f"is in the format from before torch 1.6, which torch {torch.__version__} does not load safely"
            raise _needs_code(shard.path, cause) from error
        except (ImportError, AttributeError) as error:
            if not shard.runs_code:
                raise
            raise CheckpointError(f"{shard.path} needs code that cannot be imported: {error}") from error
        return _find_tensors(value, shard.path)


def _needs_code(path: Path, cause: str) -> CheckpointError:
    return CheckpointError(f"{path} {cause}. Loading it can run any code: if you trust it, pass allow_pickle=True")


@contextmanager
def _blaming(shard: Shard) -> Iterator[None]:
    """A damaged file can raise nearly anything, so every error counts as its fault but those that are the machine's."""
    try:
        yield
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # a seek before an archive's start
            raise
        asked = re.search(r"tried to allocate (\d+) bytes", str(error))
        if not asked or int(asked[1]) <= shard.status.st_size * _MAX_DEFLATE_RATIO:
            for code in (errno.ENOMEM, errno.EMFILE, errno.ENFILE):  # torch gives these as a RuntimeError.
                if os.strerror(code) in str(error):
                    raise OSError(code, os.strerror(code), str(shard.path)) from error
        cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise DamagedFileError(f"{shard.path} is cut short or damaged ({cause}): download it again") from error


def _check_zip(shard: Shard) -> dict[str, zipfile.ZipInfo]:
    """The members, by the names that torch gives them. torch itself would follow a damaged pickle, whatever its CRC."""
    with _blaming(shard), zipfile.ZipFile(shard.path) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if "data.pkl" not in members:
            raise DamagedFileError(f"{shard.path} is a zip archive that torch.save did not write: unpack it")
        if members["data.pkl"].CRC:  # torch.save can be told to leave it out.
            with archive.open(members["data.pkl"]) as member:
                while member.read(1 << 20):
                    pass
    return members


def _find_tensors(value: object, path: Path) -> tuple[dict[str, torch.Tensor], list[str]]:
    """The weights, and the keys beside their wrappers that hold other tensors than a trainer's."""
    left_out = []
    for _ in range(_MAX_WRAPPERS):
        if isinstance(value, torch.nn.Module):
            value = value.state_dict()
        if not isinstance(value, Mapping):
            raise CheckpointError(f"{path} holds a {type(value).__name__}, not a dict of tensors")
        state, inner = value, [value.get(key) for key in _WRAPPER_KEYS]
        value = next((x for x in inner if isinstance(x, Mapping | torch.nn.Module) and _holds_tensors(x)), None)
        if value is None:
            break
        beside = [quoted(key) for key, item in state.items() if item is not value and _holds_tensors(item)]
        left_out += [key for key in beside if not _TRAINER_KEYS.search(key)]

    tensors = {}
    for name, item in state.items():
        if not _holds_tensors(item):
            continue  # a step count, a config
        if not (isinstance(name, str) and isinstance(item, torch.Tensor)):
            raise CheckpointError(
                f"{path} is not a dict of named tensors: {quoted(name)} is a {type(item).__name__}. "
                f"Weights are looked for at the top level, and under {', '.join(_WRAPPER_KEYS)}"
            )
        if item.is_meta or item.is_quantized or item.is_nested or item.layout != torch.strided:
            raise CheckpointError(f"{path}: {quoted(name)} is a meta, quantised or sparse tensor, not a plain one")
        tensors[name] = item.detach()
    if state and not tensors:
        raise CheckpointError(f"{path} holds no tensors")
    return tensors, left_out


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
