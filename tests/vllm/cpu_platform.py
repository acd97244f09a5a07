"""Lets vLLM's CUDA wheel run its own CPU worker, so that the real engine drives the plug-in without a GPU."""

import torch
import vllm
from torch._inductor.custom_graph_pass import CustomGraphPass
from vllm.platforms.cpu import CpuPlatform

# The worker needs C++ functions that only vLLM's CPU build has.
_LIBRARY = torch.library.Library("_C", "FRAGMENT")
_LIBRARY.define("init_cpu_memory_env(int[] nodes) -> ()")
_LIBRARY.define("silu_and_mul(Tensor(a!) out, Tensor x) -> ()")  # Llama looks it up, and does not call it.
_LIBRARY.define("cpu_topk_topp_exact(Tensor(a!) logits, Tensor? k, Tensor? p) -> ()")
_LIBRARY.define(
    "compute_slot_mapping_kernel_impl(Tensor starts, Tensor positions, Tensor table, Tensor(a!) slots, int size) -> ()"
)


def _compute_slots(starts, positions, table, slots, size):
    sequences = torch.repeat_interleave(starts.diff().long())
    positions = positions[: len(sequences)]
    slots[: len(sequences)] = table[sequences, positions // size] * size + positions % size


_LIBRARY.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
_LIBRARY.impl("cpu_topk_topp_exact", lambda logits, k, p: None, "CPU")  # For the warm-up: the tests sample greedily.
_LIBRARY.impl("compute_slot_mapping_kernel_impl", _compute_slots, "CPU")


class NoPasses(CustomGraphPass):
    """vLLM's own look up its CUDA kernels."""

    __call__ = configure = add = lambda self, argument: None

    def uuid(self):
        return "none"


class Platform(CpuPlatform):
    """Honours the choice of a backend and of cascade attention, and compiles in pieces, as the CUDA platform does."""

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        backend = selected_backend.get_class()
        reasons = backend.validate_configuration(device_capability=(9, 0), **attn_selector_config._asdict())
        if set(reasons) - {"compute capability not supported"}:  # pyops may be built without its kernels.
            raise ValueError(f"{selected_backend} is not valid: {reasons}")
        return selected_backend.get_path()

    @classmethod
    def get_pass_manager_cls(cls):
        return f"{__name__}.NoPasses"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        mode, model = vllm_config.compilation_config.mode, vllm_config.model_config
        cascades = model is not None and not getattr(model, "disable_cascade_attn", True)
        super().check_and_update_config(vllm_config)
        vllm_config.compilation_config.mode, vllm_config.compilation_config.compile_sizes = mode, []
        if vllm.__version__.startswith("0.26."):
            vllm_config.parallel_config.worker_cls = f"{__package__}.cpu_worker.Worker"
        if cascades:
            model.disable_cascade_attn = False
