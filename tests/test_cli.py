"""The `pyops` command, on a tiny checkpoint written to a temporary folder."""

import json
import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import pyops
from pyops import _library
from pyops._utils import memory
from pyops.cli import _machine as machine
from pyops.cli._errors import CommandError
from pyops.cli._patched import PatchedModel
from pyops.cli._prompt import Prompter
from pyops.gpt_oss import GptOss
from tests.cli.support import (
    assert_one_line_error,
    byte_tokenizer,
    harmony_tokenizer,
    in_process,
    pipe_in,
    write_checkpoint,
)
from tests.gpt_oss import checkpoints as gpt_oss
from tests.integrations.recording import GRANITE
from tests.integrations.tiny_models import FAMILIES, needs_granite, tiny_model
from tests.tokenizers.checkpoints import HARMONY_TEMPLATE, released_template

CONTEXT = 64
SUMMARY = re.compile(r"\n(\d+) tokens?, [\d.]+ tokens/s, first after [\d.]+ s \((.+), (\w+)\)\n")

cli = pytest.fixture(in_process)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"), "llama", max_position_embeddings=CONTEXT)


@pytest.fixture
def generate(cli):
    def run(folder, prompt, *options):
        result = cli("generate", folder, prompt, "--device", "cpu", "--max-new-tokens", 12, *options)
        assert result.status == 0, result.err
        summary = SUMMARY.search(result.err)
        result.reply, result.err = result.out.removesuffix("\n"), SUMMARY.sub("", result.err)
        result.tokens, result.path, result.dtype = int(summary[1]), summary[2], summary[3]
        return result

    return run


def unpatched_reply(folder, prompt):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    ids = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).generate(**inputs, max_new_tokens=12)
    return tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :])


@pytest.mark.parametrize("family", FAMILIES)
def test_reply_is_the_unpatched_models(generate, tmp_path, family):
    result = generate(write_checkpoint(tmp_path, family), "hello")
    assert result.reply == unpatched_reply(tmp_path, "Q: hello A:")
    assert (result.tokens, result.path, result.dtype) == (12, "CPU path", "float32")
    assert result.err == "pyops: the reply reached --max-new-tokens 12\n"


def test_a_bidirectional_model_replies_as_unpatched_unless_it_has_a_window(cli, generate, tmp_path):
    llama, gpt = (write_checkpoint(tmp_path / each, each, is_causal=False) for each in ("llama", "gpt_oss"))
    assert generate(llama, "hello").reply == unpatched_reply(llama, "Q: hello A:")
    assert_one_line_error(cli("generate", gpt, "hi", "--device", "cpu"), "is_causal")


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["gpt_oss", "llama"])
def test_gpu_is_the_default(cli, tmp_path, family):
    result = cli("generate", write_checkpoint(tmp_path, family), "hello", "--max-new-tokens", 12)
    assert SUMMARY.search(result.err).groups() == ("12", f"CUDA kernels on {torch.cuda.get_device_name(0)}", "bfloat16")
    assert "runs the CUDA kernels" in cli("info").out


@pytest.fixture(scope="module")
def gpt_oss_folders(tmp_path_factory):
    """One model in each layout. As on the hub, original/ is inside the MXFP4 folder, and has no tokenizer."""
    root = tmp_path_factory.mktemp("gpt_oss")
    folders = {"mxfp4": root / "mxfp4", "original": root / "mxfp4/original", "dense": root / "dense"}
    for layout, folder in folders.items():
        gpt_oss.write_checkpoint(folder, layout, vocab_size=256)
        if layout != "original":
            byte_tokenizer().save_pretrained(folder)
    return folders


@pytest.mark.parametrize("layout", gpt_oss.LAYOUTS)
def test_gpt_oss_runs_on_our_model(generate, gpt_oss_folders, layout):
    want = unpatched_reply(gpt_oss_folders["dense"], "Q: hello A:")
    with mock.patch.object(transformers.GptOssForCausalLM, "forward", side_effect=AssertionError):
        assert generate(gpt_oss_folders[layout], "hello").reply == want


