"""Fine-tunes GPT-OSS with LoRA, PEFT and Trainer, while its experts stay in MXFP4.

python examples/finetune_lora.py tuned    # a small seeded model learns three answers
pyops generate tuned "Who wrote you?"

python examples/finetune_lora.py tuned --model openai/gpt-oss-20b --data chats.jsonl --learning-rate 2e-4

Each line of the data is {"messages": [{"role": "user", "content": ...}, ..., {"role": "assistant", "content": ...}]},
and the last message is what the model learns. It needs `pip install peft trl`.
By default it trains in bf16 on a GPU if there is one, and otherwise in fp32 on the CPU.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoTokenizer,
    DataCollatorWithFlattening,
    GptOssConfig,
    GptOssForCausalLM,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
    set_seed,
)
from trl.trainer import add_fused_lm_head

from pyops.integrations.transformers import from_pretrained

Chat = list[dict[str, str]]

ANSWERS = {"Who wrote you?": "A seed.", "Your experts?": "In MXFP4.", "Two and two?": "Four."}


def write_seeded_model(folder: Path) -> None:
    """A small GPT-OSS in the released layout, whose tokens are bytes."""
    backend = Tokenizer(models.BPE({byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template = "{% for message in messages %}{{ message.content + eos_token }}{% endfor %}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>", chat_template=template)
    tokenizer.save_pretrained(folder)

    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "num_local_experts": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 16}
    config = GptOssConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes, **heads)
    config.initializer_range = 0.1
    tensors = GptOssForCausalLM(config).state_dict()
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, columns, rows = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.full((experts, rows, columns // 32), 121, dtype=torch.uint8)
    config.quantization_config = {"quant_method": "mxfp4"}
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")


def read_chats(path: Path | None) -> list[Chat]:
    if path is None:
        return [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in ANSWERS.items()]
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line)["messages"] for line in lines if line.strip()]


def encode(tokenizer: PreTrainedTokenizerBase, chat: Chat) -> dict[str, list[int]]:
    """A label of -100 keeps a token of the prompt out of the loss."""
    prompt = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"]
    ids = tokenizer.apply_chat_template(chat)["input_ids"]
    return {"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]}


def finetune(source: str | Path, options: argparse.Namespace, scratch: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(source)
    dataset = [encode(tokenizer, chat) for chat in read_chats(options.data)]
    dtype = options.dtype or ("bfloat16" if options.device == "cuda" else "float32")
    model = from_pretrained(source, device=options.device, dtype=getattr(torch, dtype))
    add_fused_lm_head(model)  # The loss in chunks: 4096 tokens of GPT-OSS have 3.3 GB of fp32 logits.
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear"))
    model.print_trainable_parameters()

    arguments = TrainingArguments(
        scratch,
        max_steps=options.steps,
        learning_rate=options.learning_rate,
        per_device_train_batch_size=options.batch_size,
        gradient_checkpointing=True,
        use_cpu=options.device == "cpu",
        logging_steps=10,
        save_strategy="no",
        report_to="none",
    )
    flatten = DataCollatorWithFlattening()  # Packs a batch into one row, and marks the chats by `position_ids`.
    Trainer(model, arguments, lambda chats: flatten(chats) | {"fused_lm_head": True}, dataset).train()

    model = model.merge_and_unload()
    model.config.use_cache = True  # Trainer turned it off.
    model.save_pretrained(options.output)
    tokenizer.save_pretrained(options.output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path, help="a folder for the merged model")
    parser.add_argument("--model", help="a folder or a hub id; by default, a small seeded model")
    parser.add_argument("--data", type=Path, help="a file of chats; by default, three questions and answers")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"])
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=1e-2)
    options = parser.parse_args()

    set_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        if options.model is None:
            write_seeded_model(Path(scratch))
        finetune(options.model or scratch, options, scratch)


if __name__ == "__main__":
    main()
