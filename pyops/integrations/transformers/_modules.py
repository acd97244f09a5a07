"""transformers' norms and routers, with `forward` replaced.

Patching assigns one of these to a module's `__class__`. The module keeps its parameters and hooks, transformers still
recognises it when it records router logits, and it copies and pickles like any other.
"""

import torch
from torch import Tensor, nn
from transformers import GraniteMoeConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssRMSNorm, GptOssTopKRouter
from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeRMSNorm, GraniteMoeTopKRouter
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from pyops.ops import rms_norm, topk_route


def _normalize(norm: GptOssRMSNorm | GraniteMoeRMSNorm | LlamaRMSNorm, x: Tensor, *, round_first: bool) -> Tensor:
    weight = norm.weight if norm.weight.dtype == x.dtype else norm.weight.float()
    return rms_norm(x, weight, norm.variance_epsilon, round_first=round_first)


def _route(logits: Tensor, top_k: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Weights and expert ids, in the dtypes that transformers' experts take."""
    routing = topk_route(logits, top_k)
    return routing.weights.to(dtype), routing.ids.long()


def _granite_returns_logits_first() -> bool:
    """Asks the installed transformers, whose releases differ: 5.17 returns ids first, and 5.27 logits."""
    with torch.device("meta"):
        router = GraniteMoeTopKRouter(GraniteMoeConfig())
        return router.forward(torch.empty(1, router.weight.shape[1]))[0].is_floating_point()


_GRANITE_LOGITS_FIRST = _granite_returns_logits_first()


class PyopsGptOssRMSNorm(GptOssRMSNorm):
    def forward(self, hidden_states: Tensor) -> Tensor:
        return _normalize(self, hidden_states, round_first=False)


class PyopsGraniteMoeRMSNorm(GraniteMoeRMSNorm):
    def forward(self, hidden_states: Tensor) -> Tensor:
        return _normalize(self, hidden_states, round_first=True)


class PyopsLlamaRMSNorm(LlamaRMSNorm):
    def forward(self, hidden_states: Tensor) -> Tensor:
        return _normalize(self, hidden_states, round_first=True)


class PyopsGptOssTopKRouter(GptOssTopKRouter):
    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = nn.functional.linear(hidden_states, self.weight, self.bias)
        weights, ids = _route(logits, self.top_k, logits.dtype)
        return logits, weights, ids


class PyopsGraniteMoeTopKRouter(GraniteMoeTopKRouter):
    top_k: int

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = nn.functional.linear(hidden_states, self.weight).float()
        weights, ids = _route(logits, self.top_k, hidden_states.dtype)
        return (logits, weights, ids) if _GRANITE_LOGITS_FIRST else (ids, weights, logits)


REPLACEMENTS: dict[type[nn.Module], type[nn.Module]] = {
    GptOssRMSNorm: PyopsGptOssRMSNorm,
    GraniteMoeRMSNorm: PyopsGraniteMoeRMSNorm,
    LlamaRMSNorm: PyopsLlamaRMSNorm,
    GptOssTopKRouter: PyopsGptOssTopKRouter,
    GraniteMoeTopKRouter: PyopsGraniteMoeTopKRouter,
}