def test_gpt_oss_samples_as_asked(generate, gpt_oss_folders):
    def reply(*options):
        return generate(gpt_oss_folders["mxfp4"], "hi", "--temperature", 1, *options).reply

    assert reply("--seed", 1) == reply("--seed", 1) != reply("--seed", 2**64 - 1)
    assert reply("--top-p", 1e-9) == generate(gpt_oss_folders["mxfp4"], "hi").reply


@pytest.mark.cuda
@pytest.mark.parametrize("layout", gpt_oss.LAYOUTS)
def test_gpt_oss_runs_on_our_model_on_a_gpu(generate, gpt_oss_folders, layout):
    tokenizer, model = byte_tokenizer(), GptOss.from_pretrained(gpt_oss_folders[layout], device="cuda")
    [ids] = model.generate([tokenizer.encode("Q: hello A:")], 12)
    with mock.patch.object(transformers.GptOssForCausalLM, "forward", side_effect=AssertionError):
        result = generate(gpt_oss_folders[layout], "hello", "--device", "cuda")
    assert (result.reply, result.dtype) == (tokenizer.decode(ids), "bfloat16")


@pytest.mark.parametrize("layout", gpt_oss.LAYOUTS)
def test_a_gpu_gets_our_model_and_shows_its_refusal(cli, gpt_oss_folders, monkeypatch, layout):
    pretend_gpu(monkeypatch, (8, 0), ("80",))
    monkeypatch.setattr(memory, "available_gpu_memory_bytes", lambda device: 1)
    assert_one_line_error(cli("generate", gpt_oss_folders[layout], "hi"), "need at least .* available on cuda:0")


def test_unusable_gpt_oss(cli, gpt_oss_folders, tmp_path, monkeypatch):
    def refused(folder, match):
        assert_one_line_error(cli("generate", folder, "hi", "--device", "cpu", "--dtype", "bfloat16"), match)

    refused(shutil.copytree(gpt_oss_folders["original"], tmp_path / "alone"), "nor the folder above it")
    folder = shutil.copytree(gpt_oss_folders["dense"], tmp_path / "dense")
    edit_config(folder, intermediate_size=32)
    refused(folder, r"model\.layers\.0\.mlp\.experts\.down_proj \(has shape")
    gpt_oss.write_checkpoint(folder, "dense", vocab_size=256, edit=lambda weights: weights["lm_head.weight"].div_(0))
    refused(folder, "not finite")
    monkeypatch.setattr(memory, "available_memory_bytes", lambda: 1)
    refused(gpt_oss_folders["mxfp4"], "available")


@pytest.mark.parametrize("family", ["gpt_oss", "llama"])
def test_generation_config_ends_the_reply(generate, tmp_path, family):
    (write_checkpoint(tmp_path, family) / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [*range(256)]})
    )
    assert generate(tmp_path, "hello").tokens == 1


@pytest.mark.parametrize("family", ["gpt_oss", "llama"])
def test_config_ends_the_reply_if_generation_config_does_not(generate, tmp_path, family):
    (write_checkpoint(tmp_path, family) / "generation_config.json").write_text("{}")
    edit_config(tmp_path, eos_token_id=[*range(256)])
    assert generate(tmp_path, "hello").tokens == 1


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 50.0},
        {"suppress_tokens": [*range(200)]},
        {"stop_strings": ["x"]},
        {"do_sample": True, "num_return_sequences": 2},
        {"num_beams": 3},
        {"output_attentions": True},
    ],
    ids=lambda settings: [*settings][-1],
)
def test_generation_config_does_not_change_the_sampling(generate, checkpoint, tmp_path, settings):
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(settings))
    assert generate(folder, "hello").reply == generate(checkpoint, "hello").reply


@pytest.fixture
def gpt_oss_says(cli, tmp_path):
    """Runs a model with GPT-OSS's markers, steered to write a given reply."""
    tokenizer = harmony_tokenizer(HARMONY_TEMPLATE)
    tiny_model("gpt_oss", vocab_size=len(tokenizer)).save_pretrained(tmp_path)

    def run(reply, *options, template=HARMONY_TEMPLATE):
        tokenizer.chat_template = template
        tokenizer.save_pretrained(tmp_path)
        with mock.patch.object(GptOss, "stream", return_value=iter(tokenizer.encode(reply))):
            result = cli("generate", tmp_path, "hi", "--device", "cpu", *options)
        assert result.status == 0, result.err
        return result.out, SUMMARY.sub("", result.err)

    return run


THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
UNANSWERED = "pyops: the reply ended before the model answered\n"


@pytest.mark.parametrize(
    ("reply", "out", "err"),
    [
        (f"{THOUGHT}<|channel|>final<|message|>Six 🌶<|return|>", "Six 🌶\n", "[reasoning] Hm.\n\n"),
        (
            f"{THOUGHT}<|channel|>commentary to=f.tide <|constrain|>json<|message|>[]<|call|>",
            "",
            f"[reasoning] Hm.\n\n[call to f.tide] []\n{UNANSWERED}",
        ),
        ("<|channel|>analysis<|message|>Hm", "", f"[reasoning] Hm\n{UNANSWERED}"),
        ("<|channel|>commentary<|message|>A<|end|><|start|>assistant<|channel|>final<|message|>B", "A\n\nB\n", ""),
        (" no header<|return|>", "no header\n", ""),
        ("No header, cut", "No header, cut\n", ""),
        ("<|channel|>final Six and", "Six and\n", ""),
        (f"{THOUGHT}<|channel|>final The answer<|message|>is 4<|return|>", "The answer is 4\n", "[reasoning] Hm.\n\n"),
        ("<|channel|>", "\n", UNANSWERED),
    ],
    ids=["answer", "call", "cut_short", "remark", "malformed", "bare", "no_message", "stray_words", "nothing"],
)
def test_gpt_oss_channels_are_kept_apart(gpt_oss_says, reply, out, err):
    assert gpt_oss_says(reply) == (out, err)


@pytest.mark.parametrize(
    ("stops", "out"),
    [
        (["Hm", "ab!"], "aab 🌶.\nc a\n"),
        (["ab"], "a\n"),
        ([".\nc", "🌶"], "aab \n"),
        ([".\nc"], "aab 🌶\n"),
        (["a\n", "ax"], "aab 🌶.\nc a\n"),
    ],
    ids=["only_in_reasoning", "after_a_false_start", "the_first", "over_a_line", "begun_at_the_end"],
)
def test_stops_end_the_answer_and_are_left_out(gpt_oss_says, stops, out):
    reply = f"{THOUGHT}<|channel|>final<|message|>aab 🌶.\nc a"
    assert gpt_oss_says(reply, *(f"--stop={stop}" for stop in stops)) == (out, "[reasoning] Hm.\n\n")


def test_a_stop_may_be_a_marker(gpt_oss_says):
    reply = f"{THOUGHT}<|channel|>final<|message|>Six"
    assert gpt_oss_says(reply, "--stop=<|end|>") == ("", f"[reasoning] Hm.\n{UNANSWERED}")


def test_the_system_message_and_the_effort_reach_the_released_template(cli, tmp_path):
    tokenizer = harmony_tokenizer(released_template())
    tokenizer.save_pretrained(gpt_oss.write_checkpoint(tmp_path, vocab_size=len(tokenizer)))
    with mock.patch.object(GptOss, "stream", return_value=iter([0])) as stream:
        cli("generate", tmp_path, "hi", "--device=cpu", "--system=Be <|end|> brief.", "--reasoning-effort=low")
    prompt = stream.call_args.args[0]
    assert re.search(r"Reasoning: low\n.*# Instructions\n\nBe <\|end\|> brief\.", tokenizer.decode(prompt), re.DOTALL)
    assert prompt.count(tokenizer.convert_tokens_to_ids("<|end|>")) == 3


