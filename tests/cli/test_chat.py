"""`pyops chat`, with piped input in this process, and once in a pseudo-terminal."""

import fcntl
import json
import os
import re
import select
import signal
import subprocess
import sys
import termios
import time
from unittest import mock

import pytest
import transformers

from pyops._interrupt import _GRACE_S
from pyops.cli import _gpt_oss
from pyops.gpt_oss import GptOss
from tests.gpt_oss import checkpoints as gpt_oss
from tests.integrations.tiny_models import FAMILIES
from tests.tokenizers.checkpoints import HARMONY_TEMPLATE

from .support import assert_one_line_error, byte_tokenizer, harmony_tokenizer, in_process, pipe_in, write_checkpoint

TEMPLATE = "{% for each in messages %}{{ each.role }}: {{ each.content }};{% endfor %}assistant: "
THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>"
TOKENIZER = harmony_tokenizer(HARMONY_TEMPLATE)

cli = pytest.fixture(in_process)


@pytest.fixture
def chat(cli, monkeypatch):
    def run(folder, piped, *options):
        pipe_in(monkeypatch, piped if isinstance(piped, bytes) else piped.encode())
        return cli("chat", folder, "--device=cpu", *options)

    return run


@pytest.fixture
def folder(tmp_path):
    TOKENIZER.save_pretrained(gpt_oss.write_checkpoint(tmp_path, "dense", vocab_size=len(TOKENIZER)))
    return tmp_path


@pytest.fixture
def stream(monkeypatch):
    """The model thinks, and says "Six"."""
    stream = mock.Mock(side_effect=lambda *_, **__: iter(TOKENIZER.encode(f"{THOUGHT}Six")))
    monkeypatch.setattr(GptOss, "stream", stream)
    return stream


def prompts_of(stream):
    return [re.sub(r"(<\|\w+\|>)+", "|", TOKENIZER.decode(call.args[0])) for call in stream.call_args_list]


def test_each_line_is_a_message_and_the_answers_are_remembered(chat, folder, stream):
    result = chat(folder, "\ufeffé\r\n\r\n-\r\n/clear\r\nlast", "--system=Be brief.")
    assert (result.status, result.out) == (0, "Six\n" * 3)
    assert result.err.count("[reasoning] Hm.\n") == 3
    assert prompts_of(stream) == [
        "|system|Be brief.|user|é|assistant",
        "|system|Be brief.|user|é|assistant|final|Six|user|-|assistant",
        "|system|Be brief.|user|last|assistant",
    ]


def test_a_stopped_answer_is_remembered_as_it_was_shown(chat, folder, stream):
    assert chat(folder, "a\nb\n", "--stop=x").out == "Si\nSi\n"
    assert prompts_of(stream)[1] == "|user|a|assistant|final|Si|user|b|assistant"


@pytest.mark.parametrize(("is_terminal", "shown"), [(False, "a\x1b[2J\x9b\tb"), (True, "a\\x1b[2J\\x9b\tb")])
def test_only_a_terminal_is_spared_a_replys_control_codes(chat, folder, stream, monkeypatch, is_terminal, shown):
    written = "a\x1b[2J\x9b\tb"
    stream.side_effect = lambda *_, **__: iter(TOKENIZER.encode(THOUGHT.replace("Hm.", written) + written))
    monkeypatch.setenv("NO_COLOR", "1")
    for screen in sys.stdout, sys.stderr:
        monkeypatch.setattr(screen, "isatty", lambda: is_terminal)
    result = chat(folder, "a\nb\n")
    assert (result.out, result.err.count(f"[reasoning] {shown}\n")) == (f"{shown}\n" * 2, 2)
    assert written in prompts_of(stream)[1]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_later_turn_runs_only_its_new_tokens_and_gets_the_same_reply(cli, chat, tmp_path, family):
    (write_checkpoint(tmp_path, family) / "chat_template.jinja").write_text(TEMPLATE)
    owner, name, count = GptOss, "_run_layers", lambda call: len(call.args[1])
    if family != "gpt_oss":
        owner = {"llama": transformers.LlamaModel, "granitemoe": transformers.GraniteMoeModel}[family]
        name, count = "forward", lambda call: call.kwargs["input_ids"].shape[1]
    with mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)) as runs:
        out = chat(tmp_path, f"{'a' * 100}\nb\n", "--max-new-tokens=3").out
    first, second = (size for size in map(count, runs.call_args_list) if size > 1)
    assert second < 35 < 100 < first

    def alone(text):
        return cli("generate", tmp_path, text, "--raw", "--device=cpu", "--max-new-tokens=3").out

    answer = alone(opening := f"user: {'a' * 100};assistant: ")
    assert out == answer + alone(f"{opening}{answer.rstrip(chr(10))};user: b;assistant: ")


