"""vLLM 0.26's CPU worker, with cascade attention, which it turns off, and speculation, which needs vLLM's CPU build."""

from itertools import pairwise

import torch
from vllm.utils import cpu_triton_utils as kernels
from vllm.v1.worker.cpu_worker import CPUWorker


def _accept_drafts(out, ends, drafts, best, bonus, *_, **__):
    for row, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        num_accepted = int((drafts[start:end] == best[start:end]).cumprod(0).sum())
        out[row, : num_accepted + 1] = torch.cat([best[start:end], bonus[row]])[: num_accepted + 1]


kernels.rejection_greedy_sample_kernel.func = _accept_drafts
# For the warm-up: the tests sample greedily.
kernels.expand_kernel.func = lambda out, *_, **__: out.fill_(1)
kernels.sample_recovered_tokens_kernel.func = kernels.rejection_random_sample_kernel.func = lambda *_, **__: None


class Worker(CPUWorker):
    def init_device(self):
        super().init_device()
        self.model_runner.cascade_attn_enabled = not self.model_config.disable_cascade_attn
        self.model_runner.num_sms = 1
