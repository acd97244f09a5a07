"""The index of a sharded checkpoint: a JSON file whose `weight_map` gives each tensor's file."""

import posixpath
import re
from pathlib import Path

from pyops.loader._errors import CheckpointError, DamagedFileError, quoted
from pyops.loader._settings import read_json

_MAX_FILES = 100_000
_MAX_NAME_LENGTH = 1024


def read_index(path: Path) -> dict[str, list[str]]:
    """The names of the tensors in each file, by the file's normalised path from the index's folder."""
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise DamagedFileError(f'{path} has no "weight_map" that gives the file of each tensor')
    normalised: dict[str, str] = {}
    names_by_file: dict[str, list[str]] = {}
    for name, file_name in weight_map.items():
        if type(file_name) is not str or len(file_name) > _MAX_NAME_LENGTH:
            raise DamagedFileError(f"{path} gives {quoted(file_name)}, not a file name, for tensor {quoted(name)}")
        if file_name not in normalised:
            if len(normalised) == _MAX_FILES:
                raise DamagedFileError(f"{path} names more than the limit of {_MAX_FILES:,} files")
            normalised[file_name] = _normalise(file_name, path)
        names_by_file.setdefault(normalised[file_name], []).append(name)
    return dict(sorted(names_by_file.items()))


def _normalise(file_name: str, index: Path) -> str:
    """Judges the name alone. Links in the folder may lead anywhere, as those of the hub's cache do."""
    path = posixpath.normpath(file_name.replace("\\", "/"))
    if re.match(r"/|\.\.(/|$)|[A-Za-z]:/", path):
        raise CheckpointError(f"{index} names {quoted(file_name)}, which is outside its folder")
    if path == "." or re.search("[\0\ud800-\udfff]", path):
        raise DamagedFileError(f"{index} names {quoted(file_name)}, which is not a file name")
    return path
