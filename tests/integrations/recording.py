"""Trained weights and real activations, small enough to carry to a GPU machine that cannot reach the hub.

    python -m tests.integrations.recording recording.safetensors
    PYOPS_TEST_RECORDING=recording.safetensors pytest tests/integrations/test_real_input.py -s

It holds, in bf16, SmolLM2's first four layers with a prompt's embeddings, and each of Granite's routers with a sample
of what that router was given for the same prompt.
"""

import functools
import json
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import pyops

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
NUM_SMOLLM_LAYERS = 4
ROWS_PER_ROUTER = 32

PROMPT = """A harbour town keeps its tide tables by hand. Each morning the clerk reads the gauge at the end of the pier,
notes the wind and the pressure, and compares the height with the one predicted a year before. Most days they agree to
within five centimetres. In March, however, three spring tides in a row came in 40 cm high, flooding the fish market and
the road to the station. The council blames the new breakwater; the fishermen blame the dredging of the channel; the
clerk suspects that the gauge has sunk, since the pier was built on timber piles in 1887.

Here is the function that the clerk uses:

def height(hours, constituents):
    return sum(amplitude * cos(speed * hours - phase) for amplitude, speed, phase in constituents)

Explain which measurements would tell the three explanations apart, and say what you would check first and why."""


@dataclass
class Recording:
    tensors: dict[str, torch.Tensor]
    configs: dict[str, dict]

    def under(self, prefix):
        return {name.removeprefix(prefix): tensor for name, tensor in self.tensors.items() if name.startswith(prefix)}

    def save(self, path):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        save_file(self.tensors, path, metadata={"configs": json.dumps(self.configs)})

    @classmethod
    def load(cls, path):
        with safe_open(path, "pt") as file:
            names = file.keys()
            return cls({name: file.get_tensor(name) for name in names}, json.loads(file.metadata()["configs"]))


def prompt_ids(name, prompt=PROMPT):
    messages = [{"role": "user", "content": prompt}]
    tokenizer = AutoTokenizer.from_pretrained(name)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]


def _record_smollm(model):
    tensors = model.layers[:NUM_SMOLLM_LAYERS].state_dict(prefix="smollm.layers.")
    return tensors | {"smollm.embeddings": model.embed_tokens(prompt_ids(SMOLLM))}


def _record_granite(model):
    routers = [layer.block_sparse_moe.router for layer in model.layers]
    generator = torch.Generator().manual_seed(0)
    inputs = []

    def sample_rows(router, args):
        inputs.append(args[0][torch.randperm(len(args[0]), generator=generator)[:ROWS_PER_ROUTER]])

    hooks = [router.register_forward_pre_hook(sample_rows) for router in routers]
    model(prompt_ids(GRANITE))
    for hook in hooks:
        hook.remove()
    weights = [router.weight for router in routers]
    return {"granite.router_weights": torch.stack(weights), "granite.router_inputs": torch.stack(inputs)}


@functools.cache
@torch.no_grad()
def run_whole(name):
    """A model's part of the recording, and by how much patching moves its fp32 logits for a short and a long prompt.

    Loading takes most of the time, so one load serves both.
    """
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    key, recorder = {SMOLLM: ("smollm", _record_smollm), GRANITE: ("granite", _record_granite)}[name]
    tensors = {label: tensor.bfloat16() for label, tensor in recorder(model.model).items()}
    part = Recording(tensors, {key: model.config.to_diff_dict()})

    prompts = [prompt_ids(name, prompt) for prompt in ("What is the capital of France?", PROMPT)]
    unpatched = [model(ids).logits for ids in prompts]
    pyops.patch_transformers(model)
    return part, [(model(ids).logits - old).abs().max().item() for ids, old in zip(prompts, unpatched, strict=True)]


def record():
    (smollm, _), (granite, _) = run_whole(SMOLLM), run_whole(GRANITE)
    return Recording(smollm.tensors | granite.tensors, smollm.configs | granite.configs)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    record().save(sys.argv[1])
