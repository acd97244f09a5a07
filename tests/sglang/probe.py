"""The tests' plug-in. When its cache is flushed, a scheduler describes itself in the file `$DESCRIPTION`."""

import os
from collections import Counter

import torch

_RUNNERS = "sglang.srt.model_executor.runner"
_replays = Counter()


def register():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    if "DESCRIPTION" not in os.environ:
        return
    HookRegistry.register("sglang.srt.managers.scheduler.Scheduler.flush_cache", _describe, HookType.BEFORE)
    for phase in "decode", "prefill":
        target = f"{_RUNNERS}.{phase}_cuda_graph_runner.{phase.title()}CudaGraphRunner.execute"
        HookRegistry.register(target, lambda *_, phase=phase, **__: _replays.update([phase]), HookType.BEFORE)
    if not torch.cuda.is_available():
        import simulated_graphs

        simulated_graphs.install()


def _describe(scheduler, *arguments, **options):
    runner = scheduler.tp_worker.model_runner
    layers = [module for module in runner.model.modules() if hasattr(module, "k_scale")]
    description = {
        "model": type(runner.model).__name__,
        "attention": type(runner.attn_backend).__name__,
        "loader": type(runner.loader).__name__,
        "window_layers": sorted(getattr(runner.attn_backend, "window_layers", ())),
        "scales": [(layer.k_scale, layer.v_scale) for layer in layers],
        "packed_bytes": sum(each.nbytes for each in runner.model.parameters() if each.dtype == torch.uint8),
        "replays": dict(_replays),
    }
    if torch.distributed.get_rank() == 0:
        torch.save(description, os.environ["DESCRIPTION"])
