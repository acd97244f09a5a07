"""Runs an `LLM` in a process of its own. The argument is a folder, which holds the job and gets the result."""

import sys
from functools import partial
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile


class Probe:
    """Methods that vLLM adds to its worker."""

    def describe(self):
        model = self.get_model()
        layers = [module for module in model.modules() if hasattr(module, "impl")]
        tensors = [*model.parameters(), *model.buffers()]
        return {
            "model": type(model).__name__,
            "attention": sorted({type(layer.impl).__name__ for layer in layers}),
            "scales": [[layer._k_scale.item(), layer._v_scale.item()] for layer in layers],
            "packed_bytes": sum(tensor.nbytes for tensor in tensors if tensor.dtype == torch.uint8),
            "cache_groups": len(self.model_runner.kv_cache_config.kv_cache_groups),
        }

    def spoil_weights(self):
        for name, parameter in self.get_model().named_parameters():
            if "sinks" not in name:  # vLLM 0.26 does not reload them, with or without pyops.
                parameter.data.fill_(1)

    def start_trace(self):
        self.trace = profile(activities=[ProfilerActivity.CUDA if torch.cuda.is_available() else ProfilerActivity.CPU])
        self.trace.start()

    def stop_trace(self):
        self.trace.stop()
        return " ".join(event.key for event in self.trace.key_averages())


def _reply(output):
    return {
        "tokens": [*output.prompt_token_ids, *output.outputs[0].token_ids],
        "logprobs": torch.tensor([[row[i].logprob for i in sorted(row)] for row in output.outputs[0].logprobs]),
        "cached": output.num_cached_tokens,
    }


def main(folder):
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    options, rounds, num_new, adapter = torch.load(folder / "job.pt", weights_only=False)
    llm = LLM(**options, worker_extension_cls="tests.vllm.engine.Probe", max_logprobs=-1)
    sampling = SamplingParams(temperature=0, max_tokens=num_new, ignore_eos=True, logprobs=-1, detokenize=False)
    lora = LoRARequest("adapter", 1, adapter) if adapter else None
    if options.get("load_format") == "pyops":
        llm.collective_rpc("spoil_weights")
        llm.collective_rpc("reload_weights")
    llm.collective_rpc("start_trace")
    if options.get("runner") == "pooling":
        replies = [output.outputs.data for prompts in rounds for output in llm.encode(prompts, pooling_task="embed")]
    else:
        generate = partial(llm.generate, sampling_params=sampling, lora_request=lora, use_tqdm=False)
        replies = [_reply(output) for prompts in rounds for output in generate(prompts)]
    result = {"replies": replies, "trace": llm.collective_rpc("stop_trace")[0], **llm.collective_rpc("describe")[0]}
    if options.get("disable_log_stats") is False:
        result["metrics"] = {each.name: each.value for each in llm.get_metrics() if hasattr(each, "value")}
    torch.save(result, folder / "result.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
