"""Where a checkpoint's files are: a folder here, or a repository on the Hugging Face Hub."""

import os
import posixpath
import tempfile
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, TypeVar

from pyops._utils import hub
from pyops._utils.lock import get_lock
from pyops._utils.messages import count, examples, quoted
from pyops.loader._files import NO_SUCH_FILE, CheckpointError, DamagedFileError, StrPath

Source = StrPath | Iterable[StrPath]

_Result = TypeVar("_Result")

_FILE_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".json")


class Folder:
    """Files that are already here. Their names are paths from the folder, with forward slashes."""

    def __init__(self, path: Path, named: list[str] | None = None) -> None:
        self.path = path
        self.named = named  # the files that the source names, if it names any

    def __str__(self) -> str:
        return str(self.path)

    def list_files(self) -> list[str]:
        """Those at the top level, broken links included, and the folders there, which end in a slash."""
        with os.scandir(self.path) as entries:
            return [entry.name + "/" * os.path.isdir(entry) for entry in entries]

    def has(self, name: str) -> bool:
        try:
            os.lstat(self.path / name)
        except OSError as error:
            if error.errno not in NO_SUCH_FILE:
                raise
            return False
        return True

    def check_has(self, names: Collection[str], index: str) -> None:
        if missing := [name for name in names if not self.has(name)]:
            raise CheckpointError(f"{self} lacks {count(len(missing), 'file')} that {index} names: {examples(missing)}")

    def fetch(self, names: Collection[str]) -> None:
        """Makes sure that files which the place has are in `path`."""

    def parse(self, name: str, parser: Callable[[Path], _Result]) -> _Result:
        return parser(self.path / name)

    def keep(self) -> None:
        """Notes that the files were found sound."""


class Repository(Folder):
    """One commit of a hub repository, whose `path` is in the hub's cache. Out of reach, it has only what is there."""

    def __init__(self, name: str, *, cache_dir: StrPath | None, **options: Any) -> None:
        try:
            snapshot = hub.Snapshot(name, cache_dir=cache_dir, **options)
        except hub.UnavailableError as error:
            raise CheckpointError(str(error)) from None
        super().__init__(snapshot.path)
        self._snapshot = snapshot
        self._why_unreachable = snapshot.why_unreachable
        # `hf cache ls` calls a lock file at the top of the cache corruption. Only a caller's own folder gets one there.
        self._lock_dir = snapshot.cache_dir if cache_dir else snapshot.cache_dir / ".locks"

    def __str__(self) -> str:
        name = posixpath.join(self._snapshot.name, self._snapshot.subfolder).rstrip("/")
        return f"the cached copy of {name} ({self._why_unreachable})" if self._why_unreachable else name

    def list_files(self) -> list[str]:
        if self._why_unreachable:
            return super().list_files()
        return list({"".join(name.partition("/")[:2]) for name in self._snapshot.files} - {"../"})

    def has(self, name: str) -> bool:
        return super().has(name) if self._why_unreachable else name in self._snapshot.files

    def fetch(self, names: Collection[str]) -> None:
        if self._why_unreachable or all((self.path / name).exists() for name in names):
            return
        with get_lock(self._snapshot.name, self._lock_dir):
            for name in names:
                if not (self.path / name).exists():
                    self._download(name)

    def parse(self, name: str, parser: Callable[[Path], _Result]) -> _Result:
        path = self.path / name
        version = _version(path)
        try:
            return parser(path)
        except DamagedFileError as damage:
            if self._why_unreachable:
                raise DamagedFileError(f"{damage}. It was not downloaded again: {self._why_unreachable}") from damage
            with get_lock(self._snapshot.name, self._lock_dir):
                try:
                    if _version(path) == version:  # Otherwise another rank has downloaded it again.
                        self._download(name)
                except CheckpointError as failure:
                    raise DamagedFileError(f"{damage}. Then {failure}") from failure
        try:
            return parser(path)
        except DamagedFileError as damage:
            raise DamagedFileError(f"{damage}. A fresh download from {self} is no better") from damage

    def keep(self) -> None:
        """Only now does the revision move to this commit, so a failed update leaves the old one for offline use."""
        self._snapshot.keep()

    def _download(self, name: str) -> None:
        """A copy that is already there stays until the new one is complete."""
        path = self.path / name
        try:
            if path.is_symlink() or not path.exists():
                self._snapshot.download(name, force_download=path.exists())
            else:  # A copied cache holds files in place of links, and huggingface_hub 1 does not replace those.
                with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as folder:
                    self._snapshot.download(name, force_download=True, local_dir=folder).replace(path)
        except Exception as error:
            if isinstance(error, OSError) and error.errno:  # The cache's: the hub's and the network's have no number.
                raise
            raise CheckpointError(f"{name} of {self} did not download: {hub.describe(error)}") from error


def locate(source: Source, subfolder: str, **hub_options: Any) -> Folder:
    if not isinstance(source, str | os.PathLike):
        if isinstance(source, bytes) or not isinstance(source, Iterable):
            raise TypeError(f"source must be a folder, a file, a list of files or a hub id, got {quoted(source)}")
        paths = [_absolute(file) for file in source]
        if not paths:
            raise CheckpointError("the list of files is empty")
        if len(paths) == 1:
            return Folder(paths[0].parent, [paths[0].name])
        if index := next((path for path in paths if path.suffix == ".json"), None):
            raise CheckpointError(f"{index} is not a file of weights: give an index alone, or leave it out")
        return Folder(Path("/"), [str(path) for path in paths])

    path = _absolute(source)
    if source and os.path.isdir(path):
        if not os.path.isdir(path / subfolder):
            raise CheckpointError(f"{path} has no subfolder {subfolder!r}")
        return Folder(path / subfolder)
    if source and (os.path.lexists(path) or path.suffix in _FILE_SUFFIXES or not isinstance(source, str)):
        return Folder(path.parent, [path.name])
    if isinstance(source, str) and hub.is_repository_id(source):
        return Repository(source, subfolder=subfolder, **hub_options)
    raise CheckpointError(f"{source!r} is not an existing file or folder, nor a hub id such as owner/name")


def _absolute(path: StrPath) -> Path:
    """Files are opened long after they are named, perhaps from another working directory."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"source must list paths of files, got {quoted(path)}")
    return Path(os.path.expanduser(path)).absolute()


def _version(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns
