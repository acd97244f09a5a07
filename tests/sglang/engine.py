"""Runs an `Engine` in a process of its own. The argument is a folder, which holds the job and gets the result."""

import sys
from pathlib import Path

import torch

from tests.gpt_oss.checkpoints import VOCAB_SIZE


def generate(engine, requests):
    prompts = [prompt for prompt, _ in requests]
    sampling = [{"temperature": 0, "max_new_tokens": count, "ignore_eos": True} for _, count in requests]
    outputs = engine.generate(None, sampling, prompts, return_logprob=True, top_logprobs_num=VOCAB_SIZE)
    for prompt, output in zip(prompts, outputs, strict=True):
        rows = [sorted(row, key=lambda entry: entry[1]) for row in output["meta_info"]["output_top_logprobs"]]
        logprobs = torch.tensor([[entry[0] for entry in row] for row in rows])
        cached = output["meta_info"]["cached_tokens"]
        yield {"tokens": prompt + output["output_ids"], "logprobs": logprobs, "cached": cached}


def embed(engine, requests):
    outputs = engine.encode([" ".join(map(str, prompt)) for prompt, _ in requests])
    return [torch.tensor(output["embedding"]) for output in outputs]


def main(folder):
    import sglang

    options, rounds, update = torch.load(folder / "job.pt")
    engine = sglang.Engine(**options)
    if update:
        succeeded, message, *_ = engine.update_weights_from_disk(update)
        assert succeeded, message
    ask = embed if options.get("is_embedding") else generate
    replies = [reply for requests in rounds for reply in ask(engine, requests)]
    engine.flush_cache()
    torch.save({"replies": replies, **torch.load(folder / "description.pt")}, folder / "result.pt")
    engine.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
