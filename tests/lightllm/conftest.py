"""These tests need the real LightLLM, which `make test-lightllm` installs. They use a GPU if there is one."""

from importlib.util import find_spec

if find_spec("lightllm") is None:
    collect_ignore_glob = ["test_*.py"]
