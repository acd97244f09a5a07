def platform():
    return "tests.vllm.cpu_platform.Platform"
