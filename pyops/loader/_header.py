"""The header of a safetensors file.

The file is the header's length in 8 little-endian bytes, the header, and the tensors' bytes with no gaps. The header is
a JSON object that gives each tensor's `dtype`, `shape` and `data_offsets`. The safetensors package does not tell the
offsets, nor why a file is bad.
"""

import math
import re
from typing import Any, TypeGuard

import torch

from pyops._utils.messages import quoted
from pyops.loader import _json
from pyops.loader._files import CheckpointError, DamagedFileError, Shard, TensorInfo

_LENGTH_BYTES = 8
_MAX_DIMENSIONS = 64

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F4": torch.float4_e2m1fn_x2,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


def looks_like_safetensors(opening: bytes) -> bool:
    return _header_length(opening) < 2**32 and opening[_LENGTH_BYTES:].lstrip().startswith(b"{")


def list_tensors(shard: Shard) -> list[TensorInfo]:
    """The file's tensors, in the order of their bytes, once all that the header says has been checked."""
    path, length = shard.path, _header_length(shard.opening)
    start = _LENGTH_BYTES + length
    if not looks_like_safetensors(shard.opening):
        shard.refuse_impostor()
    if shard.status.st_size <= _LENGTH_BYTES:
        raise _cut_short(shard, f"more than {_LENGTH_BYTES}")
    if length > _json.MAX_BYTES:
        raise DamagedFileError(
            f"{path} is not a safetensors file, or is damaged: it begins with {shard.opening[:16]!r}, which gives a "
            f"header of {length} bytes, over the limit of {_json.MAX_BYTES:,}; download it again"
        )
    if start > shard.status.st_size:
        raise _cut_short(shard, f"{start} for its header alone")
    with open(path, "rb") as file:
        data = file.read(start)[_LENGTH_BYTES:]

    try:
        header = _json.parse_object(data, "utf-8", object_pairs_hook=_json.without_repeats, parse_int=_integer)
    except ValueError as error:
        raise DamagedFileError(f"{path} is damaged: its header {error}") from None
    metadata = header.pop("__metadata__", None)
    if metadata is not None and not (
        isinstance(metadata, dict) and all(map(_is_text, [*metadata, *metadata.values()]))
    ):
        raise DamagedFileError(f"{path} is damaged: its __metadata__ is not an object of strings")

    infos = [_parse_info(name, fields, shard, start) for name, fields in header.items()]
    infos.sort(key=lambda info: (info.offset, 0 not in info.shape))
    _check_layout(infos, shard, start)
    return infos


def _header_length(opening: bytes) -> int:
    return int.from_bytes(opening[:_LENGTH_BYTES], "little")


def _cut_short(shard: Shard, needed: object) -> DamagedFileError:
    sizes = f"it has {shard.status.st_size} bytes and needs {needed}"
    return DamagedFileError(f"{shard.path} is cut short: {sizes}; download it again")


def _integer(text: str) -> int | float:
    return -0.0 if text == "-0" else int(text)  # as the safetensors package reads it


def _is_text(value: object) -> bool:
    """JSON can spell half of a surrogate pair, which UTF-8 cannot."""
    return type(value) is str and (value.isascii() or not re.search("[\ud800-\udfff]", value))


def _are_sizes(values: object) -> TypeGuard[list[int]]:
    return type(values) is list and all(type(value) is int and 0 <= value < 2**63 for value in values)


def _parse_info(name: str, fields: Any, shard: Shard, start: int) -> TensorInfo:
    def damaged(cause: str) -> DamagedFileError:
        return DamagedFileError(f"{shard.path} is damaged: tensor {quoted(name)} {cause}")

    if not _is_text(name):
        raise damaged("has a name that is not valid Unicode")
    if not isinstance(fields, dict):
        raise damaged("is not described by an object")
    code, shape, offsets = fields.get("dtype"), fields.get("shape"), fields.get("data_offsets")
    if type(code) is not str:
        raise damaged("has no dtype")
    if code in ("F6_E2M3", "F6_E3M2"):
        raise CheckpointError(f"{shard.path}: tensor {quoted(name)} has the dtype {code}, which torch lacks")
    if code not in _DTYPES:
        raise damaged(f"has the unknown dtype {quoted(code)}")
    # torch multiplies the sizes together to make strides, even where one of them is 0.
    if not (_are_sizes(shape) and len(shape) <= _MAX_DIMENSIONS and math.prod(filter(None, shape)) < 2**60):
        raise damaged(f"has the shape {quoted(shape)}")
    if not (_are_sizes(offsets) and len(offsets) == 2 and offsets[0] <= offsets[1]):
        raise damaged(f"has the data_offsets {quoted(offsets)}")

    stored_shape = tuple(shape)
    if code == "F4":  # The header counts values, and torch counts pairs of them.
        if not shape or shape[-1] % 2:
            raise CheckpointError(f"{shard.path}: F4 tensor {quoted(name)} of shape {shape} has rows of an odd length")
        stored_shape = (*shape[:-1], shape[-1] // 2)
    info = TensorInfo(name, _DTYPES[code], stored_shape, shard, start + offsets[0])
    if offsets[1] - offsets[0] != info.size_bytes:
        raise damaged(f"has {offsets[1] - offsets[0]} bytes, and {code} of shape {shape} takes {info.size_bytes}")
    return info


def _check_layout(infos: list[TensorInfo], shard: Shard, start: int) -> None:
    end = start
    for info in infos:
        if info.offset != end:
            fault = "overlaps the one before it" if info.offset < end else f"follows {info.offset - end} unused bytes"
            raise DamagedFileError(f"{shard.path} is damaged: tensor {quoted(info.name)} {fault}")
        end += info.size_bytes
    size_bytes = shard.status.st_size
    if size_bytes < end:
        raise _cut_short(shard, end)
    if size_bytes > end:
        raise DamagedFileError(f"{shard.path} is too long: it has {size_bytes} bytes and its header accounts for {end}")
