"""Modules that own weights, and call the ops on them."""

from pyops.layers._experts import DenseExperts, Mxfp4Experts
from pyops.layers._experts import expert_shapes as expert_shapes  # for pyops' own models; it may change

__all__ = ["DenseExperts", "Mxfp4Experts"]
