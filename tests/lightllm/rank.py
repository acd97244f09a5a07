"""One rank: builds the model as LightLLM's backend does, and runs the steps of the job in the given folder."""

import sys
from pathlib import Path

import torch
from lightllm.common.basemodel.batch_objs import ModelInput
from lightllm.distributed import dist_group_manager
from lightllm.models import get_model
from lightllm.server.core.objs.start_args_type import StartArgs
from lightllm.utils.config_utils import get_config_json
from lightllm.utils.dist_utils import init_distributed_env
from lightllm.utils.envs_utils import set_env_start_args, set_unique_server_name

import pyops.integrations.lightllm._launch  # noqa: F401 (registers the model)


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
    options, texts, steps = torch.load(folder / "job.pt", weights_only=False)
    model = build(StartArgs(**options), rank)
    model.mem_manager.kv_buffer[:, :-1] = torch.nan  # The last token is the padding's.
    layer_calls, results = [], []
    model.trans_layers_weight[0].experts.register_forward_hook(lambda *_: layer_calls.append(None))
    for is_prefill, spans in steps:
        layer_calls.clear()
        results.append({"logits": run_step(model, texts, spans, is_prefill), "was_replayed": not layer_calls})
    expert_bytes = sum(
        each.nbytes for layer in model.trans_layers_weight for each in layer.experts.state_dict().values()
    )
    torch.save((results, expert_bytes), folder / f"{rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
