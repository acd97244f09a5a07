"""`python -m pyops.integrations.lightllm` starts LightLLM's server with GPT-OSS on pyops. See docs/lightllm.md."""
