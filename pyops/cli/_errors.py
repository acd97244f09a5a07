"""How the subcommands report problems."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class CommandError(Exception):
    """A problem that the user can fix. It is printed on one line, without a traceback."""


def printable(text: str) -> str:
    """Names and messages come from a stranger's files, and could hold a terminal's control codes."""
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def note(message: str) -> None:
    """One line on standard error."""
    print("pyops:", printable(" ".join(message.split())), file=sys.stderr)


@contextmanager
def reported_as(problem: str) -> Iterator[None]:
    """Turns any failure to read a user's files into a CommandError, keeping the first paragraph of its message.

    The libraries that read them raise many types for a damaged or missing file, plain Exception among them,
    and a panic in Rust is not even that.
    """
    try:
        yield
    except (CommandError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        cause = str(error).strip().split("\n\n")[0] or type(error).__name__
        raise CommandError(f"{problem}: {cause}") from error
