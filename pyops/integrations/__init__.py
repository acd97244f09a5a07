"""Adapters that put the ops behind other libraries' interfaces. Those that import their library load on demand."""

import importlib
from types import ModuleType

from pyops.integrations import flash_attn

__all__ = ["flash_attn"]


def __getattr__(name: str) -> ModuleType:
    if name == "transformers":
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
