"""The benchmark of `pyops.loader`: `python -m benchmarks.loading`."""
