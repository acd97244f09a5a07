"""The JSON files beside a checkpoint's weights."""

import json
from pathlib import Path
from typing import Any

from pyops.loader import _json
from pyops.loader._errors import DamagedFileError
from pyops.loader._files import open_file, refuse_impostor


def read_json(path: Path) -> dict[str, Any]:
    """An object, in whichever Unicode encoding a tool saved it."""
    with open_file(path) as (file, status):
        if status.st_size > _json.MAX_BYTES:
            raise DamagedFileError(f"{path} has {status.st_size} bytes, over the limit of {_json.MAX_BYTES:,}")
        data = file.read()
    try:
        data = data.decode(json.detect_encoding(data)).encode()
        return _json.parse_object(data)
    except ValueError as error:
        refuse_impostor(path, data[:512])
        cause = f"is not text: {error}" if isinstance(error, UnicodeError) else error
        raise DamagedFileError(f"{path} {cause}") from None
