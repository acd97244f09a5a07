"""Fetching a tokenizer from ModelScope."""

import contextlib
import functools
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from pyops._utils.environment import require
from pyops._utils.lock import get_lock

from ._source import download_dir, is_offline

_WEIGHT_SUFFIXES = ("safetensors", "bin", "pt", "pth", "ckpt", "gguf", "onnx", "onnx_data", "h5", "msgpack", "ot")


def download(model_id: str, options: Mapping[str, Any]) -> str:
    """Downloads all of a repository but its weights, one process at a time, and returns the folder."""
    hub = _import("modelscope.hub.snapshot_download")
    folder = download_dir(options)
    fetch = functools.partial(
        hub.snapshot_download,
        model_id=model_id,
        revision=options.get("revision"),
        cache_dir=folder,
        ignore_file_pattern=[f"*.{suffix}" for suffix in _WEIGHT_SUFFIXES],
    )
    with get_lock(model_id, folder):
        if is_offline(options):
            return str(fetch(local_files_only=True))
        try:
            return str(fetch(local_files_only=False))
        except Exception:  # modelscope's network errors are of no one kind. An earlier download may stand in.
            with contextlib.suppress(Exception):
                return str(fetch(local_files_only=True))
            raise


def list_files(model_id: str, options: Mapping[str, Any]) -> frozenset[str] | None:
    """A repository's files, weights included, or None if the service is out of reach."""
    if is_offline(options):
        return None
    api = _import("modelscope.hub.api").HubApi()
    try:
        entries = api.get_model_files(model_id, revision=options.get("revision") or "master")
    except Exception:
        return None
    return frozenset(entry["Path"] for entry in entries)


def _import(module: str) -> ModuleType:
    return require(module, package="modelscope", extra="modelscope", purpose="PYOPS_USE_MODELSCOPE=1")
