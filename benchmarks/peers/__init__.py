"""Other projects' kernels, taken from their installed packages.

Importing vLLM needs its pinned torch and dozens of other packages. Its kernels need neither, so they and FlashInfer's
are loaded without their packages: `pip install --no-deps` is enough, and every contender runs under one torch.
"""

import functools
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

TESTED_VERSIONS = {"vllm": "0.35.0", "flashinfer-python": "0.7.8", "humming-kernels": "0.1.21.post1"}

_folder: Path | None = None


class Unavailable(Exception):
    """A peer cannot run on this machine. The message says why."""


def use_folder(folder: Path | None) -> None:
    """Names a folder of the peers' files, which come before those of installed packages."""
    global _folder
    if folder is not None and not folder.is_dir():
        raise ValueError(f"expected a folder of the peers' files, and {folder} is not one")
    _folder = folder and folder.resolve()


def in_folder(name: str) -> Path | None:
    return _folder / name if _folder and (_folder / name).exists() else None


def installed(distribution: str) -> metadata.Distribution:
    try:
        return metadata.distribution(distribution)
    except metadata.PackageNotFoundError:
        command = f"pip install --no-deps {distribution}=={TESTED_VERSIONS[distribution]}"
        raise Unavailable(f"{distribution} is not installed (`{command}`)") from None


def installed_path(distribution: str, relative: str) -> Path:
    """A file or folder of an installed distribution, unless `use_folder`'s folder has one of its name."""
    if loose := in_folder(Path(relative).name):
        return loose
    package = installed(distribution)
    path = Path(str(package.locate_file(relative)))
    if not path.exists():
        tested = TESTED_VERSIONS[distribution]
        raise Unavailable(f"{distribution} {package.version} has no {relative} (version {tested} does)")
    return path


def once(load: Callable[..., T]) -> Callable[..., T]:
    """`functools.cache` that also remembers a failure, so that a broken build is not retried for every case."""

    @functools.cache
    def attempt(*args: Any) -> T | Exception:
        try:
            return load(*args)
        except Exception as failure:
            return failure

    @functools.wraps(load)
    def remembered(*args: Any) -> T:
        outcome = attempt(*args)
        if isinstance(outcome, Exception):
            raise outcome.with_traceback(None)
        return outcome

    return remembered
