"""Fetching a tokenizer from ModelScope."""

import hashlib
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from ._environment import require
from ._source import download_dir, is_offline

_WEIGHT_SUFFIXES = ("safetensors", "bin", "pt", "pth", "ckpt", "gguf", "onnx", "onnx_data", "h5", "msgpack", "ot")


def download(model_id: str, options: Mapping[str, Any]) -> str:
    """Downloads all of a repository but its weights, one process at a time, and returns the folder."""
    from filelock import FileLock

    hub = _import("modelscope.hub.snapshot_download")
    folder = download_dir(options)
    with FileLock(_lock_path(model_id, folder), mode=0o666):
        return str(
            hub.snapshot_download(
                model_id=model_id,
                revision=options.get("revision"),
                cache_dir=folder,
                local_files_only=is_offline(options),
                ignore_file_pattern=[f"*.{suffix}" for suffix in _WEIGHT_SUFFIXES],
            )
        )


def list_files(model_id: str, options: Mapping[str, Any]) -> frozenset[str] | None:
    """A repository's files, weights included; None offline."""
    if is_offline(options):
        return None
    api = _import("modelscope.hub.api").HubApi()
    entries = api.get_model_files(model_id, revision=options.get("revision") or "master")
    return frozenset(entry["Path"] for entry in entries)


def _import(module: str) -> ModuleType:
    return require(module, package="modelscope", extra="modelscope", purpose="PYOPS_USE_MODELSCOPE=1")


def _lock_path(model_id: str, folder: str | None) -> Path:
    """Beside the download, so that machines sharing it take turns; failing that, among this user's temporary files."""
    name = f"pyops-modelscope-{hashlib.sha256(model_id.encode()).hexdigest()[:16]}"
    if folder is not None:
        path = Path(folder, f".{name}.lock")
        nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
        if os.access(nearest, os.W_OK):
            path.parent.mkdir(parents=True, exist_ok=True)
            return path
    return Path(tempfile.gettempdir(), f"{name}-{os.getuid()}.lock")
