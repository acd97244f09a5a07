"""Adapters that put the ops behind other libraries' interfaces. Each is imported on its own, when needed."""
