"""What the tests of vLLM, SGLang and LightLLM share: starting a server, and judging what it returns."""

import socket
import time
from contextlib import suppress

import requests
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit
from torch.nn.functional import normalize
from transformers import AutoModelForCausalLM, BertConfig, BertModel, Mxfp4Config, PreTrainedTokenizerFast

from tests.gpt_oss.checkpoints import VOCAB_SIZE, write_checkpoint
from tests.gpt_oss.support import load_reference

WIDE = {
    "num_hidden_layers": 2,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "sliding_window": 128,
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return unused.getsockname()[1]


def wait_for(server, url, timeout):
    """Until the process answers there. `timeout` is for one request."""
    for _ in range(900):
        assert server.poll() is None, "the server did not start"
        with suppress(requests.ConnectionError):
            return requests.get(url, timeout=timeout)
        time.sleep(1)
    raise TimeoutError(f"no answer from {url}")


@torch.no_grad()
def step_errors(replies, reference):
    """For each reply and step, the mean distance of the log-probabilities from transformers' in fp32."""
    model = AutoModelForCausalLM.from_pretrained(reference, dtype=torch.float32, attn_implementation="eager")
    for reply in replies:
        logits = model(torch.tensor([reply["tokens"][:-1]])).logits[0, -len(reply["logprobs"]) :]
        yield (reply["logprobs"] - logits.log_softmax(-1)).abs().mean(-1)


def write_wide(folder, **overrides):
    """Two layers at GPT-OSS's own widths, in which each projection about keeps its input's size."""

    def keep_sizes(weights):
        for name in weights:
            if name.endswith("gate_up_proj_scales"):
                weights[name] -= 4

    return write_checkpoint(folder, edit=keep_sizes, **WIDE | overrides)


def load_exact(packed, device="cuda"):
    """transformers' model in fp32, from a checkpoint in MXFP4."""
    return load_reference(packed, quantization_config=Mxfp4Config(dequantize=True), device_map=device).float()


def assert_as_close(to_fp32, stock_to_fp32, to_stock):
    """Each is two tensors of log-probabilities, with a row for each token.

    The median gap is rounding. The mean also counts rows where a router's near tie fell the other way, or a fault.
    """
    ours, stock, between = gaps = [(a - b).abs().mean(-1) for a, b in (to_fp32, stock_to_fp32, to_stock)]
    for name, gap in zip(["pyops to fp32", "stock to fp32", "pyops to stock"], gaps, strict=True):
        print(f"{name}, {len(gap)} rows: median {gap.median():.4f}, mean {gap.mean():.4f}")
    assert ours.median() <= 1.2 * stock.median()
    assert ours.mean() <= 1.5 * stock.mean()
    assert between.median() < 0.02


def write_bert(folder):
    """Its tokenizer's words are the ids, in decimal."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = BertConfig(vocab_size=VOCAB_SIZE, initializer_range=0.1, position_embedding_type="absolute", **sizes)
    BertModel(config).bfloat16().save_pretrained(folder)
    words = Tokenizer(WordLevel({str(token): token for token in range(VOCAB_SIZE)}))
    words.pre_tokenizer = WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


@torch.no_grad()
def embedding_error(prompts, embeddings, bert):
    """The largest distance from the direction of the first token's state, which causally would see no other token."""
    model = BertModel.from_pretrained(bert, dtype=torch.float32)
    want = torch.stack([model(torch.tensor([prompt])).last_hidden_state[0, 0] for prompt in prompts])
    return (normalize(torch.stack(embeddings).float()) - normalize(want)).norm(dim=1).max().item()
