"""What the loader and the tokenizers both ask of the Hugging Face Hub and of its cache."""

import contextlib
import os
import uuid
from pathlib import Path

from pyops._environment import enabled


def is_offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE or enabled("HF_HUB_OFFLINE")


def is_repository_id(name: str) -> bool:
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined, unused-ignore]

    try:
        validate_repo_id(name)
    except ValueError:
        return False
    return True


def list_repository(name: str, revision: str | None, token: str | bool | None) -> tuple[str | None, list[str]]:
    """The commit that a revision stands for, and the paths of its files."""
    from huggingface_hub import HfApi, constants

    # Without a network this fails at once, where `list_repo_files` has no timeout and may retry for half a minute.
    info = HfApi().model_info(name, revision=revision, token=token, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    return info.sha, [file.rfilename for file in info.siblings or ()]


def cache_root(cache_dir: str | os.PathLike[str] | None) -> Path:
    from huggingface_hub import constants

    return Path(cache_dir or constants.HF_HUB_CACHE).expanduser()


def cached_snapshot(name: str, revision: str | None, cache_dir: str | os.PathLike[str] | None) -> Path:
    """Where the cache has, or would have, the downloaded files of a revision."""
    repository = _cached_repository(name, cache_dir)
    revision = revision or "main"
    ref = repository / "refs" / revision
    return repository / "snapshots" / (ref.read_text().strip() if ref.is_file() else revision)


def describe_absence(name: str, revision: str | None, cache_dir: str | os.PathLike[str] | None, reason: object) -> str:
    """The message for a repository that neither the cache nor the hub gives."""
    return (
        f"{name!r} is not a local path, revision {revision or 'main'!r} of it is not in {cache_root(cache_dir)}, "
        f"and the hub did not give it: {reason}"
    )


def record_commit(name: str, revision: str | None, commit: str, cache_dir: str | os.PathLike[str] | None) -> None:
    """Tells the cache, if it can be written to, which commit a revision stands for when the hub is out of reach."""
    with contextlib.suppress(OSError):
        if cached_snapshot(name, revision, cache_dir).name != commit:
            ref = _cached_repository(name, cache_dir) / "refs" / (revision or "main")
            ref.parent.mkdir(parents=True, exist_ok=True)
            draft = ref.with_name(f"{uuid.uuid4().hex}.tmp")  # Other processes may be reading the ref.
            draft.write_text(commit)
            draft.replace(ref)


def _cached_repository(name: str, cache_dir: str | os.PathLike[str] | None) -> Path:
    return cache_root(cache_dir) / ("models--" + name.replace("/", "--"))
