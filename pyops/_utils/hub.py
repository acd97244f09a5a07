"""The Hugging Face Hub and its cache, for the loader and the tokenizers."""

import contextlib
import errno
import os
import posixpath
import re
import uuid
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from pyops._utils.environment import enabled

_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
# With a cached copy to fall back on, neither an outage nor a rate limit is worth waiting for.
_BRIEF_RETRIES: dict[str, Any] = {
    "max_retries": 1,
    "retry_on_exceptions": (),
    "retry_on_status_codes": (500, 502, 503, 504),
}


class UnavailableError(OSError):
    """Neither the hub nor its cache gives a repository."""


class _Listing(NamedTuple):
    commit: str | None = None
    paths: tuple[str, ...] = ()
    failure: str | None = None


_listings: ContextVar[dict[object, _Listing]] = ContextVar("listings")


@contextlib.contextmanager
def listing_once() -> Iterator[None]:
    """Within this, a revision is listed once, so that a model's config, tokenizer and weights are of one commit."""
    before = _listings.set(_listings.get({}))
    try:
        yield
    finally:
        _listings.reset(before)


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


class Snapshot:
    """A folder of a repository at one commit. When the hub is out of reach, the cache stands in.

    Attributes:
        path: Where the cache has, or will have, the folder.
        files: The repository's files, as paths from the folder. Empty if the hub is out of reach.
        why_unreachable: None if the hub listed the repository.
    """

    def __init__(
        self,
        name: str,
        *,
        subfolder: str,
        revision: str | None,
        cache_dir: str | os.PathLike[str] | None,
        token: str | bool | None,
        offline: bool = False,
    ) -> None:
        from huggingface_hub import constants

        self.name = name
        self.subfolder = subfolder
        self.cache_dir = Path(cache_dir or constants.HF_HUB_CACHE).expanduser().absolute()
        self._revision = revision or "main"
        self._token = token
        repository = self.cache_dir / ("models--" + name.replace("/", "--"))
        self._ref = repository / "refs" / self._revision
        self._cached_commit = self._ref.read_text().strip() if os.path.isfile(self._ref) else self._revision
        is_cached = os.path.isdir(repository / "snapshots" / self._cached_commit / subfolder)

        listings, key = _listings.get({}), (name, self._revision, token)
        if offline or is_offline():
            listing = _Listing(failure="offline mode is on")
        elif key in listings:
            listing = listings[key]
        else:
            listing = listings[key] = _list(name, revision, token, _BRIEF_RETRIES if is_cached else {})
        self.why_unreachable = listing.failure
        if self.why_unreachable and not is_cached:
            raise UnavailableError(
                f"{name!r} is not a local path, revision {self._revision!r} of it is not in {self.cache_dir}, "
                f"and the hub did not give it: {self.why_unreachable}"
            )
        self._commit = listing.commit or self._cached_commit
        self.path = repository / "snapshots" / self._commit / subfolder
        self.files = {posixpath.relpath(f"/{path}", f"/{subfolder}") for path in listing.paths}

    def download(self, file: str, **options: Any) -> Path:
        """One of `files`. It is fetched in this thread, where Ctrl-C stops it."""
        from huggingface_hub import hf_hub_download

        path = posixpath.normpath(posixpath.join(self.subfolder, file))
        options |= {"revision": self._commit, "cache_dir": self.cache_dir, "token": self._token}
        return Path(hf_hub_download(self.name, path, **options))

    def keep(self) -> None:
        """Tells the cache, if it can be written to, that the revision stands for this commit."""
        if self._commit != self._cached_commit:
            with contextlib.suppress(OSError):
                self._ref.parent.mkdir(parents=True, exist_ok=True)
                draft = self._ref.with_name(f"{uuid.uuid4().hex}.tmp")  # Other processes may be reading the ref.
                draft.write_text(self._commit)
                draft.replace(self._ref)
                self._cached_commit = self._commit

    def hand_over(self) -> str:
        """The revision, for a library that downloads by itself and need not ask the hub for its commit again."""
        import huggingface_hub

        self.keep()
        # The bare commit would not do: transformers lists trees, which some mirrors do only by branch.
        resolved = getattr(huggingface_hub, "ResolvedRevision", None)
        return resolved(self._commit, self._revision) if resolved else self._revision


def describe(error: Exception) -> str:
    """Why the hub's client failed. Where this machine ran out of something, that OSError is raised."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OSError) and cause.errno in _OUT_OF_RESOURCES:
            raise cause
        cause = cause.__cause__ or cause.__context__
    message = " ".join(str(error).split())
    if (code := re.search(r"\(os error (\d+)\)", message)) and int(code[1]) in _OUT_OF_RESOURCES:
        raise OSError(int(code[1]), message) from error  # hf_xet gives the number only as text.
    return message or type(error).__name__


def _list(name: str, revision: str | None, token: str | bool | None, retries: dict[str, Any]) -> _Listing:
    """The request of `HfApi.model_info`, which does not retry it."""
    from huggingface_hub import constants
    from huggingface_hub.utils import (  # type: ignore[attr-defined, unused-ignore]
        build_hf_headers,
        hf_raise_for_status,
        http_backoff,
    )

    url = f"{constants.ENDPOINT}/api/models/{name}" + (f"/revision/{quote(revision, safe='')}" if revision else "")
    try:
        headers = build_hf_headers(token=token)
        response = http_backoff("GET", url, headers=headers, timeout=constants.HF_HUB_ETAG_TIMEOUT, **retries)
        hf_raise_for_status(response)
        info = response.json()
        return _Listing(info["sha"], tuple(file["rfilename"] for file in info.get("siblings") or ()))
    except Exception as error:  # the kinds of network error differ between the hub client's versions
        return _Listing(failure=describe(error))
