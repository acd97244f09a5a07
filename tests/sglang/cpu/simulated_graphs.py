"""Runs SGLang's CUDA graph runners on a CPU."""

import os

import torch

from tests.simulated_graph import Graph

_LIBRARY = torch.library.Library("sglang", "FRAGMENT")


def install():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    if os.environ.get("SIMULATE_GRAPHS") == "1":
        target = "sglang.srt.model_executor.model_runner.ModelRunner.init_cuda_graphs"
        HookRegistry.register(target, _capture, HookType.AFTER)


def _capture(result, runner, *arguments, **options):
    from sglang.srt.distributed import parallel_state
    from sglang.srt.model_executor.model_runner_components.layer_setup import compute_attention_and_moe_layers
    from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner
    from sglang.srt.model_executor.runner.prefill_cuda_graph_runner import PrefillCudaGraphRunner
    from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import breakable_cuda_graph
    from sglang.srt.runtime_context import get_exec

    torch.cuda.CUDAGraph = Graph
    torch.cpu.graph = lambda cuda_graph, **options: cuda_graph
    torch.cpu.graph_pool_handle = lambda: (0, 0)
    torch.cpu.is_current_stream_capturing = lambda: False
    parallel_state.get_current_device_stream_fast = torch.cpu.current_stream
    breakable_cuda_graph._weak_ref_if_tensor = lambda value: value
    if op := getattr(torch.ops.sglang, "unified_attention_with_output", None):  # 0.5.17 has it, for GPUs only.
        _LIBRARY.impl(op.default, torch.library.get_kernel(op.default, "CUDA").call_boxed, "CPU", with_keyset=True)

    config = get_exec().graph.cuda_graph_config
    config.prefill.backend, config.prefill.bs = "breakable", [16, 48, 64]
    config.decode.backend, config.decode.bs = "full", [1, 2, 6]
    vars(runner).update(compute_attention_and_moe_layers(runner.model.model)._asdict())
    runner.prefill_cuda_graph_runner = PrefillCudaGraphRunner(runner)
    runner.decode_cuda_graph_runner = DecodeCudaGraphRunner(runner)
