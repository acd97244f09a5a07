"""A lock for each model, under which processes take turns to download it."""

import hashlib
import os
import re
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import BaseFileLock, FileLock


def get_lock(
    model_name_or_path: str | os.PathLike[str], cache_dir: str | os.PathLike[str] | None = None
) -> BaseFileLock:
    """A `filelock` lock, not yet acquired, that is the same for every process and user naming this model.

    Its file is in `cache_dir`, or in the temporary folder if there is none or it cannot be written to. Where another
    user's file cannot be opened, this user's processes share one beside it.
    """
    name = os.fspath(model_name_or_path)
    readable = re.sub(r"[^A-Za-z0-9._-]+", "-", name)[-64:]
    stem = f"pyops-{readable}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}"
    for folder in _folders(cache_dir):
        for path in (folder / f"{stem}.lock", folder / f"{stem}-{os.geteuid()}.lock"):
            if _is_usable(path):
                return FileLock(path, mode=0o666)
    raise PermissionError(f"cannot make a lock file for {name} in {' or '.join(map(str, _folders(cache_dir)))}")


def _folders(cache_dir: str | os.PathLike[str] | None) -> Iterator[Path]:
    if cache_dir:
        yield Path(cache_dir).expanduser().absolute()
    yield Path(tempfile.gettempdir())  # This raises in a container that has none.


def _is_usable(path: Path) -> bool:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not os.path.lexists(path):
            return os.access(path.parent, os.W_OK | os.X_OK, effective_ids=True)
        return stat.S_ISREG(path.lstat().st_mode) and os.access(path, os.R_OK | os.W_OK, effective_ids=True)
    except OSError:
        return False
