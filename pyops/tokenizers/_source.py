"""Where a tokenizer's files are: a folder, a single file, or a repository on the Hugging Face Hub."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pyops._utils import hub

StrPath = str | os.PathLike[str]

# The keywords of `from_pretrained` that say where to look, rather than what to build.
SOURCE_OPTIONS = ("revision", "download_dir", "cache_dir", "subfolder", "token", "local_files_only", "force_download")


def is_offline(options: Mapping[str, Any]) -> bool:
    return bool(options.get("local_files_only")) or hub.is_offline()


def download_dir(options: Mapping[str, Any]) -> str | None:
    folder = options.get("download_dir") or options.get("cache_dir")
    return os.path.expanduser(folder) if folder else None


class Source:
    """Lists and fetches files. When the hub is out of reach, its cache stands in.

    Attributes:
        files: The names of the files at the top level.
        file: The file, when the name is that of a file and not of a folder.
        folder: Where the files are, unless they have yet to be downloaded.
        is_partial: Whether `files` holds only what has been downloaded.
    """

    def __init__(self, name: StrPath, options: Mapping[str, Any]) -> None:
        if not isinstance(name, str | os.PathLike):
            raise TypeError(f"tokenizer_name must be a path or a hub id, got {name!r}")
        self.name = os.path.expanduser(name)
        self.file = Path(self.name) if os.path.isfile(self.name) else None
        self.is_partial = False
        self.folder: Path | None = None
        self._snapshot: hub.Snapshot | None = None
        self._force_download = bool(options.get("force_download"))
        self._options: dict[str, Any] = {
            "revision": options.get("revision"),
            "cache_dir": download_dir(options),
            "subfolder": options.get("subfolder") or "",
            "token": options.get("token"),
        }

        if os.path.exists(self.name):
            self.folder = self.file.parent if self.file else Path(self.name, self._options["subfolder"])
        elif not hub.is_repository_id(self.name):
            raise FileNotFoundError(f"{self.name!r} is not an existing file or folder, nor a valid hub id")
        else:
            snapshot = hub.Snapshot(self.name, offline=is_offline(options), **self._options)
            if not snapshot.why_unreachable:
                self._snapshot = snapshot
                self.files = frozenset(file for file in snapshot.files if "/" not in file)
                return
            self.folder, self.is_partial = snapshot.path, True
        self.files = frozenset(path.name for path in self.folder.iterdir() if path.is_file())

    @property
    def hub_options(self) -> dict[str, Any]:
        """The keywords that make transformers look in the same place."""
        options = self._options | {"local_files_only": self.is_partial}
        if self._snapshot:
            options |= {"revision": self._snapshot.hand_over(), "force_download": self._force_download}
        return {key: value for key, value in options.items() if value}

    def fetch(self, file_name: str) -> Path:
        """The local path of one of `files`."""
        if self._snapshot:
            path = self._snapshot.download(file_name, force_download=self._force_download)
            self._snapshot.keep()
            return path
        assert self.folder
        return self.folder / file_name

    def read_json(self, file_name: str) -> dict[str, Any]:
        """The object in a JSON file, which is empty if there is no such file."""
        return read_json(self.fetch(file_name)) if file_name in self.files else {}


def read_bytes(path: Path) -> bytes:
    data = path.read_bytes()
    if data.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")
    return data


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, with or without a byte-order mark."""
    data = read_bytes(path)
    try:
        value = json.loads(data)
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(value).__name__}")
    return value
