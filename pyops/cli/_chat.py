"""`pyops chat`: a conversation, typed in a terminal or piped in a message a line."""

import argparse
import contextlib
import io
import signal
import sys
from collections.abc import Iterator

from pyops._utils import hub
from pyops.cli._errors import CommandError, note
from pyops.cli._prompt import standard_input
from pyops.cli._sampling import choose_sampling
from pyops.cli._session import Session

_CLEAR = "/clear"
_HELP = f"Ctrl-C ends a reply, {_CLEAR} starts a new conversation, and Ctrl-D leaves"


def run(args: argparse.Namespace) -> None:
    is_typed = bool(sys.stdin) and sys.stdin.isatty()
    if not is_typed:
        standard_input()
    with hub.listing_once():
        session = Session(args)
        sampling = choose_sampling(args, session.generation)
        if not session.prompter.is_chat:
            note("the model has no chat template, so it continues a plain transcript")
            session.stops += session.prompter.use_transcript()
        session.prompter.encode(["Hi"])  # What the template refuses need not wait for the weights.
        session.load()
    if is_typed:
        _enable_editing()
        note(_HELP)

    turns: list[str] = []
    with _own_ctrl_c() as ctrl_c:
        while True:
            try:
                message = session.prompter.read(io.StringIO(_read_line(is_typed)))
                if message.strip() == _CLEAR:
                    turns.clear()
                elif message.strip():
                    prompt_ids = session.prompter.encode([*turns, message])
                    # So that a script can be stopped, it is not spared twice in a row.
                    with ctrl_c.deferred(is_typed or not ctrl_c.was_pressed):
                        answer = session.reply(prompt_ids, sampling.varied(len(turns)), lambda: ctrl_c.was_pressed)
                    turns += message, answer
            except EOFError:
                print(end="\n" * is_typed, file=sys.stderr)
                return
            except KeyboardInterrupt:
                if not is_typed:
                    raise
                print(file=sys.stderr)
                note(_HELP)
            except CommandError as error:
                if not is_typed:
                    raise
                note(f"error: {error}")


def _enable_editing() -> None:
    with contextlib.suppress(ImportError):  # Python may be built without it.
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # Pasted lines are then one message.


def _read_line(is_typed: bool) -> str:
    """`input` writes its prompt to standard output, which may be a file for the answers."""
    is_editable = is_typed and sys.stdout.isatty()
    if is_typed and not is_editable:
        print("> ", end="", file=sys.stderr, flush=True)
    try:
        return input("> " if is_editable else "")
    except UnicodeError:
        raise CommandError("the message is not valid UTF-8") from None


class _CtrlC:
    """A handler of SIGINT that can let a reply end between two tokens, where the model and the screen are in order."""

    def __init__(self) -> None:
        self.was_pressed = self._defers = False

    def __call__(self, *_: object) -> None:
        if not self._defers:
            raise KeyboardInterrupt
        self.was_pressed, self._defers = True, False  # A second press does not wait, say for a long prefill.

    @contextlib.contextmanager
    def deferred(self, defers: bool) -> Iterator[None]:
        self.was_pressed, self._defers = False, defers
        try:
            yield
        finally:
            self._defers = False


@contextlib.contextmanager
def _own_ctrl_c() -> Iterator[_CtrlC]:
    """Takes SIGINT, unless it is ignored, from the handler and the wake-up pipe with which it would end the command."""
    ctrl_c = _CtrlC()
    with contextlib.ExitStack() as undo:
        if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
            undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(-1))
            undo.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, ctrl_c))
        yield ctrl_c
