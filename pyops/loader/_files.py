"""A checkpoint's files and the tensors in them, and what a file is when it is not what its name says."""

import errno
import math
import os
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

StrPath = str | os.PathLike[str]

NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)

# Lower-case openings, after any white space or byte-order mark.
_IMPOSTORS = {
    (b"version https://git-lfs",): "a Git LFS pointer, not the file itself: run `git lfs pull`",
    (b"/annex/objects/",): "a git-annex pointer, not the file itself: run `git annex get`",
    (b"<!doctype", b"<html", b"<head", b"<body", b"<title", b"<meta", b"<script", b"<div", b"<?xml", b"<!--"): (
        "an HTML page, such as a login or error page: download the file again, from a link to its raw content"
    ),
    (b"pk\x03\x04",): "a zip archive: if torch.save wrote it, rename it to end in .bin; otherwise unpack it",
    (b"\x80\x02\x8a\x0a", b"\x80\x04\x95"): "a pickle: if torch.save wrote it, rename it to end in .bin",
    (b"\x1f\x8b\x08",): "compressed with gzip: unpack it",
    (b"gguf",): "a GGUF file, which this loader does not read: get the model's safetensors",
}


class CheckpointError(ValueError):
    """A checkpoint cannot be loaded. The message names the file or tensor, and the cause."""


class DamagedFileError(CheckpointError):
    """A file is not what was once written, so another copy of it may load."""


@dataclass(frozen=True, eq=False)
class Shard:
    """A file of a checkpoint, as it was when it was checked."""

    path: Path
    status: os.stat_result
    opening: bytes  # enough to tell its format
    is_pickle: bool = False
    is_mappable: bool = False
    runs_code: bool = False  # a pickle that is loaded with weights_only=False

    def refuse_impostor(self) -> None:
        """Says what a file that did not parse really is, if its first bytes tell."""
        text = self.opening.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
        for prefixes, what in _IMPOSTORS.items():
            if text.startswith(prefixes):
                raise DamagedFileError(f"{self.path} is {what}")
        if not any(self.opening):
            raise DamagedFileError(f"{self.path} begins with zeros, as an unfinished download does: download it again")

    def check_unchanged(self) -> None:
        try:
            now = os.stat(self.path)
        except FileNotFoundError:
            raise CheckpointError(f"{self.path} was removed while it was being read") from None
        if now.st_size < self.status.st_size:
            raise CheckpointError(
                f"{self.path} was cut short while it was being read, from {self.status.st_size} bytes to {now.st_size}"
            )
        # Either alone proves nothing: FUSE renumbers inodes, and a chmod moves the ctime.
        is_replaced = now.st_ino != self.status.st_ino and now.st_ctime_ns != self.status.st_ctime_ns
        if is_replaced or (now.st_size, now.st_mtime_ns) != (self.status.st_size, self.status.st_mtime_ns):
            raise CheckpointError(f"{self.path} was changed while it was being read")


class TensorInfo(NamedTuple):
    """A stored tensor."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    shard: Shard
    offset: int = 0  # of its first byte, in a safetensors file

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def examine(path: Path) -> Shard:
    """Refuses all but a file that is not empty. A failure that is not the checkpoint's fault stays an OSError."""
    try:
        mode = os.stat(path).st_mode
    except OSError as error:
        if error.errno not in NO_SUCH_FILE:
            raise
        cause = f"is a link to {os.readlink(path)}, which does not exist" if os.path.islink(path) else "does not exist"
        raise CheckpointError(f"{path} {cause}") from None
    if not stat.S_ISREG(mode):  # Opening a pipe would block.
        raise CheckpointError(f"{path} is {'a folder, not a file' if stat.S_ISDIR(mode) else 'not a regular file'}")
    with open(path, "rb", buffering=0) as file:
        shard = Shard(path, os.fstat(file.fileno()), file.read(512))
    if shard.status.st_size == 0:
        raise DamagedFileError(f"{path} is empty: download or copy it again")
    return shard
