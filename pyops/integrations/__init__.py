"""Adapters that put the ops behind other libraries' interfaces. Those that import their library load on demand."""

from pyops.integrations import flash_attn

__all__ = ["flash_attn"]
