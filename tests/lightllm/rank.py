"""One rank: builds the model as LightLLM's backend does, and runs the steps of the job in the given folder."""

import sys
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import torch
from lightllm.common.basemodel.batch_objs import ModelInput
from lightllm.distributed import dist_group_manager
from lightllm.models import get_model
from lightllm.server.core.objs.start_args_type import StartArgs
from lightllm.utils.config_utils import get_config_json
from lightllm.utils.dist_utils import init_distributed_env
from lightllm.utils.envs_utils import set_env_start_args, set_unique_server_name


def build(args, rank):
    set_unique_server_name(args)
    set_env_start_args(args)
    init_distributed_env(vars(args) | {"args": args, "rank_id": rank, "world_size": args.tp})
    dist_group_manager.create_groups(group_size=1)
    options = {
        "weight_dir": args.model_dir,
        "max_req_num": args.running_max_req_size,
        "max_seq_length": args.max_req_total_len,
        "return_all_prompt_logics": True,
    }
    return get_model(get_config_json(args.model_dir), vars(args) | options)[0]


def run_step(model, texts, spans, is_prefill):
    """`spans` gives each request's new positions. Returns their logits, one request after another."""

    def int32(values):
        return torch.tensor(list(values), dtype=torch.int32)

    starts, ends = int32(span.start for span in spans.values()), int32(span.stop for span in spans.values())
    counts, zeros = ends - starts, torch.zeros_like(ends)
    prefill = {"b_ready_cache_len": starts, "b_prefill_start_loc": int32(counts.cumsum(0) - counts)}
    output = model.forward(
        ModelInput(
            is_prefill=is_prefill,
            batch_size=len(spans),
            total_token_num=int(ends.sum()),
            prefix_total_token_num=int(starts.sum()),
            max_q_seq_len=int(counts.max()),
            max_kv_seq_len=int(ends.max()),
            max_cache_len=int(starts.max()),
            input_ids=torch.tensor([texts[request][index] for request, span in spans.items() for index in span]),
            mem_indexes_cpu=model.mem_manager.alloc(int(counts.sum())),
            b_req_idx=int32(spans),
            b_seq_len=ends,
            b_mtp_index=zeros,
            multimodal_params=[{"images": [], "audios": []}] * len(spans),
            **(prefill if is_prefill else {"b_position_delta": zeros}),
        )
    )
    return (output.prompt_logics if is_prefill else output.logits).to("cpu", copy=True)


def main(folder, rank):
    options, texts, steps, is_stock = torch.load(folder / "job.pt", weights_only=False)
    if not is_stock:
        import_module("pyops.integrations.lightllm._launch")  # registers the model
    model = build(StartArgs(**options), rank)
    result = {"model": type(model).__name__, "logits": [], "was_replayed": []}
    if not is_stock:
        model.mem_manager.kv_buffer[:, :-1] = torch.nan  # The last token is the padding's.
        experts = [layer.experts.state_dict() for layer in model.trans_layers_weight]
        result["expert_bytes"] = sum(tensor.nbytes for tensors in experts for tensor in tensors.values())
    for is_prefill, spans in steps:
        with patch.object(model.post_infer, "token_forward", wraps=model.post_infer.token_forward) as eager:
            result["logits"].append(run_step(model, texts, spans, is_prefill))
        result["was_replayed"].append(not eager.called)
    torch.save(result, folder / f"{rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