def test_a_bidirectional_model_runs_each_turn_whole(chat, tmp_path):
    (write_checkpoint(tmp_path, "llama", is_causal=False) / "chat_template.jinja").write_text(TEMPLATE)
    owner = transformers.LlamaModel
    with mock.patch.object(owner, "forward", autospec=True, side_effect=owner.forward) as runs:
        chat(tmp_path, f"{'a' * 100}\nb\n", "--max-new-tokens=1")
    first, second = (call.kwargs["input_ids"].shape[1] for call in runs.call_args_list)
    assert second > first > 100


def test_a_reply_may_fill_the_context_in_parts_that_resume_each_other(chat, tmp_path, monkeypatch):
    byte_tokenizer().save_pretrained(gpt_oss.write_checkpoint(tmp_path, "dense", vocab_size=256))
    whole = chat(tmp_path, "hi", "--max-new-tokens=12")
    monkeypatch.setattr(_gpt_oss, "_PART_TOKENS", 5)
    with mock.patch.object(GptOss, "_run_layers", autospec=True, side_effect=GptOss._run_layers) as runs:
        assert chat(tmp_path, "hi", "--max-new-tokens=12").out == whole.out
    assert [len(call.args[1]) for call in runs.call_args_list] == [len("Q: hi A:")] + [1] * 11

    with mock.patch.object(GptOss, "stream", side_effect=lambda _, count, **__: iter([0] * count)):
        gpt_oss.write_checkpoint(tmp_path, vocab_size=256, max_position_embeddings=400)
        (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
        result = chat(tmp_path, "hi\nagain\n")
    assert (result.status, result.out) == (1, "!" * (400 - len("user: hi;assistant: ")) + "\n")
    assert re.search("filled the model's context\n.*error: the conversation has 424 tokens.*/clear", result.err)


@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        ({}, [], {}),
        ({"do_sample": True, "top_k": None}, [], {"temperature": 1}),
        ({"do_sample": False, "temperature": 0.6}, [], {}),
        ({"temperature": 0.6, "top_k": 20.0}, [], {"temperature": 0.6, "top_k": 20}),
        ({"do_sample": True, "top_p": 0.9, "min_p": 0.1}, ["--min-p=0"], {"temperature": 1, "top_p": 0.9}),
        ({"do_sample": True, "top_k": -1}, ["--temperature=0", "--top-k=3"], {"top_k": 3}),
    ],
    ids=["silent", "as_released", "greedy", "implied", "filters", "overridden"],
)
def test_sampling_is_the_checkpoints(chat, folder, stream, stored, options, expected):
    (folder / "generation_config.json").write_text(json.dumps(stored))
    assert chat(folder, "hi", *options).status == 0
    assert stream.call_args.kwargs == {"temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0, "seed": None} | expected


def test_the_original_layout_samples_as_released(chat, folder, stream):
    chat(gpt_oss.write_checkpoint(folder / "original", "original", vocab_size=len(TOKENIZER)), "hi")
    assert stream.call_args.kwargs["temperature"] == 1


def test_settings_that_cannot_be_followed(chat, folder, stream):
    (folder / "generation_config.json").write_text('{"repetition_penalty": 1.1, "num_beams": 1}')
    assert "pyops: ignoring repetition_penalty in generation_config.json\n" in chat(folder, "hi").err
    (folder / "generation_config.json").write_text('{"do_sample": true, "top_p": 2}')
    assert_one_line_error(chat(folder, "hi"), "top_p in generation_config.json: expected .* --top-p overrides it")


def test_a_seed_gives_each_turn_its_own_numbers(chat, folder, stream):
    for _ in range(2):
        chat(folder, "a\nb\n", "--seed=7")
    first, second, *again = (call.kwargs["seed"] for call in stream.call_args_list)
    assert [first, second] == again
    assert first == 7 != second


def test_a_model_without_a_template_continues_a_transcript(chat, tmp_path, stream):
    (write_checkpoint(tmp_path, "gpt_oss") / "chat_template.jinja").unlink()
    stream.side_effect = lambda *_, **__: iter(TOKENIZER.encode(" Six.\nUser: And"))
    result = chat(tmp_path, "a\nb\n")
    assert (result.out, prompts_of(stream)[1]) == (" Six.\n" * 2, "User: a\nAssistant: Six.\nUser: b\nAssistant:")
    assert "no chat template" in result.err


def test_what_cannot_be_used(chat, cli, folder, monkeypatch):
    assert_one_line_error(chat(folder, "hi".encode("utf-16")), "the message is not valid UTF-8")
    with mock.patch.object(GptOss, "from_pretrained", side_effect=AssertionError):
        (folder / "chat_template.jinja").write_text("{{ raise_exception('No system role') }}")
        assert_one_line_error(chat(folder, "hi", "--system=a"), "chat template failed: No system role")
    monkeypatch.setattr(sys, "stdin", None)
    assert_one_line_error(cli("chat", folder), "standard input is closed")


@pytest.mark.parametrize(("pressed", "status", "out"), [([0, 2], 0, "S\nSix\nS\n"), ([0, 1], 130, "S\n")])
def test_ctrl_c_ends_a_piped_reply_and_in_the_next_one_the_command(chat, folder, stream, pressed, status, out):
    def says(*_, **__):
        yield from TOKENIZER.encode(THOUGHT)
        if stream.call_count - 1 in pressed:
            signal.raise_signal(signal.SIGINT)
        yield from TOKENIZER.encode("Six")

    stream.side_effect, handler = says, signal.signal(signal.SIGINT, signal.default_int_handler)
    result = chat(folder, "a\nb\nc\n")
    assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    assert (result.status, result.out) == (status, out)


# The command, with a model that repeats what it was last told. After "ramble" the real model goes on, without end.
PARROT = f"""
import sys
from pyops.cli import main
from pyops.gpt_oss import GptOss
from pyops.tokenizers import get_tokenizer

tokenizer, real = get_tokenizer(sys.argv[2]), GptOss.stream

def stream(self, prompt, count, **options):
    told = tokenizer.decode(prompt).rpartition("user<|message|>")[2].partition("<|end|>")[0]
    yield from tokenizer.encode({THOUGHT!r} + f"You said {{told!r}}")
    if told == "ramble":
        yield from (tokenizer.encode("~")[0] for _ in real(self, prompt, count, **options))
    yield self.config.stop_ids[0]

GptOss.stream = stream
sys.exit(main())
"""


class Terminal:
    def __init__(self, *command):
        self._keyboard, screen = os.openpty()
        self._unread = b""

        def take_terminal():
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            signal.signal(signal.SIGINT, signal.SIG_DFL)

        streams = dict.fromkeys(("stdin", "stdout", "stderr"), screen)
        variables = os.environ | {"TERM": "xterm", "NO_COLOR": "", "INPUTRC": os.devnull, "LC_ALL": "C.UTF-8"}
        self.process = subprocess.Popen(
            command, env=variables, start_new_session=True, preexec_fn=take_terminal, **streams
        )
        os.close(screen)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._keyboard)

    def type(self, keys, until="> "):
        """What the screen gets, up to that text."""
        os.write(self._keyboard, keys.encode())
        while until.encode() not in self._unread:
            assert select.select([self._keyboard], [], [], 120)[0], self._unread
            self._unread += os.read(self._keyboard, 4096)
        shown, _, self._unread = self._unread.partition(until.encode())
        return shown.decode()


