"""LightLLM's model class, with `GptOssLayer`s between its embedding and its last norm."""

from functools import partial
from typing import Any

from lightllm.common.basemodel import InferStateInfo, TransformerLayerInfer
from lightllm.common.basemodel.attention.fa3.fp import Fa3AttBackend
from lightllm.distributed import dist_group_manager
from lightllm.models.llama.layer_infer.post_layer_infer import LlamaPostLayerInfer
from lightllm.models.llama.model import LlamaTpPartModel
from torch import Tensor

from pyops import loader
from pyops.gpt_oss import GptOssLayer, PagedBatch

_Hidden = tuple[Tensor, Tensor]  # a layer's `x` and `residual`, which LightLLM hands on without looking


class PyopsPageTables(Fa3AttBackend):
    """Used only for its page tables, which keep their address for CUDA graphs. FlashAttention is never called.

    LightLLM would tune FlashAttention for a class with the parent's name.
    """


class LayerInfer(TransformerLayerInfer):
    def token_forward(self, hidden: Tensor | _Hidden, state: InferStateInfo, layer: GptOssLayer) -> _Hidden:
        # Before a replay, LightLLM copies the step's values into the tensors of the state that it captured.
        table = (state.prefill_att_state if state.is_prefill else state.decode_att_state).page_table
        queries = (state.b1_cu_q_seq_len, state.max_q_seq_len) if state.is_prefill else ()
        batch = PagedBatch(state.position_ids, state.mem_index, table, state.b_seq_len, *queries)
        k, v = state.mem_manager.get_att_input_params(self.layer_num_)
        x, residual = (hidden, None) if isinstance(hidden, Tensor) else hidden
        return layer.forward(x, residual, batch, k.unsqueeze(1), v.unsqueeze(1))  # A page is one token.

    context_forward = token_forward


class PostLayerInfer(LlamaPostLayerInfer):
    def token_forward(self, hidden: _Hidden, infer_state: InferStateInfo, layer_weight: Any) -> Any:
        x, residual = hidden
        return super().token_forward(residual.add_(x), infer_state, layer_weight)


class PyopsGptOssModel(LlamaTpPartModel):
    transformer_layer_infer_class = LayerInfer
    post_layer_infer_class = PostLayerInfer
    infer_state_class = InferStateInfo

    def _init_weights(self) -> None:
        """Reads the layers at once, since LightLLM sizes the cache by the memory that is left after this."""
        self.pre_post_weight = self.pre_and_post_weight_class(self.data_type, network_config=self.config)
        device, group = self.pre_post_weight.wte_weight_.weight.device, dist_group_manager.get_default_group()
        read = partial(GptOssLayer.from_pretrained, device=device, dtype=self.data_type, group=group.device_group)
        self.trans_layers_weight = [read(self.weight_dir_, index) for index in range(self.config["n_layer"])]

    def load_weights(self, weight_dict: dict[str, Tensor] | None) -> None:
        if weight_dict is not None:
            raise ValueError("GPT-OSS on pyops reads its weights from --model_dir, and does not take a weight_dict")
        for name, tensor in loader.stream_weights(self.weight_dir_, key_filter=lambda name: ".layers." not in name):
            self.pre_post_weight.load_hf_weights({name: tensor})
        self.pre_post_weight.verify_load()

    def _init_custom(self) -> None:
        """The layers have their own RoPE table."""

    def _init_att_backend(self) -> None:
        self.prefill_att_backend = self.decode_att_backend = PyopsPageTables(model=self)
