"""Runs a transformers model through pyops' RMSNorm, routing, attention and MXFP4 experts."""

from pyops.integrations.transformers._loading import from_pretrained
from pyops.integrations.transformers._patch import patch_transformers
from pyops.integrations.transformers._support import check_config

__all__ = ["from_pretrained", "patch_transformers"]
__all__ += ["check_config"]  # for pyops' own command; it may change in any release
