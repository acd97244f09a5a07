"""The `pyops` command: its arguments and its exit status."""

import argparse
import io
import math
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeVar

import pyops
from pyops import _interrupt
from pyops.cli._errors import CommandError, note

__all__ = ["main"]

_Number = TypeVar("_Number", int, float)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        note(f"error: {message} (see `{self.prog} --help`)")
        self.exit(2)


def _number(kind: type[_Number], expected: str, is_valid: Callable[[_Number], bool]) -> Callable[[str], _Number]:
    def parse(text: str) -> _Number:
        try:
            if is_valid(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {expected}, got {text!r}")

    return parse


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="pyops", description="CUDA kernels for GPT-OSS inference.")
    parser.add_argument("--version", action="version", version=f"pyops {pyops.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="{generate,inspect,info}")

    summary = "stream a model's reply, computed with pyops' ops"
    generate = commands.add_parser("generate", help=summary, description=summary)
    generate.add_argument("model", metavar="MODEL", help="hub id or folder of a GPT-OSS, Granite MoE or Llama model")
    generate.add_argument("prompt", metavar="PROMPT", help="the user's message, or - to read it from standard input")
    generate.add_argument(
        "--max-new-tokens",
        type=_number(int, "a positive integer", lambda n: n > 0),
        default=256,
        metavar="N",
        help="the longest reply (default: %(default)s)",
    )
    generate.add_argument(
        "--temperature",
        type=_number(float, "0 or a positive number", lambda t: 0 <= t < math.inf),
        default=0.0,
        metavar="T",
        help="sample at this temperature (default: 0, the likeliest token)",
    )
    generate.add_argument(
        "--top-p",
        type=_number(float, "a number above 0 and at most 1", lambda p: 0 < p <= 1),
        default=1.0,
        metavar="P",
        help="sample from the likeliest tokens that add up to P (default: 1)",
    )
    generate.add_argument(
        "--seed",
        type=_number(int, "an integer from 0 to 2**64 - 1", lambda n: 0 <= n < 2**64),
        metavar="N",
        help="make sampling repeatable",
    )
    generate.add_argument("--raw", action="store_true", help="continue PROMPT as it is, without the chat template")
    generate.add_argument(
        "--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU if the kernels run on it)"
    )
    generate.add_argument(
        "--dtype",
        choices=["auto", "float32", "bfloat16", "float16"],
        default="auto",
        help="default: bfloat16 on a GPU; on the CPU, float32 if memory allows",
    )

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


def _run(args: argparse.Namespace) -> None:
    # Imported here because transformers takes seconds to load, and only `generate` needs it.
    if args.command == "generate":
        from pyops.cli import _generate as generate

        generate.run(args)
    elif args.command == "inspect":
        from pyops.cli import _inspect as inspect

        inspect.run(args)
    else:
        from pyops.cli import _info as info

        info.run()


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line `argv`, by default the process's own, and returns the exit status."""
    if argv is None:
        _interrupt.exit_on_ctrl_c()
    args = _build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A reply or a tensor's name may hold what the terminal cannot encode.
        sys.stdout.reconfigure(errors="replace" if args.command == "generate" else "backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
            _run(args)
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
