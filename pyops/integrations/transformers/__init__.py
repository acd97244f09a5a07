"""Runs a transformers model through pyops' RMSNorm, routing and attention."""

from pyops.integrations.transformers._patch import patch_transformers

__all__ = ["patch_transformers"]