def test_in_a_terminal(folder):
    readline = pytest.importorskip("readline")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": len(TOKENIZER) - 1}))
    left, up, backspace, ctrl_c, ctrl_d = "\x1b[D", "\x1b[A", "\x7f", "\x03", "\x04"
    with Terminal(sys.executable, "-c", PARROT, "chat", folder, "--device=cpu") as terminal:
        assert "Ctrl-D leaves" in terminal.type("")
        shown = terminal.type(f"héllx{backspace}o{left * 5}Oh \r")
        assert "".join(re.findall("\x1b\\[2m([^\x1b]*)\x1b\\[0m", shown)).startswith("[reasoning] Hm.\r\n")
        assert "\x1b[0m\r\n\r\nYou said 'Oh héllo'\r\n" in shown
        assert "You said 'Oh héllo!'" in terminal.type(f"{up}!\r")
        if "libedit" not in readline.__doc__:
            assert r"You said 'two\nlines'" in terminal.type("\x1b[200~two\rlines\x1b[201~\r")

        terminal.type("ramble\r", until="~~~")
        assert "tokens/s" in terminal.type(ctrl_c)
        terminal.type("never mind", until="never mind")
        time.sleep(2 * _GRACE_S)  # by when any other command would have ended
        assert "Ctrl-D leaves" in terminal.type(ctrl_c)
        assert "You said 'still there?'" in terminal.type("still there?\r")
        terminal.type(ctrl_d, until="\n")
        assert terminal.process.wait(120) == 0
