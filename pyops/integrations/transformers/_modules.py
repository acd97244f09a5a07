"""transformers' norms, routers and MoE blocks, with `forward` replaced.

Patching assigns one of these to a module's `__class__`. The module keeps its parameters and hooks, transformers still
recognises it when it records router logits, and it copies and pickles like any other.

`route` never writes the logits out, and transformers' routers return them. A router therefore computes them apart,
unless its block, which has no use for them, is the only one to see its result.
"""

import torch
from torch import Tensor, nn
from transformers import GraniteMoeConfig
from transformers.integrations import mxfp4
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP, GptOssRMSNorm, GptOssTopKRouter
from transformers.models.granitemoe import modeling_granitemoe
from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeMoE, GraniteMoeRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from pyops.ops import rms_norm, route


def _normalize(norm: GptOssRMSNorm | GraniteMoeRMSNorm | LlamaRMSNorm, x: Tensor, *, round_first: bool) -> Tensor:
    weight = norm.weight if norm.weight.dtype == x.dtype else norm.weight.float()
    return rms_norm(x, weight, norm.variance_epsilon, round_first=round_first)


def _route(x: Tensor, weight: Tensor, bias: Tensor | None, top_k: int) -> tuple[Tensor, Tensor]:
    """Weights and expert ids, in the dtypes that transformers' experts take."""
    dtype = x.dtype
    if weight.dtype != dtype:  # Autocast allows this.
        x, weight = x.float(), weight.float()
    if bias is not None and bias.dtype != x.dtype:
        bias = bias.float()
    routing = route(x, weight, bias, top_k)
    return routing.weights.to(dtype), routing.ids.long()


def _is_watched(router: nn.Module) -> bool:
    """Whether a forward hook will see its result. That is how transformers records router logits."""
    return len(router._forward_hooks) > 0 or len(nn.modules.module._global_forward_hooks) > 0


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
    def forward(self, hidden_states: Tensor, *, need_logits: bool = True) -> tuple[Tensor | None, Tensor, Tensor]:
        logits = None
        if need_logits or _is_watched(self):
            logits = nn.functional.linear(hidden_states, self.weight, self.bias)
        weights, ids = _route(hidden_states, self.weight, self.bias, self.top_k)
        return logits, weights, ids


def _call_router(router: nn.Module, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Another library may have wrapped the router in a module that does not know our keyword."""
    is_ours = isinstance(router, _OURS)
    first, weights, last = router(tokens, need_logits=False) if is_ours else router(tokens)
    return first, weights, last


class PyopsGptOssMLP(GptOssMLP):
    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        tokens = hidden_states.flatten(0, -2)
        _, weights, ids = _call_router(self.router, tokens)
        return self.experts(tokens, ids, weights).reshape(hidden_states.shape), weights


REPLACEMENTS: dict[type[nn.Module], type[nn.Module]] = {
    GptOssRMSNorm: PyopsGptOssRMSNorm,
    GraniteMoeRMSNorm: PyopsGraniteMoeRMSNorm,
    LlamaRMSNorm: PyopsLlamaRMSNorm,
    GptOssTopKRouter: PyopsGptOssTopKRouter,
    GptOssMLP: PyopsGptOssMLP,
}
# Around MXFP4 experts, newer transformers has a block of another class, and older ones replace `forward`.
if hasattr(mxfp4, "Mxfp4GptOssMLP"):
    REPLACEMENTS[mxfp4.Mxfp4GptOssMLP] = PyopsGptOssMLP
MXFP4_FORWARD = getattr(mxfp4, "mlp_forward", GptOssMLP.forward)

# Before transformers 5.13, Granite's router and experts were other modules, with other interfaces.
SUPPORTS_GRANITE = hasattr(modeling_granitemoe, "GraniteMoeTopKRouter")
if SUPPORTS_GRANITE:
    from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeTopKRouter

    def _granite_returns_logits_first() -> bool:
        """Asks the installed transformers, whose releases differ: 5.17 returns ids first, and 5.27 logits."""
        with torch.device("meta"):
            router = GraniteMoeTopKRouter(GraniteMoeConfig())
            return router.forward(torch.empty(1, router.weight.shape[1]))[0].is_floating_point()

    _GRANITE_LOGITS_FIRST = _granite_returns_logits_first()

    class PyopsGraniteMoeTopKRouter(GraniteMoeTopKRouter):
        top_k: int

        def forward(  # type: ignore[override]
            self, hidden_states: Tensor, *, need_logits: bool = True
        ) -> tuple[Tensor | None, Tensor, Tensor | None]:
            logits = None
            if need_logits or _is_watched(self):
                logits = nn.functional.linear(hidden_states, self.weight).float()
            weights, ids = _route(hidden_states, self.weight, None, self.top_k)
            return (logits, weights, ids) if _GRANITE_LOGITS_FIRST else (ids, weights, logits)

    class PyopsGraniteMoeMoE(GraniteMoeMoE):
        def forward(self, layer_input: Tensor) -> Tensor:
            tokens = layer_input.flatten(0, -2)
            first, weights, last = _call_router(self.router, tokens)
            out: Tensor = self.experts(tokens, last if _GRANITE_LOGITS_FIRST else first, weights)
            return out.reshape(layer_input.shape)

    REPLACEMENTS |= {GraniteMoeTopKRouter: PyopsGraniteMoeTopKRouter, GraniteMoeMoE: PyopsGraniteMoeMoE}

_OURS = tuple(REPLACEMENTS.values())
