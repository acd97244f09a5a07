"""Benchmarks of pyops. `python -m benchmarks` times the ops beside their peers; see docs/benchmarks.md."""
