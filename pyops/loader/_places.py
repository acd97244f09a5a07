"""Where a checkpoint's files are: a folder here, or a repository on the Hugging Face Hub."""

import errno
import os
import posixpath
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from pyops import _hub
from pyops._lock import get_lock
from pyops.loader._errors import CheckpointError, DamagedFileError, count, examples
from pyops.loader._files import NO_SUCH_FILE, StrPath

_Result = TypeVar("_Result")


class Folder:
    """Files that are already here. Their names are paths from the folder, with forward slashes."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __str__(self) -> str:
        return str(self.path)

    def list_files(self) -> list[str]:
        """Those at the top level, broken links included, and the folders there, which end in a slash."""
        with os.scandir(self.path) as entries:
            return [entry.name + "/" * os.path.isdir(entry) for entry in entries]

    def check_has(self, names: Collection[str], index: str) -> None:
        if missing := [name for name in names if not self._has(name)]:
            raise CheckpointError(f"{self} lacks {count(len(missing), 'file')} that {index} names: {examples(missing)}")

    def fetch(self, names: Collection[str]) -> None:
        """Makes sure that files which the place has are in `path`."""

    def parse(self, name: str, parser: Callable[[Path], _Result]) -> _Result:
        return parser(self.path / name)

    def keep(self) -> None:
        """Notes that the files were found sound."""

    def _has(self, name: str) -> bool:
        try:
            os.lstat(self.path / name)
        except OSError as error:
            if error.errno not in NO_SUCH_FILE:
                raise
            return False
        return True


class Repository(Folder):
    """One commit of a hub repository, whose `path` is in the hub's cache. Out of reach, it has only what is there."""

    def __init__(
        self, name: str, *, subfolder: str, revision: str | None, cache_dir: StrPath | None, token: str | bool | None
    ) -> None:
        self._name = name
        self._subfolder = subfolder
        self._revision = revision
        self._token = token
        self._cache_dir = _hub.cache_root(cache_dir).absolute()
        # `hf cache ls` calls a lock file at the top of the cache corruption. Only a caller's own folder gets one there.
        self._lock_dir = self._cache_dir if cache_dir else self._cache_dir / ".locks"
        self._commit: str | None = None
        self._files: set[str] = set()
        self._why_unreachable: str | None = "offline mode is on" if _hub.is_offline() else None

        if self._why_unreachable is None:
            try:
                self._commit, files = _hub.list_repository(name, revision, token)
                self._files = {posixpath.relpath(f"/{file}", f"/{subfolder}") for file in files}
            except Exception as error:  # the kinds of network error differ between the hub client's versions
                self._why_unreachable = _describe(error)
        super().__init__(_hub.cached_snapshot(name, self._commit or revision, self._cache_dir) / subfolder)
        if self._why_unreachable and not self.path.is_dir():
            raise CheckpointError(_hub.describe_absence(name, revision, self._cache_dir, self._why_unreachable))

    def __str__(self) -> str:
        name = posixpath.join(self._name, self._subfolder).rstrip("/")
        return f"the cached copy of {name} ({self._why_unreachable})" if self._why_unreachable else name

    def list_files(self) -> list[str]:
        if self._why_unreachable:
            return super().list_files()
        return list({"".join(name.partition("/")[:2]) for name in self._files} - {"../"})

    def fetch(self, names: Collection[str]) -> None:
        if self._why_unreachable or not self._lacks(names):
            return
        with get_lock(self._name, self._lock_dir):
            if missing := self._lacks(names):  # Another rank may have had the lock first.
                self._download(missing)

    def parse(self, name: str, parser: Callable[[Path], _Result]) -> _Result:
        path = self.path / name
        version = _version(path)
        try:
            return parser(path)
        except DamagedFileError as damage:
            if self._why_unreachable:
                raise DamagedFileError(f"{damage}. It was not downloaded again: {self._why_unreachable}") from damage
            with get_lock(self._name, self._lock_dir):
                try:
                    if _version(path) == version:  # Otherwise another rank has downloaded it again.
                        self._download_again(name)
                except CheckpointError as failure:
                    raise DamagedFileError(f"{damage}. Then {failure}") from failure
        try:
            return parser(path)
        except DamagedFileError as damage:
            raise DamagedFileError(f"{damage}. A fresh download from {self} is no better") from damage

    def keep(self) -> None:
        """Only now does the revision move to this commit, so a failed update leaves the old one for offline use."""
        if self._commit:
            _hub.record_commit(self._name, self._revision, self._commit, self._cache_dir)

    def _has(self, name: str) -> bool:
        return super()._has(name) if self._why_unreachable else name in self._files

    def _lacks(self, names: Collection[str]) -> list[str]:
        return [name for name in names if not (self.path / name).exists()]

    def _download_again(self, name: str) -> None:
        path = self.path / name
        if path.is_symlink():
            self._download([name], force_download=True)
            return
        # A copied cache holds files in place of links, and huggingface_hub 1 does not replace those.
        with self._downloading([name]), tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as folder:
            self._download([name], force_download=True, local_dir=folder)
            Path(folder, self._subfolder, name).replace(path)

    def _download(self, names: Collection[str], **options: Any) -> None:
        from huggingface_hub import hf_hub_download

        for name in names:
            with self._downloading([name]):
                hf_hub_download(
                    self._name,
                    posixpath.normpath(posixpath.join(self._subfolder, name)),
                    revision=self._commit or self._revision,
                    cache_dir=self._cache_dir,
                    token=self._token,
                    **options,
                )

    @contextmanager
    def _downloading(self, names: Collection[str]) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except Exception as error:
            raise CheckpointError(f"{examples(names)} of {self} did not download: {_describe(error)}") from error


def _version(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def _describe(error: Exception) -> str:
    """Why the hub's client failed. Where that is this machine's fault, such as a full disk, its OSError is raised."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OSError) and cause.errno in (errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.EDQUOT):
            raise cause
        cause = cause.__cause__ or cause.__context__
    return " ".join(str(error).split()) or type(error).__name__
