"""The `pyops` command: its arguments and its exit status."""

import argparse
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import pyops
from pyops import _interrupt
from pyops.cli._errors import CommandError, note
from pyops.cli._sampling import PARSERS, checked

__all__ = ["main"]

# Python passes on invalid bytes as surrogates, which do not encode.
_some_text = checked(str, "some text in UTF-8", str.encode)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        note(f"error: {message} (see `{self.prog} --help`)")
        self.exit(2)


def _add_model_arguments(command: argparse.ArgumentParser, max_new_tokens: int | None) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", help="hub id or folder of a GPT-OSS, Granite MoE or Llama model")
    add("--system", type=_some_text, metavar="TEXT", help="instructions that open the conversation")
    add("--reasoning-effort", choices=["low", "medium", "high"], help="how long GPT-OSS thinks (default: medium)")
    add(
        "--max-new-tokens",
        type=checked(int, "a positive integer", lambda n: n > 0),
        default=max_new_tokens,
        metavar="N",
        help=f"the longest reply (default: {max_new_tokens or 'what the context holds'})",
    )
    add(
        "--stop",
        type=_some_text,
        action="append",
        default=[],
        metavar="TEXT",
        help="end the answer before this; repeatable",
    )
    add("--temperature", type=PARSERS["temperature"], metavar="T", help="0 takes the likeliest token; more samples")
    add("--top-k", type=PARSERS["top_k"], metavar="K", help="sample from the K likeliest tokens; 0 means all")
    add("--top-p", type=PARSERS["top_p"], metavar="P", help="sample from the likeliest tokens that add up to P")
    add("--min-p", type=PARSERS["min_p"], metavar="P", help="drop tokens less than P times as likely as the likeliest")
    add(
        "--seed",
        type=checked(int, "an integer from 0 to 2**64 - 1", lambda n: 0 <= n < 2**64),
        metavar="N",
        help="make sampling repeatable",
    )
    add("--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU if the kernels run on it)")
    add(
        "--dtype",
        choices=["auto", "float32", "bfloat16", "float16"],
        default="auto",
        help="default: bfloat16 on a GPU; on the CPU, float32 if memory allows",
    )


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="pyops", description="CUDA kernels for GPT-OSS inference.")
    parser.add_argument("--version", action="version", version=f"pyops {pyops.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="{chat,generate,inspect,info}")

    summary = "talk with a model, computed with pyops' ops"
    defaults = "Unless these options say otherwise, it samples as the model's generation_config.json does."
    chat = commands.add_parser("chat", help=summary, description=summary, epilog=defaults)
    _add_model_arguments(chat, max_new_tokens=None)
    chat.set_defaults(raw=False)

    summary = "stream a model's reply, computed with pyops' ops"
    defaults = "Unless these options say otherwise, it takes the likeliest token."
    generate = commands.add_parser("generate", help=summary, description=summary, epilog=defaults)
    _add_model_arguments(generate, max_new_tokens=256)
    generate.add_argument("prompt", metavar="PROMPT", help="the user's message, or - to read it from standard input")
    generate.add_argument("--raw", action="store_true", help="continue PROMPT as it is, without the chat template")

    summary = "check a checkpoint, and list its files and tensors"
    inspect = commands.add_parser("inspect", help=summary, description=summary)
    inspect.add_argument("source", metavar="SOURCE", nargs="+", help="a folder, a hub id, an index or files of weights")
    inspect.add_argument("--checksum", action="store_true", help="read every tensor, and print their SHA-256")
    inspect.add_argument("--variant", metavar="NAME", help="such as fp16, for model.fp16.safetensors")
    inspect.add_argument("--subfolder", metavar="DIR", help="where in the folder or repository the checkpoint is")
    inspect.add_argument("--revision", metavar="REV", help="a branch, tag or commit on the hub")
    inspect.add_argument("--cache-dir", metavar="DIR", help="where the hub's files are kept")
    inspect.add_argument("--allow-pickle", action="store_true", help="load a file that can run any code")

    summary = "show what was compiled and what this machine can run"
    commands.add_parser("info", help=summary, description=summary)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line `argv`, by default the process's own, and returns the exit status."""
    if argv is None:
        _interrupt.exit_on_ctrl_c()
    args = _build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A reply or a tensor's name may hold what the terminal cannot encode.
        sys.stdout.reconfigure(errors="replace" if args.command in ("chat", "generate") else "backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
            # Imported only now, because transformers takes seconds to load and only the models need it.
            importlib.import_module(f"pyops.cli._{args.command}").run(args)
        sys.stdout.flush()
    except CommandError as error:
        note(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return _interrupt.STATUS
    except OSError as error:
        # Standard output is full, or its reader has gone, as `head` does. Python would complain again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return 141
        note(f"error: {error}")
        return 1
    return 0