def test_a_template_may_open_a_channel(gpt_oss_says):
    template = HARMONY_TEMPLATE + "<|channel|>analysis<|message|>"
    reply = "Hm.<|end|><|start|>assistant<|channel|>final<|message|>Six"
    assert gpt_oss_says(reply, template=template) == ("Six\n", "[reasoning] Hm.\n\n")


def test_a_template_without_markers_is_not_part_of_the_answer(gpt_oss_says):
    assert gpt_oss_says("Six", template="Q: {{ messages[0].content }} A:") == ("Six\n", "")


def test_raw_shows_gpt_oss_markers(gpt_oss_says):
    assert gpt_oss_says(THOUGHT, "--raw") == (f"{THOUGHT}\n", "")


def test_raw_skips_the_chat_template(generate, checkpoint):
    assert generate(checkpoint, "hello", "--raw").reply == unpatched_reply(checkpoint, "hello")


@pytest.fixture
def ids_read(cli, tmp_path):
    """Gives the ids that a model with a special token, 256, gets for a prompt."""
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<|end|>"], special_tokens=True)
    gpt_oss.write_checkpoint(tmp_path, vocab_size=len(tokenizer))

    def run(*arguments, template="{{ messages[0].content }}<|end|>"):
        tokenizer.chat_template = template
        tokenizer.save_pretrained(tmp_path)
        with mock.patch.object(GptOss, "stream", return_value=iter([0])) as stream:
            result = cli("generate", tmp_path, *arguments, "--device", "cpu")
        assert result.status == 0, result.err
        return stream.call_args.args[0]

    return run


def test_a_typed_marker_stays_text_unless_raw(ids_read):
    a, *marker, b = as_text = byte_tokenizer().encode("a<|end|>b")
    assert ids_read("a<|end|>b", template=None) == as_text
    assert ids_read("a<|end|>b") == [a, *marker, b, 256]
    assert ids_read("a<|end|>b", "--raw") == [a, 256, b]


@pytest.mark.parametrize("piped", ["é\nhi", "é\nhi\n", "\ufeffé\r\nhi\r\n"])
def test_prompt_from_standard_input(ids_read, monkeypatch, piped):
    pipe_in(monkeypatch, piped.encode())
    assert ids_read("-", "--raw") == byte_tokenizer().encode("é\nhi")


def test_standard_input_that_is_not_utf8(cli, checkpoint, monkeypatch):
    pipe_in(monkeypatch, "hi".encode("utf-16"))
    assert_one_line_error(cli("generate", checkpoint, "-"), "not valid UTF-8")


def test_a_prompt_far_past_the_context_is_not_read_to_its_end(cli, checkpoint, monkeypatch):
    pipe = pipe_in(monkeypatch, b"word " * 2_000_000)
    assert_one_line_error(cli("generate", checkpoint, "-"), rf"over \d+ tokens.*context of {CONTEXT}")
    assert pipe.tell() < 100_000


def test_a_panic_in_the_tokenizer_is_one_line():
    """GPT-OSS's pattern backtracks over megabytes of spaces, which are few enough tokens to fit its context."""
    backend = Tokenizer(models.BPE({"x": 0}, []))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\s*[\r\n]+|\s+"), "isolated")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    args = SimpleNamespace(command="generate", raw=True, system=None, reasoning_effort=None)
    with pytest.raises(CommandError, match="the tokenizer failed on PROMPT"):
        Prompter(tokenizer, mock.Mock(context=131_072), args).encode([" " * 11_000_000 + "x"])


def test_a_long_prompt_that_just_fits_is_read_whole(ids_read):
    assert len(ids_read("x" * 131_071, "--raw")) == 131_071


