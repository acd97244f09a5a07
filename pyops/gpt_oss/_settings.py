"""A model's config.json and generation_config.json."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from pyops.loader._errors import CheckpointError, DamagedFileError
from pyops.loader._files import open_file, refuse_impostor
from pyops.loader._places import Folder

_CONFIG, _GENERATION = "config.json", "generation_config.json"
_MAX_BYTES = 10_000_000


class Settings(NamedTuple):
    config: dict[str, Any]
    generation: dict[str, Any]
    """Empty if there is no such file."""


def read_settings(place: Folder) -> Settings:
    present = sorted({_CONFIG, _GENERATION}.intersection(place.list_files()))
    if _CONFIG not in present:
        raise CheckpointError(f"{place} has no {_CONFIG}")
    place.fetch(present)
    files = {name: place.parse(name, _read_object) for name in present}
    return Settings(files[_CONFIG], files.get(_GENERATION, {}))


def _read_object(path: Path) -> dict[str, Any]:
    """As in transformers, the last of a repeated key counts. In an index of weights, that would be an ambiguity."""
    with open_file(path) as (file, status):
        if status.st_size > _MAX_BYTES:
            raise DamagedFileError(f"{path} has {status.st_size} bytes, over the limit of {_MAX_BYTES:,}")
        data = file.read()
    try:
        values = json.loads(data)
    except (ValueError, RecursionError) as error:
        refuse_impostor(path, data[:512])
        raise DamagedFileError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise DamagedFileError(f"{path} is not a JSON object")
    return values
