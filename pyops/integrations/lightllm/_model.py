"""LightLLM's model class, with `GptOssLayer`s between its embedding and its last norm."""

from functools import partial
from typing import Any

from lightllm.common.basemodel import InferStateInfo, TransformerLayerInfer
from lightllm.common.basemodel.attention.triton.fp import TritonAttBackend
from lightllm.common.basemodel.triton_kernel.fa3_utils import page_table_copy
from lightllm.distributed import dist_group_manager
from lightllm.models.llama.layer_infer.post_layer_infer import LlamaPostLayerInfer
from lightllm.models.llama.model import LlamaTpPartModel
from torch import Tensor

from pyops import loader
from pyops.gpt_oss import GptOssLayer, PagedBatch

_Hidden = tuple[Tensor, Tensor]  # a layer's `x` and `residual`, which LightLLM hands on without looking


class State(InferStateInfo):
    """Prepares only what the layers read: at small batches, LightLLM's Python takes longer than a step's kernels."""

    def init_some_extra_state(self, model: "PyopsGptOssModel") -> None:
        size, longest = self.batch_size, self.max_kv_seq_len
        if self.is_prefill:
            super().init_some_extra_state(model)
        else:
            self.position_ids = self.b_seq_len - 1
        is_replayed = not self.is_prefill and model.graph is not None and model.graph.can_run(size, longest)
        table = model.page_table[:size] if is_replayed else model.page_table.new_empty(size, longest)
        page_table_copy(table[:, :longest], self.req_manager.req_to_token_indexs, self.b_req_idx)
        queries = (self.b1_cu_q_seq_len, self.max_q_seq_len) if self.is_prefill else ()
        self.batch = PagedBatch(self.position_ids, self.mem_index, table, self.b_seq_len, *queries)

    def copy_for_cuda_graph(self, step: "State") -> None:
        """Called on the state that a graph captured, before each replay."""
        for name in "input_ids", "position_ids", "mem_index", "b_seq_len":
            getattr(self, name).copy_(getattr(step, name))


class LayerInfer(TransformerLayerInfer):
    def token_forward(self, hidden: Tensor | _Hidden, state: State, layer: GptOssLayer) -> _Hidden:
        k, v = state.mem_manager.get_att_input_params(self.layer_num_)
        x, residual = (hidden, None) if isinstance(hidden, Tensor) else hidden
        return layer.forward(x, residual, state.batch, k.unsqueeze(1), v.unsqueeze(1))  # A page is one token.

    context_forward = token_forward


class PostLayerInfer(LlamaPostLayerInfer):
    def token_forward(self, hidden: _Hidden, infer_state: InferStateInfo, layer_weight: Any) -> Any:
        x, residual = hidden
        return super().token_forward(residual.add_(x), infer_state, layer_weight)


class PyopsGptOssModel(LlamaTpPartModel):
    transformer_layer_infer_class = LayerInfer
    post_layer_infer_class = PostLayerInfer
    infer_state_class = State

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
        """LightLLM needs a backend, though the layers never call it. This one prepares nothing."""
        self.prefill_att_backend = self.decode_att_backend = TritonAttBackend(model=self)
        sizes = self.graph_max_batch_size, self.graph_max_len_in_batch
        self.page_table = self.req_manager.req_to_token_indexs.new_empty(sizes)  # for all the graphs