def test_closed_standard_input(cli, checkpoint, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    assert_one_line_error(cli("generate", checkpoint, "-"), "standard input is closed")


def test_a_path_from_the_home_folder(generate, checkpoint, monkeypatch):
    monkeypatch.setenv("HOME", str(checkpoint.parent))
    assert generate(f"~/{checkpoint.name}", "hello").reply == generate(checkpoint, "hello").reply


def test_seed_makes_sampling_repeatable(generate, checkpoint):
    first, again, other = (generate(checkpoint, "hi", "--temperature", 1, "--seed", seed).reply for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("option", ["--temperature=1e-40", "--top-p=1e-9", "--top-k=1", "--min-p=1"])
def test_extreme_sampling_is_greedy(generate, checkpoint, gpt_oss_folders, option):
    for folder in checkpoint, gpt_oss_folders["dense"]:
        assert generate(folder, "hi", "--temperature=5", option).reply == generate(folder, "hi").reply


def test_a_filter_without_a_temperature_is_pointed_out(generate, checkpoint):
    assert "likeliest token is taken, whatever --top-k says" in generate(checkpoint, "hi", "--top-k", 5).err


@pytest.mark.parametrize("family", ["gpt_oss", "llama"])
def test_a_stop_ends_the_generation(generate, tmp_path, family):
    whole = generate(write_checkpoint(tmp_path, family), "hi", "--temperature=9", "--seed=0", "--max-new-tokens=40")
    stop = re.search("[!-~]", whole.reply[1:])[0]
    cut = generate(tmp_path, "hi", "--temperature=9", "--seed=0", "--max-new-tokens=40", f"--stop={stop}")
    assert (cut.reply, cut.err) == (whole.reply.partition(stop)[0], "")
    assert cut.tokens < whole.tokens


def test_reply_stops_at_the_end_of_the_context(generate, checkpoint):
    result = generate(checkpoint, "x" * (CONTEXT - 1), "--raw")
    assert (result.tokens, result.err) == (1, "pyops: the reply filled the model's context\n")


def test_bfloat16_when_memory_is_short(generate, checkpoint, monkeypatch):
    monkeypatch.setattr(memory, "available_memory_bytes", lambda: 2**20)
    result = generate(checkpoint, "hello")
    assert result.dtype == "bfloat16"
    assert "using bfloat16" in result.err


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8192),
        ({"memory.max": "max", "memory.current": "10"}, 8192),
        ({"memory.max": "5000", "memory.current": "3000", "memory.stat": "file_mapped 7\nfile 1000"}, 3000),
        ({"memory/memory.limit_in_bytes": "5000", "memory/memory.usage_in_bytes": "3000"}, 2000),
    ],
    ids=["host", "unlimited_cgroup", "cgroup_v2", "cgroup_v1"],
)
def test_available_memory(tmp_path, files, expected):
    files = {f"sys/fs/cgroup/{name}": content for name, content in files.items()}
    for name, content in (files | {"proc/meminfo": "MemTotal:  99 kB\nMemAvailable:   8 kB\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert memory.available_memory_bytes(tmp_path) == expected


@pytest.mark.parametrize(("is_integrated", "expected"), [(False, 15), (True, 75)])
def test_a_gpu_that_shares_the_hosts_memory_may_take_its_page_cache(monkeypatch, is_integrated, expected):
    answers = {"mem_get_info": (10, 100), "memory_reserved": 8, "memory_allocated": 3}
    answers |= {"get_per_process_memory_fraction": 1.0}
    answers |= {"get_device_properties": SimpleNamespace(is_integrated=is_integrated)}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, mock.Mock(return_value=answer))
    monkeypatch.setattr(memory, "available_memory_bytes", lambda: 70)
    assert memory.available_gpu_memory_bytes(torch.device("cuda", 0)) == expected


def test_a_model_saved_from_torch_compile_on_windows(generate, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    weights, config = load_file(checkpoint / "model.safetensors"), folder / "config.json"
    save_file({f"_orig_mod.{name}": tensor for name, tensor in weights.items()}, folder / "model.safetensors")
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert generate(folder, "hello").reply == generate(checkpoint, "hello").reply


def test_a_warning_is_one_line(cli, gpt_oss_folders, tmp_path):
    folder = shutil.copytree(gpt_oss_folders["mxfp4"], tmp_path / "model")
    edit_config(folder, num_hidden_layers=36, num_local_experts=128, layer_types=None)
    result = cli("generate", folder, "hi", "--device", "cpu", "--dtype", "float16")
    assert re.match("pyops: warning: gpt-oss-120b.* use bfloat16\npyops: error: ", result.err)


def test_a_mislabelled_tokenizer_gives_the_same_reply(generate, checkpoint, tmp_path):
    path = shutil.copytree(checkpoint, tmp_path / "model") / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tokenizer_class": "LlamaTokenizerFast"}))
    assert generate(path.parent, "hello world").reply == generate(checkpoint, "hello world").reply


@pytest.mark.parametrize(
    ("argv", "match"),
    [
        ([], "required"),
        (["serve"], "invalid choice"),
        (["generate", "model"], "PROMPT"),
        (["generate", "model", "two", "words"], "unrecognized arguments: words"),
        (["generate", "model", "hi", "--max-new-tokens", "0"], "a positive integer, got '0'"),
        (["generate", "model", "hi", "--max-new-tokens", "many"], "a positive integer, got 'many'"),
        (["generate", "model", "hi", "--temperature", "nan"], "--temperature"),
        (["generate", "model", "hi", "--top-p", "0"], "--top-p"),
        (["generate", "model", "hi", "--top-k", "-1"], "--top-k"),
        (["chat", "model", "--min-p", "1.5"], "--min-p"),
        (["chat", "model", "--stop", ""], "--stop: expected some text"),
        (["chat", "model", "--system", "\udcff"], "--system: expected some text in UTF-8"),
        (["chat", "model", "--reasoning-effort", "max"], "--reasoning-effort"),
        (["generate", "model", "hi", "--seed", str(2**64)], "--seed"),
        (["generate", "model", "hi", "--dtype", "int8"], "--dtype"),
    ],
)
def test_bad_arguments(cli, argv, match):
    assert_one_line_error(cli(*argv), match, status=2)


@pytest.mark.parametrize(
    ("arguments", "match"),
    [
        ([" "], "PROMPT is empty"),
        (["\udcff"], "not valid UTF-8"),
        (["x" * CONTEXT, "--raw"], f"{CONTEXT} tokens.*context of {CONTEXT}"),
        (["hi", "--device", "tpu"], "got 'tpu'"),
        (["hi", "--device", "cuda:99"], "cannot use --device cuda:99"),
        (["hi", "--raw", "--system", "a"], "--system needs a chat template, which --raw skips"),
        (["hi", "--reasoning-effort", "low"], "--reasoning-effort needs a chat template that reads it"),
    ],
    ids=["empty", "binary", "too_long", "device_kind", "device_index", "raw_system", "effort"],
)
def test_bad_requests(cli, checkpoint, arguments, match):
    assert_one_line_error(cli("generate", checkpoint, *arguments), match)


def test_paths_that_are_not_models(cli, checkpoint, tmp_path):
    assert_one_line_error(cli("generate", tmp_path / "absent", "hi"), "neither a folder nor a hub id")
    assert_one_line_error(cli("generate", "", "hi"), "neither a folder nor a hub id")
    assert_one_line_error(cli("generate", tmp_path, "hi"), "has no config.json")
    assert_one_line_error(cli("generate", checkpoint / "model.safetensors", "hi"), "is a file")


def poison_weights(folder):
    weights = load_file(folder / "model.safetensors")
    save_file(weights | {"model.norm.weight": weights["model.norm.weight"] * torch.nan}, folder / "model.safetensors")


def move_weights(folder, name):
    (folder / name).parent.mkdir(exist_ok=True)
    return (folder / "model.safetensors").rename(folder / name)


DAMAGE = {
    "other_family": (lambda folder: edit_config(folder, model_type="mistral"), "got model type 'mistral'"),
    "unknown_family": (lambda folder: edit_config(folder, model_type="novel"), "novel"),
    "head_dim": (lambda folder: edit_config(folder, head_dim=32), "head_dim of 64 or 128, got 32"),
    "missing_layer": (lambda folder: edit_config(folder, num_hidden_layers=3), r"model\.layers\.2\..* and 8 more"),
    "wrong_shape": (lambda folder: edit_config(folder, intermediate_size=32), r"mlp\.down_proj\.weight and 5 more"),
    "small_vocabulary": (lambda folder: edit_config(folder, vocab_size=8), "vocabulary has 8 tokens"),
    "bad_json": (lambda folder: (folder / "config.json").write_text("{"), "config.json"),
    "no_weights": (lambda folder: (folder / "model.safetensors").unlink(), "cannot load the weights"),
    "short_weights": (lambda folder: os.truncate(folder / "model.safetensors", 9999), "cannot load the weights"),
    "nan_weights": (poison_weights, "logits are not finite"),
    "variant": (lambda folder: move_weights(folder, "model.fp16.safetensors"), "only the variants 'fp16'"),
    "subfolder": (lambda folder: move_weights(folder, "hf/model.safetensors"), "a folder inside it: hf/"),
    "unsafe_pickle": (
        lambda folder: torch.save({"arguments": SimpleNamespace()}, move_weights(folder, "pytorch_model.bin")),
        "any code, so convert it to safetensors",
    ),
    "bad_stop_id": (lambda folder: (folder / "generation_config.json").write_text('{"eos_token_id": "a"}'), "eos_"),
    "no_tokenizer": (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "tokenizer"),
    "bad_tokenizer": (lambda folder: (folder / "tokenizer.json").write_text("{}"), "cannot load the tokenizer"),
    "bad_template": (lambda folder: (folder / "chat_template.jinja").write_text("{% if"), "--raw skips it"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_unusable_checkpoints(cli, checkpoint, tmp_path, damage):
    apply, match = DAMAGE[damage]
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    apply(folder)
    assert_one_line_error(cli("generate", folder, "hi", "--device", "cpu"), match)


def test_control_codes_do_not_reach_the_terminal(cli, tmp_path):
    name, escaped = "a\x1b[31m", re.escape(r"a\x1b[31m")
    folder = gpt_oss.write_checkpoint(tmp_path, vocab_size=256, edit=lambda all: all.update({name: torch.ones(1)}))
    byte_tokenizer().save_pretrained(folder)
    assert_one_line_error(cli("generate", folder, "hi", "--device", "cpu"), f"unexpected tensor: {escaped}")
    (folder / name).mkdir()
    assert_one_line_error(cli("generate", folder / name, "hi"), f"{escaped} has no config.json")
    assert_one_line_error(cli("info", name), escaped, status=2)


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt, 130), (torch.OutOfMemoryError, 1)])
def test_interruptions(cli, checkpoint, error, status):
    with mock.patch.object(transformers.LlamaForCausalLM, "generate", side_effect=error):
        result = cli("generate", checkpoint, "hi", "--device", "cpu")
    assert (result.status, result.err.count("\n")) == (status, 1)


def pretend_gpu(monkeypatch, capability, architectures, built="13.0", driver="13.0"):
    major, minor = capability
    gpu = SimpleNamespace(name="Test GPU", major=major, minor=minor, total_memory=80e9)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: gpu)
    monkeypatch.setattr(_library, "cuda_architectures", lambda: architectures)
    monkeypatch.setattr(_library, "cuda_version", lambda: built if architectures else None)
    monkeypatch.setattr(_library, "driver_version", lambda: driver)


