"""What runs a model of any architecture: pages, caches, graphs, sampling and ranks. Start at model.py."""
