"""Runs a transformers model through pyops' RMSNorm, routing and attention."""

from pyops.integrations.transformers._patch import patch_transformers
from pyops.integrations.transformers._support import check_config

__all__ = ["patch_transformers"]
__all__ += ["check_config"]  # for pyops' own command; it may change in any release