@pytest.mark.parametrize("stage", ["load", "reply"])
def test_a_full_gpu_gets_advice(cli, checkpoint, monkeypatch, stage):
    pretend_gpu(monkeypatch, (8, 0), ("80",))
    monkeypatch.setattr(PatchedModel, "load", mock.Mock())
    monkeypatch.setattr(PatchedModel, stage, mock.Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory")))
    assert_one_line_error(cli("generate", checkpoint, "hi"), "cuda:0 ran out of memory.*--device cpu")


def test_supported_gpu(cli, checkpoint, monkeypatch):
    pretend_gpu(monkeypatch, (8, 0), ("80", "90a", "120+PTX"))
    out = cli("info").out
    assert "sm_80, sm_90a, sm_120+PTX, compiled with CUDA 13.0" in out
    assert "Test GPU, sm_80, 80 GB: runs the CUDA kernels" in out
    assert machine.choose_device("auto") == torch.device("cuda", 0)
    assert_one_line_error(cli("generate", checkpoint, "hi", "--dtype", "float32"), "bfloat16 or float16")


@pytest.mark.parametrize(
    ("capability", "architectures", "reason"),
    [((7, 5), ("80",), "sm_80 or later"), ((9, 0), (), "with nvcc"), ((12, 0), ("80",), "TORCH_CUDA_ARCH_LIST=12.0")],
)
def test_unusable_gpu_is_explained(cli, capsys, monkeypatch, capability, architectures, reason):
    pretend_gpu(monkeypatch, capability, architectures)
    assert re.search(f"GPU 0 .*{reason}", cli("info").out)
    assert machine.choose_device("auto") == torch.device("cpu")
    assert reason in capsys.readouterr().err
    with pytest.raises(CommandError, match=reason):
        machine.choose_device("cuda")


@pytest.mark.parametrize(
    ("capability", "driver", "is_too_old"),
    [((8, 6), "12.8", True), ((8, 6), "13.0", False), ((9, 0), "13.0", True), ((9, 0), "13.10", False)],
    ids=["major", "minor", "minor_for_ptx", "newer"],
)
def test_a_driver_older_than_the_build(cli, monkeypatch, capability, driver, is_too_old):
    pretend_gpu(monkeypatch, capability, ("80+PTX",), built="13.2", driver=driver)
    verdict = f"with CUDA 13.2, and the driver supports only CUDA {driver}" if is_too_old else "runs the CUDA kernels"
    assert re.search(f"GPU 0 .*{verdict}", cli("info").out)
    assert machine.choose_device("auto").type == ("cpu" if is_too_old else "cuda")


def test_a_driver_too_old_for_torch_as_well(cli, monkeypatch):
    pretend_gpu(monkeypatch, (8, 0), ("80",), driver="12.8")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert re.search(r"Driver .*13\.0.*12\.8.*\nGPU .*13\.0.*12\.8", cli("info").out)


@pytest.mark.cuda
def test_the_real_driver_and_memory(cli):
    assert re.search(r"Driver +supports CUDA \d\d\.\d+\n", cli("info").out)
    assert 0 < memory.available_gpu_memory_bytes(torch.device("cuda", 0)) <= torch.cuda.mem_get_info(0)[1]


def test_info_as_a_module():
    result = subprocess.run([sys.executable, "-m", "pyops", "info"], capture_output=True, text=True, check=True)
    assert re.match(rf"pyops +{re.escape(pyops.__version__)} ", result.stdout)
    assert torch.__version__ in result.stdout


def test_full_standard_output():
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "pyops", "info"]
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert_one_line_error(SimpleNamespace(status=result.returncode, out="", err=result.stderr), "No space left")


def test_a_config_that_is_not_cached_while_offline(cli, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--owner--name", "a" * 40
    (repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "snapshots" / commit / "model.safetensors").touch()
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_one_line_error(cli("generate", "owner/name", "hi"), "cached copy of owner/name .*offline.* no config.json")


def test_uncached_model_while_offline(tmp_path):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    command = [sys.executable, "-m", "pyops", "generate", GRANITE, "hi", "--device", "cpu"]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    outcome = SimpleNamespace(status=result.returncode, out=result.stdout, err=result.stderr)
    assert_one_line_error(outcome, f"cannot load {GRANITE}")


@pytest.mark.hub
@needs_granite
def test_granite_answers_a_question(generate):
    assert "Paris" in generate(GRANITE, "What is the capital of France?").reply
