"""Switches in the environment, and optional packages."""

import importlib
import os
from types import ModuleType


def enabled(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true", "yes", "on")


def require(module: str, *, package: str, extra: str, purpose: str) -> ModuleType:
    """Imports a module of an optional package, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{purpose} needs {package} ({error}): pip install 'pyops-kernels[{extra}]'") from error
