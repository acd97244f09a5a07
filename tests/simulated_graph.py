"""Stands in for `torch.cuda.CUDAGraph` on a CPU.

It is bound as a real graph is: a replay runs none of the captured code's Python, only its launches, on the same memory
and with the same numbers. It says nothing of streams, or of memory pools.
"""

from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Graph(TorchDispatchMode):
    def __init__(self, **options):
        super().__init__()
        self.launches = []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "a capture cannot read a tensor"
        launch = partial(op, *arguments, **(options or {}))
        self.launches.append((launch, results := launch()))
        return results

    def capture_begin(self, *arguments, **options):
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    @torch.inference_mode()
    def replay(self):
        for launch, results in self.launches:
            for old, new in zip(tree_leaves(results), tree_leaves(launch()), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
                elif isinstance(new, torch.ScriptObject):  # a collective's handle
                    torch.distributed.Work.unbox(new).wait()
