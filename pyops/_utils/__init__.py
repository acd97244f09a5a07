"""Plumbing that the packages share. It knows none of them."""
