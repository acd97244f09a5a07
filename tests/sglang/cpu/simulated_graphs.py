"""Runs SGLang's CUDA graph runners on a CPU.

A simulated graph is bound as a real one is: a replay runs no Python of the model's or the backend's, only the ops that
were captured, on the same memory and with the same numbers. It says nothing of streams, or of memory pools.
"""

import os

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_LIBRARY = torch.library.Library("sglang", "FRAGMENT")


class Graph(TorchDispatchMode):
    def __init__(self, **options):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("a capture cannot read a tensor's value")
        results = op(*args, **kwargs or {})
        if not op.is_view:
            self.calls.append((op, args, kwargs or {}, results))
        return results

    def capture_begin(self, *arguments, **options):
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    @torch.inference_mode()
    def replay(self):
        for op, args, kwargs, results in self.calls:
            for old, new in zip(tree_leaves(results), tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.copy_(new)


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
