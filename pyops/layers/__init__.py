"""Modules that own weights, and call the ops on them."""

from pyops.layers._experts import DenseExperts, Mxfp4Experts

__all__ = ["DenseExperts", "Mxfp4Experts"]
